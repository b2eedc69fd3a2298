"""Runs every check, and shows the result to a person or a program."""

import textwrap
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from rich.console import Console
from rich.text import Text

from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.sizing import openable
from proxy.llama import flags, settings
from proxy.text import counted, some_of
from proxy.tools.doctor.access import check_holders, check_names, check_permissions, check_telemetry
from proxy.tools.doctor.commands import CommandChecker
from proxy.tools.doctor.findings import Check, Finding, Severity, merged
from proxy.tools.doctor.machine import Machine
from proxy.tools.doctor.memory import Estimate, MemoryChecker
from proxy.tools.doctor.pcie import check_bus

_MACHINE_CHECKS = (check_permissions, check_names, check_bus, check_holders, check_telemetry)
_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.NOTE: "bold cyan"}
_COLUMNS = ("weights", "cache", "compute", "extras", "total", "of")
_MOST_SUBJECTS = 8


@dataclass(frozen=True)
class Report:
    """The findings, worst first, and each deployment's memory."""

    findings: list[Finding]
    estimates: list[Estimate] = field(default_factory=list)

    def count(self, severity: Severity) -> int:
        return sum(finding.severity is severity for finding in self.findings)


async def examine(
    catalog: Catalog,
    ignored: Collection[str],
    bandwidth: float | None,
    on_model: Callable[[str], object],
) -> Report:
    """Run every check. `on_model` is told each model's name as its checks begin."""
    machine = Machine(catalog)
    found = [finding for check in _MACHINE_CHECKS for finding in check(machine)]
    found += [
        Finding(Severity.NOTE, Check.FOLDER, note, "it is not served until that changes")
        for note in catalog.notes
    ]
    commands = CommandChecker(catalog)
    memory = MemoryChecker(catalog, await openable(catalog.cards), bandwidth)
    for model in catalog.models.values():
        on_model(model.name)
        mask = model.secrets.mask
        for deployment in model.all_deployments:
            several = len(model.all_deployments) > 1
            subject = f"{model.name} on {deployment.group}" if several else model.name
            for finding in await _check_deployment(model, deployment, commands, memory):
                masked = replace(finding, problem=mask(finding.problem), fix=mask(finding.fix))
                found.append(masked.about(subject))
    return Report(merged(f for f in found if f.check not in ignored), memory.estimates)


async def _check_deployment(
    model: Model, deployment: Deployment, commands: CommandChecker, memory: MemoryChecker
) -> list[Finding]:
    if deployment.is_auto:
        fit, *_ = await memory.sizer(deployment).fits()
        deployment = fit.deployment(deployment)
    findings = list(commands.check(model, deployment))
    can_load = not any(finding.severity is Severity.ERROR for finding in findings)
    if can_load and deployment.is_llama and not settings.runs_on_cpu(deployment.command_line()):
        findings += await memory.check(model, deployment, commands.weights(deployment, flags.MODEL))
    return findings


def as_json(report: Report) -> dict[str, Any]:
    return {
        "version": 1,
        "findings": [asdict(finding) for finding in report.findings],
        "estimates": list(map(_estimate_as_json, report.estimates)),
    }


def _estimate_as_json(estimate: Estimate) -> dict[str, Any]:
    speed = estimate.max_tokens_per_second
    return {
        "model": estimate.model,
        "group": estimate.group,
        "context": estimate.context,
        "context_shrinks": estimate.context_shrinks,
        "max_tokens_per_second": speed and round(speed, 1),
        "cards": {
            card: {f"{part}_bytes": amount for part, amount in asdict(need).items()}
            | {"card_bytes": estimate.sizes.get(card)}
            for card, need in estimate.needs.items()
        },
    }


def show(report: Report) -> None:
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if estimates := [estimate for estimate in report.estimates if estimate.needs]:
        console.print(*_table(estimates), "", sep="\n")
    for finding in report.findings:
        subjects = some_of(finding.subjects, _MOST_SUBJECTS)
        heading = (finding.severity, _STYLES[finding.severity]), f" [{finding.check}]"
        console.print(Text.assemble(*heading, (subjects and f" {subjects}", "bold")))
        for paragraph in (*finding.problem.splitlines(), f"fix: {finding.fix}"):
            # Flags and paths stay whole, to be copied.
            width = max(console.width - 2, 20)
            lines = textwrap.wrap(paragraph, width, break_long_words=False, break_on_hyphens=False)
            console.out(textwrap.indent("\n".join(lines), "  "))
        console.line()
    counts = [counted(report.count(s), s) for s in Severity if report.count(s)]
    console.print(", ".join(counts) or "No problems found.")


def _table(estimates: list[Estimate]) -> Iterator[Text | str]:
    """Give names a line of their own, so that no column has to be broken at 80 characters."""
    width = 2 + max(len(card) for estimate in estimates for card in estimate.needs)
    yield "GiB".ljust(width) + "".join(heading.rjust(9) for heading in _COLUMNS)
    for estimate in estimates:
        details = f"context {estimate.context}{'+' if estimate.context_shrinks else ''}"
        if estimate.max_tokens_per_second:
            details += f", at most {estimate.max_tokens_per_second:.0f} tok/s"
        # The rows show the cards, which is all that an unnamed group's name says.
        is_named = not any(card in estimate.group for card in estimate.needs)
        name = f"{estimate.model} on {estimate.group}" if is_named else estimate.model
        yield Text.assemble((name, "bold"), f": {details}")
        for card, need in estimate.needs.items():
            amounts = (*asdict(need).values(), need.total, estimate.sizes.get(card))
            cells = ("?" if amount is None else f"{amount / 2**30:.2f}" for amount in amounts)
            yield f"  {card}".ljust(width) + "".join(cell.rjust(9) for cell in cells)
    yield "Extras are the draft and the projector."
