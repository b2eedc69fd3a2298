import asyncio
import os
import shlex
import time

import pytest

from proxy.catalog import watcher as watching
from proxy.catalog.build import load_catalog
from proxy.catalog.trials import Trial, TrialsFile
from tests.support.gguf_files import write_gguf

CONFIG = """
    listen: 127.0.0.1:0
    groups: {pair: {cards: [ROCm0, ROCm1], split: layer}, solo: {cards: ROCm2}}
    models:
      qwen: {cmd: llama-server -m q.gguf -ub 256 -c 512, groups: [pair, solo], aliases: coder}
      far: {url: "http://box"}
"""


@pytest.fixture
def path(machine):
    machine.install()
    machine.setenv("XDG_STATE_HOME", str(machine.folder / "state"))
    machine.write("", "q.gguf")
    return machine.write(CONFIG)


def commands(path):
    return [" ".join(d.argv) for d in load_catalog(path, os.environ).models["qwen"].deployments]


def test_flags_replace_the_commands_own_until_the_trial_is_ended(machine, path):
    usual, text = commands(path), path.read_text()
    status, output, _ = machine.run("try", "coder", "--for", "2h", "--", "-ub", "1024", "--jinja")
    assert (status, output.splitlines()[0]) == (0, "For 2.0 h, qwen runs as:")
    assert all("-m q.gguf -c 512 -ub 1024 --jinja" in command for command in commands(path))
    assert "trying -ub 1024 --jinja for another" in machine.run("check")[1]
    assert path.read_text() == text
    assert commands(machine.write(CONFIG, "other.yaml")) == usual
    assert machine.run("try", "qwen", "--end")[0] == 0
    assert commands(path) == usual


def test_the_printed_line_ends_the_trial(machine, path):
    other, usual = machine.write(CONFIG, "it's mine.yaml"), commands(path)
    _, output, notes = machine.run("try", "-c", other, "qwen", "--", "--jinja")
    assert commands(other) != usual and "no proxy has confirmed it" in notes
    machine.run(*shlex.split(output.partition("To stop sooner: llama-dealer")[2]))
    assert commands(other) == usual


def test_commands_take_a_folder_in_place_of_a_configuration(machine):
    machine.install()
    machine.setenv("DEALER_LISTEN", "127.0.0.1:0")
    (folder := machine.folder / "my models").mkdir()
    write_gguf(folder / "small.gguf", "llama", {"block_count": 2}, {"a": (64, 64)})
    source = "--models", folder
    assert machine.run("try", *source, "small", "--", "-ub", "64")[0] == 0
    assert "trying -ub 64" in machine.run("check", *source)[1]
    assert 'model = "small"' in machine.run("client", "codex", *source, "--url", "box:1")[1]
    assert "small.gguf" in machine.run("sweep", "small", *source, "--dry-run")[1]
    assert "[config]" not in machine.run("doctor", *source)[1]


def test_a_trial_may_reorder_a_group_and_change_its_split(machine, path):
    assert machine.run("try", "qwen", "--", "-dev", "ROCm1,ROCm0", "-sm", "tensor")[0] == 0
    (command,) = commands(path)
    assert "-sm tensor --device ROCm1,ROCm0 --n-gpu-layers" in command


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("qwen", "give either flags"),
        ("qwen --end -- -c 1", "give either flags"),
        ("qwn -- -c 1", "did you mean qwen?"),
        ("far -- -c 1", "not a llama-server"),
        ("qwen -- --port 9", "the proxy sets --port itself"),
        ("qwen -- -md absent.gguf", "absent.gguf does not exist"),
        ("qwen -- --device ROCm3", "must name just the cards of one of these groups"),
    ],
)
def test_a_trial_that_cannot_work_is_refused(machine, path, words, message):
    assert message in machine.run("try", *words.split())[0]
    assert not TrialsFile(path, os.environ).path.exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-ts 3,1", "the proxy sets --tensor-split itself"),
        ("-dev ROCm1", "the proxy sets --device itself"),
        ("-m other.gguf", "the folder's files are the models"),
        ("-md m.gguf -devd ROCm1", "may name no card"),
    ],
)
def test_a_trial_that_a_folders_model_cannot_take_stops_nothing(machine, path, flags, message):
    write_gguf(machine.folder / "m.gguf", "llama", {"block_count": 2}, {"a": (64,)})
    machine.write("folders: .")
    assert message in str(machine.run("try", "m", "--", *flags.split())[0])
    trial = Trial(flags=flags.split(), ends_at=time.time() + 3600)
    TrialsFile(path, os.environ).write({"m": trial})
    assert load_catalog(path, os.environ).models["m"].trial is None


def test_a_file_that_is_damaged_or_open_to_others_is_ignored(machine, path):
    usual, file = commands(path), TrialsFile(path, os.environ).path
    machine.run("try", "qwen", "--", "--jinja")
    file.chmod(0o666)
    assert commands(path) == usual
    file.chmod(0o600)
    assert commands(path) != usual
    file.write_text("{")
    assert commands(path) == usual


def test_a_trial_that_an_edit_has_made_impossible_is_left_out(machine, path):
    machine.run("try", "qwen", "--", "--device", "ROCm2")
    machine.write(CONFIG.replace("[pair, solo]", "pair"))
    assert load_catalog(path, os.environ).models["qwen"].trial is None


@pytest.mark.parametrize("is_broken", [False, True], ids=["valid", "broken meanwhile"])
def test_the_watcher_begins_a_trial_and_ends_it_on_time(machine, path, monkeypatch, is_broken):
    monkeypatch.setattr(watching, "_POLL_SECONDS", 0.01)
    trial = Trial(flags=["--jinja"], ends_at=time.time() + 3600)

    async def scenario():
        watcher, applied = watching.ConfigWatcher(path, os.environ), asyncio.Queue()
        watcher.load()
        task = asyncio.create_task(watcher.run(applied.put_nowait))
        TrialsFile(path, os.environ).write({"qwen": trial})
        assert (await applied.get()).models["qwen"].trial == trial
        if is_broken:
            machine.write("models: [")
        monkeypatch.setattr(time, "time", lambda: trial.ends_at + 1)
        assert (await applied.get()).models["qwen"].trial is None
        assert bool(watcher.problem) == is_broken
        task.cancel()

    asyncio.run(asyncio.wait_for(scenario(), 60))
