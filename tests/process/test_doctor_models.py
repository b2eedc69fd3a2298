import os
import socket

import pytest

from proxy.tools.doctor.memory import bandwidth_of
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
        ("solo", "-m plain.gguf --fit on -lv 4", []),
        ("solo", "-m plain.gguf --fit on", ["warning silent-fit"]),
        # The output layer is on the last card that has a share.
        ("all", f"{HEAD} ROCm0", []),
        ("all", f"{HEAD} ROCm3", ["error draft-cards"]),
        ("all", f"{HEAD} ROCm1 -ts 1,1,1,0", []),
        ("all", "-m moe.gguf --model-draft gemma.gguf --spec-draft-device ROCm3", []),
        # This binary takes the flag though its help lacks it, as some forks do.
        ("solo", "-m plain.gguf --flash-atn on", ["warning flag"]),
        ("solo", "-m gemma.gguf --swa-full", ["note kv-cache"]),
        ("solo", "-m plain.gguf --swa-full", []),
        ("solo", "-c 512", ["error missing-file"]),
        ("solo", "-m absent.gguf", ["error missing-file"]),
        ("solo", "-m config.yaml", ["error damaged-file"]),
    ],
)
def test_commands(patient, group, args, expected):
    assert patient.examine(model(group, args)) == expected


def test_a_binary_that_refuses_a_tensor_split_is_believed(patient):
    refusal = "*) echo SPLIT_MODE_TENSOR not implemented for architecture;"
    patient.server.write_text(patient.server.read_text().replace("*)", refusal))
    assert patient.examine(model("pair", "-m plain.gguf")) == ["error tensor-split"]


@pytest.mark.parametrize(("group", "expected"), [("pair", ["warning peer-to-peer"]), ("all", [])])
def test_ggml_cuda_p2p_opens_cards_that_the_model_does_not_hold(patient, group, expected):
    models = model(group, "-m plain.gguf", env={"GGML_CUDA_P2P": "1"})
    assert patient.examine(models) == expected


def test_a_binary_that_does_not_run(patient):
    patient.server.write_text("#!/bin/sh\nexit 127\n")
    assert patient.examine(model("solo", "-m plain.gguf -c 512")) == ["error binary"]


def test_a_wrapper_is_not_run(patient):
    wrapper = patient.folder / "start.sh"
    wrapper.write_text("#!/bin/sh\ntouch ran\n")
    wrapper.chmod(0o755)
    patient.ignored = ()
    models = {"m": {"groups": ["solo"], "cmd": "./start.sh -m plain.gguf -c 200000"}}
    assert patient.examine(models) == ["note memory"]
    assert not (patient.folder / "ran").exists()


def test_shards(patient):
    names = [patient.folder / f"big-0000{n}-of-00002.gguf" for n in (1, 2)]
    models = model("solo", f"-m {names[0]}")
    gguf_files.write_gguf(names[0], "llama", {"block_count": 2}, {"blk.0.ffn_up": (GIB, 10)})
    assert patient.examine(models) == ["error missing-file"]
    gguf_files.write_gguf(names[1], "llama", {}, {f"blk.1.ffn_{n}": (GIB, 5) for n in "ab"})
    assert patient.examine(models) == []
    os.truncate(names[1], 15 * GIB)
    assert patient.examine(models) == ["error damaged-file"]


def test_rpc_cards_and_remote_models_raise_no_alarm(patient):
    with socket.socket() as closed:  # bound, so that the port is this test's, but not listening
        closed.bind(("127.0.0.1", 0))
        groups = {"far": {"cards": ["ROCm0", f"127.0.0.1:{closed.getsockname()[1]}"]}}
        models = model("far", "-m moe.gguf") | {"u": {"url": "http://far.invalid"}}
        assert patient.examine(models, groups=groups) == []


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
