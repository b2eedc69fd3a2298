"""Turns successive readings into the energy used between them."""

from collections.abc import Mapping

from proxy.gpu.card import CardReading

LONGEST_GAP_SECONDS = 30


class EnergyMeter:
    def __init__(self, longest_gap: float = LONGEST_GAP_SECONDS) -> None:
        """Power readings further apart than `longest_gap` say nothing of the time between."""
        self._longest_gap = longest_gap
        self._readings: dict[str, CardReading] = {}
        self._time = 0.0

    def add(self, readings: Mapping[str, CardReading], now: float) -> dict[str, float]:
        """The joules of each card since the previous call. Cards without an answer are left out."""
        used = {
            card: joules
            for card, reading in readings.items()
            if card in self._readings
            and (joules := self._between(self._readings[card], reading, now - self._time))
            is not None
        }
        self._readings, self._time = dict(readings), now
        return used

    def _between(self, before: CardReading, after: CardReading, seconds: float) -> float | None:
        if before.joules is not None and after.joules is not None:
            # Reloading the driver resets the counter.
            return after.joules - before.joules if after.joules >= before.joules else None
        if before.watts is None or after.watts is None or not 0 <= seconds <= self._longest_gap:
            return None
        return (before.watts + after.watts) / 2 * seconds
