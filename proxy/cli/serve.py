"""llama-dealer serve: runs the proxy, from a configuration or for a folder of models."""

import argparse

from proxy.app import serve
from proxy.cli.source import add_source_options, source_of
from proxy.errors import DealerError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_options(parser)
    parser.add_argument("--port", type=int, metavar="N", help="with --models (default: 8080)")


def run(args: argparse.Namespace) -> int:
    listen = {}
    if args.port is not None:
        if not args.models:
            raise DealerError("--port goes with --models; in a configuration, set `listen`")
        if not 0 <= args.port <= 65535:
            raise DealerError(f"--port {args.port} is not a port")
        listen["DEALER_LISTEN"] = f"127.0.0.1:{args.port}"
    source = source_of(args)
    serve(source.path, {**source.env, **listen})
    return 0
