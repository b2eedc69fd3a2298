"""Finds out what each binary can do, which cards there are, and which names mean one card."""

import re
from collections.abc import Iterable, Mapping

from proxy.catalog.models import Answers, backend_environment
from proxy.config.shell import is_assignment
from proxy.llama.binary import Device, list_devices, read_help
from proxy.llama.devices import ALL_CARDS, MASK_VARIABLES, canonical, family_and_number, is_rpc
from proxy.llama.flags import CommandLine, Ini, ini_files, read_ini

# Vulkan reaches every maker's cards, under numbers of its own.
_MAKERS = {"ROCm": "amd|radeon", "CUDA": "nvidia|geforce|quadro|tesla", "SYCL": "intel"}


def renamings(same_cards: Mapping[str, str]) -> dict[str, str]:
    """Return `same_cards` with its names in their usual case."""
    return {canonical(name): canonical(card) for name, card in same_cards.items()}


class Inventory:
    """What the binaries say of themselves and the cards, gathered while one catalog is built."""

    def __init__(
        self,
        same_cards: Mapping[str, str],
        env: Mapping[str, str],
        previous: Mapping[tuple[str, ...], Answers] | None = None,
    ) -> None:
        self.env = env
        self.devices: dict[str, Device] = {}
        self.answers: dict[tuple[str, ...], Answers] = {}
        self._previous = previous or {}
        self._named: set[str] = set()  # by groups and commands
        self._same = renamings(same_cards)
        self._inis: dict[object, Ini] = {}

    def ini(self, env: Mapping[str, str]) -> Ini:
        """Return what config.ini sets for a llama-server with these variables."""
        if (files := ini_files(env)) not in self._inis:
            self._inis[files] = read_ini(env)
        return self._inis[files]

    def ask(self, line: CommandLine, even_a_wrapper: bool = False) -> Answers:
        """Ask a command's binary for its flags and cards, if that is safe. Blocks.

        A binary that is being rebuilt answers nothing. Its last answers then stand, because a
        change of claims under a running model could give one card to two.
        """
        # A model's own variables can choose another program, or other libraries for it.
        key = (*line.launcher, line.env.get("PATH", ""), line.env.get("LD_LIBRARY_PATH", ""))
        known = self.answers.get(key)
        if known and (known.devices is not None or not even_a_wrapper):
            return known
        before = self._previous.get(key, Answers(None, None))
        help = read_help(line) or before.help
        may_list = help or line.names_llama_server or even_a_wrapper
        devices = self._list_devices(line) if may_list else None
        if before.devices and not (devices and all(device.total_bytes for device in devices)):
            devices = before.devices
        self.answers[key] = Answers(help, devices or (() if may_list else None))
        self.devices |= {device.name: device for device in devices or ()}
        return self.answers[key]

    def ask_default_binary(self) -> None:
        """Ask the llama-server on PATH, for models of other engines that need a list of cards."""
        self.ask(CommandLine(["llama-server"], backend_environment(self.env, {}, is_llama=True)))

    def note(self, cards: Iterable[str]) -> None:
        """Remember cards that the configuration names, whether or not a binary lists them."""
        self._named.update(card for card in cards if not is_rpc(card) and card != ALL_CARDS)

    def local_cards(self) -> list[str]:
        return [*self.devices, *sorted(self._named - set(self.devices))]

    def cards_seen_by(self, line: CommandLine) -> list[str]:
        return [device.name for device in self.ask(line).devices or ()] or self.local_cards()

    def distinct_devices(self) -> dict[str, Device]:
        """Return the listed cards, without those that `same_cards` gives another name."""
        return {n: d for n, d in self.devices.items() if self._same.get(n, n) == n}

    def main_name(self, card: str) -> str:
        """Return the name that `same_cards` gives a card, or else its own."""
        return self._same.get(card, card)

    def settle(self, cards: Iterable[str]) -> tuple[str, ...]:
        """Return every card that these names may mean. Call it once all claims are noted."""
        settled = []
        for card in cards:
            if card == ALL_CARDS:
                settled += self.local_cards() or [ALL_CARDS]
            else:
                settled += [card, *self.possible_twins(card)]
        return tuple(dict.fromkeys(map(self.main_name, settled)))

    def possible_twins(self, card: str) -> list[str]:
        """Return the cards in use that this Vulkan card may be under another name."""
        device = self.devices.get(card)
        if device is None or card in self._same or family_and_number(card)[0] != "Vulkan":
            return []
        families = [f for f, maker in _MAKERS.items() if re.search(maker, device.description, re.I)]
        taken = set(self._same.values())
        in_use = (name for name in self.devices if name in self._named and name not in taken)
        return [name for name in in_use if family_and_number(name)[0] in families]

    def _list_devices(self, line: CommandLine) -> tuple[Device, ...] | None:
        """List the cards under the proxy's names, so with the proxy's masks and not the model's."""
        env = {name: value for name, value in line.env.items() if name not in MASK_VARIABLES}
        env |= {name: self.env[name] for name in MASK_VARIABLES if name in self.env}
        return list_devices([word for word in line.launcher if not is_assignment(word)], env)
