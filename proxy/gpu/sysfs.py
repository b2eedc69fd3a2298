"""Reads the kernel's files. Whatever is absent, denied or malformed comes back empty."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

ROOT_VARIABLE = "LLAMA_DEALER_ROOT"
AMD, NVIDIA, INTEL = 0x1002, 0x10DE, 0x8086


def text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def number(path: Path, base: int = 10) -> int | None:
    try:
        return int(text(path), base)
    except ValueError:
        return None


def link_target(path: Path) -> str:
    try:
        return str(path.readlink())
    except OSError:
        return ""


def children(folder: Path, pattern: str = "*") -> list[Path]:
    """Return the paths that match, in numerical order, so that 10 follows 9."""
    try:
        return sorted(folder.glob(pattern), key=lambda path: (len(path.name), path))
    except OSError:
        return []


@dataclass(frozen=True)
class Host:
    """The machine's /sys, /dev and /proc, under the folder that LLAMA_DEALER_ROOT names."""

    root: Path

    @classmethod
    def of(cls, env: Mapping[str, str]) -> "Host":
        return cls(Path(env.get(ROOT_VARIABLE) or "/"))

    @property
    def sys(self) -> Path:
        return self.root / "sys"

    @property
    def dev(self) -> Path:
        return self._mounted("dev")

    @property
    def proc(self) -> Path:
        return self._mounted("proc")

    def pci(self, address: str) -> Path:
        return self.sys / "bus/pci/devices" / address

    def gpus(self) -> dict[str, int]:
        """Return each GPU's vendor by PCI address. A server's management chip does not count."""
        return {
            device.name: vendor
            for device in children(self.sys / "bus/pci/devices")
            if text(device / "class").startswith(("0x03", "0x12"))
            and (vendor := number(device / "vendor", 16) or 0) in (AMD, NVIDIA, INTEL)
        }

    def is_asleep(self, address: str) -> bool:
        return text(self.pci(address) / "power/runtime_status") in ("suspended", "suspending")

    def _mounted(self, name: str) -> Path:
        # A container may be given only the host's /sys, and then has its own /dev and /proc.
        return self.root / name if children(self.root, name) else Path("/", name)
