"""Learns which architectures a binary supports, from how it refuses a file without weights."""

import struct
import tempfile
from pathlib import Path

from proxy.llama.binary import run_briefly
from proxy.llama.devices import MASK_VARIABLES
from proxy.llama.flags import CommandLine

_GGUF_STRING = 8


class ArchitectureSupport:
    """Asks each binary about each architecture once. Its methods block."""

    def __init__(self) -> None:
        self._refusals: dict[object, str] = {}

    def is_unknown(self, line: CommandLine, architecture: str) -> bool:
        # Hiding the cards spares this run the start of a GPU runtime.
        masks = (name for name in MASK_VARIABLES if name.endswith("_VISIBLE_DEVICES"))
        hidden = CommandLine(line.argv, {**line.env, **dict.fromkeys(masks, "")})
        return "unknown model architecture" in self._refusal(hidden, architecture)

    def lacks_tensor_split(self, line: CommandLine, architecture: str) -> bool:
        """Return whether the binary says so. One without local cards stops before it can."""
        refusal = self._refusal(line, architecture, "--split-mode", "tensor")
        return "not implemented for architecture" in refusal

    def _refusal(self, line: CommandLine, architecture: str, *words: str) -> str:
        paths = line.env.get("PATH"), line.env.get("LD_LIBRARY_PATH")
        key = line.launcher, paths, architecture, words
        if key not in self._refusals:
            with tempfile.TemporaryDirectory() as folder:
                model = Path(folder, "empty.gguf")
                model.write_bytes(_empty_model(architecture))
                argv = [*line.launcher, "--host", f"{folder}/s.sock", "--model", str(model), *words]
                self._refusals[key] = run_briefly(argv, line.env)[1]
        return self._refusals[key]


def _empty_model(architecture: str) -> bytes:
    """Return a GGUF file with no tensors and one key."""

    def text(value: str) -> bytes:
        return struct.pack("<Q", len(value.encode())) + value.encode()

    start = struct.pack("<4sIQQ", b"GGUF", 3, 0, 1)
    return (
        start + text("general.architecture") + struct.pack("<I", _GGUF_STRING) + text(architecture)
    )
