"""From the command line to variants, and from a variant back to configuration."""

import argparse
import os
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from proxy.catalog.build import load_catalog
from proxy.cli import sweep as command
from proxy.errors import DealerError
from proxy.records import Usage
from proxy.tools.sweep.axes import env_axis, flag_axes
from proxy.tools.sweep.keys import sweep_id
from proxy.tools.sweep.ranking import Run, Sample
from proxy.tools.sweep.resume import FILE_NAME, ResumeFile, default_folder
from proxy.tools.sweep.session import Session, plan_grid
from proxy.tools.sweep.winner import advice, as_configuration

CONFIG = """
fragments: {common: --jinja --poll 50}
groups:
  solo: {cards: [ROCm0], split: none}
  pair: {cards: [ROCm2, ROCm3], split: tensor}
  all: {cards: [ROCm3, ROCm2, ROCm1, ROCm0], split: layer}
pools: {any: [big, pasted]}
models:
  big:
    groups: [{group: all, args: "--tensor-split 11,12,12,8"}, pair]
    prefill: {groups: [solo]}
    env: {KEEP: "1"}
    cmd: A=1 FOLDER/server --port 8080 -m FOLDER/m.gguf -c 4096 ${common} -ot 'x\\.(a|b)$=CPU'
  pasted:
    cmd: FOLDER/server -m FOLDER/m.gguf --device ROCm2,ROCm3 --spec-draft-device ROCm3
  far: {url: "http://127.0.0.1:1"}
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "server").touch(0o755)
    (tmp_path / "m.gguf").touch()
    (tmp_path / "config.yaml").write_text(CONFIG.replace("FOLDER", str(tmp_path)))
    return tmp_path / "config.yaml"


def grid_of(config, name, words="", groups=(), orders=False, more=()):
    axes = [*more, *flag_axes(shlex.split(words))]
    return plan_grid(load_catalog(config, os.environ), name, axes, groups, orders)


def variants(*arguments, **options):
    return grid_of(*arguments, **options).variants()


def text(deployment):
    return " ".join(deployment.argv)


def test_values_may_hold_commas_and_minus_signs():
    axes = flag_axes(shlex.split("-ts 1,2 2,1 --prio -1 unset --jinja '-b 1 -ub 1' '-b 2'"))
    assert [[choice.value for choice in axis.choices] for axis in axes] == [
        ["1,2", "2,1"],
        ["-1", "unset"],
        ["set", "unset"],
        ["-b 1 -ub 1", "-b 2"],
    ]
    assert flag_axes(["--cache-type-k q8_0"])[0].choices[0].options[0].values == ("q8_0",)
    assert axes[3].choices[1].removed == ("-b", "-ub")
    assert len(flag_axes(["-b 1", "-b 2", "--vary", "-t 1", "-t 2"])) == 2


def test_the_baseline_is_the_proxys_command_and_counts_once(config):
    baseline, *_ = variants(config, "big", "--poll 0")
    assert baseline.deployment == load_catalog(config, os.environ).models["big"].deployments[0]
    assert baseline.values == ("50",)

    found = variants(config, "big", "--ctx-size 8192 4096")
    assert [v.label for v in found] == ["--ctx-size 4096 (as configured)", "--ctx-size 8192"]
    assert "-c 4096" not in text(found[1].deployment)


def test_a_change_leaves_the_models_other_groups_alone(config):
    changed = variants(config, "big", "--poll unset -ts 1,1,1,1")[1]
    tried, other = map(text, changed.model.deployments)
    assert "-ts 1,1,1,1" in tried and "--poll" not in tried and "11,12" not in tried
    assert "--poll 50" in other and "-ts" not in other


def test_groups_and_card_orders(config):
    assert [v.deployment.group for v in variants(config, "big")] == ["all", "pair"]
    assert not variants(config, "big", groups=["solo"])[1].problem  # its prefill group
    orders = {v.deployment.cards for v in variants(config, "big", orders=True)}
    assert len(orders) == 24
    assert variants(config, "pasted", orders=True)[1].deployment.cards == ("ROCm3", "ROCm2")
    _, outside = variants(config, "pasted", groups=["solo"])
    assert "the draft is on ROCm3, outside this group" in outside.problem


@pytest.mark.parametrize(
    ("name", "words", "groups"),
    [
        ("big", "--device ROCm1,ROCm0 -sm row unset --jinja -ts 1,1", []),
        ("big", '--poll 0 unset --reasoning-budget-message "it\'s: # done"', ["solo", "pair"]),
        ("pasted", "-ub 256 --spec-draft-device unset", ["solo", "all"]),
        ("pasted", "--device ROCm3 none", []),
    ],
)
def test_what_is_pasted_runs_what_was_measured(config, name, words, groups):
    original = load_catalog(config, os.environ).models[name]
    found = variants(config, name, words, groups, more=[env_axis("A", ["on", "unset"])])
    assert len(found) > 4
    for variant in found:
        printed = yaml.safe_load(as_configuration(variant, original))
        merged = yaml.safe_load(config.read_text())
        merged["groups"] |= printed.get("groups", {})
        merged["models"][name] |= printed["models"][name]
        merged["models"][name].pop("prefill", None)
        pasted = config.with_name("pasted.yaml")
        pasted.write_text(yaml.safe_dump(merged))
        assert (
            load_catalog(pasted, os.environ).models[name].deployments == variant.model.deployments
        )


@pytest.mark.parametrize("file", ["server", "m.gguf", "libggml-hip.so"])
def test_a_key_follows_the_binary_and_the_weights(config, file):
    config.with_name("libggml-hip.so").touch()
    before = variants(config, "pasted")[0].key
    assert variants(config, "pasted")[0].key == before
    config.with_name(file).write_text("rebuilt")
    assert variants(config, "pasted")[0].key != before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bog", "did you mean big"),
        ("any", "is a pool"),
        ("far", "only a llama-server"),
        ("big --groups par", "did you mean pair"),
        ("big --groups solo --orders", "2 to 6 cards"),
        ("big --orders --vary -dev ROCm0", "--device is varied twice"),
        ("big --vary", "needs flags"),
        ("big --vary 4 8", "starts with a flag"),
        ("big --vary --threads=4", "space for the ="),
        ("big --vary -t 4 --repeats 3", "put it before --vary"),
        ("big --vary --port 1", "sets --port itself"),
        ("big --env A", "a name and its values"),
        ("big --prompt ' '", "prompt is empty"),
        ("big --prompt-file nowhere.txt", "cannot read nowhere.txt"),
        ("big --vary -m /nowhere.gguf", "nowhere.gguf does not exist"),
        ("big --rank-by energy", "gives no power readings"),
        ("big --vary " + " ".join(f"--x{n} 1 2 3 4" for n in range(20)), "a sweep takes 2000"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(config, arguments, message, monkeypatch):
    monkeypatch.chdir(config.parent)
    monkeypatch.setenv("LLAMA_DEALER_ROOT", str(config.parent))
    monkeypatch.delattr(Session, "run")
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    with pytest.raises(DealerError, match=message):
        command.run(parser.parse_args(["-c", str(config), *shlex.split(arguments)]))


def advised(config, *arguments, **options):
    """The advice for the grid's last variant."""
    grid = grid_of(config, *arguments, **options)
    text = advice(grid, grid.variants()[-1], ["llama-dealer", "try"])
    return [line.strip() for line in text.splitlines()]


def test_the_advice_names_only_what_changes(config):
    _, *changes, _, try_line = advised(config, "big", "--ctx-size 8192 --poll 50 --grammar 'a|b'")
    assert changes == ["replace -c 4096 with --ctx-size 8192", "add --grammar 'a|b'"]
    assert try_line == "llama-dealer try big -- --ctx-size 8192 --grammar 'a|b'"
    assert advised(config, "big", "--poll 50 --jinja set -ub unset", ["all"]) == []
    assert advised(config, "big", "-sm tensor")[-1].endswith("big -- -sm tensor")
    assert advised(config, "pasted", orders=True)[-1].endswith("pasted -- --device ROCm3,ROCm2")


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"words": "--poll unset"}, "remove --poll 50"),
        ({"groups": ["pair"]}, "put pair first in its groups"),
        ({"words": "-dev ROCm1"}, "define the group all-2: {cards: [ROCm1], split: layer}"),
        ({"more": [env_axis("KEEP", ["unset"])]}, "remove KEEP from its env"),
    ],
)
def test_there_is_no_try_line_for_what_try_cannot_run(config, options, change):
    lines = advised(config, "big", **options)
    assert lines[1] == change and lines[-1].startswith("`try` cannot")


def test_a_resume_file_of_the_first_release_is_found_and_read_whole(tmp_path, monkeypatch):
    def stat(path, **options):  # with the times that the files had for that release
        real = os.stat(path, **options)  # noqa: PTH116
        return SimpleNamespace(
            st_mode=real.st_mode, st_size=real.st_size, st_mtime_ns=1, st_ctime_ns=2
        )

    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        monkeypatch.delenv(name)
    Path("server").touch(0o755)
    for name, content in {
        "m.gguf": "weights",
        "libggml-hip.so": "lib",
        "style.gguf": "lora",
    }.items():
        Path(name).write_text(content)
    model = {
        "groups": ["pair"],
        "env": {"GGML_CUDA_P2P": "1"},
        "cmd": "./server -m m.gguf -c 4096 --jinja -ctk q8_0 -np 2 --lora style.gguf -ngl 99 -t 2",
    }
    groups = {"pair": {"cards": ["ROCm2", "ROCm3"], "split": "tensor"}}
    Path("config.yaml").write_text(yaml.safe_dump({"groups": groups, "models": {"m": model}}))
    old = Path("sweep-m-23e941")
    old.mkdir()
    shutil.copy(Path(__file__).parent / "data/sweep-format-1.jsonl", old / FILE_NAME)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "stat", stat)
        keys = [variant.key for variant in variants(Path("config.yaml"), "m", "-ub 256 8192")]

    sweep = sweep_id(keys, "Hi", 8)
    assert default_folder("m", sweep) == old
    usage = Usage(
        prompt_tokens=50,
        generated_tokens=8,
        prefilled_tokens=50,
        prompt_seconds=0.5,
        decoded_tokens=7,
        decode_steps=4,
        generation_seconds=0.25,
        draft_tokens=6,
        draft_accepted_tokens=3,
    )
    samples = [Sample(usage, "2b424db8", 12.5), Sample(usage, "2b424db8")]
    with ResumeFile(old, sweep, fresh=False) as resume:
        assert resume.earlier_runs == [
            Run(keys[0], samples, None, False, 3.5, 400 << 20, 100 << 20, (31, 31), True),
            Run(keys[2], [], "m exited", True, 1),
        ]


def test_the_advice_replaces_a_repeated_flag_as_a_whole(config):
    config.write_text(
        config.read_text().replace("--spec-draft-device ROCm3", "-ot a=CPU -ot b=CPU")
    )
    assert advised(config, "pasted", "-ot b=CPU")[1] == "replace -ot a=CPU -ot b=CPU with -ot b=CPU"
    assert advised(config, "pasted", "-ot unset")[1] == "remove -ot a=CPU -ot b=CPU"
    more = advised(config, "pasted", "'-ot c=CPU -ot b=CPU'")
    assert more[-1].endswith("pasted -- -ot c=CPU -ot b=CPU")
