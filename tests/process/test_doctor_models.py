import os

import pytest

from proxy.tools.doctor.bandwidth import bandwidth_of
from tests.support import gguf_files
from tests.support.patient import Patient, model
from tests.support.sysfs import GIB

HEAD = "-m moe.gguf --model-draft head.gguf --spec-type draft-dspark --spec-draft-device"


@pytest.fixture
def patient(tmp_path, monkeypatch, capsys):
    return Patient(tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize(
    ("group", "args", "expected"),
    [
        ("solo", "-m plain.gguf -c 131072", []),
        ("solo", "-m plain.gguf -c 143360", ["warning memory"]),
        ("solo", "-m plain.gguf -c 200000", ["error memory"]),
        ("pair", "-m plain.gguf -c 200000", []),
        ("pair", "-m plain.gguf -c 200000 -ts 9,1", ["error memory"]),
        ("solo", "-m plain.gguf -c 65536 --model-draft plain.gguf", ["error memory"]),
        # A window keeps the cache small.
        ("solo", "-m gemma.gguf -c 98304", []),
        ("solo", "-m gemma.gguf -c 98304 --swa-full", ["error memory"]),
        # With no context stated, llama.cpp shortens it to fit.
        ("solo", "-m gemma.gguf", []),
        ("solo", "-m gemma.gguf --fit off", ["error memory"]),
        # Offloads that were asked for.
        ("solo", "-m moe.gguf", ["error memory"]),
        ("solo", "-m moe.gguf --n-cpu-moe 35", []),
        ("solo", "-m moe.gguf --n-cpu-moe 5", ["error memory"]),
        ("solo", "-m moe.gguf -ot exps=CPU", []),
        ("solo", "-m moe.gguf -ngl 10", []),
        ("solo", "-m moe.gguf --fit on -lv 4", ["note cpu-spill"]),
        ("pair", "-m moe.gguf --fit on -ts 1,1", ["error tensor-split", "error memory"]),
        ("all", "-m moe.gguf --fit on -ts 9,1,1,1", ["error memory"]),
        ("solo", "-m plain.gguf -c 512 --fit on -lv 4", []),
        ("solo", "-m plain.gguf -c 512 --fit on", ["warning silent-fit"]),
        ("solo", "-m plain.gguf -c 512 -ngl 32", ["note cpu-spill"]),
        ("all", "-m gemma.gguf -c 98304", ["warning many-cards"]),
        ("all", "-m gemma.gguf -c 98304 -ts 1,1,0,0", []),
        # The output layer is on the last card that has a share.
        ("all", f"{HEAD} ROCm0", []),
        ("all", f"{HEAD} ROCm3", ["error draft-cards"]),
        ("all", "-m moe.gguf --model-draft gemma.gguf --spec-draft-device ROCm3 -ts 1,3,3,3", []),
        ("solo", "-m plain.gguf -c 512 --flash-atn on", ["error flag"]),
        ("solo", "-c 512", ["error missing-file"]),
        ("solo", "-m absent.gguf", ["error missing-file"]),
        ("solo", "-m config.yaml", ["error damaged-file"]),
    ],
)
def test_commands(patient, group, args, expected):
    assert patient.examine(model(group, args)) == expected


def test_deepseek_cannot_be_split_by_tensor(patient):
    command = "llama-server -m moe.gguf --device ROCm0,ROCm1,ROCm2,ROCm3 -sm tensor"
    assert patient.examine({"m": {"cmd": command}}) == ["error tensor-split"]


def test_a_binary_that_refuses_a_tensor_split_is_believed(patient):
    refusal = "*) echo SPLIT_MODE_TENSOR not implemented for architecture;"
    patient.server.write_text(patient.server.read_text().replace("*)", refusal))
    assert patient.examine(model("pair", "-m plain.gguf")) == ["error tensor-split"]


def test_a_binary_that_does_not_run(patient):
    patient.server.write_text("#!/bin/sh\nexit 127\n")
    assert patient.examine(model("solo", "-m plain.gguf -c 512")) == ["error binary"]


def test_a_wrapper_is_not_run_and_its_cards_are_sized_by_their_sensors(patient):
    wrapper = patient.folder / "start.sh"
    wrapper.write_text("#!/bin/sh\ntouch ran\n")
    wrapper.chmod(0o755)
    models = {"m": {"groups": ["solo"], "cmd": "./start.sh -m plain.gguf -c 200000"}}
    assert patient.examine(models) == ["error memory"]
    assert not (patient.folder / "ran").exists()


def test_a_cache_that_is_not_understood_is_not_guessed(patient):
    gguf_files.plain(patient.folder / "new.gguf", keys={"attention.compress_ratios": [4, 128]})
    assert patient.examine(model("solo", "-m new.gguf -c 1000000")) == []
    assert patient.estimates[0]["cards"]["ROCm0"]["cache_bytes"] is None


def test_shards(patient):
    names = [patient.folder / f"big-0000{n}-of-00002.gguf" for n in (1, 2)]
    models = model("solo", f"-m {names[0]}")
    gguf_files.write_gguf(names[0], "llama", {"block_count": 2}, {"blk.0.ffn_up": (GIB, 10)})
    assert patient.examine(models) == ["error missing-file"]
    gguf_files.write_gguf(names[1], "llama", {}, {f"blk.1.ffn_{n}": (GIB, 5) for n in "ab"})
    assert patient.examine(models) == ["error memory"]
    assert "40.0 GiB on ROCm0" in patient.findings[0]["problem"]
    os.truncate(names[1], 15 * GIB)
    assert patient.examine(models) == ["error damaged-file"]


def test_the_projector_counts_unless_it_stays_on_the_cpu(patient):
    gguf_files.write_gguf(patient.folder / "eye.gguf", "clip", {}, {"v.blk.0.w": (GIB, 2)})
    args = "-m plain.gguf -c 131072 --mmproj eye.gguf"
    assert patient.examine(model("solo", args)) == ["error memory"]
    assert patient.examine(model("solo", f"{args} --no-mmproj-offload")) == []


@pytest.mark.parametrize(
    ("vram", "expected"), [("10GiB", ["warning stated-vram"]), ("17GiB", [])], ids=str
)
def test_stated_vram(patient, vram, expected):
    assert patient.examine(model("solo", "-m plain.gguf -c 8192", vram=vram)) == expected


def test_a_mask_renumbers_the_commands_cards(patient):
    command = "ROCR_VISIBLE_DEVICES=3 llama-server -m plain.gguf -c 512"
    for tail in ("", " --device ROCm0"):
        assert patient.examine({"m": {"cmd": command + tail}}) == []
        assert list(patient.estimates[0]["cards"]) == ["ROCm3"]


def test_remote_cards_and_servers_raise_no_alarm(patient):
    groups = {"far": {"cards": ["ROCm0", "far.invalid:50052"]}}
    models = model("far", "-m moe.gguf") | {"u": {"url": "http://far.invalid"}}
    assert patient.examine(models, groups=groups) == []


def test_the_speed_ceiling(patient):
    def ceiling(group, args, *options):
        patient.examine(model(group, args), *options)
        return patient.estimates[0]["max_tokens_per_second"]

    one = 512e9 / 15.01e9  # Llama 3 8B at 16 bits, without its embeddings
    assert ceiling("solo", "-m plain.gguf") == pytest.approx(one, rel=0.01)
    assert ceiling("all", "-m plain.gguf") == pytest.approx(one, rel=0.01)
    assert ceiling("pair", "-m plain.gguf") == pytest.approx(2 * one, rel=0.01)
    assert ceiling("solo", "-m plain.gguf", "--bandwidth", "128") == pytest.approx(
        one / 4, rel=0.01
    )
    assert ceiling("all", "-m moe.gguf") > one  # only the experts at work are read
    assert ceiling("solo", "-m moe.gguf -ngl 10") is None


def test_cards_are_known_by_their_whole_name():
    assert bandwidth_of("AMD Radeon RX 7900 XTX (RADV NAVI31)") == 960
    assert bandwidth_of("AMD Radeon RX 7900 XT") == 800
    assert bandwidth_of("NVIDIA GeForce RTX 4090 Laptop GPU") is None


def test_a_shared_problem_is_told_once_and_names_stay_text(patient):
    models = {f"[red]m{n}": model("solo", "-m absent.gguf")["m"] for n in range(20)}
    status, output = patient.run(models)
    assert status == 1
    assert output.count("does not exist") == 1
    assert "[red]m0" in output and "and 12 more" in output


def test_secrets_are_masked(patient):
    _, output = patient.run(model("solo", "-m plain.gguf --hf-token=hf_0123456789"))
    assert "does not know --hf-token=***" in output
    assert "hf_0123456789" not in output


def test_a_broken_configuration_is_a_finding(patient):
    assert patient.examine(model("sollo", "-m plain.gguf")) == ["error config"]
