"""Whether this user can open the cards, and whether their names can be trusted."""

import grp
import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from proxy.gpu.sysfs import AMD, NVIDIA, children
from proxy.llama.claims import UNKNOWN_CARDS
from proxy.tools.doctor.box import Box, family, local_cards
from proxy.tools.doctor.findings import Check, Finding, Severity


def check_permissions(box: Box) -> Iterator[Finding]:
    # A container or a remote server opens its cards itself.
    cards = {card for d in box.deployments if d.is_llama for card in local_cards(d)}
    families = set(map(family, cards))
    dev = box.host.dev
    needed = [dev / "kfd"] if "ROCm" in families else []
    optional = []
    for address, vendor in box.vendors.items():
        if vendor == AMD and families & {"ROCm", "Vulkan", UNKNOWN_CARDS}:
            nodes = [dev / "dri" / n.name for n in children(box.host.pci(address), "drm/renderD*")]
            optional += [*nodes, dev / "kfd"] if UNKNOWN_CARDS in families else nodes
        elif vendor == NVIDIA and families & {"CUDA", "Vulkan", UNKNOWN_CARDS}:
            optional += children(dev, "nvidia[0-9]*") + children(dev, "nvidiactl")
    # A card may be withheld on purpose. That only matters when one of those in use is not found.
    lost = [card for card in cards if card not in box.listed and card not in box.hardware]
    for path in dict.fromkeys([*needed, *optional]):
        if not os.access(path, os.F_OK):
            if path in needed or (lost and UNKNOWN_CARDS not in lost):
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


def check_names(box: Box) -> Iterator[Finding]:
    """One card as ROCm0 to one model and Vulkan0 to another gets two owners."""
    users: dict[str, set[frozenset[str]]] = {card: set() for card in box.claimed}
    for deployment in box.deployments:
        for card in local_cards(deployment):
            users[card].add(frozenset(deployment.cards))
    natives = [card for card in box.claimed if family(card) in ("ROCm", "CUDA", "SYCL")]
    for native, vulkan in product(natives, (c for c in box.claimed if family(c) == "Vulkan")):
        if all(a & b for a, b in product(users[native], users[vulkan])):
            continue  # they never run at once anyway
        certain = native in box.hardware and vulkan in box.hardware
        if certain and box.hardware[native].address != box.hardware[vulkan].address:
            continue
        # Where both are listed, the catalog has told them apart by their makers.
        told = {native, vulkan} <= box.listed.keys() or vulkan in box.settled
        if certain or not (told or box.is_software(vulkan)):
            yield Finding(
                Severity.ERROR if certain else Severity.WARNING,
                Check.TWO_NAMES,
                f"these {'are' if certain else 'may be'} the same hardware under two families of "
                "names; the proxy takes them as different cards, and may load two models on one",
                "use one family, or say which is which: `same_cards: {Vulkan0: ROCm0}`; "
                "a Vulkan card that has no other name maps to itself",
            ).about(native, vulkan)


def check_telemetry(box: Box) -> Iterator[Finding]:
    fixes = {
        "CUDA": "set CUDA_DEVICE_ORDER=PCI_BUS_ID for the proxy, and check the groups against the "
        "new order; or list the cards' UUIDs in CUDA_VISIBLE_DEVICES",
        "ROCm": "list the cards' UUIDs, which rocminfo prints, in ROCR_VISIBLE_DEVICES",
    }
    for card in box.unmatched:
        if box.vendors and card in box.listed and not box.is_software(card):
            yield Finding(
                Severity.NOTE,
                Check.TELEMETRY,
                "the name cannot be matched to a card for certain, so it has no readings or energy",
                fixes.get(family(card), "a ROCm or CUDA build's names can be matched"),
            ).about(card)
