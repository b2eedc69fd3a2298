"""What the catalog holds."""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from proxy.config.schema import Config, ModelSettings, Parameters
from proxy.config.secrets import Secrets
from proxy.errors import ApiError
from proxy.llama import flags
from proxy.llama.binary import Device
from proxy.llama.flags import CommandLine

_OWNED_VARIABLES = {flag.variable for flag in flags.OWNED}


def backend_environment(own: Mapping[str, str], is_llama: bool) -> dict[str, str]:
    # DEALER_API_KEYS must not reach a backend.
    env = {name: value for name, value in os.environ.items() if not name.startswith("DEALER_")}
    env |= own
    return {k: v for k, v in env.items() if k not in _OWNED_VARIABLES} if is_llama else env


@dataclass(frozen=True)
class Deployment:
    """One way to run a model. Its address and slot folder are added at the launch."""

    group: str
    cards: tuple[str, ...]
    argv: tuple[str, ...]  # empty for a url
    env: Mapping[str, str]  # what the model sets, on top of the proxy's environment
    is_llama: bool
    warning: str | None = None  # why it claims more cards than it may need, and the fix

    def environment(self) -> dict[str, str]:
        return backend_environment(self.env, self.is_llama)

    def command_line(self) -> CommandLine:
        """A copy to read or edit. Only for a llama-server."""
        return CommandLine(self.argv, self.environment())


@dataclass(frozen=True)
class Model:
    name: str
    settings: ModelSettings
    deployments: tuple[Deployment, ...]  # best first, never empty
    stop_argv: tuple[str, ...] = ()
    secrets: Secrets = field(default_factory=Secrets)

    def deployment(self, group: str) -> Deployment:
        return next(d for d in self.deployments if d.group == group)

    def shown_command(self, deployment: Deployment) -> str:
        if self.settings.url:
            return self.secrets.mask(self.settings.url)
        return " ".join(self.shown_words(deployment))

    def shown_words(self, deployment: Deployment) -> list[str]:
        """The variables and the command, masked and quoted for a shell."""

        def shown(text: str) -> str:
            return shlex.quote(self.secrets.mask(text))

        assignments = [f"{name}={shown(value)}" for name, value in deployment.env.items()]
        return [*assignments, *map(shown, deployment.argv)]


@dataclass(frozen=True)
class Target:
    """A model, with the request parameters that one of its names brings."""

    model: Model
    parameters: tuple[Parameters, ...]  # the model's, then the alias's; empty ones left out


@dataclass(frozen=True)
class Catalog:
    config: Config
    models: Mapping[str, Model]
    names: Mapping[str, tuple[Target, ...]]  # models, aliases and pools
    devices: Mapping[str, Device]  # what --list-devices printed

    @cached_property
    def cards(self) -> list[str]:
        """Every card that is listed or claimed."""
        claimed = {c for m in self.models.values() for d in m.deployments for c in d.cards}
        return sorted(claimed | set(self.devices), key=lambda card: (len(card), card))

    def listed_names(self) -> list[str]:
        return [
            name
            for name, targets in self.names.items()
            if name in self.config.pools or not targets[0].model.settings.unlisted
        ]

    def resolve(self, name: str) -> tuple[Target, ...]:
        if targets := self.names.get(name):
            return targets
        known = ", ".join(self.listed_names())
        raise ApiError(404, "not_found_error", f"unknown model {name[:200]!r}; known: {known}")
