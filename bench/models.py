"""The models of a workload, described once for every contender."""

import os
import shlex
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import gguf
import orjson

from proxy.paths import cache_folder
from proxy.tools.demo import smol
from tests.support import paced_backend
from tests.support.llama_build import bin_folder
from tests.support.models import kept_models
from tests.support.paced_backend import CARD_GIB, Profile

ROOT = Path(__file__).resolve().parent.parent
LLAMA_SERVER = bin_folder(os.environ) / "llama-server"
TEST_CACHE = cache_folder(os.environ) / "tests"
# These are in each contender's folder.
STAND_IN = "llama-server"
BACKEND_LOG_PIPE = "backends.pipe"


@dataclass(frozen=True)
class Model:
    """A llama-server command, and the cards that it takes."""

    name: str
    cards: tuple[str, ...]  # none: the contender places it
    options: Mapping[str, object]  # long flags without their dashes, as in a router's preset
    profile: Profile | None = None  # a stand-in's times and size
    settings: Mapping[str, Any] = field(default_factory=dict)  # further keys for llama-dealer
    is_urgent: bool = False  # a contender that can rank requests puts this model's first

    def flags(self, folder: Path) -> dict[str, str]:
        """Return the options for a backend of the contender in `folder`."""
        file = {"model": folder / f"{self.name}.gguf"} if self.profile else {}
        options = {**file, **self.options, "log-file": folder / BACKEND_LOG_PIPE}
        return {name: str(value) for name, value in options.items()}

    def argv(self, folder: Path) -> list[str]:
        program = folder / STAND_IN if self.profile else LLAMA_SERVER
        words = [
            word for flag, value in self.flags(folder).items() for word in (f"--{flag}", value)
        ]
        return [str(program), *words]

    def write_files(self, folder: Path) -> None:
        """Write a stand-in's model file, which is a bare header, and its profile beside it."""
        if self.profile:
            header = gguf.GGUFWriter(folder / f"{self.name}.gguf", "llama")
            header.add_context_length(paced_backend.CONTEXT)
            smol.finish(header)
            (folder / f"{self.name}.json").write_bytes(orjson.dumps(asdict(self.profile)))


def paced(name: str, *cards: int, load: float = 0, token: float = 0, slots: int = 4) -> Model:
    """Return a stand-in that fills these cards, by default the first.

    It takes `load` seconds to load and `token` seconds for each token.
    """
    names = tuple(f"ROCm{number}" for number in cards or [0])
    profile = Profile(load, token, gib=0.9 * CARD_GIB * len(names))
    options = {"device": ",".join(names), "parallel": slots}
    return Model(name, names, options, profile)


def real(name: str, file: Path, **options: object) -> Model:
    """Return a model on the real llama-server. All of them conflict, as if on one card.

    Each has one thread, so that on two cores a busy proxy or client cannot stall it.
    """
    flags = {flag.replace("_", "-"): value for flag, value in options.items()}
    return Model(name, ("CPU0",), {"model": file, "device": "none", "threads": 1} | flags)


def gguf_file(name: str) -> Path:
    """Return one of the models that the tests use, writing them on first use."""
    return kept_models(TEST_CACHE) / f"{name}.gguf"


def smol_pair() -> list[Model]:
    """Return two quantisations of SmolLM2-135M."""
    return [real(name, gguf_file(name), ctx_size=8192) for name in ("smol-q8", "smol-q4")]


def write_stand_in(path: Path) -> None:
    """Write a program that runs the stand-in.

    Its --help is the real server's, so that llama-dealer turns on what it does for a real one.
    """
    real_help = shlex.join([str(LLAMA_SERVER), "--help"])
    stand_in = shlex.join([sys.executable, paced_backend.__file__])
    path.unlink(missing_ok=True)
    path.write_text(f'#!/bin/sh\n[ "$1" = --help ] && exec {real_help}\nexec {stand_in} "$@"\n')
    path.chmod(0o755)
