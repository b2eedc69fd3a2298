"""Prints rows of JSON as tables. Unlike in rich's Table, a name is never folded to make room."""

import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from proxy.cli.terminal import printable

Row = dict[str, Any]

_NARROWEST_PROSE = 24
_STATE_STYLES = {
    **dict.fromkeys(["loaded", "output"], "green"),
    **dict.fromkeys(["loading", "load", "restore", "prefill"], "cyan"),
    **dict.fromkeys(["waiting", "unloading", "cards", "slot"], "yellow"),
    "failed": "red",
    "unloaded": "dim",
}


class Column(NamedTuple):
    """One column. A `number` is aligned right, a `state` coloured, and `prose` comes last."""

    title: str
    cell: Callable[[Row], str]
    kind: Literal["text", "number", "state", "prose"] = "text"


def field(title: str, key: str) -> Column:
    """Return a column that shows one key of each row as it is."""
    return Column(title, lambda row: str(row[key] or ""))


def number(title: str, key: str, pattern: str = "{:,.0f}") -> Column:
    """Return a column that formats one key of each row, and stays empty where that is null."""
    return Column(title, lambda row: "" if row[key] is None else pattern.format(row[key]), "number")


class Report:
    """Paragraphs and tables, which are printed with an empty line between them."""

    def __init__(self) -> None:
        self._console = Console()
        # In a pipe, each row stays one line.
        self._width = self._console.width if self._console.is_terminal else sys.maxsize
        self._parts: list[Text] = []

    def add_text(self, text: str, style: str = "") -> None:
        self._parts.append(Text(printable(text), style))

    def add_table(self, columns: Sequence[Column], rows: Sequence[Row]) -> None:
        """Add a table without its empty columns, or nothing if there is no row."""
        if not rows:
            return
        lines = [Text(style="bold"), *(Text() for _ in rows)]
        for title, cell, kind in columns:
            texts = [title, *(printable(cell(row)) for row in rows)]
            if not any(texts[1:]):
                continue
            if kind == "prose":
                self._add_prose(lines, texts)
                continue
            room = max(map(cell_len, texts))
            for line, text in zip(lines, texts, strict=True):
                padding = " " * (room - cell_len(text))
                padded = padding + text if kind == "number" else text + padding
                line.append(f"{padded}  ", _STATE_STYLES.get(text) if kind == "state" else None)
        for line in lines:
            line.rstrip()
        self._parts.append(Text("\n").join(lines))

    def print(self) -> None:
        self._console.print(Text("\n\n").join(self._parts), soft_wrap=True)

    def _add_prose(self, lines: list[Text], texts: list[str]) -> None:
        """Add the last column, wrapped. On a narrow terminal it goes below each row, untitled."""
        start = lines[0].cell_len
        is_below = self._width - start < _NARROWEST_PROSE
        indent = "\n" + " " * (2 if is_below else start)
        for line, text in list(zip(lines, texts, strict=True))[is_below:]:
            pieces = textwrap.wrap(text, max(1, self._width - len(indent)), break_on_hyphens=False)
            if is_below:
                line.rstrip()
            line.append(indent.join([""] * is_below + pieces), "dim" if is_below else None)
