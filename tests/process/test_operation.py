import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import urllib3

from tests.support.dealer import eventually, free_port, is_alive


def ends_well(stream):
    return stream.data.endswith(b"[DONE]\n\n") and b"error" not in stream.data


def pid(dealer, model):
    return dealer.chat(model).json()["echo"]["pid"]


def test_a_reload_keeps_what_is_unchanged_and_drains_the_rest(dealer):
    def model(card, flags="", **settings):
        return {"cmd": dealer.standin(flags, card), **settings}

    before = {"same": model("ROCm0"), "changed": model("ROCm1"), "removed": model("ROCm2")}
    dealer.start({"models": before})
    pids = {name: pid(dealer, name) for name in before}
    streams = [dealer.chat(name, stream=True, tokens=40, pause=0.05) for name in before]
    after = {
        "same": model("ROCm0", aliases=["again"], ttl="1h"),
        "changed": model("ROCm1", "--ctx-size 8"),
        "new": model("ROCm2", preload=True),
    }
    dealer.reload({"models": after})
    assert pid(dealer, "again") == pids["same"]
    assert dealer.chat("removed").status == 404
    assert pid(dealer, "changed") != pids["changed"]
    assert all(map(ends_well, streams))
    eventually(lambda: dealer.loaded() == set(after))
    assert not is_alive(pids["removed"])


def test_a_reload_preloads_a_model_again_only_if_its_process_would_differ(dealer):
    a, b = ({"cmd": dealer.standin(cards="ROCm0")} for _ in "ab")
    dealer.start({"models": {"a": a | {"preload": True}, "b": b}})
    eventually(dealer.loaded)
    dealer.chat("b")
    a |= {"preload": True, "aliases": ["again"], "ttl": "1h"}
    dealer.reload({"models": {"a": a, "b": b}})
    assert dealer.states() == {"a": "unloaded", "b": "loaded"}
    dealer.reload({"models": {"a": a | {"env": {"X": "1"}}, "b": b}})
    eventually(lambda: dealer.loaded() == {"a"})


def test_saving_the_file_reloads_it_and_a_bad_one_changes_nothing(dealer):
    config = {"models": {"a": {"cmd": dealer.standin(cards="ROCm0")}}}
    dealer.start(config)
    first = pid(dealer, "a")
    dealer.write_config(config | {"modles": {}})
    eventually(lambda: "did you mean models" in dealer.log())
    dealer.write_config(config | {"listen": "127.0.0.1:1"})
    eventually(lambda: "takes a restart" in dealer.log())
    assert pid(dealer, "a") == first
    dealer.write_config(config | {"api_keys": ["fresh-key"]})
    eventually(lambda: dealer.get("/v1/models").status == 401)


def test_sigterm_lets_replies_end_for_a_while_and_answers_everyone(dealer):
    models = {name: {"cmd": dealer.standin(cards="ROCm0")} for name in "ab"}
    dealer.start({"models": models, "timeouts": {"drain": 3}})
    endless = dealer.chat("a", stream=True, stall_after=1)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(dealer.chat, "a")
        waiter.result()
        short = dealer.chat("a", stream=True, tokens=20, pause=0.05)
        waiter = pool.submit(dealer.chat, "b")
        eventually(lambda: dealer.metric("dealer_queued_requests") == 1)
        dealer.process.terminate()
        assert waiter.result().status == 503
    assert ends_well(short)
    assert b"shutting down" in endless.data
    assert dealer.process.wait(30) == 0
    assert not is_alive(dealer.events("start")[0]["pid"])


def test_a_second_signal_stops_at_once(dealer):
    dealer.start({"models": {"a": {"cmd": dealer.standin("--x-ignore-term", "ROCm0")}}})
    endless = dealer.chat("a", stream=True, stall_after=1)
    dealer.process.send_signal(signal.SIGINT)
    eventually(lambda: "shutting down" in dealer.log())
    dealer.process.send_signal(signal.SIGINT)
    assert dealer.process.wait(20) == 130
    eventually(lambda: not is_alive(dealer.events("start")[0]["pid"]))
    endless.close()


def test_a_taken_port_is_named_and_starts_nothing(dealer):
    config = {"models": {"a": {"cmd": dealer.standin(cards="ROCm0")}}}
    dealer.start(config)
    address = dealer.url.removeprefix("http://")
    other = dealer.folder / "other.yaml"
    other.write_text(f"listen: {address}\nmodels: {{a: {{cmd: x --device none, preload: true}}}}")
    result = dealer.run("serve", "--config", other)
    assert result.returncode == 1
    assert result.stderr.startswith(f"llama-dealer: cannot listen on {address}")


@contextlib.contextmanager
def serving(dealer, redirections="", **streams):
    """For a proxy whose log cannot be read."""
    address = f"127.0.0.1:{free_port()}"
    dealer.url = f"http://{address}"
    dealer.write_config({"listen": address, "models": {"a": {"cmd": dealer.standin("", "ROCm0")}}})
    serve = [sys.executable, "-m", "proxy", "serve", "--config", dealer.config_path]
    command = ["sh", "-c", f'exec "$@" {redirections}', "sh", *serve]

    def is_up():
        with contextlib.suppress(urllib3.exceptions.HTTPError):
            return dealer.get("/health", timeout=1).status == 200

    with subprocess.Popen(command, env=dealer.env, **streams) as process:
        try:
            eventually(is_up, 20)
            yield
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_a_log_that_nobody_reads_holds_nothing_up(dealer):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    filled = os.write(writer, bytes(1 << 20))
    os.set_blocking(writer, True)
    with os.fdopen(reader, "rb", buffering=0) as log, serving(dealer, stderr=writer):
        os.close(writer)
        assert dealer.chat("a").status == 200
        assert len(log.read(filled)) == filled
        dealer.chat("a")
        assert b"lines were dropped" in log.read(4096)
        log.close()
        assert dealer.chat("a").status == 200


def test_it_runs_and_stops_with_its_standard_streams_closed(dealer):
    with serving(dealer, "<&- >&- 2>&-"):
        assert dealer.chat("a").status == 200


def test_a_rebuild_of_the_same_commit_counts_as_another_build(dealer):
    program, library = dealer.folder / "llama-server", dealer.folder / "libggml-hip.so"
    program.write_text(f'#!/bin/sh\n[ "$1" = --help ] && exit 1\nexec {dealer.standin()} "$@"\n')
    program.chmod(0o755)
    library.touch()
    os.utime(program, (0, 0))
    dealer.start({"models": {"a": {"cmd": f"{program} --x-cards ROCm0"}}}, {"TZ": "UTC"})
    for day in (1, 2):
        os.utime(library, (0, 86400 * day))
        dealer.chat("a")
        assert f'1970-01-0{day + 1} 00:00"' in dealer.get("/metrics").data.decode()
        dealer.post("/api/unload", {"model": "a"})
