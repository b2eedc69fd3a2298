"""`client NAME` prints the set-up that points a client at the proxy."""

import argparse
import os
import sys

from proxy.cli.source import add_source_options, source_of
from proxy.tools.clients import CLIENTS, setup_for


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("client", choices=CLIENTS, metavar="NAME", help=", ".join(CLIENTS))
    add_options(parser)


def add_options(parser: argparse.ArgumentParser) -> None:
    add_source_options(parser)
    parser.add_argument(
        "--url",
        help="where the client reaches the proxy (default: $DEALER_URL, or the listen address)",
    )
    parser.add_argument(
        "--model", help="the model to start with (default: the first with a large enough context)"
    )


def run(args: argparse.Namespace) -> int:
    url = args.url or os.environ.get("DEALER_URL")
    setup = setup_for(args.client, source_of(args).load(), url, args.model)
    sys.stdout.buffer.write(setup.text.encode())  # UTF-8, whatever the locale
    sys.stdout.flush()
    for note in setup.notes:
        print(f"llama-dealer: {note}", file=sys.stderr)
    return 0
