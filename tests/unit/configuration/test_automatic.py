"""What the catalog makes of `groups: auto` and `folders`, and how measurements become fits."""

import asyncio
import json
import os
import shlex

import pytest

from proxy.backends.memory_tracker import MemoryTracker
from proxy.catalog import sizing
from proxy.catalog.specs import card_sizes_of
from proxy.catalog.watcher import ConfigWatcher
from proxy.gpu.sampler import Sampler
from proxy.llama import flags
from proxy.llama.memory import Measurement, Need
from tests.support.gguf_files import write_gguf
from tests.support.machine import RADEONS
from tests.support.patient import write_server

GIB = 1 << 30
KEYS = {"context_length": 4096, "block_count": 2}
TENSORS = {"a": (64, 64)}


def test_folders_add_models_with_their_flags_and_an_entry_wins(machine):
    machine.install()
    (folder := machine.folder / "it's here").mkdir()
    for name, keys in {"chat": {}, "own": {}, "coder": {}, "embed": {"pooling_type": 1}}.items():
        write_gguf(folder / f"{name}.gguf", "llama", KEYS | keys, TENSORS)
    write_gguf(folder / "judge.gguf", "llama", KEYS | {"pooling_type": 4}, TENSORS)
    machine.setenv("HOME", str(machine.folder))
    entry = {"aliases": ["coder"], "cmd": shlex.join(["llama-server", "-m", f"{folder}/own.gguf"])}
    config = {"folders": [{"path": f"~/{folder.name}", "cmd": "llama-server -c 512"}]}
    catalog = machine.load(json.dumps(config | {"models": {"mine": entry}}))
    commands = {
        name: m.deployment("ROCm1").argv[1:] for name, m in catalog.models.items() if m.is_measured
    }
    tail = ("--device", "ROCm1", "--n-gpu-layers", "all")
    assert commands == {
        name: ("-c", "512", "--model", f"{folder}/{name}.gguf", *flag, "--alias", name, *tail)
        for name, flag in {
            "chat": (),
            "embed": ("--embeddings",),
            "judge": ("--reranking",),
        }.items()
    }
    assert catalog.notes == (
        f"{folder}/coder.gguf would be named coder, which the configuration uses",
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("llama-server $UNSET", "${UNSET} is not set"),
        ("llama-server -m other.gguf", "the folder's files are the models"),
        ("llama-server -hf a/b", "the folder's files are the models"),
    ],
)
def test_a_mistake_in_the_command_of_an_empty_folder_is_refused(machine, command, message):
    text = json.dumps({"folders": [{"path": ".", "cmd": command}]})
    assert f"folders.0.cmd: {message}" in machine.refusal(text)


async def test_a_model_is_still_measured_while_only_its_prefill_group_runs(machine):
    machine.install()
    write_gguf(machine.folder / "m.gguf", "llama", KEYS, TENSORS)
    entry = {"cmd": f"llama-server -m {machine.folder}/m.gguf", "groups": "auto"}
    config = {
        "groups": {"spare": {"cards": ["ROCm1"]}},
        "models": {"m": entry | {"prefill": {"groups": ["spare"]}}},
    }
    catalog = machine.load(json.dumps(config))
    tracker = MemoryTracker(lambda: catalog, Sampler(catalog.env), list, lambda event: None)
    tracker.launching(1, catalog.models["m"], "spare")
    assert tracker.size("m")
    await tracker.close()


def test_the_log_says_once_that_a_folder_is_served_on_the_cpu(machine, caplog):
    machine.install({})
    for name in "ab":
        write_gguf(machine.folder / f"{name}.gguf", "llama", KEYS, TENSORS)
    with caplog.at_level("INFO", "dealer"):
        ConfigWatcher(machine.write("folders: ."), os.environ).load()
    assert caplog.text.count("llama-server lists no card, so it runs on the CPU") == 1


@pytest.mark.parametrize(
    ("listed", "more", "expected"),
    [
        (["ROCm0", "Vulkan0"], "", ("ROCm0",)),
        (["ROCm0"], "cards: {'box:50052': {vram: 8GiB}}", ("ROCm0", "box:50052")),
        (["Vulkan0"], "same_cards: {Vulkan0: ROCm2}", ("ROCm2",)),
        ([], "", ("CPU0",)),
    ],
)
def test_the_cards_to_choose_from(machine, listed, more, expected):
    machine.install(dict.fromkeys(listed, "a card"))
    catalog = machine.load(f"{more}\nmodels: {{m: {{groups: auto, cmd: llama-server -m m.gguf}}}}")
    [deployment] = catalog.models["m"].deployments
    assert deployment.cards == expected
    first = deployment.on(expected[:1]).command_line().get(flags.DEVICE)
    assert first == (listed[0] if listed else "none")


def test_a_wrapper_is_asked_for_its_cards_and_a_cpu_build_gets_no_others(machine):
    machine.install({})
    machine.install(name="start.sh")
    models = machine.load("""
        models:
          wrapped: {groups: auto, cmd: start.sh -m m.gguf}
          plain: {groups: auto, cmd: llama-server -m m.gguf}
    """).models
    assert [m.deployments[0].cards for m in models.values()] == [tuple(RADEONS), ("CPU0",)]


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("GGML_CUDA_DEVICES=8", "renumbers the cards"),
        ("ROCR_VISIBLE_DEVICES=GPU-1f", "cannot be matched"),
    ],
)
def test_an_automatic_model_of_unknown_numbering_is_not_sent_to_the_cpu(machine, variable, message):
    machine.install()
    text = f"models: {{m: {{groups: auto, cmd: {variable} llama-server -m m.gguf}}}}"
    assert message in machine.refusal(text)


def test_an_automatic_command_may_name_no_card(machine):
    machine.install()
    text = "models: {m: {groups: auto, cmd: llama-server -m m.gguf -md d.gguf -devd ROCm1}}"
    assert "may name no card: the draft is on ROCm1" in machine.refusal(text)


@pytest.fixture
def fit_of(machine, monkeypatch):
    """Size a model of so many GiB, whose cache takes 1 GiB for 8192 of up to 262144 tokens."""
    server = write_server(machine.folder, ["ROCm0", "ROCm1", "ROCm2", "ROCm3"])
    server.write_text(server.read_text().replace("--poll", "--models-memory-margin"))

    def fit_of(gib, args, config="", taken=None, placed="groups: auto"):
        async def measure(line, help, devices):
            context = line.number(flags.CONTEXT) or 262144
            shares = [int(share) for share in line.items(flags.TENSOR_SPLIT)] or [1]
            devices = devices or ["ROCm0"]
            whole = Need(int(gib * GIB), context * GIB // 8192, GIB // 4)
            needs = {d: whole.part(s / sum(shares)) for d, s in zip(devices, shares, strict=True)}
            return Measurement(context, needs, {})

        monkeypatch.setattr(sizing, "measure", measure)
        model = f"{{{placed}, cmd: llama-server -m {gib}.gguf {args}}}"
        catalog = machine.load(f"{config}\nmodels: {{m: {model}}}")
        rooms = {
            card: size - (taken or {}).get(card, 0) * GIB
            for card, size in card_sizes_of(catalog).items()
        }
        found = sizing.size_model(catalog, catalog.models["m"], rooms, catalog.cards)
        return asyncio.run(found).fits[0]

    return fit_of


def test_a_model_gets_the_fewest_cards_and_room_for_the_driver(fit_of):
    assert fit_of(18, "-c 32768").needs == (22.75 * GIB,)
    assert [len(fit_of(gib, "-c 32768").cards) for gib in (27, 27.5, 81)] == [1, 2, 3]
    last_resort = fit_of(122, "-c 32768")
    assert (last_resort.is_possible, last_resort.shares) == (True, False)
    assert not fit_of(130, "-c 512").is_possible
    assert not fit_of(40, "-c 512 --split-mode none").is_possible


def test_the_split_follows_the_room_on_unequal_cards(fit_of):
    fit = fit_of(40, "-c 8192", taken={"ROCm0": 16, "ROCm1": 24, "ROCm3": 30})
    assert (fit.cards, fit.variant.split) == (("ROCm2", "ROCm0"), (2, 1))


def test_a_model_that_fills_its_card_takes_it_whole_and_stays_within_cards(fit_of):
    free = fit_of(18, "")
    assert (len(free.cards), free.shares, free.variant.context) == (1, False, None)
    limited = fit_of(
        18, "", "cards: {" + ", ".join(f"ROCm{n}: {{vram: 28GiB}}" for n in range(4)) + "}"
    )
    assert 0.95 * 9.25 * 8192 < limited.variant.context <= 9.25 * 8192


def test_a_model_that_may_spill_keeps_llama_cpps_margin_and_shares_only_one_card(fit_of):
    alone = fit_of(18, "-c 8192 --fit on")
    assert (alone.needs, alone.shares) == ((20.75 * GIB,), True)
    assert not fit_of(40, "-c 8192 --fit on").shares


def test_a_model_shares_no_card_on_which_its_need_is_unknown(fit_of, machine):
    assert fit_of(8, "-c 512 -dev ROCm0", placed="vram: auto").shares
    assert not fit_of(8, "-c 512 -dev ROCm0 -ot exps=ROCm1", placed="vram: auto").shares
    renumbered = "vram: auto, env: {GGML_CUDA_DEVICES: 8}"
    assert not fit_of(8, "-c 512 -dev ROCm0", placed=renumbered).shares


def test_a_command_whose_claim_has_changed_is_measured_again(fit_of):
    assert len(fit_of(8, "-c 512", placed="vram: auto").needs) == 4
    more = "groups: {cpu: {cards: CPU0}}"
    assert len(fit_of(8, "-c 512", more, placed="vram: auto").needs) == 5


def test_dense_weights_on_the_cpu_leave_fit_no_layers_to_move(fit_of):
    assert fit_of(18, "-c 8192 --fit on --n-cpu-ffn 4").needs == (19.75 * GIB,)
    assert fit_of(40, "-c 8192 --fit on --n-cpu-ffn 4").shares
