from proxy.gpu.card import CardReading
from proxy.gpu.energy import EnergyMeter


def feed(*samples):
    meter = EnergyMeter()
    return [meter.add({"a": reading} if reading else {}, now).get("a") for now, reading in samples]


def test_power_is_integrated():
    watts = [(0, 100), (2, 200), (3, 200)]
    assert feed(*((now, CardReading(watts=w)) for now, w in watts)) == [None, 300, 200]


def test_the_counter_beats_power_and_spans_any_time():
    first, second = CardReading(watts=1, joules=50), CardReading(watts=1, joules=9050)
    assert feed((0, first), (3600, second)) == [None, 9000]


def test_nothing_is_guessed_across_a_counter_reset():
    counts = [(0, 900), (1, 5), (2, 25)]
    assert feed(*((now, CardReading(watts=9, joules=j)) for now, j in counts)) == [None, None, 20]


def test_nothing_is_guessed_across_gaps():
    on, asleep = CardReading(watts=100), CardReading(vram_used=1)
    samples = (0, on), (1, asleep), (2, on), (3, None), (4, on), (500, on), (501, on)
    assert feed(*samples) == [None] * 6 + [100]


def test_cards_are_kept_apart():
    meter = EnergyMeter()
    readings = {"a": CardReading(watts=10), "b": CardReading(watts=30)}
    meter.add(readings, 0)
    assert meter.add(readings | {"new": CardReading(watts=5)}, 2) == {"a": 20, "b": 60}
