"""The results as CSV."""

import csv
import re
from collections.abc import Sequence
from dataclasses import astuple, fields
from pathlib import Path

from proxy.tools.sweep.axes import Axis
from proxy.tools.sweep.figures import Figures, Row

FORMAT = 1
# A spreadsheet would run these as formulas, or read 11,12, 3/2 and 12e34567 as numbers or dates.
_MISREAD = re.compile(r"""\s*[-=+@"']|[\d\s.,/:eE%+-]+$""")
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,6})(\.\d+)?")


def write_csv(path: Path, axes: Sequence[Axis], rows: Sequence[Row]) -> None:
    names = [field.name for field in fields(Figures)]
    header = ["rank", "variant", "baseline", *(_title(axis) for axis in axes), "status"]
    header += ["within_noise", *names, "cards", "log", "command", "format"]
    # The byte-order mark tells Excel that this is UTF-8.
    with path.open("w", newline="", encoding="utf-8-sig", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(map(_cell, header))
        for row in rows:
            variant, is_valid = row.result.variant, not row.result.variant.problem
            cells = [
                *(row.rank, variant.label, variant.is_baseline, *variant.values, row.status),
                row.is_tied if row.rank else None,
                *(astuple(row.figures) if row.figures else [None] * len(names)),
                " ".join(variant.deployment.cards) if is_valid else None,
                f"logs/variant-{row.result.number}.log" if row.result.launches else None,
                variant.model.shown_command(variant.deployment) if is_valid else None,
                FORMAT,
            ]
            writer.writerow(map(_cell, cells))


def _title(axis: Axis) -> str:
    return " ".join(word.lstrip("-") for word in axis.name.split())


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return round(value, 4)
    if isinstance(value, str) and _MISREAD.match(value) and not _PLAIN_NUMBER.fullmatch(value):
        return f"'{value}"
    return value
