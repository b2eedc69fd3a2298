"""Says how to try and adopt a variant: as the few changes to make, and as a whole model entry."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from proxy.catalog.models import Model
from proxy.llama import flags
from proxy.llama.flags import Option, split_options
from proxy.tools.sweep.axes import named_groups, words_of
from proxy.tools.sweep.variants import Grid, Variant
from proxy.tools.yaml_text import dump


def advice(grid: Grid, winner: Variant, try_command: Sequence[str]) -> str:
    """Return the changes that turn the model into the winner, and the `try` line.

    It is empty if the winner is the model as configured. `try_command` precedes the model's name.
    """
    baseline, spellings = grid.model.deployments[0], grid.spellings
    configured = split_options(baseline.command_line().args)
    added = grid.added_options(winner.choices)
    varied = {spellings.name(flag): flag for choice in winner.choices for flag in choice.flags}
    # A flag such as -ot may stand several times, and a variant replaces them all.
    pairs = [(spellings.every(configured, f), spellings.every(added, f)) for f in varied.values()]
    edits = [(old, new) for old, new in pairs if _meaning(old) != _meaning(new)]
    moves = list(_group_changes(grid, winner))
    # `try` only adds flags. It can reorder a group's cards and change its split, but not leave it.
    beyond_try = [f"remove {_shown(old)}" for old, new in edits if not new]
    beyond_try += _variable_changes(grid, winner)
    changes_group = any(c.group and c.group != baseline.group for c in winner.choices)
    leaves_group = moves and (changes_group or set(winner.deployment.cards) != set(baseline.cards))
    in_group = (*flags.DEVICE.spellings, *flags.SPLIT_MODE.spellings) if moves else ()
    changes = moves + beyond_try
    changes += [
        f"replace {_shown(old)} with {_shown(new)}" if old else f"add {_shown(new)}"
        for old, new in edits
        if new and new[0].flag not in in_group
    ]
    if not changes:
        return ""
    lines = [f"To adopt it, change {grid.model.name} in the configuration:"]
    lines += [f"  {change}" for change in changes]
    if beyond_try or leaves_group:
        lines.append("`try` cannot run this variant, since it only adds flags.")
    else:
        tried = words_of(option for _, new in edits for option in new)
        words = [*try_command, grid.model.name, "--", *tried]
        lines += ["To try it first, with the file left as it is:", f"  {shlex.join(words)}"]
    return winner.model.secrets.mask("\n".join(lines))


def _meaning(options: Sequence[Option]) -> list[object]:
    """Switches are compared by spelling, since --jinja and --no-jinja are one flag."""
    return [option.values or option.flag for option in options]


def _shown(options: Sequence[Option]) -> str:
    return shlex.join(words_of(options))


def _group_changes(grid: Grid, winner: Variant) -> Iterator[str]:
    if (first := named_groups(winner.model)[:1]) != named_groups(grid.model)[:1]:
        if first[0] not in grid.catalog.config.groups:
            group = winner.config.groups[first[0]]
            split = f", split: {group.split}" if group.split else ""
            yield f"define the group {first[0]}: {{cards: [{', '.join(group.cards)}]{split}}}"
        yield f"put {first[0]} first in its groups"


def _variable_changes(grid: Grid, winner: Variant) -> Iterator[str]:
    configured = grid.model.deployments[0].env
    for choice in winner.choices:
        for name, value in choice.env.items():
            if value != configured.get(name):
                change = f"remove {name} from" if value is None else f"set {name}={value} in"
                yield f"{change} its env"


def as_configuration(variant: Variant, original: Model) -> str:
    """Return the keys to replace in the configuration. They make a valid file on their own too."""
    name, settings, mask = variant.model.name, variant.model.settings, variant.model.secrets.mask
    places = settings.groups or []
    entry: dict[str, Any] = {}
    if settings.groups is not None:
        entry["groups"] = [
            {"group": place.group, "args": mask(place.args)} if place.args else place.group
            for place in places
        ]
    if settings.env or original.settings.env:
        entry["env"] = {key: mask(value) for key, value in settings.env.items()}
    entry["cmd"] = mask(settings.cmd or "") + "\n"
    groups = {p.group: variant.config.groups[p.group].model_dump(exclude_none=True) for p in places}
    text = dump(({"groups": groups} if groups else {}) | {"models": {name: entry}})
    notes = ["# Replace these keys in your configuration, and keep the model's others.\n"]
    if "***" in text:
        notes.append("# Put your secrets back in place of ***.\n")
    return "".join(notes) + text
