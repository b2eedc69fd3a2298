import contextlib
import json
import os
import pty
import re
import signal
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from proxy.cli import try_
from tests.support.dealer import eventually, free_port, is_alive
from tests.support.machine import machine  # noqa: F401
from tests.support.status import layout, model_status, on


@pytest.fixture
def serve(dealer):
    """Starts a proxy with a key, which commands then find through its configuration."""

    def start(more=None, **top):
        listen = f"127.0.0.1:{free_port()}"
        config = layout(dealer, more, listen=listen, api_keys=["the-key"], **top)
        dealer.start(config, {"DEALER_CONFIG": str(dealer.config_path)})
        return config

    return start


@contextlib.contextmanager
def running(dealer, *arguments):
    """Yields the process, and a function that returns what it has printed so far."""
    path = dealer.folder / f"{arguments[0]}.out"
    with path.open("w") as output:
        command = [sys.executable, "-m", "proxy", *arguments]
        process = subprocess.Popen(command, env=dealer.env, stdout=output, stderr=output)
    try:
        yield process, path.read_text
    finally:
        process.kill()
        process.wait()


def on_terminal(dealer, *arguments, columns=80):
    ours, theirs = pty.openpty()
    env = dealer.env | {"TERM": "xterm", "COLUMNS": str(columns)}
    command, output = [sys.executable, "-m", "proxy", *arguments], b""
    with subprocess.Popen(command, env=env, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # which is how a terminal ends
            while chunk := os.read(ours, 1 << 16):
                output += chunk
    os.close(ours)
    assert process.returncode == 0, output
    return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", output.decode())


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def test_load_status_unload(dealer, serve):
    name = "[bold]a[/] 猫"
    serve({name: on(dealer, "spare", "--x-load 1", aliases=["short"], pinned=True)})
    assert re.fullmatch(r"loaded solo on ROCm0 in .* s\n", dealer.run("load", "solo").stdout)
    assert dealer.run("load", "solo").stdout == "solo on ROCm0 is loaded already\n"
    assert "would evict solo" in dealer.run("status").stdout
    assert f"loading {name} on ROCm1" in on_terminal(dealer, "load", "short")

    printed = dealer.run("status").stdout
    assert {"ROCm0 solo", f"ROCm1 {name}", "ROCm2 free"} <= set(rows(printed))
    assert f"all unloaded ROCm3,ROCm2,ROCm1,ROCm0 blocked by {name}" in rows(printed)
    narrow = on_terminal(dealer, "status", columns=62)
    assert f"blocked by {name}" in rows(narrow)
    assert max(map(len, narrow.splitlines())) <= 62
    assert json.loads(dealer.run("status", "--json").stdout)["models"][0]["state"] == "loaded"

    end = json.loads(dealer.run("unload", "--all", "--json").stdout.splitlines()[-1])
    assert end["models"] == ["solo", name]
    assert not any(is_alive(start["pid"]) for start in dealer.events("start"))
    assert dealer.run("unload", "solo").stdout == "solo is not loaded here\n"


def test_failures_exit_with_their_cause(dealer, serve):
    serve({"broken": on(dealer, "solo", "--x-fail 'error: unknown tensor'")})
    for arguments, cause in [
        (["load", "broken"], "unknown tensor"),
        (["load", "broken", "--json"], "unknown tensor"),
        (["load", "nobody"], "known: solo"),
        (["unload", "nobody"], "known: solo"),
        (["logs", "nobody"], "known: solo"),
        (["status", "--api-key", "wrong"], "refused the API key"),
        (["status", "--url", f"127.0.0.1:{free_port()}"], "nothing is listening"),
        (["status", "--config", "absent.yaml"], "absent.yaml: No such file"),
    ]:
        result = dealer.run(*arguments)
        assert result.returncode == 1 and cause in result.stderr, result
        assert "Traceback" not in result.stderr
    dealer.config_path.write_text(dealer.config_path.read_text() + "modles: 1\n")
    eventually(lambda: "keeping the old configuration" in dealer.log())
    printed = dealer.run("status").stdout
    assert "not in force" in printed and "modles" in printed and "unknown tensor" in printed


def test_load_and_unload_wait_for_a_reply_and_say_so(dealer, serve):
    serve()
    reply = dealer.chat("solo", stream=True, stall_after=1)
    with running(dealer, "load", "all") as (load, printed):
        eventually(lambda: "waiting: solo" in printed())
        [wait] = dealer.get("/api/status").json()["waiting"]
        assert (wait["model"], wait["holders"], wait["requests"]) == ("all", ["solo"], 0)
        assert dealer.run("unload", "all").returncode == 0
        assert load.wait(30) == 1 and "unloaded before it had loaded" in printed()
    with (
        running(dealer, "load", "all") as (load, loading),
        running(dealer, "unload", "solo") as (unload, unloading),
    ):
        eventually(lambda: "solo is finishing 1 reply" in unloading() and "waiting" in loading())
        load.send_signal(signal.SIGINT)
        assert load.wait(30) == 130 and "the proxy carries on" in loading()
        assert unload.poll() is None
        reply.close()
        assert unload.wait(30) == 0
    assert not is_alive(dealer.events("start", "solo")[0]["pid"])
    eventually(lambda: model_status(dealer, "all")["state"] == "loaded")


def test_logs_have_no_control_characters_and_are_followed_over_a_restart(dealer, serve):
    flags = "--x-fail 'error \x1b]0;title\x07 hf_0123456789'"
    config = serve({"broken": on(dealer, "solo", flags, env={"HF_TOKEN": "hf_0123456789"})})
    with running(dealer, "logs", "-f", "--all") as (_, printed):
        eventually(lambda: "serving" in printed())
        dealer.chat("broken")
        eventually(lambda: "[broken] cleaning up" in printed())
        assert "title" in printed() and "\x1b" not in printed() and "hf_0" not in printed()
        [line] = dealer.run("logs", "broken", "-n", 1, "--json").stdout.splitlines()
        assert json.loads(line)["text"] == "cleaning up"
        assert "[broken]" not in dealer.run("logs").stdout
        dealer.stop()
        dealer.start(config)
        eventually(lambda: printed().count("serving") == 2)
        assert printed().count("[broken] cleaning up") == 1


def test_status_counts_the_unloaded_of_many_models(dealer, serve):
    serve({f"m{n}": on(dealer, "solo") for n in range(197)})
    dealer.chat("m150")
    printed = dealer.run("status").stdout
    assert "m150" in printed and "m151" not in printed and "199 unloaded models" in printed
    assert dealer.run("status", "--all").stdout.count(" unloaded ") == 199


def in_flight(dealer):
    return dealer.get("/api/requests").json()["requests"]


def holds(dealer):
    return dealer.get("/api/status").json()["holds"]


def test_requests_are_listed_cancelled_and_ended_by_force(dealer, serve):
    serve({"one": on(dealer, "solo", "--x-slots 1")})
    reply = dealer.chat("one", stream=True, stall_after=2)
    with ThreadPoolExecutor() as pool:
        urgent = {"Authorization": "Bearer the-key", "X-Dealer-Priority": "high"}
        unwanted = pool.submit(dealer.chat, "one", headers=urgent)
        eventually(lambda: len(in_flight(dealer)) == 2)
        _, first, second = rows(dealer.run("requests").stdout)
        assert re.fullmatch(r"1 one .* normal output .* \d tokens.*", first)
        assert re.fullmatch(r"2 one .* high slot .*slot.*", second)
        few = dealer.get("/api/requests?limit=1").json()
        assert ([request["id"] for request in few["requests"]], few["unlisted"]) == ([1], 1)
        assert "Phase slot" in rows(dealer.run("requests", 2).stdout)
        assert dealer.run("cancel", 2).stdout == "cancelled request 2\n"
        assert unwanted.result().status == 499
        assert "not waiting or running" in dealer.run("cancel", 2).stderr

        queued = pool.submit(dealer.chat, "one")
        eventually(lambda: len(in_flight(dealer)) == 2)
        printed = dealer.run("unload", "one", "--force").stdout
        assert re.fullmatch(r"ended 2 requests\nunloaded one in .*\n", printed)
        assert queued.result().status == 499 and b"the operator ended" in reply.data
    assert len(dealer.events("start")) == 1
    assert dealer.run("requests").stdout.count("499 cancelled") == 3


def test_a_request_in_full_and_the_history_outlast_a_restart(dealer, serve):
    def ask(time, milliseconds, cached=0):
        timings = {"cache_n": cached, "prompt_n": 200, "prompt_ms": 500, "predicted_n": 21}
        script = {"timings": timings | {"predicted_ms": milliseconds}}
        messages = [{"role": "system", "content": f"It is {time}.\x9b"}]
        dealer.post("/v1/chat/completions", {"model": "q", "messages": messages, "x": script})

    config = serve({"qwen": on(dealer, "solo", "-ub 512", aliases=["q"])}, capture="1MiB")
    assert dealer.run("history").stdout == "no reply of any model has been timed yet\n"
    ask("10:00", 1000)
    ask("10:01", 2000, cached=5000)
    printed = dealer.run("requests", 2).stdout
    assert {'"model": "q",', '"model": "qwen",'} <= set(rows(printed))
    assert "from request 1, at messages[0].content" in printed and "\x9b" not in printed
    assert 'then: "It is 10:00.' in printed

    dealer.stop()
    dealer.start(config)
    assert dealer.run("try", "qwen", "--", "-ub", "1024", "--mlock").returncode == 0
    assert model_status(dealer, "qwen")["trial"]
    assert "trying -ub 1024 --mlock until" in dealer.run("status").stdout
    ask("10:02", 500)
    printed = dealer.run("requests", 2).stdout
    assert "5,200 in (5,000 cached), 21 out, prefill 400 tok/s, output 10.0 tok/s" in printed
    assert "Cards Load Slot Restore Prefill Output Total" in rows(printed)
    assert "As sent" not in printed
    assert [row[0] for row in rows(dealer.run("requests").stdout)[-3:]] == ["3", "2", "1"]
    _, before, after, _, _, *depths, _, _ = rows(dealer.run("history", "q").stdout)
    assert before.endswith(" 2 15.0 400")
    assert after.endswith(" 1 40.0 400 -ub 512 → 1024; added --mlock")
    assert depths == ["0+ 1 1 20.0 400", "0+ 2 1 40.0 400", "4,096+ 1 1 10.0 400"]
    for arguments, cause in [(["history", "x"], "unknown model"), (["requests", 9], "not known")]:
        assert cause in dealer.run(*arguments).stderr


def test_without_the_stored_history_this_runs_requests_are_still_shown(dealer, serve):
    (folder := dealer.folder / "state/llama-dealer").mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(folder / "history.sqlite3")) as file:
        file.execute("PRAGMA user_version = 99")
    serve()
    dealer.chat("solo")
    assert re.fullmatch(r"1 .* solo ok .*", rows(dealer.run("requests").stdout)[-1])
    assert len(dealer.get("/api/history").json()["requests"]) == 1
    assert "format 99" in dealer.run("status").stdout
    failed = dealer.run("history")
    assert failed.returncode == 1 and "format 99" in failed.stderr


def test_hold_and_release(dealer, serve):
    serve()
    reply = dealer.chat("solo", stream=True, stall_after=1)
    for number in (signal.SIGINT, signal.SIGTERM):
        with running(dealer, "hold") as (hold, printed):
            eventually(lambda: "solo is finishing 1 reply" in printed())
            assert "until released  solo is finishing 1 reply" in dealer.run("status").stdout
            hold.send_signal(number)
            assert hold.wait(30) == 128 + number and holds(dealer) == []
    reply.close()
    reply = dealer.chat("solo", stream=True, stall_after=1)
    printed = dealer.run("hold", "--cards", "ROCm0,ROCm1", "--for", "1h", "--force").stdout
    assert re.fullmatch(r"holding ROCm0, ROCm1 until .* \(hold 3\)\n", printed)
    assert b"the operator ended" in reply.data
    assert (dealer.chat("solo").status, dealer.chat("pair").status) == (503, 200)
    assert "did you mean" in dealer.run("hold", "--cards", "ROCm7").stderr
    assert dealer.run("release", 1).returncode == 1
    assert dealer.run("release").stdout == "released ROCm0, ROCm1 (hold 3)\n"
    assert dealer.run("release").stdout == "no card is held\n"


def test_hold_runs_a_command_and_passes_on_signals_and_its_status(dealer, serve):
    serve()
    dealer.chat("solo")
    assert dealer.run("hold", "--", "no-such-program").returncode == 127
    assert dealer.loaded() == {"solo"}
    result = dealer.run("hold", "--cards", "ROCm0", "--", *dealer.program, "status", "--json")
    assert json.loads(result.stdout)["cards"][0]["owners"][0]["model"] == "(hold 1)"
    assert dealer.run("hold", "--", "sh", "-c", "kill -PIPE $$").returncode == 128 + signal.SIGPIPE
    assert holds(dealer) == []

    script = "trap 'exit 7' TERM; echo ready; while :; do sleep 0.05; done"
    with running(dealer, "hold", "--", "sh", "-c", script) as (hold, printed):
        eventually(lambda: "ready" in printed())
        hold.terminate()
        assert hold.wait(30) == 7 and holds(dealer) == []
    with running(dealer, "hold", "--", "sh", "-c", script) as (hold, printed):
        eventually(lambda: "ready" in printed())
        dealer.stop()
        hold.terminate()
        assert hold.wait(30) == 7 and "stay held until `llama-dealer release 4`" in printed()


def test_hold_runs_a_command_as_a_shell_would(dealer, serve):
    serve()
    (script := dealer.folder / "train.sh").write_text('echo "$@"; exit 3\n')
    script.chmod(0o755)
    result = dealer.run("hold", script, "--force", "--", "x")
    assert (result.returncode, result.stdout) == (3, "--force -- x\n")
    assert "no command follows" in dealer.run("hold", "--").stderr

    def ignore_children():
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

    result = dealer.run("hold", "--", script, preexec_fn=ignore_children, timeout=30)
    assert (result.returncode, holds(dealer)) == (3, [])


def test_a_trial_that_the_proxy_does_not_see_is_a_failure(dealer, serve, machine, monkeypatch):  # noqa: F811
    serve()
    monkeypatch.setattr(try_, "_TAKE_UP_TIMEOUT", 0)
    status, output, _ = machine.run("try", "-c", dealer.config_path, "solo", "--", "-ub", "64")
    assert "has not taken it up" in status and not output


def test_ctrl_c_reaches_a_held_command_once(dealer, serve):
    serve()
    # The child names the sender of each signal. The terminal's have pid 0.
    child = (
        "import signal as s; s.pthread_sigmask(s.SIG_BLOCK, [2]); print('ready');"
        "print('from', [i.si_pid for i in (s.sigwaitinfo([2]), s.sigtimedwait([2], 1)) if i])"
    )
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", *dealer.program, "hold", "--", sys.executable, "-c", child]
    env = dealer.env | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(command, env=env, stdin=theirs, stdout=subprocess.PIPE) as hold:
        assert hold.stdout.readline() == b"ready\n"
        hold.send_signal(signal.SIGSTOP)  # so that a second signal could not merge with the first
        os.write(ours, b"\x03")
        time.sleep(0.3)
        hold.send_signal(signal.SIGCONT)
        assert hold.stdout.read() == b"from [0]\n"
    os.close(ours)
    os.close(theirs)
    assert hold.returncode == 0 and holds(dealer) == []
