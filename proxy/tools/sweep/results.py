"""What was measured, and the figures that follow from it. Sums come before ratios."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from proxy.records import Usage
from proxy.tools.sweep.variants import Variant


@dataclass(frozen=True)
class Sample:
    """One reply."""

    usage: Usage
    output_hash: str
    joules: float | None = None


@dataclass
class Launch:
    """One process, from its start until it has gone."""

    key: str  # its variant's
    samples: list[Sample] = field(default_factory=list)
    failure: str | None = None
    out_of_memory: bool = False
    seconds: float = 0
    resident_bytes: int | None = None
    anonymous_bytes: int | None = None
    layers: tuple[int, int] | None = None  # on GPU, in all
    pipelined: bool | None = None


class Goal(StrEnum):
    OUTPUT = "output"
    PREFILL = "prefill"
    ENERGY = "energy"

    @property
    def unit(self) -> str:
        return "tokens per watt-hour" if self is Goal.ENERGY else f"{self} tok/s"

    def score(self, samples: Sequence[Sample]) -> float | None:
        """Higher is better."""
        usage = sum((sample.usage for sample in samples), Usage())
        if self is not Goal.ENERGY:
            return usage.output_rate if self is Goal.OUTPUT else usage.prefill_rate
        joules = [sample.joules for sample in samples if sample.joules]
        is_complete = samples and len(joules) == len(samples)
        return usage.generated_tokens / sum(joules) * 3600 if is_complete else None

    def scores(self, samples: Sequence[Sample]) -> list[float]:
        return [score for sample in samples if (score := self.score([sample]))]


@dataclass(eq=False)
class Result:
    number: int  # the variant's, from 1
    variant: Variant
    launches: list[Launch] = field(default_factory=list)

    @property
    def samples(self) -> list[Sample]:
        return [sample for launch in self.launches for sample in launch.samples]

    @property
    def failure(self) -> str | None:
        """One failed launch is enough: a setting that works only at times is of no use."""
        failures = (launch.failure for launch in self.launches)
        return self.variant.problem or next(filter(None, failures), None)

    @property
    def out_of_memory(self) -> bool:
        return any(launch.out_of_memory for launch in self.launches)

    @property
    def usage(self) -> Usage:
        return sum((sample.usage for sample in self.samples), Usage())

    @property
    def median(self) -> float | None:
        rates = Goal.OUTPUT.scores(self.samples)
        return statistics.median(rates) if rates else None

    @property
    def deviation(self) -> float | None:
        rates = Goal.OUTPUT.scores(self.samples)
        return statistics.stdev(rates) if len(rates) > 1 else None

    @property
    def hashes(self) -> list[str]:
        return list(dict.fromkeys(sample.output_hash for sample in self.samples))

    @property
    def last(self) -> Launch:
        return self.launches[-1] if self.launches else Launch(self.variant.key)

    @property
    def layers(self) -> tuple[int, int] | None:
        """Of the launch with the fewest on GPU."""
        return min((launch.layers for launch in self.launches if launch.layers), default=None)
