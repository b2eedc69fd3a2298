"""The real Open WebUI in Chromium, offline, on the set-up that `llama-dealer client` prints."""

import shlex
import subprocess

import pytest
import urllib3
from playwright.sync_api import expect

from tests.support import downloads
from tests.support.dealer import eventually, free_port

KEY = "a-key-for-open-webui"
ANSWERS = {"first": "Forty-two llamas.", "second": "Seven alpacas."}
OFFLINE = {
    "OFFLINE_MODE": "true",
    "HF_HUB_OFFLINE": "1",
    "ENABLE_OLLAMA_API": "false",
    "ENABLE_VERSION_UPDATE_CHECK": "false",
    "ANONYMIZED_TELEMETRY": "false",
    "RAG_EMBEDDING_ENGINE": "openai",  # the default would need torch
}


@pytest.fixture
def webui(dealer, offline_env, llama_server, models):
    """The URL of an Open WebUI in front of two models that need the same card."""
    gated = dealer.folder / "llama-server"  # a load (the run with --host) waits for the file $GO
    gate = 'case "$*" in *--host*) until [ -e "$GO" ]; do sleep 0.1; done;; esac'
    gated.write_text(f'#!/bin/sh\n{gate}\nexec {llama_server} "$@"\n')
    gated.chmod(0o755)
    command = f"{gated} -m {models}/tiny-long.gguf -c 16384 -t 1 --grammar "
    served = {
        name: {
            "groups": ["only"],
            "cmd": command + shlex.quote(f'root ::= "{answer}"'),
            "env": {"GO": f"{dealer.folder}/{name}.go"},
        }
        for name, answer in ANSWERS.items()
    }
    dealer.start({"api_keys": [KEY], "groups": {"only": {"cards": ["CPU0"]}}, "models": served})
    printed = dealer.run("client", "open-webui", "-c", dealer.config_path, "--url", dealer.url)
    assert printed.returncode == 0, printed.stderr

    port = free_port()
    url, log_path = f"http://127.0.0.1:{port}", dealer.folder / "webui.log"
    serve = [str(downloads.open_webui()), "serve", "--host", "127.0.0.1", "--port", str(port)]
    own = {"DEALER_API_KEY": KEY, "DATA_DIR": offline_env["HOME"], "WEBUI_SECRET_KEY": "s" * 32}
    with (
        log_path.open("w") as log,
        subprocess.Popen(
            ["sh", "-c", f"{printed.stdout}exec {shlex.join(serve)}"],
            cwd=dealer.folder,
            env=offline_env | OFFLINE | own,
            stdout=log,
            stderr=log,
        ) as process,
    ):

        def is_up():
            assert process.poll() is None
            try:
                return urllib3.request("GET", f"{url}/health", retries=False).status == 200
            except urllib3.exceptions.HTTPError:
                return False

        try:
            eventually(is_up, 180)
            yield url
        finally:
            process.kill()
            print(log_path.read_text()[-4000:])


@pytest.fixture
def page(browser, webui):
    """A page on which the administrator has signed in."""
    account = {"name": "admin", "email": "admin@example.com", "password": "a-password"}
    signed_up = urllib3.request("POST", f"{webui}/api/v1/auths/signup", json=account, timeout=60)
    token = signed_up.json()["token"]
    with browser.new_context(
        base_url=webui, extra_http_headers={"Authorization": f"Bearer {token}"}
    ) as context:
        context.add_init_script(f"localStorage.token = '{token}'")
        context.route(lambda url: not url.startswith(webui), lambda route: route.abort())
        context.set_default_timeout(60_000)
        no_news = {"ui": {"showChangelog": False}}
        assert context.request.post("/api/v1/users/user/settings/update", data=no_news).ok
        yield context.new_page()


def test_chats_show_their_wait_and_swap_the_models_and_eject_unloads(dealer, page):
    def shown_as_loaded():
        listed = page.request.get("/api/models?refresh=true").json()["data"]
        return {model["id"] for model in listed if model.get("loaded")}

    for name, answer in ANSWERS.items():
        page.goto(f"/?model={name}")
        page.locator("#chat-input").fill("How many?")
        page.keyboard.press("Enter")
        expect(page.get_by_text(f"Waiting for {name}: it is loading")).to_be_visible(timeout=60_000)
        (dealer.folder / f"{name}.go").touch()
        expect(page.locator("#response-content-container")).to_have_text(answer, timeout=60_000)
        expect(page.get_by_text("Waiting for")).to_have_count(0)
        # Besides the answer, it asks for a title, tags and follow-up questions.
        eventually(lambda name=name: dealer.metric("dealer_requests_total", model=name) == 4)
        assert dealer.loaded() == shown_as_loaded() == {name}
    assert dealer.metric("dealer_launches_total") == 2

    assert page.request.post("/api/models/unload", data={"model": "second"}).ok
    eventually(lambda: not dealer.loaded())
