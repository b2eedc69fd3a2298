"""Finds other programs that hold VRAM on the configured cards."""

import re
from collections.abc import Iterator
from pathlib import Path

from proxy.gpu.sysfs import children, text
from proxy.process.guardian import MARK_VARIABLE
from proxy.tools.doctor.box import Box
from proxy.tools.doctor.findings import Check, Finding, Severity, size

_WORTH_NAMING = 256 << 20
_DRIVERS_OWN = 1 << 30  # page tables, firmware and a console belong to no process


def check_holders(box: Box) -> Iterator[Finding]:
    for name in box.claimed:
        if name in box.hardware:
            yield from (finding.about(name) for finding in _check_card(box, name))


def _check_card(box: Box, name: str) -> Iterator[Finding]:
    proc = box.host.proc
    unexplained = box.readings[name].vram_used or 0
    for pid, amount in box.hardware[name].holders().items():
        process = proc / str(pid)
        # The driver counts in the host's ids, which mean nothing inside a container.
        if program := text(process / "comm"):
            unexplained -= amount
            if amount >= _WORTH_NAMING and not _is_ours(process):
                yield Finding(
                    Severity.WARNING,
                    Check.OTHER_PROGRAM,
                    f"{program} (process {pid}) holds {size(amount)} of VRAM, "
                    "which the proxy takes to be free",
                    "stop it, keep it off this card, or run it as a model with `engine: other`",
                )
    if unexplained >= _DRIVERS_OWN:
        may_be_ours = any(map(_is_ours, children(proc, "[0-9]*")))
        yield Finding(
            Severity.NOTE if may_be_ours else Severity.WARNING,
            Check.OTHER_PROGRAM,
            f"{size(unexplained)} of VRAM is held by processes that cannot be seen from here"
            + (", possibly the proxy's own" if may_be_ours else ""),
            "run doctor as root on the host to name them, or look with amd-smi or nvidia-smi",
        )


def _is_ours(process: Path) -> bool:
    if environment := text(process / "environ"):
        return f"\0{MARK_VARIABLE}=" in f"\0{environment}"
    # Another user's environment is closed, as when the proxy is a service. Its ancestry is not.
    for _ in range(4):
        if not (parent := re.search(r"^PPid:\s*(\d+)", text(process / "status"), re.MULTILINE)):
            break
        process = process.with_name(parent[1])
        if re.search(r"llama-dealer\0(serve|sweep)\b", text(process / "cmdline")):
            return True
    return False
