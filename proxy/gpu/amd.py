"""AMD cards, through the amdgpu driver's files and the KFD topology."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from proxy.gpu.card import Card, CardReading, Temperature, apply_mask
from proxy.gpu.sysfs import Host, children, link_target, number, text
from proxy.llama.devices import visible_ids

_KFD = "class/kfd/kfd"
_FIELD = re.compile(r"^drm-([\w-]+):\s*(.*)", re.MULTILINE)
_TEMPERATURE_FILES = {"edge": "temp1", "junction": "temp2", "memory": "temp3"}


class AmdCard:
    """A card that the amdgpu driver runs, read through its folder in /sys."""

    def __init__(self, host: Host, address: str) -> None:
        self.address = address
        self.uuid = ""
        self._host = host
        self._folder = host.pci(address)
        # An APU keeps models in system memory (GTT) as well as in the small part set aside as
        # VRAM. Only an APU has the file for the northbridge's voltage.
        is_apu = bool(children(self._folder, "hwmon/*/in1_input"))
        self._memory_pools = ("vram", "gtt") if is_apu else ("vram",)

    def read(self) -> CardReading:
        used, total = self._memory("used"), self._memory("total")
        # The memory files are the driver's bookkeeping. Reading any other would wake the card.
        if self._host.is_asleep(self.address):
            return CardReading(used, total)
        temperatures = tuple(
            Temperature(sensor, celsius, self._sensor(1e3, f"hwmon/*/{file}_crit") or None)
            for sensor, file in _TEMPERATURE_FILES.items()
            if (celsius := self._sensor(1e3, f"hwmon/*/{file}_input")) is not None
        )
        return CardReading(
            used,
            total,
            busy=self._sensor(100, "gpu_busy_percent"),
            watts=self._sensor(1e6, "hwmon/*/power1_average", "hwmon/*/power1_input"),
            celsius=temperatures[0].celsius if temperatures else None,
            temperatures=temperatures,
        )

    def holders(self) -> dict[int, int]:
        # Several descriptors, even of several processes, can be one client of the driver.
        clients: dict[str, tuple[int, int]] = {}
        for process in children(self._host.proc, "[0-9]*"):
            for descriptor in children(process / "fd"):
                if link_target(descriptor).startswith("/dev/dri/"):
                    info = dict(_FIELD.findall(text(process / "fdinfo" / descriptor.name)))
                    if info.get("pdev") == self.address and "client-id" in info:
                        amount = sum(_fdinfo_bytes(info, pool) for pool in self._memory_pools)
                        clients.setdefault(info["client-id"], (int(process.name), amount))
        held: Counter[int] = Counter()
        for pid, amount in clients.values():
            held[pid] += amount
        return held

    def reaches(self, other: Card) -> bool | None:
        return None

    def _memory(self, kind: str) -> int | None:
        amounts = [number(self._folder / f"mem_info_{pool}_{kind}") for pool in self._memory_pools]
        return None if None in amounts else sum(filter(None, amounts))

    def _sensor(self, per_unit: float, *patterns: str) -> float | None:
        """Return the number in the first of these files that has one, divided by `per_unit`."""
        values = (number(path) for p in patterns for path in children(self._folder, p))
        return next((value / per_unit for value in values if value is not None), None)


class RocmCard(AmdCard):
    """An AMD card as ROCm sees it: a node in the topology of the kernel's compute driver, KFD."""

    def __init__(self, host: Host, node: Path, properties: Mapping[str, int]) -> None:
        # Kernels put a partition's number into location_id: older ones in place of the PCI
        # function, newer ones above the address's 16 bits.
        bus, slot = divmod(properties.get("location_id", 0) & 0xFFFF, 256)
        device = f"{properties.get('domain', 0):04x}:{bus:02x}:{slot >> 3:02x}"
        mode = text(host.pci(f"{device}.0") / "current_compute_partition")
        self.is_partition = mode.endswith("PX") and mode != "SPX"  # SPX is the undivided card
        super().__init__(host, f"{device}.{0 if self.is_partition else slot & 7}")
        unique_id = properties.get("unique_id")
        self.uuid = f"GPU-{unique_id:016x}" if unique_id else ""
        self.node = node
        # Instinct cards from gfx90a on have 48-bit addresses; Vega and every Radeon have 44.
        self.address_bits = 48 if 90010 <= properties.get("gfx_target_version", 0) < 100000 else 44
        self.render_file = host.dev / f"dri/renderD{properties.get('drm_render_minor')}"

    def reaches(self, other: Card) -> bool | None:
        if not isinstance(other, RocmCard):
            return None
        # A peer over XGMI is listed in io_links, and not in p2p_links.
        links = children(self.node, "p2p_links/*") + children(self.node, "io_links/*")
        return any(str(_properties(link).get("node_to")) == other.node.name for link in links)

    def holders(self) -> dict[int, int]:
        files = children(self._host.sys / _KFD / "proc", f"*/vram_{text(self.node / 'gpu_id')}")
        held = {int(f.parent.name): number(f) or 0 for f in files if f.parent.name.isdecimal()}
        # The two lists can count the same memory, so each process gets the larger amount.
        return Counter(held) | Counter(super().holders())


def topology(host: Host) -> list[RocmCard]:
    """Return the topology's cards in its order, without those that a container is denied."""
    nodes = ((node, _properties(node)) for node in children(host.sys / _KFD / "topology/nodes"))
    return [RocmCard(host, node, found) for node, found in nodes if found.get("simd_count")]


def numbered(host: Host, env: Mapping[str, str]) -> list[RocmCard | None]:
    """Return the cards behind ROCm0, ROCm1 and so on.

    A partition gives None: it shares its card's sensors with the other partitions.
    """
    usable = [card for card in topology(host) if os.access(card.render_file, os.R_OK | os.W_OK)]
    shown = apply_mask(usable, visible_ids("ROCm", env))
    return [card if card and not card.is_partition else None for card in shown]


def _fdinfo_bytes(info: Mapping[str, str], pool: str) -> int:
    # drm-memory-* is the older name of drm-resident-*.
    value = info.get(f"resident-{pool}") or info.get(f"memory-{pool}", "")
    amount, _, unit = value.partition(" ")
    return int(amount) << {"KiB": 10, "MiB": 20}.get(unit, 0) if amount.isdecimal() else 0


def _properties(folder: Path) -> dict[str, int]:
    pairs = (line.partition(" ") for line in text(folder / "properties").splitlines())
    return {name: int(value) for name, _, value in pairs if value.isdecimal()}
