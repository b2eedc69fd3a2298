"""Faults of the bus: slow links, and whatever stops or corrupts copies between cards."""

import re
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path

from proxy.gpu.amd import topology
from proxy.gpu.sysfs import AMD, number, text
from proxy.text import size
from proxy.tools.doctor.findings import Check, Finding, Severity
from proxy.tools.doctor.machine import Machine

_ADDRESS = re.compile(r"[0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_BUSY = 0.5  # from this load on, a link should run at its full speed
_USUAL_ADDRESS_BITS = 44


def check_bus(machine: Machine) -> Iterator[Finding]:
    """Check peer-to-peer within each tensor split, then each card's link, BARs and IOMMU."""
    splits = machine.splits()
    busy = {
        machine.hardware[name].address
        for name, r in machine.readings.items()
        if (r.busy or 0) > _BUSY
    }
    amd = [address for address in machine.labels if machine.vendors.get(address) == AMD]
    linked: set[str] = set()
    for cards, by_tensor in splits.items():
        unlinked = []
        for one, other in combinations((card for card in cards if card in machine.hardware), 2):
            a, b = machine.hardware[one], machine.hardware[other]
            answers = a.reaches(b), b.reaches(a)
            if all(answers):
                linked |= {a.address, b.address}
            elif False in answers:
                unlinked.append(f"{one} and {other}")
        if unlinked and by_tensor:
            yield _no_peers(unlinked, is_amd=bool(amd)).about(",".join(cards))

    # BARs and the IOMMU matter only to a model that runs across cards.
    severity = Severity.WARNING if splits else Severity.NOTE
    bits = min((card.address_bits for card in topology(machine.host)), default=_USUAL_ADDRESS_BITS)
    for address, label in machine.labels.items():
        device = machine.host.pci(address)
        found = list(_check_link(device, address in busy))
        if address in amd and len(amd) > 1:
            found += _check_bars(device, bits, severity, address in linked)
        if len(machine.labels) > 1 and (address in amd or address in linked):
            found += _check_iommu(device, severity, bool(linked))
        yield from (finding.about(label) for finding in found)


def _no_peers(pairs: list[str], is_amd: bool) -> Finding:
    fix = (
        "it needs Resizable BAR, BARs below 16 TiB, a kernel with CONFIG_HSA_AMD_P2P and a chipset "
        "that allows it; set iommu=pt first"
        if is_amd
        else "pair cards that `nvidia-smi topo -p2p r` shows as OK; most GeForce cards have none"
    )
    return Finding(
        Severity.WARNING,
        Check.PEER_TO_PEER,
        f"no peer-to-peer between {'; '.join(pairs)}, so a tensor split copies through the host",
        f"{fix}. `llama-dealer sweep` shows whether a layer split is faster meanwhile",
    )


def _check_link(device: Path, is_busy: bool) -> Iterator[Finding]:
    real = device.resolve()
    path = [folder for folder in (real, *real.parents) if _ADDRESS.fullmatch(folder.name)]
    # An AMD card has a switch of its own, whose inner link says nothing of the slot.
    while len(path) > 1 and number(path[1] / "vendor", 16) == AMD:
        del path[0]
    best_speed, best_width = _least(path[:1], "max_link_speed"), _least(path[:1], "max_link_width")
    width = _least(path, "current_link_width")
    # An idle link slows down to save power, so then only what its ports can do counts.
    speed = _least(path, "current_link_speed" if is_busy else "max_link_speed")
    if not (best_speed and best_width and speed and width):
        return
    if speed >= best_speed and width >= best_width:
        return
    if width < _least(path, "max_link_width") or speed < _least(path, "max_link_speed"):
        fix = "its slot can do more: reseat the card, and check risers, bifurcation and link speed"
        fix += " in the firmware"
    else:
        fix = "that is all its slot offers: give the best slots to the cards that split tensors"
    yield Finding(
        Severity.WARNING,
        Check.PCIE_LINK,
        f"the PCIe link runs at {speed:g} GT/s x{width:g}, but the card can do {best_speed:g} GT/s "
        f"x{best_width:g}; loading and copies between cards are slower",
        fix,
    )


def _least(devices: list[Path], name: str) -> float:
    """Return the least value of a link attribute, or 0. No link reads as Unknown, 0 or 255."""
    found = (re.match(r"\d+(\.\d+)?", text(device / name)) for device in devices)
    return min((float(m[0]) for m in found if m and 0 < float(m[0]) < 255), default=0)


def _check_bars(device: Path, bits: int, severity: Severity, is_linked: bool) -> Iterator[Finding]:
    """Check the BARs: the address ranges through which other cards reach this card's memory."""
    rows = re.findall(r"^0x([0-9a-f]+) 0x([0-9a-f]+)", text(device / "resource"), re.MULTILINE)
    bars = [(int(start, 16), int(end, 16)) for start, end in rows[:6] if int(end, 16)]
    if not bars:
        return
    if max(end for _, end in bars) >= 1 << bits:
        yield Finding(
            severity,
            Check.HIGH_BAR,
            f"the card's memory is mapped above {2**bits // 2**40} TiB, beyond the {bits} bits "
            "that its peers address; that rules out peer-to-peer under iommu=pt",
            "in the firmware, lower the high MMIO base (MMIO High Base) to 4 TiB or so",
        )
    window = max(end - start + 1 for start, end in bars)
    if window < (number(device / "mem_info_vram_total") or 0) and not is_linked:
        yield Finding(
            severity,
            Check.SMALL_BAR,
            f"only {size(window)} of the card's memory is mapped, which rules out peer-to-peer",
            "in the firmware, turn on Above 4G Decoding and Resizable BAR",
        )


def _check_iommu(device: Path, severity: Severity, is_linked: bool) -> Iterator[Finding]:
    if text(device / "iommu_group/type").startswith("DMA"):
        effect = (
            "while peer-to-peer is on; copies can crawl, garble the output or panic the kernel"
            if is_linked
            else "which can hang models that run on several cards"
        )
        yield Finding(
            Severity.ERROR if is_linked else severity,
            Check.IOMMU,
            f"the IOMMU translates the card's addresses, {effect}",
            "add iommu=pt to the kernel's command line (GRUB_CMDLINE_LINUX) and reboot",
        )
