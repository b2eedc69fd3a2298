"""The statistics, the journal and the reports, on made-up measurements."""

import random
from types import SimpleNamespace

import pytest

from proxy.errors import DealerError
from proxy.records import Usage
from proxy.tools.sweep.contest import Contest, Rules
from proxy.tools.sweep.context import largest_context
from proxy.tools.sweep.journal import NAME, Journal, default_folder
from proxy.tools.sweep.noise import chance_of_gap, tail
from proxy.tools.sweep.results import Goal, Launch, Result, Sample
from proxy.tools.sweep.sensors import is_pipelined
from proxy.tools.sweep.sheet import _cell


def sample(speed):
    return Sample(Usage(decoded_tokens=100, generation_seconds=100 / speed), "hash")


def simulate(rng, speeds, between_launches, between_repeats=0.02):
    results = [Result(n, SimpleNamespace(problem=None)) for n in range(len(speeds))]
    contest = Contest(results, Rules())
    while agenda := contest.agenda():
        result, bar, samples = agenda[0], contest.bar(), []
        speed = speeds[result.number] * rng.gauss(1, between_launches)
        while len(samples) < 5 and not contest.is_dropped(result, bar, samples):
            samples.append(sample(speed * rng.gauss(1, between_repeats)))
        result.launches.append(Launch("key", samples))
    return contest


@pytest.mark.parametrize(("t", "freedom"), [(12.706, 1), (4.303, 2), (2.571, 5), (2.042, 30)])
def test_the_t_distribution_has_its_tabled_values(t, freedom):
    assert tail(t, freedom) == pytest.approx(0.05, abs=1e-4)


def test_welchs_test():
    # Equal sizes and variances: t = 2.776 with 4 degrees of freedom.
    gap = 2.776 * (2 / 3) ** 0.5
    assert chance_of_gap([1, 2, 3], [1 + gap, 2 + gap, 3 + gap]) == pytest.approx(0.05, abs=1e-4)
    assert chance_of_gap([1, 1], [1, 1]) == chance_of_gap([1], [5, 6]) == 1


@pytest.mark.parametrize("count", [2, 10])
@pytest.mark.parametrize("between_launches", [0, 0.03])
def test_equal_variants_are_seldom_told_apart_and_never_dropped(count, between_launches):
    rng, false_leads = random.Random(1), 0
    for _ in range(100):
        contest = simulate(rng, [20] * count, between_launches)
        assert all(len(result.samples) >= 5 for result in contest.results)
        false_leads += contest.baseline not in [contest.ranked()[0], *contest.ties()]
    assert false_leads <= 8


def test_a_real_lead_is_found():
    rng = random.Random(1)
    contests = [simulate(rng, [20, 20, 22, 20], 0.01) for _ in range(50)]
    assert all(contest.ranked()[0].number == 2 for contest in contests)
    assert sum(contest.baseline not in contest.ties() for contest in contests) >= 45


def test_sums_come_before_ratios():
    assert Goal.OUTPUT.score([sample(10), sample(40)]) == pytest.approx(16)


@pytest.mark.parametrize("room", [0, 256, 300, 5000, 98304, 999_999, 2_000_000])
async def test_the_context_search_is_close_and_short(room):
    tried = []

    async def obstacle(size):
        tried.append(size)
        return "out of memory" if size > room else None

    fits = (await largest_context(1_000_000, obstacle)).fits
    assert 0 <= min(room, 1_000_000) - fits < max(256, 0.02 * fits)
    assert len(tried) <= 14 and (fits in tried or not fits)


def test_pipelining_is_the_real_loads_not_a_trials_or_the_drafts():
    trial = ["ROCm0 model buffer size =     0.00 MiB", "sched copies = 4"]
    load = ["ROCm0 model buffer size =    12.00 MiB", "pipeline parallelism enabled"]
    draft = ["ROCm0 model buffer size =     3.00 MiB", "sched copies = 1"]
    assert is_pipelined([*trial, *load, "sched copies = 4", *draft])
    assert is_pipelined([*trial, *load, "retrying without pipeline parallelism", *draft]) is False
    assert is_pipelined(trial) is None


@pytest.mark.parametrize("text", ["--threads 4", "=1+1", "@a", "11,120", "3/2", "12e34567", "007"])
def test_text_stays_text_in_a_spreadsheet(text):
    assert _cell(text) == f"'{text}"


def test_numbers_stay_numbers():
    assert [_cell(value) for value in ("4096", "0.75", "-1", 1.5)] == ["4096", "0.75", "-1", 1.5]


def test_the_journal_survives_a_cut_and_retries_what_may_be_mended(tmp_path):
    kept = [
        Launch("a", [sample(20)], layers=(3, 3)),
        Launch("b", failure="no room", out_of_memory=True),
    ]
    with Journal(tmp_path, "one", fresh=False) as journal:
        journal.add(kept[0])
        journal.add(Launch("c", failure="the file is missing"))
    with (tmp_path / NAME).open("a") as file:
        file.write('{"key": "d", "sam')
    with Journal(tmp_path, "one", fresh=False) as journal:
        journal.add(kept[1])
    with Journal(tmp_path, "one", fresh=False) as journal:
        assert journal.launches == kept
    with Journal(tmp_path, "two", fresh=True) as journal:
        assert not journal.launches


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format":2}\n', "has format 2"),
        ('{"format":1,"sweep":"two"}\n', "another model"),
        ('{"format":1,"sweep":"one"}\n{"finished":true}\n', "finished sweep"),
        ('{"format":1,"sweep":"one"}\n[]\n', "damaged"),
    ],
)
def test_another_journal_is_refused_and_left_as_it_is(tmp_path, text, message):
    (tmp_path / NAME).write_text(text)
    with pytest.raises(DealerError, match=message):
        Journal(tmp_path, "one", fresh=False)
    assert (tmp_path / NAME).read_text() == text


def test_a_finished_sweep_is_measured_anew_in_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = default_folder("org/model", "abcdef12")
    with Journal(folder, "abcdef12", fresh=False) as journal:
        assert default_folder("org/model", "abcdef12") == folder
        journal.finish()
    assert str(default_folder("org/model", "abcdef12")) == "sweep-org-model-abcdef-2"
