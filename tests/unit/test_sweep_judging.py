"""The statistics, the resume file and the reports, on made-up measurements."""

import random
from types import SimpleNamespace

import pytest

from proxy.catalog.models import Deployment
from proxy.errors import DealerError
from proxy.llama.help import Help
from proxy.records import Usage
from proxy.tools.sweep.measure import is_pipelined, with_layers_logged
from proxy.tools.sweep.ranking import (
    Goal,
    Ranking,
    Result,
    Rules,
    Run,
    Sample,
    t_tail,
    welch_p_value,
)
from proxy.tools.sweep.report import csv_cell
from proxy.tools.sweep.resume import FILE_NAME, ResumeFile, default_folder
from proxy.tools.sweep.session import largest_context
from proxy.tools.sweep.workload import Handover, Workload


def sample(speed):
    return Sample(Usage(decoded_tokens=100, generation_seconds=100 / speed), "hash")


def simulate(rng, speeds, between_runs, between_repeats=0.02):
    results = [Result(n, SimpleNamespace(problem=None)) for n in range(len(speeds))]
    ranking = Ranking(results, Rules())
    while due := ranking.due():
        result, cutoff, samples = due[0], ranking.cutoff(), []
        speed = speeds[result.number] * rng.gauss(1, between_runs)
        while len(samples) < 5 and not ranking.is_dropped(result, cutoff, samples):
            samples.append(sample(speed * rng.gauss(1, between_repeats)))
        result.runs.append(Run("key", samples))
    return ranking


@pytest.mark.parametrize(("t", "freedom"), [(12.706, 1), (4.303, 2), (2.571, 5), (2.042, 30)])
def test_the_t_distribution_has_its_tabled_values(t, freedom):
    assert t_tail(t, freedom) == pytest.approx(0.05, abs=1e-4)


def test_welchs_test():
    # Equal sizes and variances: t = 2.776 with 4 degrees of freedom.
    gap = 2.776 * (2 / 3) ** 0.5
    assert welch_p_value([1, 2, 3], [1 + gap, 2 + gap, 3 + gap]) == pytest.approx(0.05, abs=1e-4)
    assert welch_p_value([1, 1], [1, 1]) == welch_p_value([1], [5, 6]) == 1


@pytest.mark.parametrize("count", [2, 10])
@pytest.mark.parametrize("between_runs", [0, 0.03])
def test_equal_variants_are_seldom_told_apart_and_never_dropped(count, between_runs):
    rng, false_leads = random.Random(1), 0
    for _ in range(100):
        ranking = simulate(rng, [20] * count, between_runs)
        assert all(len(result.samples) >= 5 for result in ranking.results)
        false_leads += ranking.baseline not in [ranking.ranked()[0], *ranking.ties()]
    assert false_leads <= 8


def test_a_real_lead_is_found():
    rng = random.Random(1)
    rankings = [simulate(rng, [20, 20, 22, 20], 0.01) for _ in range(50)]
    assert all(ranking.ranked()[0].number == 2 for ranking in rankings)
    assert sum(ranking.baseline not in ranking.ties() for ranking in rankings) >= 45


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


@pytest.mark.parametrize(
    ("words", "env", "new_words", "new_env"),
    [
        (
            "-dev ROCm3,rocm2 -ot ROCm=ROCm3 -m ROCm3",
            {"MTMD_BACKEND_DEVICE": "ROCm3"},
            "-dev ROCm1,ROCm0 -ot ROCm=ROCm1 -m ROCm3",
            {
                "MTMD_BACKEND_DEVICE": "ROCm1",
                "ROCR_VISIBLE_DEVICES": "2,3",
                "HIP_VISIBLE_DEVICES": "0,1",
            },
        ),
        (
            "-dev CUDA1",
            {"CUDA_VISIBLE_DEVICES": "3,5"},
            "-dev CUDA0",
            {"CUDA_VISIBLE_DEVICES": "5"},
        ),
        ("-dev none -m CUDA0", {}, "-dev none -m CUDA0", {"CUDA_VISIBLE_DEVICES": "-1"}),
        ("-m CUDA0", {}, "-m CUDA0", {}),
    ],
)
def test_a_verbose_run_sees_only_its_own_cards(words, env, new_words, new_env):
    deployment = Deployment("g", (), ("llama-server", *words.split()), env, True, help=Help({}))
    verbose = with_layers_logged(deployment, ["ROCm0" if "ROCm" in words else "CUDA0"])
    assert " ".join(verbose.argv) == f"llama-server {new_words} --verbosity 4"
    assert verbose.env == new_env


def test_a_verbose_run_keeps_its_card_numbers_where_its_launcher_would_lift_the_mask():
    argv = ("env", "-u", "CUDA_VISIBLE_DEVICES", "llama-server", "-dev", "CUDA1")
    verbose = with_layers_logged(Deployment("g", (), argv, {}, True, help=Help({})), ["CUDA0"])
    assert (verbose.argv[: len(argv)], verbose.env) == (argv, {})


@pytest.mark.parametrize(
    ("there", "load", "verdict"),
    [(10, 20, "pays, even with its load"), (10, 56, "from about 8192 tokens"), (37, 1, "not pay")],
)
def test_whether_a_prefill_group_pays(there, load, verdict):
    handover = Handover(Workload("Hi", 2), 4096, there, 40, save_seconds=1, restore_seconds=1)
    assert verdict in handover.verdict("a", "b", load)


@pytest.mark.parametrize("text", ["--threads 4", "=1+1", "@a", "11,120", "3/2", "12e34567", "007"])
def test_text_stays_text_in_a_spreadsheet(text):
    assert csv_cell(text) == f"'{text}"


def test_numbers_stay_numbers():
    assert [csv_cell(value) for value in ("4096", "0.75", "-1", 1.5)] == ["4096", "0.75", "-1", 1.5]


def test_the_resume_file_survives_a_cut_and_retries_what_may_be_fixed(tmp_path):
    kept = [
        Run("a", [sample(20)], layers=(3, 3)),
        Run("b", failure="no room", out_of_memory=True),
    ]
    with ResumeFile(tmp_path, "one", fresh=False) as resume:
        resume.add(kept[0])
        resume.add(Run("c", failure="the file is missing"))
    with (tmp_path / FILE_NAME).open("a") as file:
        file.write('{"key": "d", "sam')
    with ResumeFile(tmp_path, "one", fresh=False) as resume:
        resume.add(kept[1])
    with ResumeFile(tmp_path, "one", fresh=False) as resume:
        assert resume.earlier_runs == kept
    with ResumeFile(tmp_path, "two", fresh=True) as resume:
        assert not resume.earlier_runs


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format":2}\n', "has format 2"),
        ('{"format":1,"sweep":"two"}\n', "another model"),
        ('{"format":1,"sweep":"one"}\n{"finished":true}\n', "finished sweep"),
        ('{"format":1,"sweep":"one"}\n[]\n', "damaged"),
    ],
)
def test_another_resume_file_is_refused_and_left_as_it_is(tmp_path, text, message):
    (tmp_path / FILE_NAME).write_text(text)
    with pytest.raises(DealerError, match=message):
        ResumeFile(tmp_path, "one", fresh=False)
    assert (tmp_path / FILE_NAME).read_text() == text


def test_a_finished_sweep_is_measured_anew_in_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = default_folder("org/model", "abcdef12")
    with ResumeFile(folder, "abcdef12", fresh=False) as resume:
        assert default_folder("org/model", "abcdef12") == folder
        resume.finish()
    assert str(default_folder("org/model", "abcdef12")) == "sweep-org-model-abcdef-2"
