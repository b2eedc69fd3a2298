"""Runs every check."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import chain

from proxy.catalog.models import Catalog
from proxy.llama.binary import Device
from proxy.tools.doctor.access import check_names, check_permissions, check_telemetry
from proxy.tools.doctor.box import Box
from proxy.tools.doctor.findings import Finding, Severity, merged
from proxy.tools.doctor.holders import check_holders
from proxy.tools.doctor.models import Footprint, ModelChecker
from proxy.tools.doctor.pcie import check_bus


@dataclass(frozen=True)
class Report:
    findings: list[Finding]
    footprints: list[Footprint] = field(default_factory=list)

    def count(self, severity: Severity) -> int:
        return sum(finding.severity is severity for finding in self.findings)


def examine(
    catalog: Catalog, ignored: Collection[str] = (), bandwidth: float | None = None
) -> Report:
    box = Box(catalog)
    sensed = {
        name: Device(name, "", reading.vram_total)
        for name, reading in box.readings.items()
        if reading.vram_total
    }
    checker = ModelChecker(sensed | dict(catalog.devices), bandwidth)
    checks = (check_permissions, check_names, check_bus, check_holders, check_telemetry)
    found = chain(*(check(box) for check in checks), *map(checker.check, catalog.models.values()))
    findings = merged(finding for finding in found if finding.check not in ignored)
    return Report(findings, checker.footprints)
