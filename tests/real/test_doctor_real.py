"""Holds doctor's findings against the real llama-server.

Measuring reads no weights, so these models have their real sizes, as files full of holes.
"""

import os
import shlex
import subprocess

import pytest

from tests.support import gguf_files
from tests.support.patient import Patient, model


@pytest.fixture
def patient(tmp_path, monkeypatch, capsys, llama_server, rpc_cards):
    """Four RPC cards of 32 GiB, under the names of the usual groups."""
    patient = Patient(tmp_path, monkeypatch, capsys)
    patient.ignored = ()
    monkeypatch.setenv("PATH", str(llama_server.parent), prepend=":")
    monkeypatch.setenv("LLAMA_DEALER_ROOT", str(tmp_path))
    patient.config = {
        "cards": {card: {"vram": "32GiB"} for card in rpc_cards},
        "groups": {
            "solo": {"cards": rpc_cards[:1]},
            "pair": {"cards": rpc_cards[2:], "split": "tensor"},
            "all": {"cards": rpc_cards},
        },
    }
    gguf_files.latent(tmp_path / "moe.gguf", experts=128, kind="q4_0")
    return patient


@pytest.mark.parametrize(
    ("group", "args", "expected"),
    [
        ("solo", "-m plain.gguf -c 131072", []),
        ("solo", "-m plain.gguf -c 142000", ["warning memory"]),
        ("pair", "-m plain.gguf -c 200000", []),
        ("pair", "-m plain.gguf -c 250000 -ts 7,1", ["error memory"]),
        ("solo", "-m plain.gguf -c 65536 --model-draft plain.gguf", ["error memory"]),
        ("solo", "-m gemma.gguf", []),  # llama.cpp shortens the context until it fits
        ("solo", "-m gemma.gguf --fit off", ["error memory"]),
        ("solo", "-m moe.gguf -c 4096 --n-cpu-moe 35", []),
        ("solo", "-m moe.gguf -c 4096 --fit on -lv 4", ["note cpu-spill"]),
        ("solo", "-m plain.gguf -c 512 -ngl 32", ["note cpu-spill"]),
        ("all", "-m gemma.gguf -c 32768", ["warning many-cards"]),
    ],
)
def test_memory(patient, group, args, expected):
    assert patient.examine(model(group, args)) == expected


def test_the_context_that_a_fix_names_does_fit(patient):
    assert patient.examine(model("solo", "-m plain.gguf -c 200000")) == ["error memory"]
    context = int(patient.findings[0]["fix"].split()[2].rstrip(","))
    assert 131072 < context < 142000
    assert patient.examine(model("solo", f"-m plain.gguf -c {context}")) == []


def test_stated_vram(patient):
    for vram, expected in ("10GiB", ["warning stated-vram"]), ("17GiB", []):
        assert patient.examine(model("solo", "-m plain.gguf -c 8192", vram=vram)) == expected


def test_the_table_has_the_speed_ceiling_and_fits_80_columns(patient):
    name = "Meta-Llama-3-8B-Instruct-F16"
    models = {name: {"groups": ["solo", "pair"], "cmd": "llama-server -m plain.gguf -c 8192"}}
    _, output = patient.run(models, "--bandwidth", "512")
    lines = output.splitlines()
    assert max(map(len, lines)) <= 80
    # Without its embeddings it has 15.01 GB, and 128 KiB of cache for each token.
    assert lines[1] == f"{name} on solo: context 8192, at most 34 tok/s"
    assert lines[2].split()[1:3] == ["13.98", "1.00"]
    assert lines[3] == f"{name} on pair: context 8192, at most 68 tok/s"


def test_llama_serve_is_checked_and_measured_like_llama_server(patient, models):
    entry = {"groups": ["solo"], "cmd": f"llama serve -m {models}/tiny-llama.gguf -c 512"}
    assert (patient.examine({"m": entry}), len(patient.estimates)) == ([], 1)
    assert patient.examine({"m": entry | {"cmd": f"{entry['cmd']} --bogus"}}) == ["error flag"]


def test_commands_that_load_get_no_finding(patient, models):
    drafts = {
        "tiny-qwen35-mtp": "--spec-type draft-mtp",
        "tiny-gemma4": f"--spec-type draft-mtp -md {models}/tiny-gemma4-mtp.gguf",
        "tiny-llama": f"--mmproj {models}/tiny-mmproj.gguf",
    }
    entries = {
        name: model("solo", f"-m {models}/{name}.gguf -c 512 {args}")["m"]
        for name, args in drafts.items()
    }
    assert patient.examine(entries) == []
    assert all(c["extras_bytes"] for e in patient.estimates for c in e["cards"].values())


@pytest.mark.parametrize(
    ("args", "check"),
    [
        ("--no-such-flag 3", "flag"),
        ("--spec-type draft-mtp", "mtp"),
        ("--device ROCm7", "unlisted-card"),
        ("-sm tensor -fa off", "tensor-split"),
        ("-sm row", "tensor-split"),
        ("-m new.gguf -mm {models}/tiny-mmproj.gguf", "architecture"),
        ("-m cut.gguf", "damaged-file"),
    ],
)
def test_an_error_is_a_load_that_fails(args, check, patient, models, rpc_cards, tmp_path):
    gguf_files.write_gguf(tmp_path / "new.gguf", "unheard-of")
    (tmp_path / "cut.gguf").write_bytes((models / "tiny-llama.gguf").read_bytes()[:-4096])
    command = f"llama-server --rpc {rpc_cards[0]} -m {models}/tiny-llama.gguf -c 512 -dev RPC0 "
    command += args.format(models=models)
    assert patient.examine({"m": {"cmd": command}}, "--ignore", "permissions") == [f"error {check}"]
    argv = [*shlex.split(command), "--host", "s.sock"]
    env = os.environ | {"GGML_NO_BACKTRACE": "1"}
    assert subprocess.run(argv, env=env, capture_output=True, timeout=60).returncode


def test_an_old_build_is_told_what_it_loses(
    patient, old_llama_server, vulkan_env, models, monkeypatch
):
    for name, value in vulkan_env.items():
        monkeypatch.setenv(name, value)
    command = f"{old_llama_server} -m {models}/tiny-gemma3.gguf --device Vulkan1"
    assert patient.examine({"m": {"cmd": command}}) == ["note kv-cache", "note memory"]
    assert "too old to measure" in patient.findings[1]["problem"]
