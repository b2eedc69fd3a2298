"""Student's and Welch's t-tests, for telling a lead from noise."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

_STEPS = 500


def chance_of_gap(one: Sequence[float], other: Sequence[float]) -> float:
    """How often two sets of equal true mean lie this far apart: the two-sided p-value."""
    if len(one) < 2 or len(other) < 2:
        return 1
    gap = abs(fmean(one) - fmean(other))
    spread, other_spread = variance(one) / len(one), variance(other) / len(other)
    total = spread + other_spread
    if total == 0:
        return 0 if gap else 1
    share = spread / total
    freedom = 1 / (share**2 / (len(one) - 1) + (1 - share) ** 2 / (len(other) - 1))
    return tail(gap / math.sqrt(total), freedom)


def chance_of_pooled_gap(
    one: Sequence[float], other: Sequence[float], alike: Sequence[Sequence[float]]
) -> float:
    """The same for sets too small to show their own noise, which is taken from all of `alike`."""
    freedom = sum(len(values) - 1 for values in alike)
    noise = sum((len(values) - 1) * variance(values) for values in alike) / freedom
    gap, spread = abs(fmean(one) - fmean(other)), noise * (1 / len(one) + 1 / len(other))
    if spread == 0:
        return 0 if gap else 1
    return tail(gap / math.sqrt(spread), freedom)


def tail(t: float, freedom: float) -> float:
    """P(|T| > t). With t = sqrt(freedom) * tan(a), the density becomes a power of cos(a)."""
    start = math.atan(t / math.sqrt(freedom))
    step = (math.pi / 2 - start) / _STEPS
    area = step * sum(
        abs(math.cos(start + (n + 0.5) * step)) ** (freedom - 1) for n in range(_STEPS)
    )
    scale = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2))
    return min(1, 2 * scale * area / math.sqrt(math.pi))
