"""Holds a command's flags against what its binary's --help lists."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from proxy.llama.flags import spelling
from proxy.tools.doctor.findings import Check, Finding, Severity

# Spellings, then the values' placeholders one space on, then the description further off.
_ENTRY = re.compile(r"^(-[\w.-]+(?:, +-[\w.-]+)*)((?: \S+)*)(.*(?:\n .*)*)", re.MULTILINE)
_CHOICES = re.compile(r"\{([a-z0-9,-]+)\}|([a-z][a-z0-9-]*(?:,[a-z][a-z0-9-]*)+)")
_NEWER = "or name a build that has it"


@dataclass(frozen=True)
class Option:
    values: int
    choices: tuple[str, ...]
    description: str
    is_number: bool


def parse_help(text: str) -> dict[str, Option]:
    """Empty if the text is not laid out as llama.cpp's."""
    known: dict[str, Option] = {}
    for spellings, placeholders, description in _ENTRY.findall(text):
        listed = _CHOICES.fullmatch(placeholders.strip())
        option = Option(
            len(re.sub(r"<.*?>", "X", placeholders).split()),
            tuple((listed[1] or listed[2]).split(",")) if listed else (),
            " ".join(description.split()),
            is_number=placeholders.strip() == "N",
        )
        known |= dict.fromkeys(spellings.replace(",", " ").split(), option)
    return known if "--model" in known and "--ctx-size" in known else {}


def check_flags(
    args: Sequence[str], known: Mapping[str, Option], program: str
) -> Iterator[Finding]:
    def error(problem: str, fix: str) -> Finding:
        return Finding(Severity.ERROR, Check.FLAG, problem, fix)

    words = list(reversed(args))
    while words:
        word = words.pop()
        option = known.get(spelling(word))
        if option is None:
            yield error(f"{program} does not know {word}", _fix_unknown(word, known))
            while words and not re.match(r"--?[A-Za-z]", words[-1]):
                words.pop()  # its values
            continue
        values: list[str] = []
        while words and len(values) < option.values and spelling(words[-1]) not in known:
            values.append(words.pop())
        if "argument has been removed" in option.description:
            advice = option.description.partition("removed. ")[2].partition(" (env")[0]
            yield error(f"{program} no longer takes {word}", advice or "remove it")
        elif len(values) < option.values:
            yield error(f"{word} lacks its value", f"add one; `{program} --help` describes it")
        elif option.is_number and "," in values[0]:
            # llama-bench takes such a list. llama-server reads up to the comma, without a word.
            fix = "give one number, or in a sweep put spaces between them"
            yield error(f"{program} would read {word} {values[0]} only up to the comma", fix)
        elif option.choices and not set(values[0].split(",")) <= set(option.choices):
            fix = f"write one of {', '.join(option.choices)}, {_NEWER}"
            yield error(f"{program} does not know {word} {values[0]}", fix)


def _fix_unknown(word: str, known: Mapping[str, Option]) -> str:
    if not word.startswith("-"):
        return "it follows no flag that takes a value; remove it, or quote a value that has spaces"
    if "=" in word and spelling(word.partition("=")[0]) in known:
        return "put a space in place of the ="
    close = difflib.get_close_matches(word, known, n=1, cutoff=0.85)
    return f"remove it, {_NEWER}" + "".join(f"; or did you mean {name}?" for name in close)
