import argparse
import os

from proxy.app import serve
from proxy.cli.options import add_config_option


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)


def run(args: argparse.Namespace) -> int:
    serve(args.config, os.environ)
    return 0
