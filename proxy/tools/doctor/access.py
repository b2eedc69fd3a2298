"""Checks that this user can open the cards, that their names are clear, and who else holds them."""

import grp
import os
from collections.abc import Iterator
from itertools import pairwise, product
from pathlib import Path

from proxy.gpu.sysfs import AMD, NVIDIA, children, text
from proxy.llama.devices import ALL_CARDS
from proxy.process import procfs
from proxy.process.guardian import MARK_VARIABLE
from proxy.text import size
from proxy.tools.doctor.findings import Check, Finding, Severity
from proxy.tools.doctor.machine import Machine, family, local_cards

_WORTH_NAMING = 256 << 20
_DRIVERS_OWN = 1 << 30  # page tables, firmware and a console belong to no process
_ANCESTORS = 4  # a backend may be started through a few wrappers


def check_permissions(machine: Machine) -> Iterator[Finding]:
    """Check the device files of llama-server's cards. A container opens its own."""
    cards = {card for d in machine.deployments if d.is_llama for card in local_cards(d)}
    families = set(map(family, cards))
    dev = machine.host.dev
    needed = [dev / "kfd"] if "ROCm" in families else []
    optional = []
    for address, vendor in machine.vendors.items():
        if vendor == AMD and families & {"ROCm", "Vulkan", ALL_CARDS}:
            nodes = [
                dev / "dri" / n.name for n in children(machine.host.pci(address), "drm/renderD*")
            ]
            optional += [*nodes, dev / "kfd"] if ALL_CARDS in families else nodes
        elif vendor == NVIDIA and families & {"CUDA", "Vulkan", ALL_CARDS}:
            optional += children(dev, "nvidia[0-9]*") + children(dev, "nvidiactl")
    # A device file may be withheld on purpose. That matters only if a card in use is missing.
    lost = [card for card in cards if card not in machine.listed and card not in machine.hardware]
    for path in dict.fromkeys([*needed, *optional]):
        if not os.access(path, os.F_OK):
            if path in needed or (lost and ALL_CARDS not in lost):
                problem = "the device file does not exist"
                fix = "load the amdgpu driver; give a container --device /dev/kfd --device /dev/dri"
                yield Finding(Severity.ERROR, Check.PERMISSIONS, problem, fix).about(str(path))
        elif not os.access(path, os.R_OK | os.W_OK):
            yield _denied(path, Severity.ERROR if lost or path in needed else Severity.WARNING)


def _denied(path: Path, severity: Severity) -> Finding:
    id_ = path.stat().st_gid
    group = next((entry.gr_name for entry in grp.getgrall() if entry.gr_gid == id_), id_)
    fix = f"run `sudo usermod -aG {group} $USER` and log in again; in Docker, --group-add {id_}"
    if id_ == 0:
        fix = "give it to the render group, with mode 0660, in a udev rule; then join that group"
    problem = "this user may not open the device file; cards that are hidden renumber the others"
    return Finding(severity, Check.PERMISSIONS, problem, fix).about(str(path))


def check_names(machine: Machine) -> Iterator[Finding]:
    """Find a card that is ROCm0 to one model and Vulkan0 to another, and so gets two owners."""
    users: dict[str, set[frozenset[str]]] = {card: set() for card in machine.claimed}
    for deployment in machine.deployments:
        for card in local_cards(deployment):
            users[card].add(frozenset(deployment.cards))
    natives = [card for card in machine.claimed if family(card) in ("ROCm", "CUDA", "SYCL")]
    for native, vulkan in product(natives, (c for c in machine.claimed if family(c) == "Vulkan")):
        if all(a & b for a, b in product(users[native], users[vulkan])):
            continue  # they never run at once anyway
        certain = native in machine.hardware and vulkan in machine.hardware
        if certain and machine.hardware[native].address != machine.hardware[vulkan].address:
            continue
        # Where both are listed, the catalog has told them apart by their makers.
        told = {native, vulkan} <= machine.listed.keys() or vulkan in machine.in_same_cards
        if certain or not (told or machine.is_software(vulkan)):
            yield Finding(
                Severity.ERROR if certain else Severity.WARNING,
                Check.TWO_NAMES,
                f"these {'are' if certain else 'may be'} the same hardware under two families of "
                "names; the proxy takes them as different cards, and may load two models on one",
                "use one family, or say which is which: `same_cards: {Vulkan0: ROCm0}`; "
                "a Vulkan card that has no other name maps to itself",
            ).about(native, vulkan)


def check_telemetry(machine: Machine) -> Iterator[Finding]:
    """Find the cards whose names could not be matched to sensors."""
    fixes = {
        "CUDA": "set CUDA_DEVICE_ORDER=PCI_BUS_ID for the proxy, and check the groups against the "
        "new order; or list the cards' UUIDs in CUDA_VISIBLE_DEVICES",
        "ROCm": "list the cards' UUIDs, which rocminfo prints, in ROCR_VISIBLE_DEVICES",
    }
    for card in machine.unmatched:
        if machine.vendors and card in machine.listed and not machine.is_software(card):
            yield Finding(
                Severity.NOTE,
                Check.TELEMETRY,
                "the name cannot be matched to a card for certain, so it has no readings or energy",
                fixes.get(family(card), "a ROCm or CUDA build's names can be matched"),
            ).about(card)


def check_holders(machine: Machine) -> Iterator[Finding]:
    """Find other programs that hold VRAM on the claimed cards."""
    for card in machine.claimed:
        if card in machine.hardware:
            yield from (finding.about(card) for finding in _check_holders_of(machine, card))


def _check_holders_of(machine: Machine, card: str) -> Iterator[Finding]:
    proc = machine.host.proc
    unexplained = machine.readings[card].vram_used or 0
    for pid, amount in machine.hardware[card].holders().items():
        # The driver gives the host's process ids, which name no process inside a container.
        if program := text(proc / str(pid) / "comm"):
            unexplained -= amount
            if amount >= _WORTH_NAMING and not _is_backend(pid, proc):
                yield Finding(
                    Severity.WARNING,
                    Check.OTHER_PROGRAM,
                    f"{program} (process {pid}) holds {size(amount)} of VRAM, which the proxy "
                    "allows for only with `groups: auto` or `vram: auto`",
                    "stop it, keep it off this card, or run it as a model with `engine: other`",
                )
    if unexplained >= _DRIVERS_OWN:
        may_be_ours = proc.is_dir() and any(_is_backend(pid, proc) for pid in procfs.pids(proc))
        yield Finding(
            Severity.NOTE if may_be_ours else Severity.WARNING,
            Check.OTHER_PROGRAM,
            f"{size(unexplained)} of VRAM is held by processes that cannot be seen from here"
            + (", possibly the proxy's own" if may_be_ours else ""),
            "run doctor as root on the host to name them, or look with amd-smi or nvidia-smi",
        )


def _is_backend(pid: int, proc: Path) -> bool:
    """Return whether the proxy or a sweep started this process."""
    if environment := procfs.environment(pid, proc):
        return MARK_VARIABLE in environment
    # Another user's environment is closed, as when the proxy is a service. Its parents are not.
    for _ in range(_ANCESTORS):
        if (stat := procfs.stat(pid, proc)) is None:
            break
        pid = stat.parent
        for program, command in pairwise(procfs.argv(pid, proc)):
            if program.endswith("llama-dealer") and command in ("serve", "sweep"):
                return True
    return False
