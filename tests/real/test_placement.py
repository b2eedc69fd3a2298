"""Automatic placement and folders, through the proxy, on real llama-servers with small cards."""

import json
import os
import re
import shutil
import subprocess

import pytest

from tests.support import private_cards
from tests.support.dealer import eventually, free_port
from tests.support.sysfs import GIB, four_cards

MIB = 1 << 20


def ask(dealer, model, status=200):
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
    response = dealer.post("/v1/chat/completions", body)
    assert response.status == status, response.data
    return response.json()


def loads(dealer):
    """The model and cards of each load so far."""
    return re.findall(r"INFO loading (\S+) on (\S+)", dealer.log())


def auto(program, file, context=2048):
    return {"groups": "auto", "cmd": f"{program} -t 1 --no-warmup -m {file} -c {context}"}


@pytest.fixture
def box(dealer, llama_server, models, tmp_path):
    """Start the proxy on local cards that have sensors, and of which models may use 130 MiB."""
    machine = four_cards(tmp_path / "root")
    for gpu in machine.gpus:
        gpu.set(vram_used=0)
    program = private_cards.install(tmp_path, llama_server)
    entries = {
        "a": auto(program, models / "tiny-llama.gguf"),
        "b": auto(program, models / "tiny-qwen35.gguf"),
        "large": auto(program, models / "smol-q4.gguf"),
        "huge": auto(program, models / "tiny-llama.gguf", 65536),
    }

    def config(*names, cards=2):
        sizes = {f"ROCm{n}": {"vram": "130MiB" if n < cards else "1KiB"} for n in range(4)}
        return {"cards": sizes, "models": {name: entries[name] for name in names}}

    def start(*names, cards=2):
        dealer.start(config(*names, cards=cards), {"LLAMA_DEALER_ROOT": str(machine.root)})
        return machine

    start.entries, start.config = entries, config
    return start


def test_small_models_share_a_card_and_a_larger_one_spans_two(dealer, box):
    box("a", "b", "large", cards=3)
    for name in ("a", "b", "large"):
        ask(dealer, name)
    assert dealer.loaded() == {"a", "b", "large"}
    assert loads(dealer) == [("a", "ROCm0"), ("b", "ROCm0"), ("large", "ROCm1,ROCm2")]
    assert [m["generated_tokens"] for m in dealer.get("/api/status").json()["models"]] == [2, 2, 2]


def test_what_fits_nowhere_evicts_nothing_and_names_a_context_that_fits(dealer, box):
    box("a", "huge")
    ask(dealer, "a")
    message = ask(dealer, "huge", 503)["error"]["message"]
    assert re.search(r"needs \d+ MiB on 2 cards at a context of 65536", message)
    assert dealer.loaded() == {"a"}
    context = re.search(r"it would fit with --ctx-size (\d+)", message)[1]
    box.entries["huge"]["cmd"] += f" -c {context}"
    check = dealer.run("check", "-c", dealer.config_path)
    assert check.returncode == 1 and f"--ctx-size {context}" in " ".join(check.stdout.split())
    dealer.reload(box.config("a", "huge"))
    assert dealer.loaded() == {"a"}
    ask(dealer, "huge")


def test_a_measurement_is_kept_across_restarts_until_the_file_changes(
    dealer, box, models, tmp_path
):
    def measurements():
        return (tmp_path / "runs").read_text().count("measure")

    file = shutil.copy(models / "tiny-llama.gguf", tmp_path)
    box.entries["a"] = auto(tmp_path / "llama-server", file)
    box("a")
    eventually(lambda: list(tmp_path.glob("cache/llama-dealer/memory/*.json")))  # with no request
    dealer.stop()
    before = measurements()
    box("a")
    ask(dealer, "a")
    assert measurements() == before
    dealer.stop()
    os.utime(file)
    box("a")
    ask(dealer, "a")
    assert measurements() > before


def test_memory_that_another_program_holds_counts(dealer, box):
    machine = box("a", "large")
    machine.gpus[0].set(vram_used=32 * GIB - 20 * MIB)
    machine.gpus[1].set(vram_used=31 * GIB)  # within what `cards` leaves to others
    ask(dealer, "a")
    assert loads(dealer) == [("a", "ROCm1")]
    assert "which has room for" in ask(dealer, "large", 503)["error"]["message"]
    machine.gpus[0].set(vram_used=0)
    ask(dealer, "large")


def test_a_load_that_runs_out_of_memory_beside_another_gets_a_card_to_itself(dealer, box, tmp_path):
    (tmp_path / "oom-b").touch()
    for expected in (
        [("a", "ROCm0"), ("b", "ROCm0"), ("b", "ROCm1")],
        [("a", "ROCm0"), ("b", "ROCm1")],
    ):
        box("a", "b")
        ask(dealer, "a")
        ask(dealer, "b")
        assert (loads(dealer), dealer.loaded()) == (expected, {"a", "b"})
        dealer.stop()  # the corrected need outlives the proxy


def test_what_a_load_reports_corrects_the_measurement(dealer, llama_server, models, tmp_path):
    # With tensors overridden, the measurement keeps llama.cpp's 96 MiB too many for the logits.
    command = f"{llama_server} -t 1 -m {models}/tiny-llama.gguf -c 512"
    entries = {"a": {"cmd": f"{command} -ot ffn=CPU"}, "b": {"cmd": command}}
    entries = {name: entry | {"groups": "cpu", "vram": "auto"} for name, entry in entries.items()}
    cards, groups = {"CPU0": {"vram": "200MiB"}}, {"cpu": {"cards": "CPU0"}}
    dealer.start({"cards": cards, "groups": groups, "models": entries})

    def booked():
        report = json.loads(dealer.run("check", "--json", "-c", dealer.config_path).stdout)
        return report["models"]["a"]["fits"][0]["bytes"][0]

    assert booked() > 160 * MIB
    ask(dealer, "a")
    eventually(lambda: booked() < 75 * MIB)
    ask(dealer, "b")
    assert dealer.loaded() == {"a", "b"}


def test_a_model_is_booked_with_what_the_sensor_saw_it_take(dealer, box, tmp_path):
    machine = box("a", "b")
    (tmp_path / "sensor").symlink_to(machine.gpus[0].folder / "mem_info_vram_used")
    ask(dealer, "a")
    records = tmp_path / "cache/llama-dealer/memory"
    eventually(lambda: any(str(100 * MIB) in file.read_text() for file in records.glob("*.json")))
    ask(dealer, "b")
    assert loads(dealer) == [("a", "ROCm0"), ("b", "ROCm1")]


def test_rpc_cards_are_never_shared_and_busy_ones_are_not_waited_for(
    dealer, llama_server, models, rpc_cards
):
    small = {name: auto(llama_server, models / "tiny-llama.gguf") for name in "ab"}
    config = {"cards": {card: {"vram": "150MiB"} for card in rpc_cards[:2]}, "models": small}
    dealer.start(config)
    ask(dealer, "a")
    ask(dealer, "b")
    assert dealer.loaded() == {"a", "b"}
    new = {
        "large": auto(llama_server, models / "smol-q4.gguf"),
        "huge": auto(llama_server, models / "smol-q8.gguf", 8192),
    }
    dealer.reload(config | {"models": small | new})
    ask(dealer, "huge", 503)
    assert dealer.loaded() == {"a", "b"}
    ask(dealer, "large")
    assert [cards for _, cards in loads(dealer)] == [*rpc_cards[:2], ",".join(rpc_cards[:2])]


def test_an_old_build_takes_whole_cards_by_the_size_of_its_files(
    dealer, old_llama_server, vulkan_env, models
):
    program = f"{old_llama_server} -ngl 0 --no-op-offload"  # software cards compute slowly
    entries = {
        "a": auto(program, models / "tiny-llama.gguf", 512),
        "large": auto(program, models / "smol-q4.gguf", 512),
    }
    cards = {f"Vulkan{n}": {"vram": "80MiB"} for n in range(4)}
    dealer.start({"cards": cards, "models": entries}, vulkan_env)
    ask(dealer, "a")
    ask(dealer, "large")
    assert loads(dealer) == [("a", "Vulkan0"), ("large", "Vulkan1,Vulkan2")]
    assert "too old to measure" in dealer.log()


def test_a_folder_serves_with_one_command(dealer, llama_server, models, tmp_path):
    folder, port = tmp_path / "models", free_port()
    folder.mkdir()
    for name in ("tiny-llama", "tiny-qwen35", "tiny-gemma4"):
        (folder / f"{name}.gguf").symlink_to(models / f"{name}.gguf")
    (folder / "mtp-tiny-gemma4.gguf").symlink_to(models / "tiny-gemma4-mtp.gguf")
    (folder / "mmproj-tiny-llama.gguf").symlink_to(models / "tiny-mmproj.gguf")
    whole = (models / "tiny-gemma3.gguf").read_bytes()
    (folder / "late.gguf").write_bytes(whole[: len(whole) // 2])
    env = dealer.env | {"PATH": f"{llama_server.parent}:{os.defpath}", "LLAMA_ARG_THREADS": "1"}
    argv = [*dealer.program, "serve", "--models", folder, "--port", str(port)]
    with dealer.log_path.open("w") as log:
        dealer.process = subprocess.Popen(argv, env=env, cwd=folder, stderr=log)
    dealer.url = f"http://127.0.0.1:{port}"
    eventually(lambda: "serving 3 models" in dealer.log())
    assert "late.gguf is truncated" in dealer.log()

    replies = {name: ask(dealer, name) for name in dealer.states()}
    assert dealer.loaded() == {"tiny-gemma4", "tiny-llama", "tiny-qwen35"} == set(replies)
    assert dealer.get("/upstream/tiny-llama/props").json()["modalities"]["vision"]
    assert dealer.get("/upstream/tiny-gemma4/slots").json()[0]["speculative"]

    (folder / "late.gguf").write_bytes(whole)
    (folder / "tiny-qwen35.gguf").unlink()
    eventually(lambda: set(dealer.states()) == {"late", "tiny-gemma4", "tiny-llama"})
    ask(dealer, "late")
    assert len(loads(dealer)) == 4  # the others were not restarted


def test_a_measurement_is_reported_and_a_hold_waits_for_it(dealer, llama_server, models, tmp_path):
    gate, program = tmp_path / "gate", tmp_path / "llama-server"
    wait = f"touch {gate}.reached; while [ ! -e {gate} ]; do sleep 0.05; done"
    measuring = '[ "$LLAMA_SERVER_CHILD_ROLE" = measure ]'
    program.write_text(f'#!/bin/sh\nif {measuring}; then {wait}; fi\nexec {llama_server} "$@"\n')
    program.chmod(0o755)
    dealer.start({"models": {"a": auto(program, models / "tiny-llama.gguf")}})
    loading = dealer.post("/api/load", {"model": "a"}, preload_content=False)
    assert b"being measured" in loading.readline()
    eventually(gate.with_suffix(".reached").exists)
    holding = dealer.post("/api/holds", {}, preload_content=False)
    assert b"a measurement is ending" in holding.readline()
    gate.touch()
    assert b'"held"' in holding.read()
