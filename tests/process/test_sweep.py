"""A sweep with no proxy, on stand-ins that report the speed they are told to."""

import signal
from xml.etree import ElementTree

import pytest

from tests.support.dealer import eventually, is_alive
from tests.support.sweeping import (
    QUICK,
    backend,
    configure,
    finish,
    results_folder,
    rows,
    sweep,
    sweeping,
)
from tests.support.sysfs import four_cards


def one_model(dealer, flags="", card="none"):
    """On no card by default, since a load that fails on a card just vacated is tried again."""
    configure(dealer, {"m": {"cmd": backend(dealer, f"--device {card} {flags}")}})


def test_it_ranks_confirms_and_prints_a_winner_that_passes_check(dealer):
    one_model(dealer, "--x-speed 20 --hf-token hf_very_secret")
    (dealer.folder / "prompt.txt").write_bytes("\ufeffSay h\u00e9llo\r\nnow".encode())
    output = sweep(
        dealer,
        "m --repeats 2 --rounds 2 --tokens 9 --prompt-file prompt.txt "
        "--vary '--x-speed 30 --x-text <other>' '--x-speed 10' '--x-speed 25'",
    )

    figures = [(r["output_tok_s_mean"], r["launches"], r["output_differs"]) for r in rows(dealer)]
    assert figures == [
        ("30.0", "2", "yes"),
        ("25.0", "2", "no"),
        ("20.0", "2", "no"),
        ("10.0", "1", "no"),
    ]
    assert "lead of 50.0% over the baseline (20.0) is beyond the noise" in output
    assert "Its output differs from the baseline's" in output
    assert "left)" in output

    warm_up, *measured = [event["body"] for event in dealer.events("completion")[:3]]
    fixed = {"n_predict": 9, "ignore_eos": True, "cache_prompt": False, "temperature": 0}
    assert all(body.items() >= fixed.items() for body in measured)
    assert warm_up["prompt"] != measured[0]["prompt"] == "Say h\u00e9llo\nnow"

    folder = results_folder(dealer)
    assert "  replace --x-speed 20 with --x-speed 30\n" in output
    assert " m -- --x-speed 30 --x-text '<other>'\n" in output
    checked = dealer.run("check", "--config", folder / "winner.yaml")
    assert checked.returncode == 0 and "--x-speed 30" in checked.stdout
    assert "<other>" in "".join(ElementTree.parse(folder / "results.svg").getroot().itertext())
    kept = "".join(path.read_text() for path in folder.rglob("*.*"))
    assert "hf_very_secret" not in output + kept
    assert not any(is_alive(event["pid"]) for event in dealer.events("start"))


def test_failures_are_recorded_and_the_sweep_goes_on(dealer):
    one_model(dealer, "--x-room 5000")
    faults = " ".join(f"'--x-end {how}'" for how in ("oom", "crash", "short", "cached"))
    sweep(dealer, f"m {QUICK} --vary '-c 8192' {faults} '--x-speed 40'")

    best, baseline, *failed = [row["status"] for row in rows(dealer)]
    assert best == baseline == "ok"
    assert failed[:2] == ["out of memory"] * 2
    assert "crashed" in failed[2] and "GGML_ASSERT" in failed[2]
    assert "31 of 32 tokens" in failed[3]
    assert "cached prompt" in failed[4]


def test_nothing_measured_is_a_failure(dealer):
    one_model(dealer, "--x-room 1")
    assert "no variant could be measured" in sweep(dealer, f"m {QUICK}", status=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_resumes_where_it_was_interrupted(dealer, number):
    one_model(dealer, "--x-room 5000")
    hold = dealer.folder / "hold"
    hold.mkdir()  # not a file, whose change would make this another sweep
    command = f"m {QUICK} --vary '-c 8192' '--x-speed 30 --x-hold {hold}'"
    with sweeping(dealer, command) as process:
        [held] = eventually(lambda: dealer.events("completion")[3:], 60)
        assert "another sweep is at work" in sweep(dealer, command, status=1)
        process.send_signal(number)
        output = finish(process, 130 if number == signal.SIGINT else -number)
    eventually(lambda: not is_alive(held["pid"]))
    if number == signal.SIGINT:
        assert "not final" in output
        assert [row["status"] for row in rows(dealer)] == ["ok", "out of memory", "not run"]

    hold.rmdir()
    folder = results_folder(dealer)
    refused = sweep(dealer, f"--tokens 99 --out {folder} {command}", status=1)
    assert "another model, binary, prompt" in refused
    assert "Resuming" in sweep(dealer, command)
    assert len(dealer.events("start")) == 4
    assert [row["status"] for row in rows(dealer)] == ["ok", "ok", "out of memory"]


def test_two_sweeps_take_turns_on_a_card(dealer):
    (hold := dealer.folder / "hold").touch()
    one_model(dealer, f"--x-hold {hold}", "ROCm0")
    with sweeping(dealer, f"m {QUICK} --out first") as first:
        eventually(lambda: dealer.events("completion"), 60)
        with sweeping(dealer, f"m {QUICK} --out second") as second:
            assert any("ROCm0 is in use" in line for line in second.stderr)
            assert len(dealer.events("start")) == 1
            hold.unlink()
            finish(second)
        finish(first)


def test_a_large_grid_drops_only_its_clear_losers(dealer):
    one_model(dealer)
    sweep(dealer, "m --rounds 1 --vary --x-speed 40 38 33 31 12 11 10")
    repeats = {row["x-speed"]: (row["status"], row["repeats"]) for row in rows(dealer)}
    assert repeats == dict.fromkeys(["40", "38", "33", "unset"], ("ok", "5")) | dict.fromkeys(
        ["31", "12", "11", "10"], ("dropped", "2")
    )


def test_a_drafter_that_remembers_gets_a_new_process_for_each_repeat(dealer):
    one_model(dealer, "--spec-type ngram-mod")
    assert "To adopt" not in sweep(dealer, f"m {QUICK}")  # the baseline won
    assert (rows(dealer)[0]["repeats"], len(dealer.events("start"))) == ("2", 2)


@pytest.mark.parametrize(
    ("flags", "card", "cause"),
    [
        ("--x-room 1600", "none", "out of memory"),
        ("-c 512 --x-spill 1600", "ROCm0", "only 20 of 31 layers"),
    ],
)
def test_it_finds_the_largest_context(dealer, flags, card, cause):
    one_model(dealer, flags, card)
    output = sweep(dealer, f"m {QUICK} --max-context 2048")
    assert f"Largest context that fits: 1536 (1792: {cause}" in output
    winner = (results_folder(dealer) / "winner.yaml").read_text()
    assert "--ctx-size 1536" in winner and "-c 512" not in winner


def test_tokens_per_watt_hour_count_all_of_a_variants_cards(dealer):
    machine = four_cards(dealer.folder / "machine")
    for gpu, watts in zip(machine.gpus, (100, 500, 500, None), strict=True):
        gpu.set(watts=watts)
    (machine.gpus[3].folder / "hwmon/hwmon3/power1_average").unlink()
    dealer.env |= machine.env
    groups = {"pair": ["ROCm1", "ROCm2"], "solo": ["ROCm0"], "mute": ["ROCm0", "ROCm3"]}
    model = {"cmd": backend(dealer, "--x-pause 0.5"), "groups": list(groups)}
    configure(dealer, {"m": model}, groups={name: {"cards": c} for name, c in groups.items()})
    sweep(dealer, f"m {QUICK} --tokens 100 --rank-by energy")

    solo, pair, mute = rows(dealer)
    for row, group, watts in ((solo, "solo", 100), (pair, "pair", 1000)):
        at_best = 100 / (watts * 0.5 / 3600)  # a busy machine can only make a reply longer
        assert row["group"] == group and at_best / 2 < float(row["tokens_per_wh"]) <= at_best
    assert (mute["status"], mute["tokens_per_wh"]) == ("no power readings", "")
    assert [(r["pipelining"], r["all_layers_on_gpu"]) for r in (solo, pair)] == [
        ("no", "yes"),
        ("yes", "yes"),
    ]
