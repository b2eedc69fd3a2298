"""The models of a workload, described once for every contender."""

import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from proxy.paths import cache_folder
from proxy.tools.demo.fetch import find_or_install_llama_server

ROOT = Path(__file__).resolve().parent.parent
STAND_IN = ROOT / "tests" / "support" / "paced_backend.py"
JOURNAL = "loads.txt"  # in the contender's folder, where its backends run

Cards = tuple[str, ...]


@dataclass(frozen=True)
class Model:
    name: str
    program: tuple[str, ...]
    options: dict[str, str]  # long flags without their dashes, as a router's preset has them
    places: tuple[Cards, ...] = (("CPU0",),)  # best first

    @property
    def argv(self) -> list[str]:
        flags = [word for key, value in self.options.items() for word in (f"--{key}", value)]
        return [*self.program, *flags]

    def argv_on(self, host: str, port: int) -> list[str]:
        return [*self.argv, "--alias", self.name, "--host", host, "--port", str(port)]


def paced(name: str, *places: Cards, load: float = 0, token: float = 0) -> Model:
    """A stand-in that takes `load` seconds to load and `token` seconds for each token."""
    options = {"load-seconds": str(load), "token-seconds": str(token), "journal": JOURNAL}
    return Model(name, (sys.executable, str(STAND_IN)), options, places or (("CPU0",),))


def smol_pair() -> list[Model]:
    """Two quantisations of SmolLM2-135M on the real llama-server's CPU backend, on one card."""
    from tests.support.models import kept_models  # slow to import, and most rows do without

    folder = kept_models(cache_folder() / "tests")
    # With one thread, a busy proxy or client cannot stall the backend on a small machine.
    options = {"ctx-size": "8192", "device": "none", "threads": "1"}
    return [
        Model(name, (str(llama_server()),), {"model": str(folder / f"{name}.gguf")} | options)
        for name in ("smol-q8", "smol-q4")
    ]


@cache
def llama_server() -> Path:
    return find_or_install_llama_server(cache_folder() / "demo")
