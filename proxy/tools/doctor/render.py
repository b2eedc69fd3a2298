"""Shows a report to a person or a program."""

import textwrap
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from proxy.tools.doctor.examine import Report
from proxy.tools.doctor.findings import Severity
from proxy.tools.doctor.models import Footprint

_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
_MOST_SUBJECTS = 8


def as_json(report: Report) -> dict[str, Any]:
    return {
        "version": 1,
        "findings": [asdict(finding) for finding in report.findings],
        "estimates": [
            {
                "model": footprint.model,
                "group": footprint.group,
                "context": footprint.context,
                "context_shrinks": footprint.context_shrinks,
                "max_tokens_per_second": footprint.ceiling and round(footprint.ceiling, 1),
                "cards": {
                    card: {
                        "weights_bytes": round(need.weights),
                        "cache_bytes": round(need.cache) if footprint.cache_known else None,
                        "extras_bytes": round(need.extras),
                        "card_bytes": footprint.sizes.get(card),
                    }
                    for card, need in footprint.needs.items()
                },
            }
            for footprint in report.footprints
        ],
    }


def show(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if report.footprints:
        console.print(_table(report.footprints))
        console.print("GiB, before compute buffers. Extras are the draft and the projector.\n")
    for finding in report.findings:
        subjects = ", ".join(finding.subjects[:_MOST_SUBJECTS])
        if (more := len(finding.subjects) - _MOST_SUBJECTS) > 0:
            subjects += f" and {more} more"
        heading = (finding.severity, _STYLES[finding.severity]), f" [{finding.check}]"
        console.print(
            Text.assemble(*heading, (subjects and f" {subjects}", "bold")), soft_wrap=True
        )
        for paragraph in (*finding.problem.splitlines(), f"fix: {finding.fix}"):
            # Flags and paths stay whole, to be copied.
            lines = textwrap.wrap(
                paragraph,
                max(console.width - 2, 20),
                break_long_words=False,
                break_on_hyphens=False,
            )
            console.out(textwrap.indent("\n".join(lines), "  "))
        console.line()
    counts = [(report.count(severity), severity) for severity in Severity]
    summary = ", ".join(f"{n} {severity}{'s' * (n != 1)}" for n, severity in counts if n)
    console.print(summary or "No problems found.")


def _table(footprints: list[Footprint]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in ("model", "group", "card"):
        table.add_column(heading, overflow="fold")
    for heading in ("context", "weights", "cache", "extras", "total", "of", "max tok/s"):
        table.add_column(heading, justify="right", overflow="fold")
    for footprint in footprints:
        name, group = footprint.model, footprint.group
        context = f"{footprint.context}{'+' * footprint.context_shrinks}"
        speed = f"{footprint.ceiling:.0f}" if footprint.ceiling else ""
        for card, need in footprint.needs.items():
            cache = need.cache if footprint.cache_known else None
            amounts = need.weights, cache, need.extras, need.total, footprint.sizes.get(card)
            figures = ("?" if amount is None else f"{amount / 2**30:.2f}" for amount in amounts)
            table.add_row(name, group, card, context, *figures, speed)
            name = group = context = speed = ""
    return table
