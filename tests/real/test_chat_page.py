"""llama.cpp's own chat page, in Chromium, in front of the real llama-server."""

import os
import re
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import urllib3
from playwright.sync_api import expect

from tests.support.dealer import Dealer, eventually, free_port

TIMEOUT = 60_000
SEND = "form button[type=submit]"  # by its name there are two until the models are listed
GROUPS = {"only": {"cards": ["CPU0"]}}
# Every answer begins inside its reasoning, which a model that never learnt to reason does not end.
THINKING_TEMPLATE = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}\
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
<think>{% endif %}"""


def tiny(program, models, words, flags=""):
    """A model on the only card, which can be told from the others by the length of its replies."""
    command = f"{program} -m {models}/tiny-llama.gguf -c 2048 -t 1 --no-warmup {flags}"
    return {"groups": ["only"], "cmd": command, "overrides": {"max_tokens": words}}


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module")
def remote_url(llama_server, models):
    """Somebody else's llama-server, whose own name for its model is that of one of ours."""
    port = free_port()
    command = [llama_server, "-m", models / "tiny-llama.gguf", "--alias", "alpha", "-t", "1"]
    with subprocess.Popen(
        [*command, "-c", "512", "--port", str(port)], stderr=subprocess.DEVNULL
    ) as server:
        try:
            eventually(lambda: is_healthy(f"http://127.0.0.1:{port}"), 60)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def is_healthy(url):
    try:
        return urllib3.request("GET", f"{url}/health", retries=False).status == 200
    except urllib3.exceptions.HTTPError:
        return False


@pytest.fixture(scope="module")
def running_proxy(tmp_path_factory, llama_server, models, remote_url):
    folder = tmp_path_factory.mktemp("chat-page")
    (folder / "thinking.jinja").write_text(THINKING_TEMPLATE)
    (folder / "ui.json").write_text('{"theme": "dark"}')
    # Its load (the run with --host) waits for the test. A slow load earns a longer time slice.
    gated = script(
        folder / "gated" / "llama-server",
        f'case "$*" in *--host*) until [ -e {folder}/go ]; do sleep 3; done;; esac\n'
        f'exec {llama_server} "$@"',
    )
    smol = f"{llama_server} -m {models}/smol-q8.gguf -c 4096 -t 1 --no-warmup"
    endless = {"groups": ["only"], "cmd": smol, "overrides": {"ignore_eos": True}}
    thinker = {
        "groups": ["only"],
        "cmd": f"{smol} --chat-template-file {folder}/thinking.jinja",
        # Left alone, the model now and then writes </think> by itself.
        "overrides": {"ignore_eos": True, "logit_bias": [["think", -100]]},
    }
    embed = f"{llama_server} -m {models}/tiny-llama.gguf -c 512 -t 1 --embeddings --device none"
    brief = {"brief": {"overrides": {"max_tokens": 3}}}
    with socket.socket() as closed, Dealer(folder) as dealer:
        closed.bind(("127.0.0.1", 0))
        configured = {
            "embed": {"cmd": embed, "preload": True},
            "alpha": tiny(llama_server, models, 7, f"--ui-config-file {folder}/ui.json"),
            "beta": tiny(llama_server, models, 12, "--no-webui") | {"aliases": brief},
            "hf.co/org/name": tiny(llama_server, models, 5),
            "gated": tiny(gated, models, 6),
            "broken": tiny(llama_server, models, 1, f"--lora {folder}/ui.json"),
            "endless": endless,
            "thinker": thinker,
            "remote": {"url": remote_url, "overrides": {"max_tokens": 4}},
            "down": {"url": f"http://127.0.0.1:{closed.getsockname()[1]}"},
        }
        yield dealer.start({"groups": GROUPS, "models": configured})


@pytest.fixture
def proxy(running_proxy):
    """One proxy for most tests. Each finds the card free."""
    yield running_proxy
    for name in running_proxy.states().keys() - {"embed"}:
        running_proxy.post("/models/unload", {"model": name})
    for request in running_proxy.get("/api/requests").json()["requests"]:
        running_proxy.post(f"/api/requests/{request['id']}/cancel", {})
    eventually(lambda: len(llama_servers(running_proxy)) <= 1, what="only `embed` is left")


@pytest.fixture
def page(browser, tmp_path):
    expect.set_options(timeout=TIMEOUT)
    with browser.new_context(viewport={"width": 1000, "height": 640}) as context:
        context.set_default_timeout(TIMEOUT)
        page = context.new_page()
        yield page
        page.screenshot(path=tmp_path / "page.png")
    expect.set_options(timeout=None)


def picker(page, name):
    return page.locator("form").get_by_role("button", name=name)


def visit(page, dealer, model):
    page.goto(f"{dealer.url}/?model={model}")
    expect(picker(page, model.rpartition("/")[2])).to_be_visible()


def pick(page, shown, name):
    picker(page, shown).click()
    page.get_by_role("option", name=name).first.click()


def send(page, text="Hello"):
    page.locator("form").get_by_role("textbox").fill(text)
    expect(page.locator(SEND)).to_be_enabled()
    page.locator(SEND).press("Enter")  # a notice can cover it, and stays while it is hovered


def press(page, button):
    page.get_by_role("button", name=button, exact=True).press("Enter")


def answers(page):
    return page.get_by_role("group", name="Assistant message with actions")


def expect_answer(page, number, words):
    answer = answers(page).nth(number)
    expect(answer.get_by_role("button", name="Regenerate").last).to_be_attached()
    expect(answer.get_by_role("paragraph")).to_have_text(
        re.compile(rf"^\s*\w+( \w+){{{words - 1}}}\s*$")
    )
    expect(page.locator(SEND)).to_be_visible()


def text_so_far(page, longer_than=20):
    """Waits for the only answer to pass a length, and returns its letters."""

    def letters():
        text = re.sub(r"\W", "", "".join(answers(page).locator("p, li, pre").all_inner_texts()))
        return len(text) > longer_than and text

    return eventually(letters, 60)


def llama_servers(dealer):
    """The commands of the proxy's backends, by process id."""
    files = Path(f"/proc/{dealer.process.pid}/task").glob("*/children")
    found = {}
    with suppress(OSError):  # a thread or a process has just ended
        for pid in (int(child) for file in files for child in file.read_text().split()):
            found[pid] = Path(f"/proc/{pid}/cmdline").read_text()
    return {pid: command for pid, command in found.items() if "llama-server" in command}


def is_generating(dealer, model):
    return any(slot["is_processing"] for slot in dealer.get(f"/slots?model={model}").json())


@contextmanager
def streaming(dealer, model):
    """Another client's reply, which lasts for as long as the block."""
    body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    reply = dealer.post("/v1/chat/completions", body, preload_content=False)
    assert reply.status == 200
    yield
    reply.close()


def test_a_first_visit_then_a_chat_and_a_swap(proxy, page):
    eventually(lambda: "embed" in proxy.loaded())
    errors = []
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on(
        "console", lambda m: m.type == "error" and errors.append(f"{m.location['url']} {m.text}")
    )
    page.goto(proxy.url)
    expect(picker(page, "remote")).to_be_visible()  # of those that chat, it alone is loaded
    expect(page.locator("html")).to_have_class(re.compile("dark"))  # from --ui-config-file
    assert proxy.loaded() == {"embed", "remote"}

    pick(page, "remote", "alpha")
    send(page)
    expect_answer(page, 0, words=7)
    pick(page, "alpha", "beta")
    expect(page.get_by_text("Model loaded: beta")).to_be_visible()
    assert proxy.loaded() == {"embed", "remote", "beta", "brief"}
    send(page, "And you?")
    expect_answer(page, 1, words=12)
    assert proxy.get("/api/history").json()["requests"][-1]["priority"] == "high"
    # The browser logs each refusal, and a bare llama-server without tools refuses /tools too.
    assert [error for error in errors if not re.match(r"\S+/tools .*403", error)] == []


@pytest.mark.parametrize(("model", "words"), [("remote", 4), ("hf.co/org/name", 5)])
def test_a_conversation_stays_with_its_model(proxy, page, model, words):
    visit(page, proxy, model)
    for turn in range(2):
        send(page)
        expect_answer(page, turn, words)


def test_a_models_only_alias_is_not_taken_for_the_model(proxy, page):
    visit(page, proxy, "brief")
    for turn in range(2):
        send(page)
        expect_answer(page, turn, words=3)
    picker(page, "brief").click()
    expect(page.get_by_role("option", name="brief")).to_have_count(1)


def test_a_reply_outlasts_a_reload_and_ends_at_stop(proxy, page):
    visit(page, proxy, "endless")
    send(page, "Tell a long story.")
    before = text_so_far(page)
    with page.expect_response(re.compile(r"/v1/stream\?")) as resumed:
        page.reload()
    assert resumed.value.status == 200
    after = text_so_far(page, len(text_so_far(page)) + 20)
    assert after.startswith(before)
    assert after.count(before) == 1
    assert is_generating(proxy, "endless")
    assert proxy.metric("dealer_running_requests", model="endless") == 1

    press(page, "Stop")
    eventually(lambda: not is_generating(proxy, "endless"), what="the generation stops")
    assert proxy.metric("dealer_running_requests", model="endless") == 0
    assert proxy.get("/api/history").json()["requests"][-1]["outcome"] == "cancelled"


def test_reasoning_can_be_ended_early(proxy, page):
    visit(page, proxy, "thinker")
    send(page)
    skip = page.get_by_role("button", name="Skip reasoning")
    expect(skip).to_be_visible()
    with page.expect_response("**/control") as control:
        skip.press("Enter")
    assert control.value.json()["success"]
    expect(skip).to_be_hidden()
    assert is_generating(proxy, "thinker")  # now its answer
    press(page, "Stop")


def test_a_model_stays_for_the_message_that_it_was_loaded_for(proxy, page):
    visit(page, proxy, "gated")
    send(page)
    eventually(lambda: proxy.metric("dealer_launches_total", model="gated"))
    proxy.post("/models/load", {"model": "alpha"})  # as another person's page would
    (proxy.folder / "go").touch()
    expect_answer(page, 0, words=6)
    assert proxy.metric("dealer_launches_total", model="gated") == 1


def test_stop_calls_off_the_swap_for_a_message_that_waits(proxy, page):
    visit(page, proxy, "remote")
    with streaming(proxy, "endless"):
        pick(page, "remote", "alpha")
        send(page)
        eventually(lambda: proxy.states()["alpha"] == "loading")
        press(page, "Stop")
        eventually(lambda: proxy.states()["alpha"] == "unloaded", what="the pick is withdrawn")
    assert "endless" in proxy.loaded()


@pytest.mark.parametrize(
    ("model", "cause"), [("down", "down cannot be reached"), ("broken", "invalid magic")]
)
def test_a_model_that_cannot_be_had_says_why(proxy, page, model, cause):
    visit(page, proxy, model)
    send(page)
    expect(page.get_by_role("alertdialog")).to_contain_text(cause)
    expect(page.get_by_role("alertdialog")).not_to_contain_text("exiting")  # the rest of the log
    assert proxy.get(f"/v1/models/{model}").json()["status"] == {
        "value": "unloaded",
        "failed": True,
    }


def test_a_load_that_fails_after_hold_status_says_why_too(dealer, page, llama_server, models):
    go = dealer.folder / "go"
    gated = script(
        dealer.folder / "gated" / "llama-server",
        f'case "$*" in *--lora*--host*) until [ -e {go} ]; do sleep 0.1; done;; esac\n'
        f'exec {llama_server} "$@"',
    )
    broken = {"broken": tiny(gated, models, 1, f"--lora {gated}")}
    dealer.start({"groups": GROUPS, "models": broken, "timeouts": {"hold_status": 1}})
    visit(page, dealer, "broken")
    with page.expect_response("**/models/load"):
        send(page)
    go.touch()
    expect(page.get_by_role("alertdialog")).to_contain_text("invalid magic")
    assert dealer.metric("dealer_launches_total") == 1


def test_a_crash_in_mid_reply_is_shown(proxy, page):
    visit(page, proxy, "endless")
    send(page, "Tell a long story.")
    text_so_far(page)
    (backend,) = (pid for pid, command in llama_servers(proxy).items() if "smol" in command)
    os.kill(backend, signal.SIGKILL)
    expect(answers(page)).to_contain_text(re.compile("Error: endless .*SIGKILL"))
    expect(page.locator(SEND)).to_be_visible()


def test_the_page_asks_for_a_key_and_a_guests_will_do(dealer, page, llama_server, models):
    program = f"{llama_server.with_name('llama')} serve"  # which has the page too
    keys = ["admin-key", {"name": "guest", "key": "guest-key", "role": "use"}]
    configured = {"alpha": tiny(program, models, 7)}
    dealer.start({"groups": GROUPS, "models": configured, "api_keys": keys})
    page.goto(dealer.url)
    page.get_by_role("button", name="Enter API Key").click()
    page.get_by_label("API Key").fill("guest-key")
    page.get_by_label("API Key").press("Enter")
    expect(picker(page, "alpha")).to_be_visible()
    send(page)
    expect_answer(page, 0, words=7)
    (request,) = dealer.get("/api/history").json()["requests"]
    assert (request["client"], request["priority"]) == ("guest", "normal")


def test_the_page_of_build_9222_works_and_its_server_sees_no_card(
    dealer, page, old_llama_server, models, vulkan_env
):
    seen = dealer.folder / "devices"
    wrapper = script(
        dealer.folder / "bin" / "llama-server",
        f'case "$*" in --host*) {old_llama_server} --list-devices > {seen};; esac\n'
        f'exec {old_llama_server} "$@"',
    )
    dealer.start({"groups": GROUPS, "models": {"alpha": tiny(wrapper, models, 7)}}, vulkan_env)
    visit(page, dealer, "alpha")
    assert "Vulkan0" in dealer.get("/api/status").data.decode()
    assert "Vulkan" not in seen.read_text()
    send(page)
    expect_answer(page, 0, words=7)
