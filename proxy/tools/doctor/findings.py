"""What a check reports."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum


class Severity(StrEnum):
    """How much a finding matters, worst first."""

    ERROR = "error"  # a model will not load, or may answer wrongly
    WARNING = "warning"  # it costs speed, or may fail
    NOTE = "note"  # it may well be what the user meant


class Check(StrEnum):
    """The kinds of problem. docs/doctor.md describes each."""

    CONFIG = "config"
    MISSING_FILE = "missing-file"
    DAMAGED_FILE = "damaged-file"
    FOLDER = "folder"
    BINARY = "binary"
    FLAG = "flag"
    UNLISTED_CARD = "unlisted-card"
    ARCHITECTURE = "architecture"
    TENSOR_SPLIT = "tensor-split"
    DRAFT_CARDS = "draft-cards"
    MTP = "mtp"
    KV_CACHE = "kv-cache"
    MEMORY = "memory"
    STATED_VRAM = "stated-vram"
    CPU_SPILL = "cpu-spill"
    SILENT_FIT = "silent-fit"
    MANY_CARDS = "many-cards"
    TWO_NAMES = "two-names"
    WIDE_CLAIM = "wide-claim"
    PERMISSIONS = "permissions"
    PCIE_LINK = "pcie-link"
    PEER_TO_PEER = "peer-to-peer"
    HIGH_BAR = "high-bar"
    SMALL_BAR = "small-bar"
    IOMMU = "iommu"
    OTHER_PROGRAM = "other-program"
    TELEMETRY = "telemetry"


@dataclass(frozen=True)
class Finding:
    """One problem, and what to do about it."""

    severity: Severity
    check: Check
    problem: str
    fix: str
    subjects: tuple[str, ...] = ()  # the models or cards that it concerns

    def about(self, *subjects: str) -> "Finding":
        return replace(self, subjects=subjects)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings, worst first. One that several models or cards share is given once."""
    subjects: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        subjects.setdefault(finding.about(), {}).update(dict.fromkeys(finding.subjects))
    distinct = (finding.about(*names) for finding, names in subjects.items())
    return sorted(distinct, key=lambda finding: list(Severity).index(finding.severity))
