"""llama-dealer serve: runs the proxy, from a configuration or for a folder of models."""

import argparse
import json
import os
from pathlib import Path

from proxy.app import serve
from proxy.cli.options import add_config_option
from proxy.errors import DealerError
from proxy.llama.files import find_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    parser.add_argument(
        "--models",
        type=Path,
        action="append",
        metavar="DIR",
        help="serve every GGUF model in this folder, and read no configuration; may be repeated",
    )
    parser.add_argument("--port", type=int, metavar="N", help="with --models (default: 8080)")


def run(args: argparse.Namespace) -> int:
    if args.models:
        serve(None, {**os.environ, **_folder_settings(args.models, args.port)})
    elif args.port is not None:
        raise DealerError("--port goes with --models; in a configuration, set `listen`")
    else:
        serve(args.config, os.environ)
    return 0


def _folder_settings(folders: list[Path], port: int | None) -> dict[str, str]:
    """Return the variables that stand for a configuration of just these folders."""
    for folder in folders:
        if not folder.expanduser().is_dir():
            raise DealerError(f"{folder} is not a folder; give the one that holds your GGUF files")
    if port is not None and not 0 <= port <= 65535:
        raise DealerError(f"--port {port} is not a port")
    if not find_program("llama-server", os.environ):
        raise DealerError(
            "llama-server is not on PATH; add llama.cpp's bin folder to it, "
            "or name the binary in a configuration, under `folders`"
        )
    settings = {"DEALER_FOLDERS": json.dumps(list(map(str, folders)))}
    return settings if port is None else settings | {"DEALER_LISTEN": f"127.0.0.1:{port}"}
