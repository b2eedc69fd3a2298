import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[3] / "config.example.yaml"
SECRET = "s3cr3t-value"


def report(machine, text):
    status, output, _ = machine.run("check", "--config", machine.write(text), "--json")
    assert status == 0
    return json.loads(output)


def test_the_example_passes_without_llama_server_or_models(machine):
    status, output, _ = machine.run("check", "--config", EXAMPLE)
    assert status == 0
    assert "gemma\n  on ROCm0 (group solo)\n" in output
    assert "  gemma: with qwen\n  qwen: with gemma\n  deepseek: with no other model\n" in output
    assert "warning: gemma, qwen, deepseek: the program llama-server is not on PATH" in output
    assert "socket" in output


def test_a_shown_command_can_be_pasted_into_a_shell(machine):
    flags = ["--chat-template-kwargs", '{"a": 1}', *["--lora", "/some/long path.gguf"] * 9]
    model = {"cmd": shlex.join(["llama-server", *flags, "-dev", "none"]), "env": {"A": "b c"}}
    _, output, _ = machine.run("check", "-c", machine.write(json.dumps({"models": {"m": model}})))
    command = output.partition("\n\n")[0].split("\n", 2)[2]
    assert "\\\n" in command
    words = shlex.split(command.replace("\\\n", ""))
    assert words == ["A=b c", "llama-server", *flags, "-dev", "none", "--alias", "m"]


def test_a_bad_file_fails_with_one_message(machine):
    status, output, _ = machine.run("check", "-c", machine.write("models: {a: {cnd: x}}"))
    assert (output, status.split(": ", 2)[2]) == (
        "",
        "models.a.cnd: unknown key; did you mean cmd?",
    )


@pytest.mark.parametrize("words", [["check", "--schema"], ["--help"]], ids=["long", "short"])
def test_output_to_a_full_disk_fails_with_one_message(words):
    with Path("/dev/full").open("w") as full:
        argv = [sys.executable, "-E", "-m", "proxy", *words]
        run = subprocess.run(
            argv, cwd=EXAMPLE.parent, stdout=full, stderr=subprocess.PIPE, text=True, check=False
        )
    message = "llama-dealer: cannot write its output: No space left on device\n"
    assert (run.returncode, run.stderr) == (1, message)


def test_three_models_on_two_cards_are_not_said_to_run_all_at_once(machine):
    groups = {name: {"cards": [f"CPU{n}"]} for n, name in enumerate("xy")}
    models = {name: {"cmd": "llama-server -hf a/b", "groups": list(groups)} for name in "abc"}
    path = machine.write(json.dumps({"groups": groups, "models": models}))
    assert "a, b, c (on CPU0 or CPU1, several at once)" in machine.run("check", "-c", path)[1]


def test_vram_and_second_groups_let_models_run_together(machine):
    machine.install()
    text = """
        groups: {a: {cards: [ROCm0]}, b: {cards: [ROCm1]}}
        models:
          chat: {cmd: llama-server, groups: a, vram: 24GiB}
          embed: {cmd: llama-server, groups: a, vram: 2GiB}
          big: {cmd: llama-server, groups: a, vram: 31GiB}
          roams: {cmd: llama-server, groups: [a, b]}
    """
    result = report(machine, text)
    assert result["models"]["chat"]["runs_with"] == ["embed", "roams"]
    assert result["models"]["big"]["runs_with"] == ["roams"]
    assert result["warnings"] == []


@pytest.mark.parametrize(
    ("first", "second", "warning"),
    [
        ("pinned: true, preload: true", "", "every request for b will be refused"),
        ("preload: true", "preload: true", "b is preloaded, but needs the cards of preloaded a"),
        ("groups: rows", "", "a: today's llama.cpp splits by row only"),
        ("vram: 40GiB", "", "a: its vram exceeds ROCm0's 32.0 GiB"),
        ("vram: 1GiB, groups: far", "", "a: vram has no effect on box:1"),
        ("groups: typo", "", "a: ROCm9 is not among this machine's cards"),
        ("replicas: 2, groups: [one, two]", "", "no second replica"),
        ("env: {ROCR_VISIBLE_DEVICES: GPU-1f}", "", "more cards than it needs: a mask by UUID"),
    ],
)
def test_warnings(machine, first, second, warning):
    machine.install()
    text = f"""
        groups:
          one: {{cards: [ROCm0]}}
          two: {{cards: [ROCm0, ROCm1]}}
          rows: {{cards: [ROCm0], split: row}}
          far: {{cards: ["box:1"]}}
          typo: {{cards: [ROCm9]}}
        models:
          a: {{cmd: llama-server -dev ROCm0, {first}}}
          b: {{cmd: llama-server -dev ROCm0, {second}}}
    """
    (found,) = report(machine, text)["warnings"]
    assert warning in found


def test_admitting_every_site_without_a_key_gets_a_warning(machine):
    text = "allowed_origins: '*'\nmodels: {a: {url: 'http://box'}}\n"
    assert "any site you visit" in report(machine, text)["warnings"][0]
    assert report(machine, text + "api_keys: k")["warnings"] == []


def test_two_hundred_models_are_summed_up_in_a_few_lines(machine):
    models = {f"m{n}": {"cmd": f"llama-server -dev ROCm{n % 4}"} for n in range(200)}
    _, output, _ = machine.run("check", "-c", machine.write(json.dumps({"models": models})))
    summary = output.partition("Can run together\n")[2]
    assert "m0, m4, m8, m12, m16 and 45 more (on ROCm0, one at a time): with every other" in summary
    assert summary.count("\n") < 14


@pytest.mark.parametrize(
    "model",
    [
        {"cmd": f"llama-server --hf-token {SECRET}"},
        {"cmd": f"llama-server -hft {SECRET}"},
        {"cmd": f"HF_TOKEN={SECRET} llama-server"},
        {"cmd": "llama-server", "env": {"API_KEY_2": SECRET}},
        {"cmd": "llama-server", "env": {"HF_TOKEN_READ": SECRET}},
        {"cmd": "llama-server --tags ${INHERITED_TOKEN}"},
        {"cmd": f"llama-server -mu https://me:{SECRET}@host/m.gguf"},
        {"cmd": f"llama-server -mu https://{SECRET}@host/m.gguf"},
        {"cmd": f"llama-server -mu 'https://host/m.gguf?a=1&token={SECRET}'"},
        {"cmd": f"""llama-server --ui-config '{{"apiKey": "{SECRET}"}}'"""},
        {"cmd": "llama-server", "groups": [{"group": "g", "args": f"-hft {SECRET}"}]},
        {"cmd": f"x --port $PORT --api-key={SECRET}", "engine": "other", "groups": []},
        {"cmd": f"docker run -e HF_TOKEN={SECRET} -p $PORT:80", "engine": "other", "groups": []},
        {"cmd": "llama-server", "stop_cmd": f"curl -H 'x-api-key: {SECRET}'"},
        {"cmd": "llama-server", "stop_cmd": f"curl -H 'Authorization: Bearer {SECRET}'"},
        {"url": f"http://me:{SECRET}@host"},
    ],
)
def test_secrets_are_masked(machine, model):
    machine.setenv("LLAMA_ARG_HF_REPO", "a/b")
    if "INHERITED" in str(model):
        machine.setenv("INHERITED_TOKEN", SECRET)
    path = machine.write(json.dumps({"groups": {"g": {"cards": "CPU0"}}, "models": {"m": model}}))
    status, output, _ = machine.run("check", "-c", path)
    assert status == 0
    assert "***" in output
    assert SECRET not in output + machine.run("check", "-c", path, "--json")[1]


def test_ordinary_values_are_not_masked(machine):
    command = "llama-server -m a --image-max-tokens 64 --cache-type-k q8_0 --keep 5 -dev none"
    result = report(machine, f"models: {{m: {{cmd: {command}}}}}")
    assert result["models"]["m"]["deployments"][0]["command"] == f"{command} --alias m"


@pytest.mark.parametrize(
    "text",
    [
        f"models: {{m: {{url: 'http://me:{SECRET}@host:port'}}}}",
        f"models: {{m: {{url: 'http://host', api_key: [{SECRET}]}}}}",
        f"models: {{m: {{cmd: llama-server --api-key={SECRET}}}}}",
        f"models: {{m: {{cmd: llama-server -hft '{SECRET}}}}}",
        f"api_keys: '[{SECRET}'",
    ],
)
def test_a_refusal_repeats_no_secret(machine, text):
    assert SECRET not in machine.refusal(text)


def test_a_command_without_a_model_is_an_error_unless_a_wrapper_may_add_one(machine):
    machine.install(name="start.sh")
    path = machine.write("""
        models:
          forgot: {cmd: llama-server --ctx-size 512 --device none}
          wrapped: {cmd: start.sh --device none}
          preset: {cmd: llama-server --gpt-oss-20b-default --device none}
    """)
    status, output, _ = machine.run("check", "-c", path)
    assert status == 1
    assert "\nerror: forgot: the command names no model; add --model" in output
    assert "has 1 error: 3 models" in output


def test_virtual_cards_and_a_limit_on_an_unknown_card_get_warnings(machine):
    machine.install()
    machine.setenv("GGML_CUDA_DEVICES", "8")
    text = "cards: {ROCm7: {vram: 1GiB}}\nmodels: {a: {cmd: llama-server -dev ROCm0}}"
    virtual, unknown = report(machine, text)["warnings"]
    assert virtual.startswith("GGML_CUDA_DEVICES gives one card several names")
    assert unknown.startswith("`cards` names ROCm7")


def test_thousands_of_like_models_are_compared_once(machine, monkeypatch):
    compared = []
    monkeypatch.setattr("proxy.tools.check.can_coexist", lambda *pair: not compared.append(pair))
    models = {f"m{n}": {"url": f"http://box:{n + 1}"} for n in range(2000)}
    status, output, _ = machine.run("check", "-c", machine.write(json.dumps({"models": models})))
    assert (status, len(compared)) == (0, 1)
    assert "and 1995 more (on no card, all at once)" in output
