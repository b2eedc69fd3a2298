"""Gets a llama-server and a model. What is there already needs neither network nor extra."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from proxy.errors import DealerError
from proxy.llama.binary import find_program
from proxy.tools.demo.once import made_once

BUILD = "9222"


def find_or_install_llama_server(folder: Path) -> Path:
    """The one on PATH, else conda-forge's, kept in `folder`."""
    if found := find_program("llama-server", os.environ):
        return found.absolute()
    prefix = folder / f"llama.cpp-{BUILD}"
    if not prefix.exists():
        with _step(f"installing llama.cpp {BUILD} from conda-forge (200 MB; 1 GB unpacked)"):
            from proxy.tools.demo.conda import install

            install(f"llama.cpp =={BUILD} cpu*", prefix)
    return prefix / "bin" / "llama-server"


def fetch_model(folder: Path) -> Path:
    path = folder / "smol-q8.gguf"
    if not path.exists():
        with _step("fetching SmolLM2-135M-Instruct from huggingface.co (270 MB) and converting it"):
            from proxy.tools.demo.smol import write_smol

            made_once(path, write_smol)
    return path


@contextmanager
def _step(doing: str) -> Iterator[None]:
    print(f"Only this once: {doing} ...", flush=True)
    try:
        yield
    except ModuleNotFoundError as error:
        raise DealerError(
            f"the demo needs its extra packages ({error.name} is missing); "
            "in a clone of llama-dealer, run `make demo` or `pip install '.[demo]'`"
        ) from None
    except Exception as error:  # the download libraries' errors have no common base
        raise DealerError(f"failed while {doing}: {error}") from error
