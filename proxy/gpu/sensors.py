"""Matches the configuration's card names to hardware, and reads it."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from proxy.gpu import amd, nvidia
from proxy.gpu.card import Card, CardReading
from proxy.gpu.sysfs import AMD, NVIDIA, Host
from proxy.llama.binary import Device
from proxy.llama.devices import family_and_number, visible_ids


class Sensors:
    """Every method blocks, and none raises. A card that is in doubt is left out."""

    def __init__(
        self,
        cards: Sequence[str],
        env: Mapping[str, str] = os.environ,
        root: Path | None = None,
        listed: Mapping[str, Device] | None = None,
    ) -> None:
        """`listed` is what --list-devices printed, to check the match against."""
        self.host = Host.of(env) if root is None else Host(root)
        self.hardware: dict[str, Card] = {}
        families: dict[str, Sequence[Card | None]] = {}
        for name in cards:
            family, index = family_and_number(name)
            if family not in families:
                devices = [
                    d for n, d in (listed or {}).items() if family_and_number(n)[0] == family
                ]
                families[family] = _numbered(family, self.host, env, devices)
            numbered = families[family]
            if index is not None and index < len(numbered) and (card := numbered[index]):
                self.hardware[name] = card
        self.cards = list(self.hardware)

    def read(self) -> dict[str, CardReading]:
        return {name: card.read() for name, card in self.hardware.items()}

    def vram_used(self, card: str) -> int | None:
        return self.hardware[card].vram_used() if card in self.hardware else None


def _numbered(
    family: str, host: Host, env: Mapping[str, str], listed: Sequence[Device]
) -> Sequence[Card | None]:
    cards: Sequence[Card | None] = ()
    if family == "ROCm":
        cards = amd.numbered(host, env)
    elif family == "CUDA":
        cards = nvidia.numbered(host, env)
    elif family == "Vulkan" and not any("llvmpipe" in device.description for device in listed):
        cards = _only_gpu(host, env)
    # A runtime that skipped a card has renumbered those after it.
    return () if listed and len(listed) != len(cards) else cards


def _only_gpu(host: Host, env: Mapping[str, str]) -> Sequence[Card]:
    """Vulkan's order is up to its loader and layers, so only a lone card is certain."""
    gpus = host.gpus()
    if len(gpus) != 1 or visible_ids("Vulkan", env) is not None:
        return ()
    [(address, vendor)] = gpus.items()
    if vendor == NVIDIA:
        return nvidia.discover(host)
    return [amd.AmdCard(host, address)] if vendor == AMD else ()
