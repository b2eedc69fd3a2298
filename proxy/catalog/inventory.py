"""Finds out which cards the machine has, and which names mean the same card."""

import os
import re
from collections.abc import Iterable, Mapping

from proxy.catalog.models import backend_environment
from proxy.llama.binary import Device, list_devices
from proxy.llama.claims import UNKNOWN_CARDS
from proxy.llama.devices import MASK_VARIABLES, canonical, family_and_number, is_remote
from proxy.llama.flags import CommandLine, is_assignment, is_llama_server

# Vulkan reaches every maker's cards, under numbers of its own.
_MAKERS = {"ROCm": "amd|radeon", "CUDA": "nvidia|geforce|quadro|tesla", "SYCL": "intel"}


def renamings(same_cards: Mapping[str, str]) -> dict[str, str]:
    return {canonical(name): canonical(card) for name, card in same_cards.items()}


class Inventory:
    def __init__(self, same_cards: Mapping[str, str]) -> None:
        self.devices: dict[str, Device] = {}
        self.named: set[str] = set()  # by groups and commands
        self._same = renamings(same_cards)
        self._listed: dict[tuple[str, ...], list[str]] = {}

    def ask(self, line: CommandLine, even_a_wrapper: bool = False) -> None:
        """Lists a binary's cards as the proxy sees them, so without the model's own mask."""
        # A wrapper script that ignores --list-devices would load its model on unclaimed cards.
        if line.launcher in self._listed or not (
            even_a_wrapper or is_llama_server(line.launcher[-1])
        ):
            return
        env = {name: value for name, value in line.env.items() if name not in MASK_VARIABLES}
        env |= {name: os.environ[name] for name in MASK_VARIABLES if name in os.environ}
        launcher = [word for word in line.launcher if not is_assignment(word)]
        found = {device.name: device for device in list_devices(launcher, env) or ()}
        self._listed[line.launcher] = list(found)
        self.devices |= found

    def ask_default_binary(self) -> None:
        self.ask(CommandLine(["llama-server"], backend_environment({}, is_llama=True)))

    def note(self, cards: Iterable[str]) -> None:
        self.named.update(c for c in cards if not is_remote(c) and c != UNKNOWN_CARDS)

    def local_cards(self) -> list[str]:
        return [*self.devices, *sorted(self.named - set(self.devices))]

    def cards_seen_by(self, line: CommandLine) -> list[str]:
        return self._listed.get(line.launcher) or self.local_cards()

    def distinct_devices(self) -> dict[str, Device]:
        return {n: d for n, d in self.devices.items() if self._same.get(n, n) == n}

    def settle(self, cards: Iterable[str]) -> tuple[str, ...]:
        """Every card that these names may mean. Only complete once all claims are noted."""
        settled = []
        for card in cards:
            if card == UNKNOWN_CARDS:
                settled += self.local_cards() or [UNKNOWN_CARDS]
            else:
                settled += [card, *self.possible_twins(card)]
        return tuple(dict.fromkeys(self._same.get(card, card) for card in settled))

    def possible_twins(self, card: str) -> list[str]:
        """The cards in use that this Vulkan card may be under another name."""
        device = self.devices.get(card)
        if device is None or card in self._same or family_and_number(card)[0] != "Vulkan":
            return []
        families = [f for f, maker in _MAKERS.items() if re.search(maker, device.description, re.I)]
        taken = set(self._same.values())
        in_use = (name for name in self.devices if name in self.named and name not in taken)
        return [name for name in in_use if family_and_number(name)[0] in families]
