import json
import os
import shlex
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.config.shell import split_command
from proxy.gpu.sensors import match_family
from proxy.tools.importers.swap_file import (
    SwapGroup,
    SwapMatrix,
    together_by_groups,
    together_by_matrix,
)
from proxy.tools.importers.swap_macros import Macros
from tests.support.sysfs import four_cards

SWAP = """
healthCheckTimeout: 900
globalTTL: 300
logLevel: debug
apiKeys: ["${env.FRONT_KEY}"]
macros:
  ctx: 8192
  warmth: 0.6
  server: |
    /opt/llama/llama-server --port ${PORT}
    --flash-attn on
  sized: --ctx-size ${ctx}
models:
  zephyr:
    ttl: 0
    macros: {ctx: 32768}
    env: [CUDA_VISIBLE_DEVICES=1, "HF_TOKEN=${env.FRONT_KEY}"]
    cmd: |
      # the owner's favourite
      ${server} \\
        --model /srv/${MODEL_ID}.gguf ${sized}
    aliases: [daily]
    concurrencyLimit: 4
    filters:
      stripParams: top_k, model
      setParams: {temperature: "${warmth}", stream: true, note: "1e5", mode: no, a.b: null}
      setParamsByID:
        "${MODEL_ID}:deep": {chat_template_kwargs: {effort: high}}
  3.10:
    cmd: ${server} -m /srv/small.gguf ${sized}
    env: [CUDA_VISIBLE_DEVICES=0]
    unlisted: true
  speech:
    cmd: docker run --name ${MODEL_ID} -p 9100:9100 speech --port 9100 --api-key abc
    cmdStop: docker stop ${MODEL_ID}
    proxy: http://127.0.0.1:9100
    checkEndpoint: /ready
    useModelName: large-v3
groups:
  both: {swap: false, members: [zephyr, 3.10, speech]}
hooks: {on_startup: {preload: [daily]}}
peers:
  attic: {proxy: "http://attic:8080", apiKey: "${env.FRONT_KEY}", models: [zephyr, tiny]}
selectors:
  any: {strategy: warm, targets: [zephyr, attic/tiny]}
"""

PRESET = """
version = 1
[*]
c = 4096 ; for all
jinja = true
mlock = true

[vision]
model = /srv/my models/v.gguf
LLAMA_ARG_DEVICE = ROCm1
chat-template-kwargs = {"a": "$b"}
no-mmap = 1
alias = eyes, sight
load-on-startup = true
sleep-idle-seconds = 60
stop-timeout = 30

[org/repo:Q4_0]
LLAMA_ARG_CTX_SIZE=512#short
mlock = off
Device = "ROCm1"

[org/b:UD-q4_k_xl]
"""


def imported(machine, text, name="swap.yaml"):
    status, output, notes = machine.run("import", machine.write(text, name))
    assert status == 0, status
    machine.setenv("FRONT_KEY", "front-secret")
    assert machine.run("check", "-c", machine.write(output))[0] == 0
    return machine.load(output), output, notes


def command(catalog, name):
    return " ".join(catalog.models[name].deployments[0].argv)


def test_a_llama_swap_file(machine):
    catalog, output, notes = imported(machine, SWAP)
    assert list(catalog.models) == ["zephyr", "3.10", "speech", "attic/zephyr", "attic/tiny"]
    zephyr, small, speech, remote, tiny = (model.settings for model in catalog.models.values())
    assert "--model /srv/zephyr.gguf --ctx-size 32768" in command(catalog, "zephyr")
    assert "-m /srv/small.gguf --ctx-size 8192" in command(catalog, "3.10")
    assert "    cmd: |\n      # the owner's favourite\n      ${server} \\\n" in output
    assert (zephyr.ttl, small.ttl, small.load_timeout) == (0, 300, 900)
    assert zephyr.preload and small.unlisted
    assert zephyr.remove == ["top_k"]
    assert zephyr.overrides == {"temperature": 0.6, "note": "1e5", "mode": "no", "a": {"b": None}}
    assert zephyr.aliases["zephyr:deep"].overrides == {"chat_template_kwargs": {"effort": "high"}}
    assert "-p 9100:9100 speech --port 9100" in command(catalog, "speech")
    assert speech.url == "http://127.0.0.1:9100"
    assert (speech.health, speech.served_name, speech.api_key) == ("/ready", "large-v3", "abc")
    assert catalog.models["speech"].stop_argv == ("docker", "stop", "speech")
    assert (remote.served_name, remote.aliases, list(tiny.aliases)) == ("zephyr", {}, ["tiny"])
    assert [catalog.config.api_keys[0].key, tiny.api_key] == ["front-secret"] * 2
    assert catalog.config.pools == {"any": ["zephyr", "attic/tiny"]}
    cards = [set(model.deployments[0].cards) for model in catalog.models.values()]
    assert cards[:3] == [{"CUDA1"}, {"CUDA0"}, {"CUDA0", "CUDA1", "all"}]
    for remark in ("logLevel", "concurrencyLimit", "`stream`", "FRONT_KEY: not set", "`vram`"):
        assert remark in notes


def test_a_secret_that_is_set_stays_a_reference(machine):
    machine.setenv("FRONT_KEY", "front-secret")
    machine.setenv("DEALER_LISTEN", "bad address")
    _, output, notes = machine.run("import", machine.write(SWAP))
    assert output.count("${FRONT_KEY}") == 4
    assert "front-secret" not in output + notes


def test_windows_line_ends_change_nothing(machine):
    for text in (SWAP, PRESET):
        saved = "\N{BYTE ORDER MARK}" + text.replace("\n", "\r\n")
        clean = machine.run("import", machine.write(text, "file"))
        assert clean[0] == 0
        assert machine.run("import", machine.write(saved, "file")) == clean


def test_models_whose_cards_are_unknown_never_run_together(machine):
    commands = ["llama-server -m m", "vllm serve", "./start.sh", "docker run --gpus device=1 x"]
    models = {f"m{n}": {"cmd": f"{cmd} --port ${{PORT}}"} for n, cmd in enumerate(commands)}
    catalog, _, notes = imported(machine, json.dumps({"models": models}))
    for a, b in combinations(catalog.models.values(), 2):
        assert set(a.deployments[0].cards) & set(b.deployments[0].cards)
    assert "beside" not in notes


@pytest.mark.parametrize(("card", "pinned"), [("ROCm0", False), ("ROCm1", True)])
def test_persistent_becomes_pinned_only_if_that_blocks_nothing(machine, card, pinned):
    text = f"""
        models:
          chat: {{cmd: llama-server -m m -dev ROCm0}}
          embed: {{cmd: llama-server -m m -dev {card}}}
        routing:
          router:
            settings: {{groups: {{stay: {{persistent: true, members: [embed]}}}}}}
    """
    catalog, _, notes = imported(machine, text)
    assert catalog.models["embed"].settings.pinned == pinned
    assert ("would block chat" in notes) == ("vram: auto" in notes) == (not pinned)


def test_models_on_different_cards_that_were_kept_apart_are_named(machine):
    text = (
        "models: {a: {cmd: llama-server -m m -dev ROCm0}, b: {cmd: llama-server -m m -dev ROCm1}}"
    )
    assert "a, b: llama-swap kept these apart" in imported(machine, text)[2]


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        ({"cmd": "llama-server ${missing}"}, "${missing} is not defined"),
        ({"cmd": "llama-server 'open"}, "unbalanced quote"),
        ({"cmd": "llama-server --device=ROCm0"}, "use a space"),
        ({"cmd": "llama-server", "aliases": ["good"]}, "already a model"),
        ({"cmd": "llama-server", "aliases": ["a,b"]}, "without commas"),
        ({"ttl": 1}, "no cmd"),
        ({"cmd": "./start.sh"}, "names no other port"),
    ],
)
def test_a_model_that_cannot_be_converted_is_named_and_kept_as_a_comment(machine, model, reason):
    text = json.dumps({"models": {"good": {"cmd": "llama-server -m m"}, "bad": model}})
    catalog, output, notes = imported(machine, text)
    assert list(catalog.models) == ["good"]
    assert "bad: left out" in notes and reason in notes
    assert "#   bad:" in output


@pytest.mark.parametrize(
    ("model", "key", "value"),
    [
        ({"cmd": "x ${PORT}"}, "url", None),
        (
            {"cmd": "x ${PORT}", "proxy": "http://127.0.0.5:${PORT}"},
            "url",
            "http://127.0.0.5:${PORT}",
        ),
        (
            {"cmd": "x ${PORT}", "proxy": "http://localhost:${PORT}/a"},
            "url",
            "http://localhost:${PORT}/a",
        ),
        ({"cmd": "x", "proxy": "http://localhost:81"}, "url", "http://localhost:81"),
        ({"cmd": "x --listen-port 81"}, "url", "http://localhost:81"),
        ({"cmd": "x ${PORT}", "cmdStop": "x --end ${PID}"}, "stop_cmd", "x --end ${PID}"),
        ({"cmd": "x ${PORT}", "checkEndpoint": "none"}, "health", "/"),
        ({"cmd": "ssh h ~/x && y ${PORT}"}, "cmd", "ssh h \\~/x '&&' y ${PORT}"),
    ],
)
def test_other_servers(machine, model, key, value):
    catalog, _, _ = imported(machine, json.dumps({"models": {"m": model}}))
    assert getattr(catalog.models["m"].settings, key) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected llama-swap's `models:`"),
        (
            "models:\n  a:\n    cmd: x\n    ttl: soon",
            "line 4: models.a.ttl: expected a whole number",
        ),
        ("models:\n  a: [1]", "line 2: models.a: expected a mapping"),
        ("models:\n  a: {cmd: x}\n  a: {cmd: y}", "line 3: models.a: duplicate key"),
        ("models: {a: {cmd: x}}\nmacros: {m: [1]}", "line 2: macros.m: a macro must be text"),
        ("models: {a: {cmd: x}}\nmatrix: {sets: {s: (a}}", "line 2: matrix.sets: a set lacks"),
        ("models: {a: {cmd: x}}\nmatrix: {sets: {s: +s}}", "contains itself"),
        ("models: {a: }", "no model could be converted"),
        ("[a]\n--ctx-size 5", "line 2: expected [name], or key = value"),
        ("[*]\nc = 5", "no [section] for a model"),
    ],
)
def test_a_bad_file_is_refused(machine, text, message):
    status, output, _ = machine.run("import", machine.write(text))
    assert message in status and not output


def test_which_models_llama_swap_runs_together():
    sets = {"pair": "(x | b) & c", "more": "+pair & d | e"}
    together = together_by_matrix(SwapMatrix(vars={"x": "a"}, sets=sets))
    pairs = ["".join(pair) for pair in combinations("abcdef", 2) if together(*pair)]
    assert pairs == ["ac", "ad", "bc", "bd", "cd"]
    groups = {
        "swapping": SwapGroup(members=["a", "b"]),
        "company": SwapGroup(members=["c", "d"], swap=False),
        "guest": SwapGroup(members=["e"], exclusive=False),
    }
    together = together_by_groups(groups)
    pairs = ["".join(pair) for pair in combinations("abcdefg", 2) if together(*pair)]
    assert pairs == ["ae", "be", "cd", "ce", "de", "ef", "eg"]


PIECES = [
    "a",
    "-b",
    " ",
    "\n",
    "$x",
    "|",
    "&&",
    "'q $y'",
    '"$z `"',
    "${m}",
    "'${m}'",
    "${env.PATH}",
]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from([*PIECES, "'${env.PATH}'"]), max_size=8).map("".join),
    st.sampled_from(["v", " v ", "v\n-w\n", "$v", "${env.PATH}/v"]),
)
def test_a_command_keeps_its_words(text, macro):
    macros = Macros({"m": macro})
    fragments = macros.fragments(taken=set())
    expected = shlex.split(text.replace("${m}", macro).replace("${env.PATH}", "\1"))
    words = split_command(macros.command(text, fragments), fragments, os.environ)
    assert words == [word.replace("\1", os.environ["PATH"]) for word in expected]


def test_a_server_on_another_host_is_still_started_and_stopped(machine):
    machine.install({}, "docker")
    machine.install({}, "hop")
    text = """
        models:
          red:
            cmd: docker run --name red example/llama-server -m m.gguf --port 8000
            cmdStop: docker stop red
            proxy: http://red.invalid:8000
            ttl: 60
          blue: {cmd: ./start.sh blue, proxy: "http://box.invalid:9000"}
          green: {cmd: hop box llama-server -m m, proxy: "http://box.invalid:9000"}
    """
    red, blue, green = imported(machine, text)[0].models.values()
    assert (red.settings.url, red.settings.ttl) == ("http://red.invalid:8000", 60)
    assert (red.deployments[0].argv[1], red.stop_argv) == ("run", ("docker", "stop", "red"))
    assert set(blue.deployments[0].cards) & set(green.deployments[0].cards)
    assert not list(machine.folder.glob("*.ran"))


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ("", "-m m --fit on"),
        ("\\\n  -c 512\n# the end", "-c 512 --fit on"),
        ("-ngl 20", "-ngl 20"),
        ("--fit off", "--fit off --n-gpu-layers all"),
        ("--device none", "--device none"),
    ],
)
def test_a_model_that_llama_cpp_fitted_is_still_fitted(machine, flags, ending):
    text = json.dumps({"models": {"big": {"cmd": f"llama-server -m m {flags}"}}})
    assert command(imported(machine, text)[0], "big").endswith(f"{ending} --alias big")


def side_by_side(**models):
    return json.dumps({"models": models, "groups": {"g": {"swap": False, "members": [*models]}}})


def test_llama_serve_and_a_fork_are_llama_servers(machine):
    text = side_by_side(
        left={"cmd": "llama serve --port ${PORT} -m a --device CUDA0"},
        right={"cmd": "numactl -m 0 llama server --port ${PORT} -m b --device CUDA1"},
        fork={"env": ["CUDA_VISIBLE_DEVICES=2"], "cmd": "my-llama-server --port ${PORT} -m c"},
    )
    catalog, _, notes = imported(machine, text)
    found = [(m.settings.is_llama, *m.deployments[0].cards) for m in catalog.models.values()]
    assert found == [(True, "CUDA0"), (True, "CUDA1"), (True, "CUDA2")]
    assert "fork: taken for a llama-server by its name" in notes and "take turns" not in notes


def test_models_that_ran_together_on_a_card_share_it(machine):
    cards = {"a": "ROCm0", "b": "ROCm0", "c": "ROCm1"}
    models = {name: {"cmd": f"llama-server -m m -ngl 99 -dev {c}"} for name, c in cards.items()}
    catalog, _, notes = imported(machine, side_by_side(**models))
    assert [model.settings.vram for model in catalog.models.values()] == ["auto", "auto", None]
    assert "take turns with" not in notes
    assert "vram" not in imported(machine, json.dumps({"models": models}))[1]


def test_models_that_are_fitted_over_several_cards_are_said_to_take_turns(machine):
    machine.install()
    _, output, notes = imported(machine, "[a]\nm = a\n[b]\nm = b")
    assert "vram" not in output and "now take turns" in notes and "`groups: auto`" in notes


def test_a_mask_by_uuid_is_resolved_if_the_driver_knows_it(machine):
    host = four_cards(machine.folder / "machine")
    for name, value in host.env.items():
        machine.setenv(name, value)
    machine.install()
    uuids = [card.uuid for card in match_family("ROCm", host.env, ()).values()]

    def masked(*masks):
        return side_by_side(
            **{
                f"m{n}": {"cmd": "llama-server -m m", "env": [f"ROCR_VISIBLE_DEVICES={mask}"]}
                for n, mask in enumerate(masks)
            }
        )

    catalog, _, notes = imported(machine, masked(uuids[2], f"{uuids[3]},{uuids[0]}"))
    cards = [model.deployments[0].cards for model in catalog.models.values()]
    assert cards == [("ROCm2",), ("ROCm3", "ROCm0")] and "take turns" not in notes
    catalog, _, notes = imported(machine, masked("GPU-aaa", "GPU-bbb"))
    assert len(catalog.models["m0"].deployments[0].cards) == 4
    assert "a mask by UUID" in notes and "cards of their own" not in notes


def test_a_presets_rpc_servers_come_before_their_cards(machine):
    catalog, _, _ = imported(machine, "[*]\ndev = RPC0\n[a]\nm = m\nrpc = box.invalid:50052")
    assert command(catalog, "a").startswith("llama-server --rpc box.invalid:50052 --device RPC0")


def test_a_preset_file(machine):
    catalog, output, notes = imported(machine, PRESET, "models.ini")
    vision = catalog.models["vision"]
    assert vision.deployments[0].argv[:14] == (
        *("llama-server", "--ctx-size", "4096", "--jinja"),
        *("--model", "/srv/my models/v.gguf", "--device", "ROCm1"),
        *("--chat-template-kwargs", '{"a": "$b"}', "--load-mode", "mlock", "--fit", "on"),
    )
    assert list(vision.settings.aliases) == ["eyes", "sight"]
    assert (vision.settings.ttl, vision.settings.preload) == (60, True)
    assert "-repo org/repo:Q4_0 --ctx-size 512 --jinja --device" in command(
        catalog, "org/repo:Q4_0"
    )
    assert "${common}" in output
    assert list(catalog.models["org/b:UD-q4_k_xl"].settings.aliases) == ["org/b:Q4_K_XL"]
    assert "stop-timeout is dropped" in notes and "vram: auto" in notes
    assert "jinja, chat-template-kwargs: no llama-server answered" in notes


def test_parameters_with_a_question_mark_become_defaults(machine):
    filters = {
        "setParams": {"max_tokens?": 99, "top_k": 1, "kwargs.a": 1, "stream?": True},
        "setParamsByID": {"m": {"kwargs.b": 2}, "deep": {"max_tokens?": 5, "top_k?": 2, "n?": 1}},
    }
    text = json.dumps({"models": {"m": {"cmd": "llama-server -m m", "filters": filters}}})
    model = imported(machine, text)[0].models["m"].settings
    assert model.defaults == {"max_tokens": 99}
    assert model.overrides == {"top_k": 1, "kwargs": {"a": 1, "b": 2}}
    assert (model.aliases["deep"].defaults, model.aliases["deep"].overrides) == ({"n": 1}, {})


@pytest.mark.parametrize(
    ("command", "note"),
    [
        ("llama-server -m m -md d -dev ROCm1", "m: the draft is kept on the model's cards"),
        ("llama-server -m m --mmproj p -dev ROCm1", "m: the projector is kept"),
        ("llama-server -m m --slot-save-path s", "no longer save and restore its slots"),
        ("docker run -p ${PORT}:80 -e VLLM_API_KEY=k vllm", "clients' keys no longer reach it"),
        ("vllm serve --port ${PORT} ${env.MORE}", "MORE: in a command, its value now stays one"),
    ],
)
def test_what_will_run_differently_is_named(machine, command, note):
    machine.setenv("MORE", "--max-model-len 8192")
    assert note in imported(machine, json.dumps({"models": {"m": {"cmd": command}}}))[2]
