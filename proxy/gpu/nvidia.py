"""NVIDIA cards, through NVML."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from proxy.gpu import cuda_order
from proxy.gpu.card import Card, CardReading, apply_mask
from proxy.gpu.sysfs import Host
from proxy.llama.binary import ask
from proxy.llama.devices import visible_ids

_P2P_READ = 0  # some releases of pynvml define their own constant as a tuple


class NvidiaCard:
    def __init__(self, host: Host, nvml: Any, index: int) -> None:
        self._host = host
        self._nvml = nvml
        self._handle = nvml.nvmlDeviceGetHandleByIndex(index)
        pci = nvml.nvmlDeviceGetPciInfo(self._handle)
        self.address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        self.uuid: str = self._ask("UUID") or ""

    def vram_used(self) -> int | None:
        memory = self._memory()
        return int(memory.used) if memory else None

    def read(self) -> CardReading:
        memory, load = self._memory(), self._ask("UtilizationRates")
        sensor = self._nvml.NVML_TEMPERATURE_GPU
        # Older drivers lack the first call, and newer ones deprecate the second.
        celsius = self._ask("TemperatureV", sensor) or self._ask("Temperature", sensor)
        return CardReading(
            vram_used=memory.used if memory else None,
            vram_total=memory.total if memory else None,
            busy=load.gpu / 100 if load else None,
            watts=_from_milli(self._ask("PowerUsage")),
            celsius=celsius,
            joules=_from_milli(self._ask("TotalEnergyConsumption")),
        )

    def holders(self) -> dict[int, int]:
        return {p.pid: p.usedGpuMemory or 0 for p in self._ask("ComputeRunningProcesses") or ()}

    def reaches(self, other: Card) -> bool | None:
        if not isinstance(other, NvidiaCard):
            return None
        status = self._ask("P2PStatus", other._handle, _P2P_READ)
        return None if status is None else bool(status == self._nvml.NVML_P2P_STATUS_OK)

    def _memory(self) -> Any:
        # The first version counts the driver's own reserve as used.
        return self._ask("MemoryInfo", self._nvml.nvmlMemory_v2) or self._ask("MemoryInfo")

    def _ask(self, what: str, *arguments: object) -> Any:
        function = getattr(self._nvml, f"nvmlDeviceGet{what}", None)
        if function is None or self._host.is_asleep(self.address):
            return None
        try:
            return function(self._handle, *arguments)
        except (self._nvml.NVMLError, self._nvml.NVMLLibraryMismatchError):
            return None


def discover(host: Host) -> list[NvidiaCard]:
    """In the order of the PCI bus. One card that fails leaves the others' numbers in doubt."""
    nvml = importlib.import_module("pynvml")
    try:
        nvml.nvmlInit()
        cards = [NvidiaCard(host, nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
    except nvml.NVMLError:
        return []
    return sorted(cards, key=lambda card: card.address)


def numbered(host: Host, env: Mapping[str, str]) -> list[NvidiaCard | None]:
    """CUDA0, CUDA1 and so on; None where there is no telling."""
    cards = discover(host)
    ordered = len(cards) == 1 or env.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    shown = apply_mask(cards, visible_ids("CUDA", env), ordered)
    if all(shown):
        return shown
    # By default CUDA puts the fastest card first, by a rule that only its driver knows.
    addresses = (ask([sys.executable, "-I"], cuda_order.__file__, env) or "").split()
    by_address = {card.address: card for card in cards}
    return [by_address.get(at) for at in addresses] if len(addresses) == len(shown) else shown


def _from_milli(value: int | None) -> float | None:
    return None if value is None else value / 1000
