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
    new = [o for o in added if not _is_same(o, spellings.find(configured, o.flag))]
    removed = dict.fromkeys(
        spellings.find(configured, flag)
        for choice in winner.choices
        for flag in choice.removed
        if not spellings.find(added, flag)
    )
    moves = list(_group_changes(grid, winner))
    # `try` only adds flags. It can reorder a group's cards and change its split, but not leave it.
    beyond_try = [f"remove {_shown(option)}" for option in removed if option]
    beyond_try += _variable_changes(grid, winner)
    changes_group = any(c.group and c.group != baseline.group for c in winner.choices)
    leaves_group = moves and (changes_group or set(winner.deployment.cards) != set(baseline.cards))
    in_group = (*flags.DEVICE.spellings, *flags.SPLIT_MODE.spellings) if moves else ()
    changes = moves + beyond_try
    changes += [
        _flag_change(option, spellings.find(configured, option.flag))
        for option in new
        if option.flag not in in_group
    ]
    if not changes:
        return ""
    lines = [f"To adopt it, change {grid.model.name} in the configuration:"]
    lines += [f"  {change}" for change in changes]
    if beyond_try or leaves_group:
        lines.append("`try` cannot run this variant, since it only adds flags.")
    else:
        words = [*try_command, grid.model.name, "--", *words_of(new)]
        lines += ["To try it first, with the file left as it is:", f"  {shlex.join(words)}"]
    return winner.model.secrets.mask("\n".join(lines))


def _is_same(option: Option, configured: Option | None) -> bool:
    """Switches are compared by spelling, since --jinja and --no-jinja are one flag."""
    if configured is None:
        return False
    return option.values == configured.values if option.values else option == configured


def _flag_change(option: Option, configured: Option | None) -> str:
    if configured:
        return f"replace {_shown(configured)} with {_shown(option)}"
    return f"add {_shown(option)}"


def _shown(option: Option) -> str:
    return shlex.join(words_of([option]))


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
