"""What the user wants varied. A variant takes one choice from each axis."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from proxy.errors import DealerError
from proxy.llama import flags
from proxy.llama.flags import Flag

SET, UNSET = "set", "unset"
GROUP = "group"
_FLAG = re.compile(r"--?[A-Za-z]")

Option = tuple[str, ...]  # a flag with its values


@dataclass(frozen=True)
class Choice:
    value: str  # as the user wrote it
    label: str
    options: tuple[Option, ...] = ()
    removed: tuple[str, ...] = ()
    env: Mapping[str, str | None] = field(default_factory=dict)
    group: str | None = None


@dataclass(frozen=True)
class Axis:
    name: str
    choices: tuple[Choice, ...]


class Spellings:
    """Knows that -t and --threads are one flag."""

    def __init__(self, from_help: Iterable[Sequence[str]] = ()) -> None:
        own = (f.spellings for f in (*vars(flags).values(), *flags.OWNED) if isinstance(f, Flag))
        self._names: dict[str, str] = {}
        for words in (*own, *from_help):
            name = next((self._names[w] for w in words if w in self._names), max(words, key=len))
            self._names |= dict.fromkeys(words, name)

    def name(self, word: str) -> str:
        return self._names.get(flags.spelling(word), flags.spelling(word))

    def find(self, options: Iterable[Option], word: str) -> Option | None:
        """The last repeat, which is the one that counts."""
        found = [option for option in options if self.name(option[0]) == self.name(word)]
        return found[-1] if found else None


def split_options(words: Iterable[str]) -> list[Option]:
    options: list[Option] = []
    for word in words:
        if _FLAG.match(word) or not options:
            options.append((word,))
        else:
            options[-1] += (word,)
    return options


def flag_axes(words: Sequence[str]) -> list[Axis]:
    """Reads what follows --vary: each flag with its values, or quoted sets of flags."""
    axes: list[Axis] = []
    in_sets = False
    for flag, *values in split_options(words):
        if not _FLAG.match(flag):
            raise DealerError(f"--vary starts with a flag, as in `--vary --threads {flag}`")
        if flag == "--vary" and not values:
            in_sets = False
        elif len(flag.split()) > 1:
            if values not in ([], [UNSET]):
                raise DealerError(f"{values[0]} follows no flag; put it inside the quotes")
            earlier = axes.pop().choices if in_sets else ()
            choices = (*earlier, _bundle(flag), *(Choice(UNSET, "") for _ in values))
            axes.append(_exclusive(choices))
            in_sets = True
        elif "=" in flag:
            raise DealerError(f"write {flag.replace('=', ' ', 1)}, with a space for the =")
        else:
            axes.append(_axis(flag, (_choice(flag, value) for value in values or (SET, UNSET))))
            in_sets = False
    return axes


def env_axis(name: str, values: Sequence[str]) -> Axis:
    if not (values and re.fullmatch(r"[A-Za-z_]\w*", name)):
        raise DealerError("--env takes a name and its values, as in `--env GGML_CUDA_P2P 1 unset`")
    return _axis(
        name,
        (
            Choice(v, f"{name} unset", env={name: None})
            if v == UNSET
            else Choice(v, f"{name}={v}", env={name: v})
            for v in values
        ),
    )


def group_axis(groups: Iterable[str]) -> Axis:
    return _axis(GROUP, (Choice(group, group, group=group) for group in groups))


def value_axis(flag: str, values: Iterable[str]) -> Axis:
    return _axis(flag, (_choice(flag, value) for value in values))


def refuse_clashes(axes: Sequence[Axis], spellings: Spellings) -> None:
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
    return Axis(name, tuple({choice.value: choice for choice in choices}.values()))


def _choice(flag: str, value: str) -> Choice:
    if value == UNSET:
        return Choice(value, f"{flag} unset", removed=(flag,))
    option = (flag,) if value == SET else (flag, value)
    return Choice(value, " ".join(option), (option,))


def _bundle(text: str) -> Choice:
    try:
        return Choice(text, text, tuple(split_options(shlex.split(text))))
    except ValueError:
        raise DealerError(f"a quote is left open in {text}") from None


def _exclusive(choices: Sequence[Choice]) -> Axis:
    """Each set is tried without the flags of the others."""
    every = tuple(dict.fromkeys(option[0] for choice in choices for option in choice.options))
    name = " ".join(every)
    return _axis(
        name, (Choice(c.value, c.label or f"{name} unset", c.options, every) for c in choices)
    )
