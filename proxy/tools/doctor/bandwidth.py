"""How fast a card's memory lets a model generate."""

import re
from collections.abc import Mapping

from proxy.tools.doctor.estimate import Estimate

# Nominal GB/s. A name that is sold with several kinds of memory is left out.
_BANDWIDTHS = {
    **{"V620": 512, "W6800": 512, "W7900": 864, "R9700": 640, "Radeon VII": 1024},
    **{"MI50": 1024, "MI60": 1024, "MI100": 1229, "MI210": 1638},
    **{"RX 6800": 512, "RX 6800 XT": 512, "RX 6900 XT": 512, "RX 6950 XT": 576},
    **{"RX 7800 XT": 624, "RX 7900 XT": 800, "RX 7900 XTX": 960, "RX 9070 XT": 640},
    **{"Tesla P40": 346, "Tesla T4": 320, "P100-PCIE-16GB": 732},
    **{f"V100-{form}-{memory}GB": 900 for form in ("PCIE", "SXM2") for memory in (16, 32)},
    **{"RTX 3090": 936, "RTX 3090 Ti": 1008, "RTX 4060 Ti": 288, "RTX 4090": 1008},
    **{"RTX 5060 Ti": 448, "RTX 5090": 1792, "RTX A5000": 768, "RTX A6000": 768},
}


def bandwidth_of(description: str) -> float | None:
    """GB/s, from a card's name as --list-devices prints it."""
    name = re.sub(r"\s*\(.*?\)", "", description).lower()  # Vulkan appends its driver
    return next((rate for end, rate in _BANDWIDTHS.items() if name.endswith(end.lower())), None)


def ceiling(
    estimate: Estimate, bandwidths: Mapping[str, float | None], at_once: bool
) -> float | None:
    """Tokens a second if reading the weights were all the work. A draft can beat it."""
    seconds = []
    for card, need in estimate.cards.items():
        if need.read_per_token:
            if not (rate := bandwidths.get(card)):
                return None
            seconds.append(need.read_per_token / (rate * 1e9))
    if estimate.on_cpu or not seconds:
        return None
    return 1 / (max(seconds) if at_once else sum(seconds))
