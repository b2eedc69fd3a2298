import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from proxy.catalog.build import load_catalog
from proxy.config.json_schema import json_schema
from proxy.errors import ApiError, DealerError
from proxy.records import Priority

ROOT = Path(__file__).parents[3]
EXAMPLE = (ROOT / "config.example.yaml").read_text()
MODEL = "models:\n  a:\n    cmd: llama-server\n"
GROUP = "groups:\n  solo: {cards: [ROCm0]}\n"

MISTAKES = [
    (MODEL + "    tll: 5", "line 4: models.a.tll: unknown key; did you mean ttl?"),
    (MODEL + "    cmd: b", "line 4: models.a.cmd: duplicate key, first on line 3"),
    (MODEL + "    cmdStop: b", "`llama-dealer import` converts"),
    (MODEL + "ttl: 5", "line 4: ttl: unknown key here; indent it"),
    (MODEL + "Listen: 80", "line 4: Listen: unknown key; did you mean listen?"),
    (MODEL + "_env_file: x", "line 4: _env_file: unknown key"),
    (MODEL + "timeouts: {queu: 1}", "timeouts.queu: unknown key; did you mean queue?"),
    (MODEL + "    aliases: {b: {default: {}}}", "did you mean defaults?"),
    (MODEL + "    groups: [{group: g, arg: x}]", "did you mean args?"),
    (GROUP + MODEL + "    groups:\n    - sol", "line 7: models.a.groups.0: unknown group sol; did"),
    (GROUP + MODEL + "    groups: [solo, solo]", "listed twice"),
    (
        MODEL + "  b:\n    cmd: x\n    aliases:\n      a:",
        "line 7: models.b.aliases.a: the name a is",
    ),
    (MODEL + "pools: {p: [b]}", "pools.p.0: unknown model b"),
    (MODEL + "pools: {a: [a]}", "the name a is already a model"),
    (MODEL + "      -m 'x", "line 3: models.a.cmd: unbalanced quote"),
    (MODEL + "      --device=ROCm0", "use a space"),
    (MODEL + "      --device --jinja", "--device has no value"),
    (MODEL + "      \N{EN DASH}device ROCm0", "typographic dash"),
    ("models:\n  a:\n    cmd: --model x", "put the program"),
    ("models:\n  a:\n    cmd: '# nothing'", "names no program"),
    ("models:\n  a:\n    cmd: sudo docker run img llama-server", "`docker` line needs `engine"),
    ("models:\n  a:\n    cmd: kubectl exec pod -- llama-server", "`kubectl` line needs `engine"),
    ("models:\n  a:\n    cmd: bash -c 'llama-server -m x'", "`bash -c` line needs `engine"),
    ("models:\n  a:\n    cmd: vllm serve x --port ${PORT}", "`vllm` line needs `engine"),
    ("models:\n  a:\n    cmd: python3 -m sglang.launch_server", "line needs `engine"),
    ("models:\n  a:\n    cmd: ./run.sh ${PORT}", "`run.sh` line needs `engine"),
    (MODEL + "      --models-preset m.ini", "llama.cpp's own router"),
    ("models:\n  a: llama-server -m x", "line 2: models.a: put the command on the next line"),
    ("models:\n  a:\n  - cmd: llama-server", "without the dashes"),
    (MODEL + "kv_cache: false", "line 4: kv_cache: it is on by default; to turn it off, write"),
    (MODEL + "groups: {g: [ROCm0]}", "line 4: groups.g: put the cards under `cards:`"),
    ("models:\n  a:", "line 2: models.a: give it either a cmd or a url"),
    ("models:\n  a,b: {cmd: x}", "without commas"),
    ("models:\n  a: {url: 'host:80'}", "write a server's root"),
    (MODEL + "    engine: other", "must state its groups"),
    (MODEL + "    engine: other\n    groups: []", "must listen on ${PORT}"),
    (MODEL + "    ttl: soon", "line 4: models.a.ttl: 'soon' is not a duration"),
    (MODEL + "    ttl: [1]", "expected a duration"),
    (MODEL + "    vram: 8", "add a unit"),
    (MODEL + "    health: none", "expected a path"),
    (MODEL + "    env: [A]", "NAME=value"),
    (MODEL + "    replicas: 2", "need as many groups"),
    (MODEL + "    overrides: {stream: false}", "line 4: models.a.overrides: `stream` cannot"),
    (MODEL + "    remove: model", "`model` cannot"),
    (MODEL + "    aliases: {b: {defaults: {model: x}}}", "aliases.b.defaults: `model` cannot"),
    (MODEL + "groups: {g: {cards: [0, 1]}}", "write names like"),
    (MODEL + "groups: {g: {cards: [ROCm0 ROCm1]}}", "write names like"),
    (MODEL + "groups: {g: {cards: [RPC0]}}", "host:port"),
    (MODEL + "groups: {g: {cards: [ROCm0, rocm0]}}", "named twice"),
    (MODEL + "listen: 0.0.0.0:8080", "line 4: listen: on 0.0.0.0:8080, anyone who reaches"),
    (MODEL + "listen: '[::]:80'\napi_keys: ''", "set api_keys"),
    (MODEL + "listen: box.lan:80", "set api_keys"),
    (MODEL + "listen: 0.0.0.0", "not an address"),
    (MODEL + "allowed_origins: [chat.example.org]", "line 4: allowed_origins: write each origin"),
    (MODEL + "allowed_origins: [https://example.org/chat]", "no path"),
    (MODEL + "allowed_origins: ['https://*.org']", "no *"),
    (MODEL + "allowed_hosts: [https://example.org]", "bare host names"),
    (MODEL + "api_keys: [${KEY}]", "put quotes around ${NAME}"),
    (MODEL + "api_keys: ${NO_SUCH_KEY}", "line 4: api_keys: ${NO_SUCH_KEY} is not set"),
    ("models:\n\ta: b", "line 2: not valid YAML"),
    ('models:\n  a:\n    cmd: "x\n\n', "line 3: not valid YAML"),
    (MODEL + "---\n" + MODEL, "remove the second ---"),
    ("models: &m {a: *m}", "check its anchors"),
    ("models: &m {<<: *m}", "check its anchors"),
    ("", "models: this key is required"),
    ("just text", "expected keys such as"),
    ("```yaml\n" + MODEL + "```", "remove the ``` lines"),
    ("listen:\N{NO-BREAK SPACE}80\n" + MODEL, "line 1 has a no-break space"),
    (MODEL + "    priority: urgent", "line 4: models.a.priority: write low, normal or high"),
    (MODEL + "    preload: sometimes", "line 4: models.a.preload: expected true, false or always"),
    (MODEL + "    preload: always\n    ttl: 5", "would load it again"),
    (MODEL + "    vram: lots", "line 4: models.a.vram: expected a size"),
    (MODEL + "    prefill: {groups: g, min_token: 1}", "did you mean min_tokens?"),
    (MODEL + "    prefill: {groups: g}", "models.a.prefill.groups.0: unknown group g"),
    (GROUP + MODEL + "    groups: solo\n    prefill: {groups: solo}", "the model's own groups"),
    (MODEL + "    url: http://box", "both together need `engine: other`"),
    (MODEL + "      --pid ${PID}", "use it in stop_cmd"),
    (MODEL + "      --connect", "past the proxy"),
    ("models:\n  a: {url: 'http://box:${PORT}'}", "only a model with a cmd has"),
    (MODEL + "default_model: aa", "line 4: default_model: unknown model aa; did you mean a?"),
    (MODEL + "capture: 64", "add a unit"),
    (MODEL + "api_keys: [{name: guest}]", "api_keys.0.key: this key is required"),
    (MODEL + "api_keys: [{key: k, rol: use}]", "did you mean role?"),
    (MODEL + "api_keys: [k, {key: k, role: use}]", "two entries have the same key"),
    (MODEL + "cards: {ROCm0: {ram: 1GiB}}", "did you mean vram?"),
    ("models: \x07", "not valid YAML"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES)
def test_a_mistake_gets_its_key_line_and_fix(machine, text, message):
    assert message in machine.refusal(text)


SHORTHANDS = """
listen: 9000
api_keys: one, two
allow_anonymous: "no"
allowed_origins: HTTPS://Chat.Example.org:443/, app://obsidian.md
kv_cache: {budget: 1GiB, expiry: 2d, min_tokens: "${FEW:-16}", enabled: "${ON:-true}"}
timeouts:
groups:
  one: {cards: ROCm0}
  two: {cards: "ROCm1,ROCm2", split: layer}
fragments: {defaults: 4096, empty: }
models:
  3.10:
    cmd: llama-server -c ${defaults} ${empty}
    groups: one
    aliases: x, y
    env: [A=1, B=c=d]
    ttl: 1h30m
    name: 2024
    description:
  env:
    cmd: llama-server --x '${LITERAL}'
    groups: [one, {group: two, args: -ts 1}]
    aliases: [4, z]
    env: {A: on, B: 0, C: , D: ~/x}
    vram: 8 GiB
    ttl: 90
  c:
    url: http://box:1/v1/
    api_key: 12345
    remove: a, b.c
    aliases:
      bare:
      high: {overrides: {effort: off, eps: 1e-5, n: 2, s: "2", stop: null, deep: {on: true}}}
pools: {p: "c, high", q: [3.10]}
"""


def test_shorthands(machine):
    catalog = machine.load(SHORTHANDS)
    config, (first, second, third) = catalog.config, catalog.models.values()
    assert ([k.key for k in config.api_keys], config.kv_cache.min_tokens) == (["one", "two"], 16)
    assert config.allowed_origins == ["https://chat.example.org", "app://obsidian.md"]
    assert (first.name, first.settings.ttl, first.settings.name) == ("3.10", 5400, "2024")
    assert first.deployments[0].argv[:4] == ("llama-server", "-c", "4096", "--device")
    assert first.settings.env == {"A": "1", "B": "c=d"}
    assert second.settings.env == {"A": "on", "B": "0", "C": "", "D": "/home/user/x"}
    assert "${LITERAL}" in second.deployments[1].argv
    assert third.settings.url == "http://box:1"
    own, alias = catalog.resolve("high")[0].parameters
    assert own.remove == ["a", "b.c"]
    assert alias.overrides == {
        **{"effort": "off", "eps": 1e-5, "n": 2, "s": "2", "stop": None, "deep": {"on": True}}
    }
    assert " ".join(catalog.names) == "3.10 env c x y 4 z bare high p q"


NEW_KEYS = """
default_model: claude-any
capture: 64MiB
api_keys: [plain, {name: guest, key: "${GUEST_KEY}", role: use, priority: low}]
cards: {ROCm0: {vram: 28GiB}}
groups: {a: {cards: ROCm0}, b: {cards: ROCm1, split: layer}}
models:
  qwen:
    cmd: llama-server -m q
    aliases: {"claude-*": , "gpt-[4]?*": , titles: {priority: low}}
    priority: high
    preload: always
    groups: a
    prefill: {groups: b, args: -ub 2048, min_tokens: 100}
  small: {cmd: llama-server -m s -dev none, aliases: ["claude-haiku-*", claude-exact]}
"""


def test_keys_priorities_and_prefill(machine):
    catalog = load_catalog(machine.write(NEW_KEYS), {"GUEST_KEY": "secret"})
    plain, guest = catalog.config.api_keys
    assert (plain.key, plain.name, plain.role, plain.priority) == ("plain", None, "admin", 0)
    assert (guest.key, guest.name, guest.role, guest.priority) == ("secret", "guest", "use", -1)
    assert "secret" not in repr(catalog.config)
    assert catalog.config.capture == 64 << 20
    priorities = [catalog.resolve(name)[0].priority for name in ("qwen", "titles", "small")]
    assert priorities == [Priority.HIGH, Priority.LOW, None]
    qwen = catalog.models["qwen"]
    assert (qwen.settings.preload, qwen.prefill.min_tokens) == ("always", 100)
    assert "-ub 2048 --device ROCm1 --split-mode layer" in " ".join(qwen.deployment("b").argv)
    assert catalog.cards == ["ROCm0", "ROCm1"]


def test_an_exact_name_wins_over_a_pattern_and_a_longer_pattern_over_a_shorter(machine):
    catalog = load_catalog(machine.write(NEW_KEYS), {"GUEST_KEY": "secret"})
    names = ["claude-opus", "claude-haiku-4", "claude-exact", "gpt-[4]?o", None, ""]
    found = [catalog.resolve(name)[0].model.name for name in names]
    assert found == ["qwen", "small", "small", "qwen", "qwen", "qwen"]
    assert catalog.listed_names() == ["qwen", "small", "titles", "claude-exact"]
    for mistyped in ("qwn", "gpt-4o", "Claude-opus"):
        with pytest.raises(ApiError, match="unknown model"):
            catalog.resolve(mistyped)
    with pytest.raises(ApiError, match='needs a "model"'):
        machine.load(MODEL).resolve(None)


def test_only_the_environment_that_is_passed_in_counts(machine):
    machine.setenv("DEALER_LISTEN", "1")
    machine.setenv("SIZE", "1")
    env = {"SIZE": "512", "HOME": "/there", "DEALER_TIMEOUTS__TURN": "9"}
    catalog = load_catalog(machine.write(MODEL + "      -m ~/m -c $SIZE"), env)
    (deployment,) = catalog.models["a"].deployments
    assert (catalog.config.listen, catalog.config.timeouts.turn) == ("127.0.0.1:8080", 9)
    assert deployment.argv[1:5] == ("-m", "/there/m", "-c", "512")
    assert deployment.environment() == {"SIZE": "512", "HOME": "/there"}


def test_a_server_that_we_start_may_be_reached_at_its_own_address(machine):
    text = """
        groups: {x: {cards: CPU0}, y: {cards: CPU1}}
        models:
          tts: {engine: other, groups: [], cmd: "tts ${PORT}", url: "http://127.0.0.5:${PORT}"}
          blue: {engine: other, groups: x, cmd: start blue, url: "http://box:9000",
                 stop_cmd: "release ${PID}"}
          green: {engine: other, groups: x, cmd: start green, url: "http://box:9000"}
    """
    tts, blue, _ = machine.load(text).models.values()
    assert (tts.is_remote, tts.settings.url) == (False, "http://127.0.0.5:${PORT}")
    assert (blue.deployments[0].argv, blue.stop_argv) == (("start", "blue"), ("release", "${PID}"))
    side_by_side = text.replace("groups: x, cmd: start green", "groups: y, cmd: start green")
    assert "blue listens at box:9000 too" in machine.refusal(side_by_side)


def test_the_published_schema_is_current(machine):
    published = (ROOT / "config.schema.json").read_text()
    assert machine.run("check", "--schema")[1] == published, "llama-dealer check --schema > it"
    jsonschema.Draft202012Validator.check_schema(json.loads(published))


def as_an_editor_sees(text):
    return json.loads(json.dumps(yaml.safe_load(text)))


@pytest.mark.parametrize(
    "text", [EXAMPLE, SHORTHANDS, NEW_KEYS], ids=["example", "shorthands", "keys"]
)
def test_the_schema_accepts_what_the_reader_does(text):
    jsonschema.validate(as_an_editor_sees(text), json_schema())


@pytest.mark.parametrize(
    "extra", ["    tll: 1", "    pinned: maybe", "    overrides: {model: x}", "  b: {}", "x: 1"]
)
def test_the_schema_finds_mistakes(extra):
    validator = jsonschema.Draft202012Validator(json_schema())
    assert not validator.is_valid(as_an_editor_sees(MODEL + extra))


@pytest.mark.parametrize(
    "saved",
    ["\N{BYTE ORDER MARK}" + EXAMPLE, EXAMPLE.replace("\n", "\r\n"), EXAMPLE.replace("\n", " \n")],
    ids=["bom", "crlf", "trailing spaces"],
)
def test_how_a_file_was_saved_changes_nothing(machine, saved):
    def deployments(text):
        return [model.deployments for model in machine.load(text).models.values()]

    assert deployments(saved) == deployments(EXAMPLE)


def test_a_comment_in_a_folded_command_hides_only_its_line(machine):
    catalog = machine.load("models:\n  a:\n    cmd: >\n      x\n      # no\n      -dev ROCm1\n")
    assert catalog.models["a"].deployments[0].cards == ("ROCm1",)


def test_anchors_merge(machine):
    catalog = machine.load("models:\n  a: &a {cmd: x, ttl: 5}\n  b: {<<: *a, ttl: 6}")
    assert [model.settings.ttl for model in catalog.models.values()] == [5, 6]


def test_unreadable_files(machine):
    with pytest.raises(DealerError, match=r"cannot read.*--config"):
        load_catalog(machine.folder / "absent.yaml", {})
    (path := machine.folder / "wide.yaml").write_text(MODEL, "utf-16")
    with pytest.raises(DealerError, match="save it as UTF-8"):
        load_catalog(path, {})


def test_variables_override_the_file_and_do_not_reach_a_backend(machine):
    machine.setenv("DEALER_LISTEN", "0.0.0.0:9")
    assert machine.refusal(MODEL).startswith("DEALER_LISTEN: on 0.0.0.0:9")
    machine.setenv("DEALER_API_KEYS", "k1,k2")
    machine.setenv("DEALER_TIMEOUTS__QUEUE", "1m")
    catalog = machine.load(MODEL + "api_keys: [old]\ntimeouts: {turn: 7}")
    config = catalog.config
    assert [entry.key for entry in config.api_keys] == ["k1", "k2"]
    assert (config.timeouts.queue, config.timeouts.turn) == (60, 7)
    assert "DEALER_API_KEYS" not in catalog.models["a"].deployments[0].environment()
    machine.setenv("DEALER_TIMEOUTS__QUEUE", "long")
    assert machine.refusal(MODEL).startswith("DEALER_TIMEOUTS__QUEUE: 'long' is not")


@pytest.mark.parametrize(
    "extra",
    ["listen: localhost:1", "listen: '[::1]:1'", "listen: 0.0.0.0:1\nallow_anonymous: true"],
)
def test_addresses_that_need_no_key(machine, extra):
    assert machine.load(MODEL + extra).config.api_keys == []


def test_every_example_in_the_manual_is_valid(machine):
    machine.setenv("LLM_KEY", "k")
    machine.setenv("GUEST_KEY", "g")
    page = (ROOT / "docs/configuration.md").read_text()
    examples = [part.partition("```")[0] for part in page.split("```yaml\n")[1:]]
    assert len(examples) > 5
    for example in examples:
        assert machine.load(example).models
        jsonschema.validate(as_an_editor_sees(example), json_schema())


def test_the_manual_names_every_key():
    page, schema = (ROOT / "docs/configuration.md").read_text(), json_schema()
    names = ("ModelSettings", "Group", "GroupChoice", "PrefillSettings", "ApiKey")
    sections = [schema, *(schema["$defs"][name] for name in names)]
    assert [key for part in sections for key in part["properties"] if f"`{key}`" not in page] == []


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("models: {a: {cmd: llama-server -dev ROCm0,ROCm1 -c 512}}", "models.a.cmd"),
        ("models: {a: {cmd: x, env: {HIP_VISIBLE_DEVICES: 2,3}}}", "env.HIP_VISIBLE_DEVICES"),
        ("groups: {pair: {cards: ROCm0, ROCm1}}\nmodels: {a: {cmd: x}}", "groups.pair.cards"),
        ("folders: [{path: é, cmd: llama-server -fitt 9,9 --jinja}]", "folders.0.cmd"),
    ],
)
def test_a_value_that_a_comma_would_cut_short_is_refused(machine, text, key):
    assert f"{key}: inside {{...}} a comma ends the value" in machine.refusal(text)


def test_braces_may_hold_empty_keys_and_bare_names(machine):
    catalog = machine.load("models: {a: {name: é, cmd: x, ttl: , aliases: {b, c}}}")
    assert list(catalog.names) == ["a", "b", "c"]


def test_a_secret_that_has_slipped_into_a_key_is_not_repeated(machine):
    assert "env.HF_TOKEN=***: " in machine.refusal("models: {a: {cmd: x, env: {HF_TOKEN=hf_abc}}}")
