"""Matches the configuration's card names to hardware. Everything here blocks."""

import threading
from collections.abc import Mapping, Sequence

from proxy.gpu import amd, nvidia
from proxy.gpu.card import Card, CardReading
from proxy.gpu.sysfs import AMD, NVIDIA, Host
from proxy.llama.binary import Device
from proxy.llama.devices import family_and_number, visible_ids

FAMILIES_WITH_SENSORS = ("ROCm", "CUDA", "Vulkan")
_MATCH_TIMEOUT = 10


class Sensors:
    """The hardware behind some card names. A name that is not matched for certain is left out."""

    def __init__(
        self,
        cards: Sequence[str],
        env: Mapping[str, str],
        listed: Mapping[str, Device] | None = None,
    ) -> None:
        """`listed` is what --list-devices printed, to check the match against."""
        self.host = Host.of(env)
        matched: dict[str, Card] = {}
        for family in {family_and_number(name)[0] for name in cards}:
            matched |= match_family(family, env, of_family(family, listed or {}))
        self.hardware = {name: matched[name] for name in cards if name in matched}
        self.cards = list(self.hardware)

    def read(self) -> dict[str, CardReading]:
        return {name: card.read() for name, card in self.hardware.items()}


def of_family(family: str, listed: Mapping[str, Device]) -> list[Device]:
    return [device for name, device in listed.items() if family_and_number(name)[0] == family]


def match_family(family: str, env: Mapping[str, str], listed: Sequence[Device]) -> dict[str, Card]:
    """Return the hardware behind each of a family's names that can be matched for certain."""
    host = Host.of(env)
    cards: Sequence[Card | None] = ()
    if family == "ROCm":
        cards = amd.numbered(host, env)
    elif family == "CUDA":
        cards = nvidia.numbered(host, env)
    elif family == "Vulkan" and not any("llvmpipe" in device.description for device in listed):
        cards = _only_gpu(host, env)
    if listed and len(listed) != len(cards):
        return {}  # the runtime skipped a card, and so renumbered those after it
    return {f"{family}{index}": card for index, card in enumerate(cards) if card}


def uuids_of(family: str, env: Mapping[str, str], listed: Sequence[Device]) -> dict[str, str]:
    """Return the UUID of each card that is matched for certain, or none if the driver hangs."""
    matched: dict[str, Card] = {}
    thread = threading.Thread(
        target=lambda: matched.update(match_family(family, env, listed)), daemon=True
    )
    thread.start()
    thread.join(_MATCH_TIMEOUT)
    return {name: card.uuid for name, card in matched.copy().items()}


def _only_gpu(host: Host, env: Mapping[str, str]) -> Sequence[Card]:
    """Return the machine's GPU if it has just one. Vulkan may list several in any order."""
    gpus = host.gpus()
    if len(gpus) != 1 or visible_ids("Vulkan", env) is not None:
        return ()
    [(address, vendor)] = gpus.items()
    if vendor == NVIDIA:
        return nvidia.discover(host)
    return [amd.AmdCard(host, address)] if vendor == AMD else ()
