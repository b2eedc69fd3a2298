"""Builds the catalog, and finds the mistakes that span several keys."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from proxy.catalog.inventory import Inventory
from proxy.catalog.models import Catalog, Deployment, Model, backend_environment
from proxy.catalog.names import name_targets
from proxy.catalog.usable import check_usable
from proxy.config.load import ConfigFile, suggest
from proxy.config.schema import Config, GroupChoice
from proxy.config.secrets import Secrets
from proxy.config.shell import PORT, split_command, take_assignments
from proxy.config.values import Address
from proxy.errors import SettingError
from proxy.llama import flags
from proxy.llama.claims import (
    UNKNOWN_CARDS,
    Claim,
    claim_group,
    claim_pasted,
    forbid_silent_spill,
)
from proxy.llama.devices import Numbering, canonical, endpoint
from proxy.llama.flags import CommandLine


def load_catalog(path: Path) -> Catalog:
    """Blocks while binaries list their cards. Raises DealerError with the file and line."""
    file = ConfigFile(path)
    config = file.parse()
    with file.locating():
        return build_catalog(config)


def build_catalog(config: Config) -> Catalog:
    """Raises SettingError."""
    _refuse_open_door(config)
    for name, card in config.same_cards.items():
        if config.same_cards.get(card, card) != card:
            raise SettingError(
                ("same_cards", name), f"{card} is itself renamed; give the last name"
            )
    inventory = Inventory(config.same_cards)
    for group in config.groups.values():
        inventory.note(cards := list(map(canonical, group.cards)))
        if UNKNOWN_CARDS in cards:
            inventory.ask_default_binary()
    builders = [_ModelBuilder(name, config, inventory) for name in config.models]
    # What a mask means depends on the cards there are, and "every card" on all other claims.
    for builder in builders:
        builder.survey()
    drafts = []
    for builder in builders:
        drafts.append(builder.build())
        inventory.note(card for d in drafts[-1].deployments for card in d.cards)
    models = {model.name: _settled(model, config, inventory) for model in drafts}
    return Catalog(config, models, name_targets(config, models), inventory.distinct_devices())


def _refuse_open_door(config: Config) -> None:
    if not (Address.parse(config.listen).is_loopback or config.api_keys or config.allow_anonymous):
        raise SettingError(
            ("listen",),
            f"on {config.listen}, anyone who reaches this machine could use and unload its models "
            "and read their logs; set api_keys, or `allow_anonymous: true` if you trust them all",
        )


def _settled(model: Model, config: Config, inventory: Inventory) -> Model:
    deployments = []
    for deployment in model.deployments:
        cards, group, warning = (
            inventory.settle(deployment.cards),
            deployment.group,
            deployment.warning,
        )
        if model.settings.is_llama and model.settings.groups is None:
            # The `group` of a pasted command: the group with just its cards, or else the cards.
            alike = (
                name
                for name, other in config.groups.items()
                if set(inventory.settle(map(canonical, other.cards))) == set(cards)
            )
            group = next(alike, ",".join(cards) or "none")
        for card in deployment.cards:
            if twins := inventory.possible_twins(card):
                warning = f"{card} may be {' or '.join(twins)}; say which under same_cards"
        deployments.append(replace(deployment, cards=cards, group=group, warning=warning))
    return replace(model, deployments=tuple(deployments))


@contextmanager
def _at(*path: str | int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise SettingError(path, str(error)) from None


class _ModelBuilder:
    def __init__(self, name: str, config: Config, inventory: Inventory) -> None:
        self.name = name
        self._config = config
        self._settings = config.models[name]
        self._inventory = inventory
        assigned, self._words = take_assignments(self._split(self._settings.cmd, "cmd"))
        self._env = self._settings.env | assigned
        self._environment = backend_environment(self._env, self._settings.is_llama)
        if self._settings.cmd is not None and not (self._words and self._words[0]):
            raise SettingError(("models", name, "cmd"), "it names no program to run")
        if self._words and self._words[0].startswith("-"):
            raise SettingError(("models", name, "cmd"), "put the program, llama-server, first")

    def survey(self) -> None:
        """Tells the inventory of the cards that this model's binary and command know."""
        settings = self._settings
        if not settings.is_llama:
            if settings.vram:
                self._inventory.ask_default_binary()
            return
        line = self._line([])
        self._inventory.ask(line, even_a_wrapper=settings.vram is not None)
        if settings.groups is None and line.has(flags.DEVICE):
            with _at("models", self.name, "cmd"):
                self._inventory.note(claim_pasted(line, _numbering(line), list).cards)

    def build(self) -> Model:
        settings = self._settings
        deployments = tuple(self._deployments())
        stop_argv = tuple(self._split(settings.stop_cmd, "stop_cmd"))
        words = [*self._words, *stop_argv, settings.url or ""]
        words += [word for d in deployments for word in d.argv]
        secrets = Secrets.find(words, self._env, [settings.api_key, *self._config.api_keys])
        return Model(self.name, settings, deployments, stop_argv, secrets)

    def _deployments(self) -> Iterator[Deployment]:
        settings = self._settings
        if settings.url:
            yield Deployment("remote", (), (), {}, is_llama=False)
        elif settings.groups is None:
            line = self._line([])
            with _at("models", self.name, "cmd"):
                claim = claim_pasted(
                    line, _numbering(line), lambda: self._inventory.cards_seen_by(line)
                )
            yield self._llama("", line, claim)
        elif not settings.groups:
            with _at("models", self.name, "groups"):
                yield self._deploy("none", [], None, [])
        else:
            for index, choice in enumerate(settings.groups):
                with _at("models", self.name, "groups", index):
                    if choice.group in (earlier.group for earlier in settings.groups[:index]):
                        raise ValueError(f"the group {choice.group} is listed twice")
                    yield self._on_group(choice)

    def _on_group(self, choice: GroupChoice) -> Deployment:
        groups = self._config.groups
        if choice.group not in groups:
            raise ValueError(f"unknown group {choice.group}; {suggest(choice.group, groups)}")
        group = groups[choice.group]
        args = split_command(choice.args, self._config.fragments)
        return self._deploy(choice.group, list(map(canonical, group.cards)), group.split, args)

    def _deploy(
        self, group: str, cards: list[str], split: str | None, args: list[str]
    ) -> Deployment:
        if self._settings.is_llama:
            line = self._line(args)
            return self._llama(group, line, claim_group(line, cards, split, _numbering(line)))
        argv = (*self._words, *args)
        if not any(PORT in text for text in (*argv, *self._env.values())):
            message = f"`engine: other` must listen on {PORT}; put that in its command"
            raise SettingError(("models", self.name, "cmd"), message)
        claimed = tuple(dict.fromkeys(map(endpoint, cards)))
        return Deployment(group, claimed, argv, self._env, is_llama=False)

    def _llama(self, group: str, line: CommandLine, claim: Claim) -> Deployment:
        forbid_silent_spill(line)
        line.remove(*flags.OWNED)
        line.set(flags.ALIAS, self.name)
        env = {k: v for k, v in self._env.items() if k in self._environment} | claim.env
        return Deployment(group, claim.cards, line.argv, env, is_llama=True, warning=claim.warning)

    def _line(self, args: list[str]) -> CommandLine:
        line = CommandLine([*self._words, *args], self._environment)
        with _at("models", self.name, "cmd"):
            check_usable(line)
        return line

    def _split(self, command: str | None, key: str) -> list[str]:
        with _at("models", self.name, key):
            return split_command(command or "", self._config.fragments)


def _numbering(line: CommandLine) -> Numbering:
    return Numbering(os.environ, line.env)
