"""Imports, held against the real llama-server."""

import json
import os
import re
import subprocess

import pytest

from proxy.llama.binary import read_help
from proxy.llama.flags import CommandLine
from proxy.tools.importers.convert import convert
from proxy.tools.importers.preset import find_flag, flag_words
from tests.support import private_cards
from tests.support.dealer import eventually


def imported(folder, text, program="llama-server"):
    (path := folder / "theirs").write_text(text)
    return convert(path, os.environ, str(program))


def answers(dealer, model):
    return (
        dealer.post("/completion", {"model": model, "prompt": "Hi", "n_predict": 2}).status == 200
    )


def test_an_imported_preset_answers(dealer, llama_server, models):
    preset = (
        "[*]\nt = 1\nc = 256\nwarmup = false\nfa = false\nmodels-memory-margin = 512\n"
        f"[m]\nm = {models}/tiny-llama.gguf\nLLAMA_ARG_DEVICE = none\nno-mmap = true\nnp = 1\n"
        "dedup-cache-models = 1\ncms = 64\nreasoning-preserve = false\n"
    )
    draft = imported(dealer.folder, preset, llama_server)
    dealer.start(draft.settings | {"models": draft.models})
    assert answers(dealer, "m")
    assert "--no-reasoning-preserve" in draft.models["m"]["cmd"]


def test_models_that_ran_together_on_one_card_still_do(dealer, llama_server, models):
    program = private_cards.install(dealer.folder, llama_server)
    preset = f"[*]\nt = 1\nc = 256\ndev = ROCm0\nm = {models}/tiny-llama.gguf\n[a]\n[b]\n"
    draft = imported(dealer.folder, preset, program)
    dealer.start(draft.settings | {"models": draft.models})
    assert answers(dealer, "a") and answers(dealer, "b")
    assert dealer.loaded() == {"a", "b"}


def test_a_build_that_cannot_be_measured_is_said_to_take_turns(tmp_path, old_llama_server):
    draft = imported(tmp_path, "[*]\nm = x\ndev = ROCm0\n[a]\n[b]\n", old_llama_server)
    assert "vram" not in draft.models["a"] and "take turns" in draft.notes()[-1]


def test_a_server_at_another_address_is_started_dialled_and_stopped(dealer, llama_server, models):
    script, stopped = dealer.folder / "start.sh", dealer.folder / "stopped"
    script.write_text(
        f"echo $$ > {dealer.folder}/pid; exec {llama_server} -m {models}/tiny-llama.gguf "
        "-t 1 -c 256 --device none --host 127.0.0.5 --port $1"
    )
    model = {
        "cmd": f"sh {script} ${{PORT}}",
        "cmdStop": f"sh -c 'echo $0 > {stopped}' ${{PID}}",
        "proxy": "http://127.0.0.5:${PORT}",
        "ttl": 1,
    }
    draft = imported(dealer.folder, json.dumps({"models": {"m": model}}))
    dealer.start(draft.settings | {"models": draft.models})
    assert answers(dealer, "m")
    pid = (dealer.folder / "pid").read_text()
    eventually(lambda: stopped.exists() and stopped.read_text() == pid, 30)


@pytest.mark.parametrize(
    ("build", "line", "words"),
    [
        ("llama_server", "fa = true", "--flash-attn true"),
        ("llama_server", "lm = dio", "--load-mode dio"),
        ("llama_server", "ncffn = 2", "--n-cpu-ffn 2"),
        ("llama_server", "log-jsonl = on", "--log-jsonl"),
        ("llama_server", "nkvo = on", "--no-kv-offload"),
        ("llama_server", "no-warmup = false", "--warmup"),
        ("llama_server", "LLAMA_ARG_NO_KV_OFFLOAD = 1", "--no-kv-offload"),
        ("llama_server", "swa-full = 0", ""),
        ("llama_server", "mlock = 1", "--load-mode mmap+mlock"),
        ("llama_server", "no-such-key = 1", ""),
        ("old_llama_server", "mmap = false", "--no-mmap"),
    ],
)
def test_a_preset_key_is_spelt_as_the_binary_spells_it(request, tmp_path, build, line, words):
    program = request.getfixturevalue(build)
    draft = imported(tmp_path, f"[m]\nm = x\ndev = none\n{line}", program)
    assert draft.models["m"]["cmd"].split()[5:] == words.split()
    assert bool(draft.notes()) == line.startswith("no-such")


def test_every_key_of_a_preset_becomes_its_own_option(llama_server):
    manual = subprocess.run([llama_server, "--help"], capture_output=True, text=True).stdout
    help, checked = read_help(CommandLine([str(llama_server)], os.environ)), 0
    for entry in re.split(r"\n(?=-)", manual):
        if not (head := re.match(r"((?:-[-\w.]+,\s+)*-[-\w.]*\w)( \S)?", entry)):
            continue
        spellings, takes_value = re.split(r",\s+", head[1]), bool(head[2])
        for key in [*(s.lstrip("-") for s in spellings), *re.findall(r"env: (\w+)", entry)]:
            flag, *value = flag_words(find_flag(key, help), key, "7" if takes_value else "true")
            assert (flag in spellings, bool(value)) == (True, takes_value), key
            checked += 1
    assert checked > 300


def test_a_fork_is_told_by_what_it_answers(tmp_path, llama_server):
    (tmp_path / "fork").symlink_to(llama_server)
    commands = {"fork": "fork", "typo": "fork --ctx-sise 5"}
    models = {n: {"cmd": f"{tmp_path}/{c} --port ${{PORT}} -m x"} for n, c in commands.items()}
    models["other"] = {"cmd": "true --port ${PORT} -m x"}
    draft = imported(tmp_path, json.dumps({"models": models}))
    assert [model.get("engine") for model in draft.models.values()] == [None, None, "other"]
    assert any(note.startswith("typo: `check` will refuse it") for note in draft.notes())
