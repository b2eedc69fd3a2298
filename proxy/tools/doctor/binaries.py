"""What each llama-server binary says that it can do. Each question is put once."""

import os
import struct
import tempfile
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from proxy.catalog.inventory import Inventory
from proxy.catalog.models import Deployment
from proxy.llama.binary import Device, ask, run_briefly
from proxy.llama.claims import PROJECTOR_VARIABLE
from proxy.llama.devices import MASK_VARIABLES
from proxy.llama.flags import CommandLine
from proxy.tools.doctor.usage import Option, parse_help


@dataclass
class Binary:
    line: CommandLine  # of the first model that uses it
    _refusals: dict[tuple[str, bool], str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.line.launcher[-1]

    @cached_property
    def options(self) -> dict[str, Option] | None:
        """None if it does not run."""
        text = ask(self.line.launcher, "--help", self.line.env)
        return None if text is None else parse_help(text)

    @cached_property
    def devices(self) -> dict[str, Device]:
        """By the proxy's names."""
        inventory = Inventory({})
        inventory.ask(self.line)
        return inventory.devices

    def knows(self, architecture: str) -> bool:
        return "unknown model architecture" not in self._refusal(architecture, by_tensor=False)

    def splits_by_tensor(self, architecture: str) -> bool | None:
        """None if it does not say."""
        refusal = self._refusal(architecture, by_tensor=True)
        if "not implemented for architecture" in refusal:
            return False
        return True if "hyperparameters" in refusal else None

    @property
    def _without_cards(self) -> dict[str, str]:
        masks = (name for name in MASK_VARIABLES if name.endswith("_VISIBLE_DEVICES"))
        return {**self.line.env, **dict.fromkeys(masks, "")}

    def _refusal(self, architecture: str, by_tensor: bool) -> str:
        """Why it will not load a file that names an architecture and holds nothing else."""
        key = architecture, by_tensor
        if key not in self._refusals and self.options:
            with tempfile.TemporaryDirectory() as folder:
                stub = Path(folder, "empty.gguf")
                stub.write_bytes(_empty_model(architecture))
                words = [*self.line.launcher, "--host", f"{folder}/s.sock", "--model", str(stub)]
                words += ["--split-mode", "tensor"] if by_tensor else []
                env = self.line.env if by_tensor else self._without_cards
                self._refusals[key] = run_briefly(words, env)[1]
        return self._refusals.get(key, "")


class Binaries:
    def __init__(self) -> None:
        self._known: dict[object, Binary] = {}

    def of(self, deployment: Deployment, line: CommandLine) -> Binary:
        # A model's own variables can choose other libraries, and so other flags and cards.
        ignored = (*MASK_VARIABLES, PROJECTOR_VARIABLE)
        own = frozenset(
            (name, value)
            for name, value in deployment.env.items()
            if name not in ignored and not name.startswith("LLAMA_") and os.getenv(name) != value
        )
        return self._known.setdefault((line.launcher, own), Binary(line))


def _empty_model(architecture: str) -> bytes:
    def text(value: bytes) -> bytes:
        return struct.pack("<Q", len(value)) + value

    head = struct.pack("<4sIQQ", b"GGUF", 3, 0, 1)
    return head + text(b"general.architecture") + struct.pack("<I", 8) + text(architecture.encode())
