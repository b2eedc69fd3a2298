"""Reads what the user wants varied, and checks it against the model before anything loads."""

import itertools
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from proxy.catalog.models import Catalog, Model
from proxy.config.load import suggest
from proxy.errors import DealerError
from proxy.llama import flags
from proxy.llama.binary import ask
from proxy.llama.flags import Flag
from proxy.tools.doctor.usage import check_flags, parse_help

SET, UNSET = "set", "unset"  # as values: with the switch, and without the flag or variable
GROUP = "group"  # the name of the axis of groups
_FLAG = re.compile(r"--?[A-Za-z]")
_MOST_ORDERED_CARDS = 6

Option = tuple[str, ...]  # a flag with its values


@dataclass(frozen=True)
class Choice:
    """One value of an axis, as the changes that it makes to the model."""

    value: str  # as the user wrote it
    label: str
    options: tuple[Option, ...] = ()
    removed: tuple[str, ...] = ()  # flags
    env: Mapping[str, str | None] = field(default_factory=dict)  # None removes a variable
    group: str | None = None


@dataclass(frozen=True)
class Axis:
    """One thing to vary: a flag, a set of flags, a variable or the group."""

    name: str
    choices: tuple[Choice, ...]


class Spellings:
    """Knows which words are one flag, such as -t and --threads."""

    def __init__(self, from_help: Iterable[Sequence[str]] = ()) -> None:
        own = (f.spellings for f in (*vars(flags).values(), *flags.OWNED) if isinstance(f, Flag))
        self._names: dict[str, str] = {}
        for words in (*own, *from_help):
            name = next((self._names[w] for w in words if w in self._names), max(words, key=len))
            self._names |= dict.fromkeys(words, name)

    def name(self, word: str) -> str:
        """Return the same name for every spelling of a flag."""
        return self._names.get(flags.spelling(word), flags.spelling(word))

    def find(self, options: Iterable[Option], word: str) -> Option | None:
        """Return the last option with this flag, which is the one that llama-server obeys."""
        found = [option for option in options if self.name(option[0]) == self.name(word)]
        return found[-1] if found else None


def split_options(words: Iterable[str]) -> list[Option]:
    """Group the words of a command into flags with their values."""
    options: list[Option] = []
    for word in words:
        if _FLAG.match(word) or not options:
            options.append((word,))
        else:
            options[-1] += (word,)
    return options


def flag_axes(words: Sequence[str]) -> list[Axis]:
    """Read what follows --vary: each flag with its values, or quoted sets of flags."""
    axes: list[Axis] = []
    follows_a_set = False
    for flag, *values in split_options(words):
        if not _FLAG.match(flag):
            raise DealerError(f"--vary starts with a flag, as in `--vary --threads {flag}`")
        if flag == "--vary" and not values:
            follows_a_set = False
        elif len(flag.split()) > 1:
            if values not in ([], [UNSET]):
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
    option = (flag,) if value == SET else (flag, value)
    return Choice(value, " ".join(option), (option,))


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
    """Refuse flags that the model's binary does not know, or that clash. Blocks."""
    line = model.deployments[0].command_line()
    program = line.launcher[-1]
    # A wrapper script that ignores --help would load its model on cards that nobody holds.
    text = ask(line.launcher, "--help", line.env) if flags.is_llama_server(program) else None
    known = parse_help(text or "")
    for choice in (choice for axis in axes for choice in axis.choices) if known else ():
        for option in (*choice.options, *((flag,) for flag in choice.removed if flag not in known)):
            for finding in check_flags(option, known, program):
                is_switch = option[0] in known and not known[option[0]].values
                fix = f"{option[0]} takes no value; write `set`, `unset` or nothing after it"
                message = fix if is_switch and option[1:] else f"{finding.problem}; {finding.fix}"
                raise DealerError(model.secrets.mask(message))
    together = defaultdict(list)
    for word, entry in known.items():
        together[id(entry)].append(word)
    spellings = Spellings(together.values())
    _refuse_clashes(axes, spellings)
    return spellings


def _refuse_clashes(axes: Sequence[Axis], spellings: Spellings) -> None:
    owned = {spellings.name(flag.spellings[0]) for flag in flags.OWNED}
    seen: set[str] = set()
    for axis in axes:
        words = {w for c in axis.choices for w in (*c.removed, *c.env, *(o[0] for o in c.options))}
        names = set(map(spellings.name, words))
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
    every = tuple(dict.fromkeys(option[0] for choice in choices for option in choice.options))
    name = " ".join(every)
    return _axis(
        name, (Choice(c.value, c.label or f"{name} unset", c.options, every) for c in choices)
    )
