"""Turns choices into the configuration that a user would have written for them."""

import itertools
import shlex
from collections.abc import Iterable, Sequence

from proxy.config.schema import Config, Group, GroupChoice
from proxy.config.shell import split_command, take_assignments
from proxy.llama import flags
from proxy.llama.flags import CommandLine
from proxy.tools.sweep.axes import Choice, Option, Spellings, split_options

_DEVICE, _SPLIT = flags.DEVICE.spellings[0], flags.SPLIT_MODE.spellings[0]


def edited(config: Config, name: str, choices: Sequence[Choice], spellings: Spellings) -> Config:
    """The model's first group is the one to run. Raises ValueError.

    Its other groups keep the commands that they had, apart from variables, which they share.
    """
    settings = config.models[name]
    assigned, words = take_assignments(split_command(settings.cmd or "", config.fragments))
    line = CommandLine(words, {})
    line.remove(*flags.OWNED)
    added: list[Option] = []
    for choice in choices:
        added = [o for o in added if not spellings.find(choice.options, o[0])] + [*choice.options]
    removed = [word for choice in choices for word in choice.removed]
    touched = set(map(spellings.name, [*removed, *(option[0] for option in added)]))

    def untouched(options: Iterable[Option]) -> list[Option]:
        return [option for option in options if spellings.name(option[0]) not in touched]

    def args_of(place: GroupChoice) -> list[Option]:
        return split_options(split_command(place.args, config.fragments))

    original = split_options(line.args)
    shared = untouched(original)
    groups, places = dict(config.groups), None
    known = settings.groups or []
    chosen = next((c.group for c in choices if c.group), known[0].group if known else None)
    if chosen is None:
        shared += added
        places = settings.groups
    else:
        own = next((place for place in known if place.group == chosen), GroupChoice(group=chosen))
        # Cards and split belong to a group, so another order or mode makes another group.
        device, split = (spellings.find(added, flag) for flag in (_DEVICE, _SPLIT))
        fields = groups[chosen].model_dump()
        if device:
            fields["cards"] = device[-1]
        if spellings.name(_SPLIT) in touched:
            fields["split"] = split and split[-1]
        if (group := Group(**fields)) != groups[chosen]:
            chosen = _name_for(group, chosen, groups)
            groups[chosen] = group
        args = [*untouched(args_of(own)), *(o for o in added if o not in (device, split))]
        moved = [option for option in original if option not in shared]
        places = [GroupChoice(group=chosen, args=_text(args, " "))]
        places += [
            GroupChoice(group=place.group, args=_text([*moved, *args_of(place)], " "))
            for place in known
            if place is not own and place.group != chosen
        ]

    variables = {key: value for choice in choices for key, value in choice.env.items()}
    env = {k: v for k, v in (settings.env | variables).items() if v is not None}
    start = (*(f"{k}={v}" for k, v in assigned.items() if k not in variables), *line.launcher)
    changes = {"cmd": _text([start, *shared], "\n  "), "groups": places, "env": env}
    models = config.models | {name: settings.model_copy(update=changes)}
    return config.model_copy(update={"groups": groups, "models": models})


def _name_for(group: Group, origin: str, groups: dict[str, Group]) -> str:
    names = (f"{origin}-{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain(groups, names) if groups.get(name, group) == group)


def _text(options: Iterable[Option], between: str) -> str:
    return between.join(map(shlex.join, options))
