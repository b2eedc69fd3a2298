"""The flags that one binary takes, parsed from its --help, and the mistakes that they reveal."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from proxy.llama import flags
from proxy.llama.flags import Flag, Problem, is_flag, spelling

_ENTRY = re.compile(
    r"""
    ^ [ ]{0,9}                                          # some forks indent their entries
    (?P<spellings> -[\w.-]+ (?: ,[ ]+ -[\w.-]+ )* )     # -c,    --ctx-size
    (?P<placeholders> (?: [ ] \S+ )* )                  # N, after a single space
    (?P<description> .* (?: \n [ ]{10} .* )* )          # further off, and on indented lines
    """,
    re.VERBOSE | re.MULTILINE,
)
# A placeholder that lists the values: {none,layer,row} or none,draft-mtp
_CHOICES = re.compile(r"\{([a-z0-9,-]+)\}|([a-z][a-z0-9-]*(?:,[a-z][a-z0-9-]*)+)")
_VARIABLE = re.compile(r"\(env: (\w+)\)")
_OTHER_BUILD = "or name a build that has it"
# Flags that --load-mode has replaced since build 9222.
_LOAD_MODES = {
    "--mmap": "mmap",
    "--no-mmap": "none",
    "--mlock": "mmap+mlock",
    "--direct-io": "dio",
    "-dio": "dio",
}


@dataclass(frozen=True)
class HelpEntry:
    """What --help says about one flag."""

    flag: Flag
    value_count: int
    choices: tuple[str, ...]  # empty where it does not list them
    description: str
    is_number: bool


@dataclass(frozen=True)
class Mistake(Problem):
    """Arguments that do not agree with --help."""

    words: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Help:
    """The flags of one llama-server binary."""

    entries: Mapping[str, HelpEntry]  # under each spelling, negations included

    def knows(self, flag: Flag | str) -> bool:
        return self._entry(flag) is not None

    def says(self, flag: Flag, text: str) -> bool:
        """Return whether the binary has the flag, and its description holds this text."""
        entry = self._entry(flag)
        return entry is not None and text in entry.description

    def find(self, key: str) -> HelpEntry | None:
        """Return the entry for a key of an INI file: a flag without its dashes, or a variable."""
        by_variable = (entry for entry in self.entries.values() if entry.flag.variable == key)
        return self._entry(f"--{key}") or self._entry(f"-{key}") or next(by_variable, None)

    def mistakes(self, args: Sequence[str], program: str) -> Iterator[Mistake]:
        """Yield what is wrong with these arguments. The messages call the binary `program`."""
        words = list(reversed(args))
        while words:
            word = words.pop()
            if (entry := self._entry(word)) is None:
                yield Mistake(f"{program} does not know {word}", self._fix_unknown(word), (word,))
                while words and not is_flag(words[-1]):
                    words.pop()  # its values
                continue
            values: list[str] = []
            while words and len(values) < entry.value_count and not self.knows(words[-1]):
                values.append(words.pop())
            if problem := _misuse(entry, word, values, program):
                yield Mistake(problem.cause, problem.fix, (word, *values))

    def _entry(self, flag: Flag | str) -> HelpEntry | None:
        spellings = flag.spellings if isinstance(flag, Flag) else (spelling(flag),)
        return next((self.entries[word] for word in spellings if word in self.entries), None)

    def _fix_unknown(self, word: str) -> str:
        if not word.startswith("-"):
            return "it follows no flag that takes a value; remove it, or quote a value with spaces"
        if "=" in word and self.knows(word.partition("=")[0]):
            return "put a space in place of the ="
        if word in _LOAD_MODES and self.knows(flags.LOAD_MODE):
            return f"write --load-mode {_LOAD_MODES[word]}"
        close = difflib.get_close_matches(word, self.entries, n=1, cutoff=0.85)
        return f"did you mean {close[0]}?" if close else f"remove it, {_OTHER_BUILD}"


def parse_help(text: str) -> Help | None:
    """Return the flags in the output of --help, or None if it is not a llama-server's."""
    entries: dict[str, HelpEntry] = {}
    for match in _ENTRY.finditer(text):
        spellings = match["spellings"].replace(",", " ").split()
        placeholders, description = match["placeholders"].strip(), match["description"]
        value_count = len(re.sub(r"<.*?>", "X", placeholders).split())
        listed = _CHOICES.fullmatch(placeholders)
        variable = _VARIABLE.search(description)
        on, off = _split_negations(spellings)
        entry = HelpEntry(
            Flag(on, variable[1] if variable else None, value_count > 0, off),
            value_count,
            tuple((listed[1] or listed[2]).split(",")) if listed else (),
            " ".join(description.split()),
            is_number=placeholders == "N",
        )
        entries |= dict.fromkeys(spellings, entry)
    found = Help(entries)
    return found if all(map(found.knows, (flags.MODEL, flags.CONTEXT))) else None


def _split_negations(spellings: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Separate `-kvo, --kv-offload, -nkvo, --no-kv-offload` into on and off, long forms first."""
    negative = [i for i, word in enumerate(spellings) if word.startswith("--no-")]
    positive = [i for i, word in enumerate(spellings) if re.match(r"--(?!no-)", word)]
    cut = positive[-1] + 1 if negative and positive and positive[-1] < negative[0] else None

    def long_first(words: list[str]) -> tuple[str, ...]:
        return tuple(sorted(words, key=lambda word: not word.startswith("--")))

    return long_first(spellings[:cut]), long_first(spellings[cut:] if cut else [])


def _misuse(entry: HelpEntry, word: str, values: list[str], program: str) -> Problem | None:
    if "argument has been removed" in entry.description:
        advice = entry.description.partition("removed. ")[2].partition(" (env")[0]
        return Problem(f"{program} no longer takes {word}", advice or "remove it")
    if len(values) < entry.value_count:
        return Problem(f"{word} lacks its value", f"add one; `{program} --help` describes it")
    if entry.is_number and "," in values[0]:
        # llama-bench takes such a list. llama-server silently reads up to the comma.
        fix = "give one number, or in a sweep put spaces between them"
        return Problem(f"{program} would read {word} {values[0]} only up to the comma", fix)
    if entry.choices and not set(values[0].split(",")) <= set(entry.choices):
        fix = f"write one of {', '.join(entry.choices)}, {_OTHER_BUILD}"
        return Problem(f"{program} does not know {word} {values[0]}", fix)
    return None
