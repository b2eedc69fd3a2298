"""Gets a llama-server and a model. What is there already needs neither network nor extra."""

import asyncio
import fcntl
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from proxy.errors import DealerError

CONDA_BUILD = "9222"


def find_or_install_llama_server(folder: Path, env: Mapping[str, str]) -> Path:
    """Return the llama-server on PATH, or else conda-forge's, kept in `folder`."""
    found = shutil.which("llama-server", path=env.get("PATH", ""))
    return Path(found).absolute() if found else install_llama_server(folder)


def install_llama_server(folder: Path) -> Path:
    """Return conda-forge's llama-server, kept in `folder`."""
    prefix = folder / f"llama.cpp-{CONDA_BUILD}"
    if not prefix.exists():
        with _step(f"installing llama.cpp {CONDA_BUILD} from conda-forge (200 MB; 1 GB unpacked)"):
            install_from_conda(f"llama.cpp =={CONDA_BUILD} cpu*", prefix)
    return prefix / "bin" / "llama-server"


def fetch_model(folder: Path) -> Path:
    """Return SmolLM2 as a GGUF file, kept in `folder`."""
    path = folder / "smol-q8.gguf"
    if not path.exists():
        with _step("fetching SmolLM2-135M-Instruct from huggingface.co (270 MB) and converting it"):
            from proxy.tools.demo.smol import write_smol

            made_once(path, write_smol)
    return path


def install_from_conda(spec: str, prefix: Path) -> Path:
    """Install a conda-forge package in `prefix`, unless that exists. Conda itself is not needed."""

    async def install(staging: Path) -> None:
        import rattler

        # The downloads lie beside the staging folder, so that they are removed with it.
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(cache_dir=staging.parent / "index", show_progress=True),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            staging,
            alternative_target_prefix=prefix,
            cache_dir=staging.parent / "packages",
            execute_link_scripts=False,
        )

    return made_once(prefix, lambda staging: asyncio.run(install(staging)))


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """Make the file or folder `path` once, however many processes ask for it together.

    `make` writes to the path that it is given, which is renamed to `path` when it is complete.
    It may use that path's parent for temporary files.
    """
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f".{path.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            scratch = path.with_name(f".{path.name}.partial")
            shutil.rmtree(scratch, ignore_errors=True)  # left by a run that was killed
            scratch.mkdir()
            try:
                make(scratch / path.name)
                (scratch / path.name).rename(path)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return path


@contextmanager
def _step(doing: str) -> Iterator[None]:
    """Announce a slow step, and turn its failure into one message."""
    print(f"Only this once: {doing} ...", flush=True)
    try:
        yield
    except ModuleNotFoundError as error:
        raise DealerError(
            f"the demo needs its extra packages ({error.name} is missing); "
            "in a clone of llama-dealer, run `make demo` or `uv tool install '.[demo]'`"
        ) from None
    except Exception as error:  # the download libraries' errors have no common base
        raise DealerError(f"failed while {doing}: {error}") from error
