"""Builds each variant as a configuration that the user could have written.

The catalog then resolves it like any other, so a variant runs exactly as the proxy would run it.
Everything here blocks.
"""

import asyncio
import itertools
import math
import shlex
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from pydantic import ValidationError

from proxy.catalog.build import build_catalog
from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.sizing import openable, size_model
from proxy.catalog.specs import card_sizes_of
from proxy.config.load import explain
from proxy.config.schema import Config, Group, GroupChoice, ModelSettings
from proxy.config.shell import split_command, take_assignments
from proxy.errors import DealerError, SettingError
from proxy.llama import flags
from proxy.llama.flags import CommandLine, Option, split_options
from proxy.tools.sweep.axes import (
    GROUP,
    SET,
    UNSET,
    Axis,
    Choice,
    Spellings,
    words_of,
)
from proxy.tools.sweep.keys import digest, variant_key

_MOST_VARIANTS = 2000
_AS_CONFIGURED = "as configured"
_DEVICE, _SPLIT = flags.DEVICE.spellings[0], flags.SPLIT_MODE.spellings[0]


@dataclass(frozen=True)
class Variant:
    """The model with one choice from each axis."""

    label: str
    values: tuple[str, ...]  # one for each axis
    choices: tuple[Choice, ...]
    config: Config
    model: Model
    key: str  # changes with its command, its variables, its binary and its files
    problem: str | None = None  # why it cannot be configured; `model` is then the original
    is_baseline: bool = False

    @property
    def deployment(self) -> Deployment:
        return self.model.deployments[0]


@dataclass(frozen=True)
class Grid:
    """A model and the axes along which it is varied."""

    catalog: Catalog
    model: Model
    axes: Sequence[Axis]
    spellings: Spellings

    def variants(self) -> list[Variant]:
        """Return the baseline, then the others. Combinations with the same command count once."""
        count = math.prod(len(axis.choices) for axis in self.axes)
        if count > _MOST_VARIANTS:
            raise DealerError(
                f"that makes {count} variants, and a sweep takes {_MOST_VARIANTS}; "
                "vary fewer things at a time"
            )
        baseline = self.variant(())
        values = tuple(self._configured_value(axis, baseline.deployment) for axis in self.axes)
        baseline = replace(baseline, label=_AS_CONFIGURED, values=values, is_baseline=True)
        found = {self._identity(baseline): baseline}
        for choices in itertools.product(*(axis.choices for axis in self.axes)):
            variant = self.variant(choices)
            identity = self._identity(variant)
            if choices and found.get(identity) is baseline:
                label = f"{variant.label} ({_AS_CONFIGURED})"
                found[identity] = replace(variant, label=label, is_baseline=True)
            found.setdefault(identity, variant)
        return list(found.values())

    def variant(self, choices: Sequence[Choice]) -> Variant:
        config, model, problem = self.catalog.config, self.model, None
        try:
            config = self._edited_config(choices)
            model = build_catalog(config, self.catalog.env, self.catalog).models[model.name]
        except ValidationError as error:
            problem = explain(error.errors()[0])[1]
        except (SettingError, ValueError) as error:
            problem = str(error)
        mask = model.secrets.mask
        label = mask(" ".join(choice.label for choice in choices))
        values = tuple(mask(choice.value) for choice in choices)
        deployment = model.deployments[0]
        key = digest(label) if problem else variant_key(model.name, deployment)
        return Variant(label, values, tuple(choices), config, model, key, problem and mask(problem))

    def added_options(self, choices: Sequence[Choice]) -> list[Option]:
        """Return the options that the choices add. Of two with one flag, the later one counts."""
        added: list[Option] = []
        for choice in choices:
            added = [o for o in added if not self.spellings.find(choice.options, o.flag)]
            added += choice.options
        return added

    def _identity(self, variant: Variant) -> Hashable:
        """Return what two variants share if they differ only in the spelling or order of flags."""
        if variant.problem:
            return variant.label
        deployment, name = variant.deployment, self.spellings.name
        options = sorted(split_options(deployment.command_line().args), key=lambda o: name(o.flag))
        # A switch keeps its spelling, since --jinja and --no-jinja are one flag.
        spelt = tuple((name(flag) if values else flag, values) for flag, values in options)
        return spelt, deployment.cards, frozenset(deployment.env.items())

    def _configured_value(self, axis: Axis, deployment: Deployment) -> str:
        """Return what the baseline has on this axis, for its cell in the CSV."""
        if axis.name == GROUP:
            return deployment.group
        if axis.choices[0].env:
            return self.model.secrets.mask(deployment.environment().get(axis.name, UNSET))
        if " " in axis.name:
            return _AS_CONFIGURED
        option = self.spellings.find(split_options(deployment.command_line().args), axis.name)
        return self.model.secrets.mask(" ".join(option.values) or SET) if option else UNSET

    def _edited_config(self, choices: Sequence[Choice]) -> Config:
        """Return the configuration with the variant as the model's first group. Raises ValueError.

        The model's other groups keep their commands, but they share its variables.
        """
        config, settings = self.catalog.config, self.model.settings
        assigned, words = take_assignments(self._split(settings.cmd or ""))
        line = CommandLine(words, {})
        line.remove(*flags.OWNED)
        added = self.added_options(choices)
        varied = {self.spellings.name(flag) for choice in choices for flag in choice.flags}

        def is_varied(option: Option) -> bool:
            return self.spellings.name(option.flag) in varied

        original = split_options(line.args)
        command = [option for option in original if not is_varied(option)]
        groups, places = dict(config.groups), settings.groups
        own_args = {p.group: split_options(self._split(p.args)) for p in places or ()}
        if chosen := next((c.group for c in choices if c.group), next(iter(own_args), None)):
            args = [option for option in own_args.pop(chosen, []) if not is_varied(option)]
            # Cards and split belong to a group, so another order or split makes another group.
            device, split = (self.spellings.find(added, flag) for flag in (_DEVICE, _SPLIT))
            args += [option for option in added if option not in (device, split)]
            group = groups[chosen].model_dump()
            if device and device.values:
                group["cards"] = device.values[0]
            if self.spellings.name(_SPLIT) in varied:
                group["split"] = split and "".join(split.values)
            chosen = _add_group(groups, Group(**group), like=chosen)
            # What leaves the shared command moves into the args of the other groups.
            moved = list(filter(is_varied, original))
            others = {name: [*moved, *own] for name, own in own_args.items() if name != chosen}
            places = [
                GroupChoice(group=name, args=shlex.join(words_of(options)))
                for name, options in {chosen: args, **others}.items()
            ]
        else:
            command += added

        variables = {key: value for choice in choices for key, value in choice.env.items()}
        env = {k: v for k, v in (settings.env | variables).items() if v is not None}
        start = (*(f"{k}={v}" for k, v in assigned.items() if k not in variables), *line.launcher)
        lines = [start, *(words_of([option]) for option in command)]
        changes = {"cmd": "\n  ".join(map(shlex.join, lines)), "groups": places, "env": env}
        # A variant may run on the prefill group, which must not be one of the model's own.
        entry = settings.model_copy(update=changes | {"prefill": None})
        models = config.models | {self.model.name: entry}
        return _with_entries(config, groups, models)

    def _split(self, command: str) -> list[str]:
        return split_command(command, self.catalog.config.fragments, self.catalog.env)


def with_fixed_cards(catalog: Catalog, name: str) -> Catalog:
    """Return the catalog with this model as its baseline runs: on known cards, and without a trial.

    A model with `groups: auto`, or from a folder, gets a group of the cards that it fits on.
    """
    if catalog.models[name].trial:
        catalog = build_catalog(catalog.config, catalog.env, catalog)
    model, config = catalog.models[name], catalog.config
    if not (auto := model.deployments[0]).is_auto:
        return catalog
    usable = asyncio.run(openable(auto.cards))
    fit = asyncio.run(size_model(catalog, model, card_sizes_of(catalog), usable)).fits[0]
    groups = dict(config.groups)
    group = _add_group(groups, Group(cards=[auto.auto_names[c] for c in fit.cards]), like="swept")
    # The flags that the proxy would add for those cards, such as their split.
    args = fit.variant.added_to(replace(auto, argv=auto.argv[:1])).argv[1:]
    entry = {
        "cmd": shlex.join(auto.argv),
        "env": dict(auto.env),
        "groups": [GroupChoice(group=group, args=shlex.join(args))],
        "replicas": 1,
    }
    models = config.models | {name: model.settings.model_copy(update=entry)}
    return build_catalog(_with_entries(config, groups, models), catalog.env, catalog)


def _with_entries(
    config: Config, groups: dict[str, Group], models: dict[str, ModelSettings]
) -> Config:
    """Return an edited configuration, without the folders that each variant would scan again."""
    without_folders: dict[str, object] = {"folders": [], "pools": {}, "default_model": None}
    return config.model_copy(update={"groups": groups, "models": models, **without_folders})


def _add_group(groups: dict[str, Group], group: Group, like: str) -> str:
    """Return the group's name in `groups`. A new one is added, as `pair-2` if it is like `pair`."""
    numbered = (f"{like}-{number}" for number in itertools.count(2))
    names = itertools.chain([like], groups, numbered)
    name = next(name for name in names if groups.get(name, group) == group)
    groups[name] = group
    return name
