"""What a configuration promises, through a running proxy and today's llama-server."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.dealer import eventually

# Today's server, made to behave like a fork that binds only a host and port.
FORK = """#!/bin/sh
case "$*" in
  --help) {server} --help | sed 's/[.]sock//'; exit ;;
  *.sock*) echo "cannot bind"; exit 1 ;;
esac
exec {server} "$@"
"""


@pytest.fixture
def tiny(models):
    return f"-m {models}/tiny-llama.gguf -t 1 -c 512 --no-warmup --device CPU0"


def ask(dealer, model):
    return dealer.post("/v1/completions", {"model": model, "prompt": "a", "max_tokens": 1})


def test_a_mistyped_flag_or_a_missing_model_evicts_nothing(dealer, llama_server, tiny):
    commands = {"good": tiny, "typo": f"{tiny} --ctx-sise 9", "forgot": "--device CPU0"}
    dealer.start({"models": {n: {"cmd": f"{llama_server} {c}"} for n, c in commands.items()}})
    assert ask(dealer, "good").status == 200
    assert "did you mean --ctx-size?" in ask(dealer, "typo").data.decode()
    assert "names no model" in ask(dealer, "forgot").data.decode()
    assert "unloading good" not in dealer.log()


def test_config_ini_cannot_lock_the_proxy_out(dealer, llama_server, tiny, tmp_path):
    (tmp_path / "llama.cpp").mkdir()
    (tmp_path / "llama.cpp/config.ini").write_text("api-key = theirs\napi-prefix = /p\n")
    config = {"models": {"m": {"cmd": f"{llama_server} {tiny}", "load_timeout": 60}}}
    dealer.start(config, {"XDG_CONFIG_HOME": str(tmp_path)})
    assert ask(dealer, "m").status == 200


def test_a_fork_without_unix_sockets_is_served(dealer, llama_server, tiny, tmp_path):
    (fork := tmp_path / "llama-server").write_text(FORK.format(server=llama_server))
    fork.chmod(0o755)
    dealer.start({"models": {"m": {"cmd": f"{fork} {tiny}"}}})
    assert ask(dealer, "m").status == 200


def test_a_model_runs_with_the_flags_on_trial_until_it_is_ended(dealer, llama_server, tiny):
    def run_try(*words):
        return dealer.run("try", "-c", dealer.config_path, "--url", dealer.url, "m", *words).stderr

    def context():
        assert ask(dealer, "m").status == 200
        return dealer.get("/props?model=m").json()["default_generation_settings"]["n_ctx"]

    dealer.start({"models": {"m": {"cmd": f"{llama_server} {tiny}"}}})
    assert context() == 512
    assert "did you mean --ctx-size?" in run_try("--", "--ctx-sise", "1024")
    assert (run_try("--", "--ctx-size", "1024"), context()) == ("", 1024)
    assert (run_try("--end"), context()) == ("", 512)


@pytest.mark.parametrize("command", ["requests", "status"])
def test_the_first_look_at_a_prefill_shows_its_size(dealer, llama_server, models, command):
    flags = f"-m {models}/smol-q8.gguf -t 1 -c 8192 -b 32 --no-warmup --device CPU0"
    dealer.start({"models": {"m": {"cmd": f"{llama_server} {flags}", "kv_cache": False}}})
    body = {"model": "m", "messages": [{"role": "user", "content": "word " * 7000}]}
    with ThreadPoolExecutor() as pool:
        pool.submit(dealer.post, "/v1/chat/completions", body)
        try:
            eventually(lambda: "prompt processing" in dealer.get("/api/logs?all=1").data.decode())
            printed = dealer.run(command, "--url", dealer.url).stdout
        finally:
            dealer.post("/api/unload", {"all": True, "force": True})
    assert re.search(r"\d of 7,0\d\d tokens", printed)
