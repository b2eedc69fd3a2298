"""NVIDIA cards, through NVML."""

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from proxy.gpu import cuda_order
from proxy.gpu.card import Card, CardReading, Temperature, apply_mask
from proxy.gpu.sysfs import Host
from proxy.llama.binary import ask
from proxy.llama.devices import visible_ids
from proxy.process import procfs

_P2P_READ = 0  # some releases of pynvml define their own constant as a tuple
_SYSTEM_MEMORY = object()  # stands for the memory of a card that has none of its own, such as GB10


class NvidiaCard:
    """A card that NVIDIA's driver runs, read through its management library, NVML."""

    def __init__(self, host: Host, nvml: Any, index: int) -> None:
        self._host = host
        self._nvml = nvml
        self._handle = nvml.nvmlDeviceGetHandleByIndex(index)
        pci = nvml.nvmlDeviceGetPciInfo(self._handle)
        self.address = f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0"
        self.uuid: str = self._ask("UUID") or ""

    def read(self) -> CardReading:
        used, total = self._memory()
        load, temperatures = self._ask("UtilizationRates"), self._temperatures()
        return CardReading(
            used,
            total,
            busy=load.gpu / 100 if load else None,
            watts=_from_milli(self._ask("PowerUsage")),
            celsius=temperatures[0].celsius if temperatures else None,
            joules=_from_milli(self._ask("TotalEnergyConsumption")),
            temperatures=temperatures,
        )

    def holders(self) -> dict[int, int]:
        # A desktop, a game or a Vulkan server is a graphics process. One that is in both lists
        # has its whole memory in each.
        return {
            process.pid: process.usedGpuMemory or 0
            for kind in ("Graphics", "Compute")
            for process in self._ask(f"{kind}RunningProcesses") or ()
        }

    def reaches(self, other: Card) -> bool | None:
        if not isinstance(other, NvidiaCard):
            return None
        status = self._ask("P2PStatus", other._handle, _P2P_READ)
        return None if status is None else bool(status == self._nvml.NVML_P2P_STATUS_OK)

    def _memory(self) -> tuple[int | None, int | None]:
        """Return the bytes in use and in all."""
        # Version 2 is preferred, since version 1 counts the driver's own reserve as used.
        memory = self._ask("MemoryInfo", self._nvml.nvmlMemory_v2)
        memory = memory or self._ask("MemoryInfo", if_unsupported=_SYSTEM_MEMORY)
        if memory is _SYSTEM_MEMORY:
            system = procfs.system_memory(self._host.proc)
            return system["MemTotal"] - system["MemAvailable"], system["MemTotal"]
        return (memory.used, memory.total) if memory else (None, None)

    def _temperatures(self) -> tuple[Temperature, ...]:
        nvml, found = self._nvml, []
        # Older drivers lack the first call, and newer ones deprecate the second.
        sensor = nvml.NVML_TEMPERATURE_GPU
        if core := self._ask("TemperatureV", sensor) or self._ask("Temperature", sensor):
            # The driver slows the card at GPU_MAX. Cards without that have the hardware's limit.
            limit = self._limit("GPU_MAX") or self._limit("SLOWDOWN")
            found.append(Temperature("core", core, limit))
        for field in self._ask("FieldValues", [nvml.NVML_FI_DEV_MEMORY_TEMP]) or ():
            if field.nvmlReturn == nvml.NVML_SUCCESS and field.value.uiVal:
                found.append(Temperature("memory", field.value.uiVal, self._limit("MEM_MAX")))
        return tuple(found)

    def _limit(self, name: str) -> float | None:
        threshold = getattr(self._nvml, f"NVML_TEMPERATURE_THRESHOLD_{name}")
        return self._ask("TemperatureThreshold", threshold) or None

    def _ask(self, what: str, *arguments: object, if_unsupported: object = None) -> Any:
        """Call nvmlDeviceGet`what`. Return None if that fails, or if it would wake the card."""
        function = getattr(self._nvml, f"nvmlDeviceGet{what}", None)
        if function is None or self._host.is_asleep(self.address):
            return None
        try:
            return function(self._handle, *arguments)
        except self._nvml.NVMLError_NotSupported:
            return if_unsupported
        except (self._nvml.NVMLError, self._nvml.NVMLLibraryMismatchError):
            return None


def discover(host: Host) -> list[NvidiaCard]:
    """Return the cards in PCI order, or none if one fails, which makes all numbers uncertain."""
    nvml = importlib.import_module("pynvml")
    try:
        nvml.nvmlInit()
        cards = [NvidiaCard(host, nvml, index) for index in range(nvml.nvmlDeviceGetCount())]
    except nvml.NVMLError:
        return []
    return sorted(cards, key=lambda card: card.address)


def numbered(host: Host, env: Mapping[str, str]) -> list[NvidiaCard | None]:
    """Return the cards behind CUDA0, CUDA1 and so on, with None for one that is uncertain."""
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
