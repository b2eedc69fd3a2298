"""`import FILE` prints another program's configuration as ours."""

import argparse
import os
import sys
from pathlib import Path

from proxy.tools.importers.convert import convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="llama-swap's YAML or llama.cpp's preset INI"
    )
    parser.add_argument(
        "--llama-server",
        default="llama-server",
        metavar="PROGRAM",
        help="for a preset: the program that its models run (default: llama-server on PATH)",
    )


def run(args: argparse.Namespace) -> int:
    draft = convert(args.file, os.environ, args.llama_server)
    sys.stdout.buffer.write(draft.render().encode())  # UTF-8, whatever the locale
    sys.stdout.flush()
    for note in draft.notes():
        print(f"note: {note}", file=sys.stderr)
    return 0
