"""Where a command gets its models: from a configuration file, or from folders with --models."""

import argparse
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from proxy.catalog.build import load_catalog
from proxy.catalog.models import Catalog
from proxy.cli.options import add_config_option, default_config
from proxy.errors import DealerError
from proxy.llama.files import find_program


@dataclass(frozen=True)
class Source:
    """A configuration. Without a path, it is what the DEALER_* variables in `env` say."""

    path: Path | None
    env: Mapping[str, str]
    options: list[str]  # that name it again, in a command that is printed for the user

    def load(self) -> Catalog:
        return load_catalog(self.path, self.env)


def add_source_options(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    parser.add_argument(
        "--models",
        type=Path,
        action="append",
        metavar="DIR",
        help="take every GGUF model in this folder, and read no configuration; may be repeated",
    )


def source_of(args: argparse.Namespace) -> Source:
    if not args.models:
        is_default = args.config == default_config()
        return Source(args.config, os.environ, [] if is_default else ["--config", str(args.config)])
    for folder in args.models:
        if not folder.expanduser().is_dir():
            raise DealerError(f"{folder} is not a folder; give the one that holds your GGUF files")
    if not find_program("llama-server", os.environ):
        raise DealerError(
            "llama-server is not on PATH; add llama.cpp's bin folder to it, "
            "or name the binary in a configuration, under `folders`"
        )
    folders = list(map(str, args.models))
    env = {**os.environ, "DEALER_FOLDERS": json.dumps(folders)}
    return Source(None, env, [word for folder in folders for word in ("--models", folder)])
