"""The calls that Open WebUI and llama.cpp's chat page make."""

import json
import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import gguf_files
from tests.support.dealer import Dealer, eventually


@pytest.fixture
def remote():
    """A server that gives `answer` to every GET, notes the paths, and takes no POST."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.reply(*server.answer)

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.reply(404, {})

        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def test_open_webuis_marker_eject_and_admin_panel(dealer):
    aliases = {"plain": {}, "a:hot": {"overrides": {"temperature": 2}}}
    models = {
        "a": {"cmd": dealer.standin(cards="ROCm0"), "aliases": aliases, "name": "Model A"},
        "b": {"cmd": dealer.standin(cards="ROCm1"), "context": 1000},
        "hidden": {"cmd": dealer.standin(cards="ROCm2"), "unlisted": True},
    }
    dealer.start({"api_keys": ["open-sesame"], "models": models, "pools": {"any": ["b", "a"]}})
    assert dealer.states() == dict.fromkeys(("a", "b", "a:hot", "any"), "unloaded")
    a, b, *_ = dealer.get("/models").json()["data"]
    assert (a["name"], a["cards"], b["meta"]["n_ctx"]) == ("Model A", ["ROCm0"], 1000)
    assert a["aliases"] == ["plain"]  # the other has an entry of its own
    assert dealer.get("/props?model=a").status == 400
    assert not dealer.events("start")

    for _ in range(2):  # Open WebUI's list may be stale, and it shows any refusal as an error
        assert dealer.post("/models/load", {"model": "a"}).json() == {"success": True}
        eventually(lambda: dealer.loaded() == {"a", "a:hot", "any"})
    eventually(lambda: dealer.get("/v1/models/a").json().get("context_length") == 4096)
    assert dealer.get("/v1/models/any").json()["context_length"] == 1000
    for _ in range(2):
        assert dealer.post("/models/unload", {"model": "any"}).json() == {"success": True}
        eventually(lambda: not dealer.loaded())

    assert dealer.post("/models/load", {"model": "nobody"}).status == 404
    for method in ("POST", "DELETE"):
        refusal = dealer.request(method, "/models?model=a").json()["error"]
        assert "configuration file" in refusal["message"]


def test_only_a_chat_of_open_webui_is_told_what_it_waits_for(dealer):
    dealer.start({"models": {"a": {"cmd": dealer.standin("--x-slots 1", "ROCm0")}}})
    busy = dealer.chat("a", stream=True, stall_after=1)
    as_chat, overflow = {"X-Dealer-Task": ""}, {"status": 400, "error": {"message": "too long"}}
    with ThreadPoolExecutor() as pool:
        other = pool.submit(dealer.chat, "a", stream=True)
        eventually(lambda: dealer.metric("dealer_queued_requests") == 1)
        told = dealer.chat("a", stream=True, headers=as_chat)
        refused = dealer.chat("a", stream=True, headers=as_chat, **overflow)
        busy.close()
    assert b'"event"' not in other.result().data
    shown, hidden, *answer = told.data.split(b"\n\n")
    status = {"description": "Waiting for a: its slots are busy with 1 reply"}
    for event, is_over in [(shown, False), (hidden, True)]:
        data = json.loads(event.removeprefix(b"data: "))["event"]["data"]
        assert data == status | {"done": is_over, "hidden": is_over}
    assert b"\n\n".join(answer) == other.result().data
    assert b"too long" in refused.data


def test_the_event_feed_tells_how_each_load_ends(dealer):
    models = {
        "a": {"cmd": dealer.standin(cards="ROCm0")},
        "broken": {"cmd": dealer.standin("--x-fail damaged", cards="ROCm0")},
        "missing": {"cmd": dealer.standin("-m /no/such.gguf", cards="ROCm1")},
    }
    dealer.start({"models": models})
    feed = dealer.get("/models/sse", preload_content=False)
    lines = (line for chunk in feed.read_chunked() for line in chunk.splitlines())
    events = (json.loads(line[5:]) for line in lines if line.startswith(b"data:"))

    def settled(count):
        ends = (e for e in events if e["data"]["status"] != "loading")
        return {e["model"]: e["data"] for e in (next(ends) for _ in range(count))}

    unloaded, failed = {"status": "unloaded"}, {"status": "unloaded", "exit_code": 1}
    assert settled(3) == dict.fromkeys(models, unloaded)
    dealer.post("/models/load", {"model": "a"})
    assert settled(1) == {"a": {"status": "loaded"}}
    dealer.post("/models/load", {"model": "broken"})
    assert settled(2) == {"a": unloaded, "broken": failed}
    dealer.post("/models/load", {"model": "missing"})
    assert settled(1) == {"missing": failed}
    dealer.reload({"models": {"a": models["a"]}})
    assert next(events)["event"] == "models_reload"
    dealer.stop()
    assert not list(events)


@pytest.mark.parametrize("page", [{}, {"Sec-Fetch-Site": "same-origin"}])
def test_a_guests_load_does_not_end_the_pause_after_a_failure(dealer, page):
    guest = {"name": "guest", "key": "guest", "role": "use"}
    models = {"a": {"cmd": dealer.standin("--x-fail damaged", "ROCm0")}}
    dealer.start({"models": models, "api_keys": ["own", guest]})

    def is_told_to_wait(key):
        headers = page | {"Authorization": f"Bearer {key}"}
        answer = dealer.post("/models/load", {"model": "a"}, headers=headers)
        eventually(lambda: dealer.get("/v1/models/a").json()["status"].get("failed"))
        return b"It can be tried again in" in answer.data

    assert any(is_told_to_wait("guest") for _ in range(5))
    starts = len(dealer.events("start"))
    assert not is_told_to_wait("own")
    assert len(dealer.events("start")) == starts + 1


def test_a_guests_load_does_not_count_as_a_reply_of_a_model_that_keeps_crashing(dealer):
    guest = {"name": "guest", "key": "guest", "role": "use"}
    models = {name: {"cmd": dealer.standin(cards="ROCm0")} for name in "ab"}
    dealer.start({"models": models, "api_keys": ["own", guest], "timeouts": {"turn": 0}})

    def is_refused():
        answer = dealer.post("/models/load", {"model": "a"}, headers={"x-api-key": "guest"})
        if answer.status == 200:
            eventually(lambda: dealer.states()["a"] == "loaded")
            os.kill(dealer.events("start", "a")[-1]["pid"], signal.SIGKILL)
            eventually(lambda: not dealer.loaded())
            dealer.chat("b")
        return answer.status != 200

    assert any(is_refused() for _ in range(6))


def test_a_urls_state_is_what_its_server_says(dealer, remote):
    remote.answer = 503, {"error": {"message": "Loading model"}}
    with socket.create_server(("127.0.0.1", 0)) as mute:
        models = {name: {"url": remote.url} for name in ("a", "b")}
        models["mute"] = {"url": f"http://127.0.0.1:{mute.getsockname()[1]}"}
        dealer.start({"models": models})
        assert not remote.asked
        eventually(lambda: dealer.states() == {"a": "loading", "b": "loading", "mute": "unloaded"})
        remote.answer = 200, {"data": [{"id": "b", "status": {"value": "unloaded"}}]}
        eventually(lambda: dealer.states() == {"a": "loaded", "b": "unloaded", "mute": "unloaded"})
        remote.asked.clear()
        for _ in range(10):
            dealer.states()
        assert len(remote.asked) <= 1
        eventually(lambda: dealer.get("/v1/models/mute").json()["status"].get("failed"))

    # This server loads only on request, so the chat page must not wait for a load.
    assert dealer.post("/models/load", {"model": "b"}).status == 200
    assert dealer.states()["b"] == "loaded"
    remote.answer = 502, {}
    refusal = dealer.post("/models/load", {"model": "a"}).json()["error"]
    assert refusal["message"] == "a is not available (its server answered 502)"


def test_a_load_reaches_the_router_behind_a_url(dealer, tmp_path):
    with Dealer(tmp_path / "other") as other:
        other.start({"models": {"theirs": {"cmd": other.standin(cards="ROCm0")}}})
        dealer.start({"models": {"ours": {"url": other.url, "served_name": "theirs"}}})
        assert dealer.states() == {"ours": "unloaded"}
        assert dealer.post("/models/load", {"model": "ours"}).status == 200
        eventually(lambda: dealer.loaded() == {"ours"})
        assert other.loaded() == {"theirs"}


def test_props_describes_the_default_model_to_all_but_the_chat_page(dealer):
    model = {"cmd": dealer.standin(cards="ROCm0"), "context": 1000}
    model["env"] = {"LLAMA_ARG_UI_CONFIG": '{"theme": "dark"}'}
    dealer.start({"default_model": "a", "models": {"a": model}})

    def props(headers=None):
        answer = dealer.get("/props", headers=headers).json()
        assert (answer["role"], answer["ui_settings"]) == ("router", {"theme": "dark"})
        return answer["default_generation_settings"]["n_ctx"], answer.get("total_slots")

    assert props() == (1000, None)
    assert not dealer.events("start")
    dealer.chat("a")
    assert props() == (4096, 4)
    assert props({"Referer": f"{dealer.url}/"}) == (0, None)


def test_outputs_are_listed_without_a_load(dealer, tmp_path):
    weights = gguf_files.write_gguf(tmp_path / "plain.gguf", "llama")
    judge = gguf_files.write_gguf(tmp_path / "judge.gguf", "qwen3", {"decision.type": "lev"})
    speaks = {"clip.has_gen_audio_encoder": True}
    voice = gguf_files.write_gguf(tmp_path / "voice.gguf", "clip", other=speaks)
    files = {"a": f"-m {weights}", "b": f"-m {judge}", "c": f"-m {weights} --mmproj {voice}"}
    dealer.start({"models": {n: {"cmd": dealer.standin(f, "ROCm0")} for n, f in files.items()}})
    listed = [m["architecture"]["output_modalities"] for m in dealer.get("/models").json()["data"]]
    assert listed == [["text"], ["decisions"], ["text", "audio"]]


def test_the_list_in_ollamas_dialect_and_slot_files(dealer, tmp_path):
    weights = gguf_files.write_gguf(tmp_path / "plain.gguf", "llama")
    eyes = gguf_files.write_gguf(
        tmp_path / "eyes.gguf", "clip", other={"clip.has_vision_encoder": True}
    )
    files = {"a": f"-m {weights}", "b": f"-m {weights} --mmproj {eyes}"}
    dealer.start({"models": {n: {"cmd": dealer.standin(f, "ROCm0")} for n, f in files.items()}})
    listed = {m["name"]: m["capabilities"] for m in dealer.get("/v1/models").json()["models"]}
    assert listed == {"a": ["completion"], "b": ["completion", "multimodal"]}
    refused = dealer.post("/slots/0?action=save", {"model": "a", "filename": "x"})
    assert "saves and restores conversations by itself" in refused.json()["error"]["message"]


def test_stop_in_the_chat_page_calls_off_the_swap_of_a_measured_model(dealer):
    models = {name: {"cmd": dealer.standin(cards="ROCm0")} for name in "ab"}
    dealer.start({"models": models | {"b": models["b"] | {"vram": "auto"}}})
    busy = dealer.chat("a", stream=True, headers={"X-Dealer-Priority": "high"}, stall_after=1)
    page = {"Referer": f"{dealer.url}/", "Sec-Fetch-Site": "same-origin"}
    with ThreadPoolExecutor() as pool:
        pool.submit(dealer.post, "/models/load", {"model": "b"}, headers=page)
        eventually(lambda: dealer.states()["b"] == "loading")
        dealer.request("DELETE", "/v1/stream?conv_id=x", headers=page)
        eventually(lambda: dealer.states()["b"] == "unloaded")
    busy.close()
    assert not dealer.events("start", "b")
