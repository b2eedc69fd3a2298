"""Finds out what each binary can do, which cards there are, and which names mean one card."""

import re
from collections.abc import Iterable, Mapping

from proxy.catalog.models import Answers, backend_environment
from proxy.gpu.sensors import of_family, uuids_of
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
        self._asked_for_cards: set[tuple[str, ...]] = set()
        self._uuids: dict[str, dict[str, str]] = {}  # by family and card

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
        if known and (key in self._asked_for_cards or not even_a_wrapper):
            return known
        before = self._previous.get(key, Answers(None, None))
        help = read_help(line) or before.help
        devices = None
        if help or line.names_llama_server or even_a_wrapper:
            self._asked_for_cards.add(key)
            devices = self._list_devices(line)
        is_complete = devices and all(device.total_bytes for device in devices)
        if devices is None or (before.devices and not is_complete):
            devices = before.devices
        self.answers[key] = Answers(help, devices)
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
        """Return the cards that a command's binary lists, or all known ones if it does not say."""
        devices = self.ask(line).devices
        return self.local_cards() if devices is None else [device.name for device in devices]

    def number_of_uuid(self, family: str, uuid: str) -> int | None:
        """Return the number of the one card whose UUID begins so. Blocks."""
        if family not in self._uuids:
            self._uuids[family] = uuids_of(family, self.env, of_family(family, self.devices))
        uuids = self._uuids[family].items()
        found = [card for card, whole in uuids if whole.lower().startswith(uuid.lower())]
        return family_and_number(found[0])[1] if len(found) == 1 else None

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
                # Without a list there may be further cards, which a reload could give to another.
                has_list = any(answers.devices is not None for answers in self.answers.values())
                local = self.local_cards()
                settled += local if local and has_list else [*local, ALL_CARDS]
            else:
                settled += [card, *self.possible_twins(card)]
        return tuple(dict.fromkeys(map(self.main_name, settled)))

    def possible_twins(self, card: str) -> list[str]:
        """Return the cards in use that this Vulkan card may be under another name."""
        if not _is_vulkan(card):
            return []
        told = {name for pair in self._same.items() if any(map(_is_vulkan, pair)) for name in pair}
        if card in told:
            return []
        device = self.devices.get(card)  # one that no binary lists may be any maker's
        families = [
            family
            for family, maker in _MAKERS.items()
            if device is None or re.search(maker, device.description, re.IGNORECASE)
        ]
        in_use = (name for name in self.local_cards() if name in self._named and name not in told)
        return [name for name in in_use if family_and_number(name)[0] in families]

    def _list_devices(self, line: CommandLine) -> tuple[Device, ...] | None:
        """List the cards under the proxy's names, so with the proxy's masks and not the model's."""
        env = {name: value for name, value in line.env.items() if name not in MASK_VARIABLES}
        env |= {name: self.env[name] for name in MASK_VARIABLES if name in self.env}
        return list_devices(line.bare_launcher, env)


def _is_vulkan(card: str) -> bool:
    return family_and_number(card)[0] == "Vulkan"
