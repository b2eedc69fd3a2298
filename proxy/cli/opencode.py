"""`opencode` is short for `client opencode`."""

import argparse

from proxy.cli import client

run = client.run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    client.add_options(parser)
    parser.set_defaults(client="opencode")
