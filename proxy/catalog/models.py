"""What the catalog holds."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property

from proxy.catalog.folders import Scan
from proxy.catalog.trials import Trial
from proxy.config.schema import AUTO, Config, ModelSettings, Parameters
from proxy.config.secrets import Secrets
from proxy.errors import ApiError, bad_request
from proxy.llama import flags
from proxy.llama.binary import Device
from proxy.llama.claims import claim_group, forbid_silent_spill
from proxy.llama.devices import Numbering, canonical
from proxy.llama.flags import CommandLine, Ini, Problem
from proxy.llama.help import Help
from proxy.llama.settings import listens_on_socket
from proxy.records import Priority
from proxy.scheduler.specs import auto_group, cards_of_auto_group
from proxy.text import some_of

# Stands for a slash in a model's name, for llama.cpp's chat page, which cuts names with several.
SLASH_SUBSTITUTE = "|"
_OWNED_VARIABLES = {flag.variable for flag in flags.OWNED}


def backend_environment(
    inherited: Mapping[str, str], own: Mapping[str, str], is_llama: bool
) -> dict[str, str]:
    """Return a backend's variables: the proxy's, without its keys and settings, then its own."""
    env = {name: value for name, value in inherited.items() if not name.startswith("DEALER_")}
    env |= own
    return {k: v for k, v in env.items() if k not in _OWNED_VARIABLES} if is_llama else env


@dataclass(frozen=True)
class Deployment:
    """A model's command on one group. Its address and slot folder are added at the launch."""

    group: str
    cards: tuple[str, ...]
    argv: tuple[str, ...]  # empty for a remote model
    env: Mapping[str, str]  # what the model sets, on top of the proxy's environment
    is_llama: bool
    warning: Problem | None = None  # why it claims more cards than it may need
    ini: Ini = field(default=(), repr=False)  # what llama.cpp's config.ini files set
    help: Help | None = field(default=None, repr=False, compare=False)  # None if not known
    proxy_env: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    numbering: Numbering = field(default=Numbering({}, {}), repr=False, compare=False)
    # With `groups: auto`, `cards` are those to choose from, and this has the binary's names.
    auto_names: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_auto(self) -> bool:
        """Whether its cards are still to be chosen. Only the result of `on` can be launched."""
        return bool(self.auto_names)

    def on(self, cards: Sequence[str]) -> "Deployment":
        """Return the command of a model with `groups: auto` on these cards."""
        line = self.command_line()
        names = [self.auto_names.get(card, card) for card in cards]
        claim = claim_group(line, names, None, self.numbering, self.help)
        forbid_silent_spill(line, self.help)
        group, env = auto_group(cards), {**self.env, **claim.env}
        return replace(
            self, group=group, cards=tuple(cards), argv=line.argv, env=env, auto_names={}
        )

    def environment(self) -> dict[str, str]:
        """Return every variable that the process gets."""
        return backend_environment(self.proxy_env, self.env, self.is_llama)

    def command_line(self) -> CommandLine:
        """Return a copy of the command to read or edit. Only for a llama-server."""
        return CommandLine(self.argv, self.environment(), self.ini)

    @property
    def listens_on_socket(self) -> bool:
        """Whether it is reached by a Unix socket. Some forks bind only a host and port."""
        return self.is_llama and listens_on_socket(self.help)

    @property
    def needs_key(self) -> bool:
        """Whether the proxy must give this llama-server an API key, and send it with each request.

        Any local user can reach a port. And a key in config.ini would otherwise lock the proxy out.
        """
        keys = (flags.API_KEY, flags.API_KEY_FILE)
        return self.is_llama and (not self.listens_on_socket or self.command_line().has(*keys))


@dataclass(frozen=True)
class Prefill:
    """Where a model's long prompts may be read, before its own backend answers them."""

    deployments: tuple[Deployment, ...]  # best first, never empty
    min_tokens: int


@dataclass(frozen=True)
class Model:
    """One entry of the configuration, with its commands worked out."""

    name: str
    settings: ModelSettings
    deployments: tuple[Deployment, ...]  # best first, never empty
    stop_argv: tuple[str, ...] = ()
    secrets: Secrets = field(default_factory=Secrets)
    prefill: Prefill | None = None
    trial: Trial | None = None  # its flags are in the deployments already

    @property
    def is_remote(self) -> bool:
        """Whether the proxy only forwards to it: it has a url and no cmd."""
        return self.settings.is_remote

    @property
    def served_name(self) -> str:
        """The name under which its server knows it."""
        return self.settings.served_name or self.name

    @property
    def all_deployments(self) -> tuple[Deployment, ...]:
        """Its deployments, and those that only prefill."""
        return self.deployments + (self.prefill.deployments if self.prefill else ())

    @property
    def is_measured(self) -> bool:
        """Whether it is placed by its measured memory: it has `groups: auto` or `vram: auto`."""
        return self.settings.vram == AUTO or self.deployments[0].is_auto

    def deployment(self, group: str) -> Deployment:
        """Return the deployment on a group, which may be cards that the scheduler has chosen."""
        written = (d for d in self.all_deployments if d.group == group)
        return next(written, None) or self.deployments[0].on(cards_of_auto_group(group))

    def shown_command(self, deployment: Deployment) -> str:
        """Return the command, or a remote model's url, with secrets masked."""
        return " ".join(self.shown_words(deployment)) or self.secrets.mask(self.settings.url or "")

    def shown_words(self, deployment: Deployment) -> list[str]:
        """Return the variables and the command, masked and quoted for a shell."""

        def shown(text: str) -> str:
            return shlex.quote(self.secrets.mask(text))

        assignments = [f"{name}={shown(value)}" for name, value in deployment.env.items()]
        return [*assignments, *map(shown, deployment.argv)]


@dataclass(frozen=True)
class Target:
    """A model, with what one of its names changes in a request."""

    model: Model
    parameters: tuple[Parameters, ...]  # the model's, then the alias's; only those that do anything
    priority: Priority | None = None  # the alias's, or else the model's


@dataclass(frozen=True)
class Answers:
    """What one binary has said about itself. None stands for a question that it did not answer."""

    help: Help | None
    devices: tuple[Device, ...] | None


@dataclass(frozen=True)
class Catalog:
    """Every model of one configuration, and the names that lead to them."""

    config: Config
    models: Mapping[str, Model]
    names: Mapping[str, tuple[Target, ...]]  # models, aliases and pools
    devices: Mapping[str, Device]  # what --list-devices printed
    env: Mapping[str, str] = field(repr=False)  # the proxy's
    answers: Mapping[tuple[str, ...], Answers] = field(default_factory=dict, repr=False)
    scan: Scan = field(default_factory=Scan, repr=False)  # what the folders held
    notes: tuple[str, ...] = ()  # on the files in the folders that are not served

    @cached_property
    def cards(self) -> list[str]:
        """Every card that is listed or claimed."""
        claimed = {c for m in self.models.values() for d in m.all_deployments for c in d.cards}
        return sorted(claimed | set(self.devices), key=lambda card: (len(card), card))

    def main_name(self, card: str) -> str:
        """Return the name under which a card is claimed, which `same_cards` may have changed."""
        renamed = {canonical(name): canonical(to) for name, to in self.config.same_cards.items()}
        return renamed.get(canonical(card), canonical(card))

    @cached_property
    def stated_sizes(self) -> dict[str, int]:
        """The bytes that `cards` lets models use."""
        return {self.main_name(name): card.vram for name, card in self.config.cards.items()}

    def listed_names(self) -> list[str]:
        """Return the names that may be shown to clients: no patterns, and no unlisted models."""
        return [
            name
            for name, targets in self.names.items()
            if name in self.config.pools
            or not (targets[0].model.settings.unlisted or self._is_pattern(name))
        ]

    def find(self, name: str) -> tuple[Target, ...]:
        """Return what an exact name leads to, or else the longest alias pattern that matches."""
        matching = (targets for glob, targets in self._patterns if fnmatchcase(name, glob))
        exact = self.names.get(name) or self.names.get(name.replace(SLASH_SUBSTITUTE, "/"))
        return exact or next(matching, ())

    def resolve(self, name: str | None) -> tuple[Target, ...]:
        """Return what a request's model name leads to. Raises ApiError."""
        if not (name := name or self.config.default_model):
            raise bad_request('the request needs a "model"; GET /v1/models lists them')
        if targets := self.find(name):
            return targets
        known = some_of(self.listed_names(), 50)
        raise ApiError(404, "not_found_error", f"unknown model {name[:200]!r}; known: {known}")

    @cached_property
    def _patterns(self) -> list[tuple[str, tuple[Target, ...]]]:
        patterns = sorted(filter(self._is_pattern, self.names), key=len, reverse=True)
        # Only * is special, so the other characters that fnmatch knows are put in brackets.
        return [(re.sub(r"([?\[])", r"[\1]", name), self.names[name]) for name in patterns]

    def _is_pattern(self, name: str) -> bool:
        return "*" in name and name not in self.models and name not in self.config.pools
