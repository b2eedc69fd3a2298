"""AMD cards, through the amdgpu driver's files and the KFD topology."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from proxy.gpu.card import Card, CardReading, apply_mask
from proxy.gpu.sysfs import Host, children, link_target, number, text
from proxy.llama.devices import visible_ids

_KFD = "class/kfd/kfd"
_FIELD = re.compile(r"^drm-([\w-]+):\s*(.*)", re.MULTILINE)


class AmdCard:
    def __init__(self, host: Host, address: str) -> None:
        self.address = address
        self.uuid = ""
        self._host = host
        self._folder = host.pci(address)

    def vram_used(self) -> int | None:
        return number(self._folder / "mem_info_vram_used")

    def read(self) -> CardReading:
        used, total = self.vram_used(), number(self._folder / "mem_info_vram_total")
        # The VRAM figures are the driver's bookkeeping. Any other would wake the card.
        if self._host.is_asleep(self.address):
            return CardReading(used, total)
        return CardReading(
            used,
            total,
            busy=self._sensor(100, "gpu_busy_percent"),
            watts=self._sensor(1e6, "hwmon/*/power1_average", "hwmon/*/power1_input"),
            celsius=self._sensor(1e3, "hwmon/*/temp1_input"),  # the edge, which every card has
        )

    def holders(self) -> dict[int, int]:
        # Several descriptors, even of several processes, can be one client of the driver.
        clients: dict[str, tuple[int, int]] = {}
        for process in children(self._host.proc, "[0-9]*"):
            for descriptor in children(process / "fd"):
                if link_target(descriptor).startswith("/dev/dri/"):
                    info = dict(_FIELD.findall(text(process / "fdinfo" / descriptor.name)))
                    if info.get("pdev") == self.address and "client-id" in info:
                        amount = _fdinfo_bytes(info.get("memory-vram", ""))
                        clients.setdefault(info["client-id"], (int(process.name), amount))
        held: Counter[int] = Counter()
        for pid, amount in clients.values():
            held[pid] += amount
        return held

    def reaches(self, other: Card) -> bool | None:
        return None

    def _sensor(self, per_unit: float, *patterns: str) -> float | None:
        values = (number(path) for p in patterns for path in children(self._folder, p))
        return next((value / per_unit for value in values if value is not None), None)


class RocmCard(AmdCard):
    """A card as a node of the KFD topology."""

    def __init__(self, host: Host, node: Path, properties: Mapping[str, int]) -> None:
        bus, slot = divmod(properties.get("location_id", 0), 256)
        domain = properties.get("domain", 0)
        super().__init__(host, f"{domain:04x}:{bus:02x}:{slot >> 3:02x}.{slot & 7}")
        unique_id = properties.get("unique_id")
        self.uuid = f"GPU-{unique_id:016x}" if unique_id else ""
        self.node = node
        # From gfx90a on, Instinct cards address more than Vega and every Radeon.
        self.address_bits = 48 if 90010 <= properties.get("gfx_target_version", 0) < 100000 else 44
        self.render_file = host.dev / f"dri/renderD{properties.get('drm_render_minor')}"

    def reaches(self, other: Card) -> bool | None:
        if not isinstance(other, RocmCard):
            return None
        # Peers over XGMI are only among the io_links.
        links = children(self.node, "p2p_links/*") + children(self.node, "io_links/*")
        return any(str(_properties(link).get("node_to")) == other.node.name for link in links)

    def holders(self) -> dict[int, int]:
        files = children(self._host.sys / _KFD / "proc", f"*/vram_{text(self.node / 'gpu_id')}")
        held = {int(f.parent.name): number(f) or 0 for f in files if f.parent.name.isdecimal()}
        # The two lists can count the same memory, so each process gets the larger figure.
        return Counter(held) | Counter(super().holders())


def topology(host: Host) -> list[RocmCard]:
    """Without the CPUs, and without the cards that a container is denied."""
    nodes = ((node, _properties(node)) for node in children(host.sys / _KFD / "topology/nodes"))
    return [RocmCard(host, node, found) for node, found in nodes if found.get("simd_count")]


def numbered(host: Host, env: Mapping[str, str]) -> list[RocmCard | None]:
    """ROCm0, ROCm1 and so on; None where there is no telling."""
    if "GPU_DEVICE_ORDINAL" in env:
        return []  # a further mask, which only some releases of HIP obey
    usable = [card for card in topology(host) if os.access(card.render_file, os.R_OK | os.W_OK)]
    addresses = [card.address for card in usable]
    # The partitions of one card share its sensors, so none can call them its own.
    return [
        card if card and addresses.count(card.address) == 1 else None
        for card in apply_mask(usable, visible_ids("ROCm", env))
    ]


def _fdinfo_bytes(value: str) -> int:
    amount, _, unit = value.partition(" ")
    return int(amount) << {"KiB": 10, "MiB": 20}.get(unit, 0) if amount.isdecimal() else 0


def _properties(folder: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in text(folder / "properties").splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdecimal()}
