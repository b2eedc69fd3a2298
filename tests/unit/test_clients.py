"""What `llama-dealer client` prints. The real clients run on it in tests/real."""

import asyncio
import json
import os
import subprocess
import tomllib
from argparse import ArgumentParser, Namespace

import pytest
import yaml

from proxy.catalog.build import load_catalog
from proxy.catalog.metadata import LoadReports
from proxy.cli import client, opencode
from proxy.errors import DealerError
from proxy.paths import state_folder
from tests.support.gguf_files import write_gguf


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name in ("DEALER_URL", "DEALER_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    write_gguf(tmp_path / "m.gguf", "llama", {"context_length": 262144, "block_count": 2})
    write_gguf(tmp_path / "eyes.gguf", "clip", other={"clip.has_vision_encoder": True})


@pytest.fixture
def run(tmp_path, capsys):
    def run(command, arguments, models, **config):
        path = tmp_path / "config.yaml"
        path.write_text(yaml.safe_dump({"models": models} | config, sort_keys=False))
        parser = ArgumentParser()
        command.add_arguments(parser)
        assert command.run(parser.parse_args([*arguments, "--config", str(path)])) == 0
        return capsys.readouterr()

    return run


@pytest.fixture
def printed(run):
    def printed(models, url=None, **config):
        text, notes = run(opencode, ["--url", url] if url else [], models, **config)
        document = json.loads(text)
        provider = document["provider"]["llama-dealer"]
        return Namespace(text=text, notes=notes, default=document["model"], **provider)

    return printed


def llama(flags="-c 65536", **settings):
    return {"cmd": f"./llama-server -m m.gguf --device ROCm0 {flags}", **settings}


def test_every_chat_model_with_its_limits(printed):
    aliases = {"plain": {}, "big:high": {"defaults": {"reasoning_effort": "high"}}}
    result = printed(
        {
            "embed": llama("--embeddings"),
            "hidden": llama(unlisted=True),
            "eyes": llama("-c 65536 -np 2 --mmproj eyes.gguf", name="With eyes"),
            "big": llama("-c 0", aliases=aliases, preload=True),
        },
        pools={"any": ["eyes", "big"]},
    )
    assert {name: model["limit"] for name, model in result.models.items()} == {
        "eyes": {"context": 32768, "output": 8192},
        "big": {"context": 262144, "output": 32000},
        "big:high": {"context": 262144, "output": 32000},
        "any": {"context": 32768, "output": 8192},
    }
    seeing = [name for name, m in result.models.items() if "image" in m["modalities"]["input"]]
    assert seeing == ["eyes"]
    assert result.models["eyes"]["name"] == "With eyes"
    assert (result.default, result.notes) == ("llama-dealer/big", "")
    assert "apiKey" not in result.options


def test_of_several_groups_the_smallest_context_counts(printed):
    groups = {"small": {"cards": ["ROCm0"]}, "large": {"cards": ["ROCm1"]}}
    model = llama(groups=["large", {"group": "small", "args": "-c 20480"}])
    assert printed({"a": model}, groups=groups).models["a"]["limit"]["context"] == 20480


@pytest.mark.parametrize(
    ("model", "context", "note"),
    [
        ({"url": "http://127.0.0.1:1"}, None, "is unknown"),
        ({"cmd": "./llama-server -hf org/model --device ROCm0"}, None, "load it once"),
        (llama(""), 262144, "lowers it until the model fits"),
        (llama("-c 524288 --rope-scaling yarn --rope-scale 2"), 262144, "YaRN"),
        (llama("-c 8192"), 8192, "is tight"),
        (llama("-c 4096"), 4096, "is too small"),
    ],
)
def test_it_says_where_a_limit_is_unknown_or_doubtful(printed, model, context, note):
    result = printed({"a": model, "b": llama("--fit off")})
    assert result.models["a"].get("limit", {}).get("context") == context
    (line,) = result.notes.splitlines()
    assert line.startswith("llama-dealer: a: ")
    assert note in line


def test_the_last_load_counts_until_the_command_changes(printed, tmp_path):
    printed({"a": llama("")})
    model = load_catalog(tmp_path / "config.yaml", os.environ).models["a"]
    props = {"default_generation_settings": {"n_ctx": 50176}, "modalities": {"vision": True}}
    asyncio.run(LoadReports(state_folder(os.environ)).record(model, 1, props))
    result = printed({"a": llama("")})
    assert (result.models["a"]["limit"]["context"], result.notes) == (50176, "")
    assert result.models["a"]["attachment"]
    assert printed({"a": llama("-c 65536")}).models["a"]["limit"]["context"] == 65536


def test_the_key_is_a_reference_and_names_are_not(printed):
    name = "{file:notes} {env:HOME}"
    result = printed({"a": llama(name=name)}, api_keys=["open-sesame"], listen="0.0.0.0:9000")
    assert result.options["apiKey"] == "{env:DEALER_API_KEY}"
    assert result.options["baseURL"] == "http://127.0.0.1:9000/v1"
    assert "sesame" not in result.text + result.notes
    assert result.models["a"]["name"] == name
    assert (result.text.count("{env:"), result.text.count("{file:")) == (1, 0)


@pytest.mark.parametrize("url", ["box:8080", "http://box:8080/", "http://box:8080/v1"])
def test_the_url_as_people_type_it(printed, url):
    assert printed({"a": llama()}, url).options["baseURL"] == "http://box:8080/v1"


def test_it_outwaits_the_proxys_longest_silence(printed):
    options = printed({"a": llama()}, timeouts={"hold_status": "10m", "keep_alive": "20m"}).options
    assert options["headerTimeout"] > 600_000
    assert options["chunkTimeout"] > 1_200_000


def test_refusals(printed):
    with pytest.raises(DealerError, match="no chat model"):
        printed({"a": llama("--reranking")})
    with pytest.raises(DealerError, match="give --url"):
        printed({"a": llama()}, listen="127.0.0.1:0")


def sourced(text, **env):
    """The environment of a program that a shell starts after these lines."""
    shell = subprocess.run(["sh", "-c", f"{text}env -0"], env=env, capture_output=True, check=True)
    return dict(item.split("=", 1) for item in shell.stdout.decode().split("\0") if item)


def test_opencode_is_short_for_client_opencode(run):
    assert run(client, ["opencode"], {"a": llama()}) == run(opencode, [], {"a": llama()})


def test_claude_code_gets_one_model_with_its_context(run):
    name = "it's $HOME; `x`"
    models = {"other": llama(), name: llama("-c 131072 -np 2")}
    text, notes = run(client, ["claude", "--model", name], models, api_keys=["open-sesame"])
    env = sourced(text, DEALER_API_KEY="mine", ANTHROPIC_API_KEY="for-another-service")
    assert {value for key, value in env.items() if key.endswith("_MODEL")} == {name}
    assert env["ANTHROPIC_BASE_URL"] == "http://127.0.0.1:8080"
    assert env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "65536"
    assert int(env["API_TIMEOUT_MS"]) == int(env["CLAUDE_STREAM_IDLE_TIMEOUT_MS"]) > 1800_000
    assert env["ANTHROPIC_AUTH_TOKEN"] == "mine" and "ANTHROPIC_API_KEY" not in env
    assert "sesame" not in text + notes


def test_a_forgotten_key_leaves_claude_code_pointed_at_the_proxy(run):
    text, _ = run(client, ["claude"], {"a": llama()}, api_keys=["open-sesame"])
    script = f"trap 'echo $ANTHROPIC_BASE_URL' EXIT\n{text}"
    shell = subprocess.run(["sh", "-c", script], env={}, capture_output=True)
    assert b"DEALER_API_KEY" in shell.stderr and shell.stdout == b"http://127.0.0.1:8080\n"


def test_claude_codes_background_tasks_go_to_a_low_alias_of_the_same_model(run):
    low = {"priority": "low"}
    models = {"a": llama(aliases={"other": low}), "b": llama(aliases={"plain": {}, "idle": low})}
    text, notes = run(client, ["claude"], models, default_model="b")
    env = sourced(text)
    assert (env["ANTHROPIC_MODEL"], env["ANTHROPIC_DEFAULT_HAIKU_MODEL"], notes) == (
        "b",
        "idle",
        "",
    )
    assert "{priority: low}" in run(client, ["claude"], {"a": llama()}).err


def test_codex_gets_valid_toml(run):
    name = 'a"\N{LLAMA}'
    settings = {"api_keys": ["open-sesame"], "timeouts": {"queue": "9h"}}
    text, _ = run(client, ["codex"], {name: llama()}, **settings)
    config = tomllib.loads(text)
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == (name, 65536)
    assert config["model_auto_compact_token_limit"] == 49152
    assert provider["stream_idle_timeout_ms"] > 9 * 3600_000
    assert provider["env_key"] == "DEALER_API_KEY" and "sesame" not in text


@pytest.mark.parametrize(("card", "task_model"), [("ROCm0", ""), ("ROCm1", "small")])
def test_open_webui_gets_a_task_model_only_if_that_causes_no_swap(run, card, task_model):
    models = {"big": llama(), "small": llama(f"-c 4096 --device {card}", preload=True)}
    env = sourced(run(client, ["open-webui"], models).out, AIOHTTP_CLIENT_TIMEOUT="300")
    assert (env["TASK_MODEL_EXTERNAL"], env["AIOHTTP_CLIENT_TIMEOUT"]) == (task_model, "")
    assert json.loads(env["OPENAI_API_CONFIGS"])["0"]["headers"] == {"X-Dealer-Task": "{{TASK}}"}


def test_open_webui_asks_for_no_title_where_it_would_take_the_only_slot(run):
    def titles(**models):
        return sourced(run(client, ["open-webui"], models).out).get("ENABLE_TITLE_GENERATION")

    assert titles(a=llama(), b=llama("-np 1")) == "false"
    assert titles(a=llama(), e=llama("-np 1 --embeddings")) is None
    assert titles(b=llama("-np 1"), small=llama("--device ROCm1", preload=True)) is None


@pytest.mark.parametrize(("name", "message"), [("bog", "did you mean big"), ("e", "a chat model")])
def test_a_wrong_model_is_refused(run, name, message):
    with pytest.raises(DealerError, match=message):
        run(client, ["codex", "--model", name], {"big": llama(), "e": llama("--embeddings")})
