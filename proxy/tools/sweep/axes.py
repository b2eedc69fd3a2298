"""Reads what the user wants varied, and checks it against the model before anything loads."""

import itertools
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from proxy.catalog.models import Catalog, Model
from proxy.config.load import suggest
from proxy.errors import DealerError
from proxy.llama import flags
from proxy.llama.binary import refuses
from proxy.llama.flags import CommandLine, Option, is_flag, split_options
from proxy.llama.help import Help

SET, UNSET = "set", "unset"  # as values: with the switch, and without the flag or variable
GROUP = "group"  # the name of the axis of groups
_MOST_ORDERED_CARDS = 6


@dataclass(frozen=True)
class Choice:
    """One value of an axis, as the changes that it makes to the model."""

    value: str  # as the user wrote it
    label: str
    options: tuple[Option, ...] = ()
    removed: tuple[str, ...] = ()  # flags
    env: Mapping[str, str | None] = field(default_factory=dict)  # None removes a variable
    group: str | None = None

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags that it sets or removes."""
        return (*self.removed, *(option.flag for option in self.options))


@dataclass(frozen=True)
class Axis:
    """One thing to vary: a flag, a set of flags, a variable or the group."""

    name: str
    choices: tuple[Choice, ...]


class Spellings:
    """Knows which words are one flag, such as -t and --threads."""

    def __init__(self, known: Iterable[Sequence[str]], help: Help | None) -> None:
        entries = dict.fromkeys(help.entries.values()) if help else ()
        listed = [entry.flag.spellings + entry.flag.negations for entry in entries]
        self._names: dict[str, str] = {}
        for words in (*known, *listed):
            name = next((self._names[w] for w in words if w in self._names), max(words, key=len))
            self._names |= dict.fromkeys(words, name)

    def name(self, word: str) -> str:
        """Return the same name for every spelling of a flag: its longest."""
        return self._names.get(flags.spelling(word), flags.spelling(word))

    def every(self, options: Iterable[Option], word: str) -> list[Option]:
        """Return the options with this flag, however they spell it."""
        return [option for option in options if self.name(option.flag) == self.name(word)]

    def find(self, options: Iterable[Option], word: str) -> Option | None:
        """Return the last option with this flag, which is the one that llama-server obeys."""
        found = self.every(options, word)
        return found[-1] if found else None


def words_of(options: Iterable[Option]) -> list[str]:
    return [word for flag, values in options for word in (flag, *values) if flag or word]


def flag_axes(words: Sequence[str]) -> list[Axis]:
    """Read what follows --vary: each flag with its values, or quoted sets of flags."""
    if words and not is_flag(words[0]):
        raise DealerError(f"--vary starts with a flag, as in `--vary --threads {words[0]}`")
    axes: list[Axis] = []
    follows_a_set = False
    # The flags are taken as written: respelling a quoted set would change its values too.
    for flag, (_, values) in zip(filter(is_flag, words), split_options(words), strict=True):
        if flag == "--vary" and not values:
            follows_a_set = False
        elif len(flag.split()) > 1:
            if values not in ((), (UNSET,)):
                raise DealerError(f"{values[0]} follows no flag; put it inside the quotes")
            earlier = axes.pop().choices if follows_a_set else ()
            choices = (*earlier, _set_choice(flag), *(Choice(UNSET, "") for _ in values))
            axes.append(_sets_axis(choices))
            follows_a_set = True
        elif "=" in flag:
            raise DealerError(f"write {flag.replace('=', ' ', 1)}, with a space for the =")
        else:
            axes.append(_axis(flag, (flag_choice(flag, value) for value in values or (SET, UNSET))))
            follows_a_set = False
    return axes


def flag_choice(flag: str, value: str) -> Choice:
    if value == UNSET:
        return Choice(value, f"{flag} unset", removed=(flag,))
    option = Option(flag, () if value == SET else (value,))
    return Choice(value, " ".join(words_of([option])), (option,))


def env_axis(name: str, values: Sequence[str]) -> Axis:
    if not (values and re.fullmatch(r"[A-Za-z_]\w*", name)):
        raise DealerError("--env takes a name and its values, as in `--env GGML_CUDA_P2P 1 unset`")

    def choice(value: str) -> Choice:
        if value == UNSET:
            return Choice(value, f"{name} unset", env={name: None})
        return Choice(value, f"{name}={value}", env={name: value})

    return _axis(name, map(choice, values))


def group_axis(catalog: Catalog, groups: Sequence[str]) -> Axis:
    for group in groups:
        if group not in catalog.config.groups:
            raise DealerError(f"unknown group {group}; {suggest(group, catalog.config.groups)}")
    return _axis(GROUP, (Choice(group, group, group=group) for group in groups))


def order_axis(catalog: Catalog, model: Model, groups: Sequence[str]) -> Axis:
    """Return every order of the cards of the given group, or else of the model's own."""
    if len(groups) > 1:
        raise DealerError("--orders takes the cards of one group; name only one")
    if group := next(iter([*groups, *named_groups(model)]), None):
        cards = catalog.config.groups[group].cards
    else:
        cards = model.deployments[0].command_line().items(flags.DEVICE)
    if not 2 <= len(cards) <= _MOST_ORDERED_CARDS:
        raise DealerError(f"--orders needs a group or --device of 2 to {_MOST_ORDERED_CARDS} cards")
    orders = map(",".join, itertools.permutations(cards))
    return _axis("--device", (flag_choice("--device", order) for order in orders))


def named_groups(model: Model) -> list[str]:
    return [choice.group for choice in model.settings.groups or ()]


def check_axes(model: Model, axes: Sequence[Axis]) -> Spellings:
    """Refuse flags that the model's binary does not take, or that clash. Blocks."""
    deployment = model.deployments[0]
    if help := deployment.help:
        line = deployment.command_line()
        for choice in (choice for axis in axes for choice in axis.choices):
            misspelt = (Option(flag, ()) for flag in choice.removed if not help.knows(flag))
            for option in (*choice.options, *misspelt):
                if mistake := _mistake(option, help, line):
                    raise DealerError(model.secrets.mask(mistake))
    spellings = Spellings((flag.spellings for flag in flags.KNOWN), help)
    _refuse_clashes(axes, spellings)
    return spellings


def _mistake(option: Option, help: Help, line: CommandLine) -> str | None:
    entry = help.entries.get(option.flag)
    if entry and not entry.value_count and option.values:
        return f"{option.flag} takes no value; write `set`, `unset` or nothing after it"
    mistakes = help.mistakes(words_of([option]), line.program)
    # A fork may take a flag that its --help does not list.
    return next((str(mistake) for mistake in mistakes if entry or refuses(line, mistake)), None)


def _refuse_clashes(axes: Sequence[Axis], spellings: Spellings) -> None:
    owned = {spellings.name(flag.spellings[0]) for flag in flags.OWNED}
    seen: set[str] = set()
    for axis in axes:
        names = {spellings.name(word) for c in axis.choices for word in (*c.flags, *c.env)}
        if names & owned:
            raise DealerError(f"the proxy sets {min(names & owned)} itself; leave it out")
        if names & seen:
            raise DealerError(f"{min(names & seen)} is varied twice; list its values together")
        seen |= names


def _axis(name: str, choices: Iterable[Choice]) -> Axis:
    """Return an axis in which a repeated value counts once."""
    return Axis(name, tuple({choice.value: choice for choice in choices}.values()))


def _set_choice(text: str) -> Choice:
    try:
        return Choice(text, text, tuple(split_options(shlex.split(text))))
    except ValueError:
        raise DealerError(f"a quote is left open in {text}") from None


def _sets_axis(choices: Sequence[Choice]) -> Axis:
    """Return an axis of sets of flags, where each set is tried without the flags of the others."""
    every = tuple(dict.fromkeys(option.flag for choice in choices for option in choice.options))
    name = " ".join(every)
    return _axis(
        name, (Choice(c.value, c.label or f"{name} unset", c.options, every) for c in choices)
    )
