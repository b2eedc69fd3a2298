"""Pinned and shared cards, pools, replicas, other engines and other machines."""

import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import trustme

from tests.support.dealer import Dealer, eventually, free_port

GROUPS = {f"g{n}": {"cards": [f"ROCm{n}"]} for n in range(4)}


def test_a_pinned_model_stays_and_a_pool_goes_around_it(dealer):
    models = {
        "rival": {"cmd": dealer.standin(cards="ROCm0,ROCm1")},
        "pin": {"cmd": dealer.standin(cards="ROCm0"), "pinned": True, "preload": True},
        "hidden": {"cmd": dealer.standin(cards="ROCm2"), "unlisted": True},
    }
    dealer.start({"models": models, "pools": {"any": ["rival", "hidden", "pin"]}})
    eventually(lambda: "pin" in dealer.loaded())
    for refused in (dealer.chat("rival"), dealer.post("/models/load", {"model": "rival"})):
        assert refused.status == 503
        assert "pin holds ROCm0" in refused.json()["error"]["message"]
    assert dealer.chat("any").json()["model"] == "pin"
    assert "hidden" not in dealer.states()
    assert dealer.chat("hidden").status == 200


def test_models_that_state_vram_share_a_card_while_they_fit(dealer):
    sizes = {"chat": "20GiB", "embed": "2GiB", "big": "25GiB"}
    cmd = dealer.standin("--x-cards none", "ROCm0")
    dealer.start({"models": {name: {"cmd": cmd, "vram": size} for name, size in sizes.items()}})
    dealer.chat("chat")
    dealer.chat("embed")
    assert dealer.loaded() == {"chat", "embed"}
    dealer.chat("big")
    assert dealer.loaded() == {"big", "embed"}


def test_parallel_conversations_get_a_copy_each_and_stay_on_it(dealer):
    model = {"cmd": dealer.standin(), "groups": ["g0", "g1"], "replicas": 2}
    dealer.start({"groups": GROUPS, "models": {"a": model}})

    def turn(opening, later=(), prefill=0, session=None):
        messages = [{"role": "user", "content": text} for text in (opening, *later)]
        headers = {"x-session-id": session} if session else {}
        body = {"model": "a", "messages": messages, "x": {"prefill": prefill}}
        return dealer.post("/v1/chat/completions", body, headers=headers).json()["echo"]["pid"]

    with ThreadPoolExecutor() as pool:
        homes = list(pool.map(lambda opening: turn(opening, prefill=2), "xy"))
    assert homes[0] != homes[1]
    assert [turn(opening, ["more"]) for opening in "yxxy"] == [homes[n] for n in (1, 0, 0, 1)]
    with ThreadPoolExecutor() as pool:
        homes = list(pool.map(lambda session: turn("z", prefill=1, session=session), "st"))
    assert [turn("compacted", session=session) for session in "ts"] == homes[::-1] != homes


def test_another_engine_runs_as_written_and_holds_its_card_until_stop_cmd_ends(dealer):
    other = {
        "engine": "other",
        "groups": ["g0"],
        "cmd": dealer.standin("--port ${PORT} --alias o --x-cards ROCm0"),
        "stop_cmd": f"sh -c 'sleep 0.5; echo ${{PORT}} > {dealer.folder}/stopped'",
        "health": "/props",
        "served_name": "its/own",
    }
    llama = {"cmd": dealer.standin(), "groups": ["g0"]}
    dealer.start({"groups": GROUPS, "models": {"o": other, "l": llama}})
    assert dealer.chat("o").json()["echo"]["fields"]["model"] == "its/own"
    argv = dealer.events("start")[0]["argv"]
    assert argv[-4:] == ["--alias", "o", "--x-cards", "ROCm0"]
    assert dealer.chat("l").status == 200
    assert (dealer.folder / "stopped").read_text().strip() == argv[-5]


def test_a_url_reaches_another_dealer_with_its_own_key(dealer, tmp_path):
    with Dealer(tmp_path / "far") as far:
        far.start({"models": {"big": {"cmd": far.standin(cards="ROCm0")}}, "api_keys": ["far-key"]})
        remote = {"url": f"{far.url}/v1", "api_key": "far-key", "served_name": "big"}
        dealer.start({"models": {"remote": remote}, "api_keys": ["near-key"]})
        assert dealer.chat("remote", stream=True).data.endswith(b"[DONE]\n\n")
        assert dealer.metric("dealer_generated_tokens_total", model="remote") == 3
    gone = dealer.chat("remote")
    assert gone.status == 502
    assert "cannot be reached" in gone.json()["error"]["message"]


def test_an_https_url_is_verified_and_may_hold_a_login_and_a_path(dealer):
    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"{self.path} {self.headers['Authorization']}".encode())

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(dealer.folder / "ca.pem")
    with HTTPServer(("127.0.0.1", 0), Echo) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hosts = {"right": "127.0.0.1", "wrong": "localhost"}
        models = {
            n: {"url": f"https://u:p@{h}:{server.server_port}/llm/v1"} for n, h in hosts.items()
        }
        dealer.start({"models": models}, {"SSL_CERT_FILE": str(dealer.folder / "ca.pem")})
        assert dealer.chat("right").data == b"/llm/v1/chat/completions Basic dTpw"
        assert "certificate" in dealer.chat("wrong").json()["error"]["message"]
        server.shutdown()


def test_a_url_that_leads_back_to_the_proxy_is_an_error_not_a_loop(dealer):
    address = f"127.0.0.1:{free_port()}"
    dealer.start({"listen": address, "models": {"me": {"url": f"http://{address}"}}})
    assert dealer.chat("me").status == 508


def test_an_rpc_server_is_claimed_like_a_card(dealer):
    with socket.create_server(("127.0.0.1", 0)) as rpc:
        remote = f"127.0.0.1:{rpc.getsockname()[1]}"
        models = {
            "a": {"cmd": dealer.standin(), "groups": ["spanning"]},
            "b": {"cmd": dealer.standin(f"--rpc {remote}", "ROCm1,RPC0")},
        }
        dealer.start({"groups": {"spanning": {"cards": ["ROCm0", remote]}}, "models": models})
        dealer.chat("a")
        assert dealer.events("start")[0]["cards"] == ["ROCm0", "RPC0"]
        dealer.chat("b")
        assert dealer.loaded() == {"b"}


def test_load_and_unload_go_through_the_scheduler(dealer):
    dealer.start({"models": {"a": {"cmd": dealer.standin("--x-load 0.5", "ROCm0")}}})
    assert dealer.post("/models/load", {"model": "a"}).json() == {"success": True}
    assert dealer.states() == {"a": "loading"}
    stream = dealer.chat("a", stream=True, tokens=10, pause=0.05)
    dealer.post("/models/unload", {"model": "a"})
    time.sleep(0.1)
    assert stream.data.endswith(b"[DONE]\n\n")
    eventually(lambda: dealer.states() == {"a": "unloaded"})


def test_a_server_that_the_proxy_starts_is_reached_at_its_url(dealer):
    port = free_port()
    cmd = dealer.standin(f"--port {port}")
    model = {"engine": "other", "groups": [], "cmd": cmd, "url": f"http://localhost:{port}"}
    dealer.start({"models": {"a": model}})
    assert dealer.states() == {"a": "unloaded"}
    assert dealer.chat("a").json()["echo"]["headers"]["Host"] == f"localhost:{port}"


def test_a_favourite_that_a_reload_adds_evicts_nothing(dealer):
    guest = {"cmd": dealer.standin(cards="ROCm0")}
    dealer.start({"models": {"guest": guest}}).chat("guest")
    dealer.reload({"models": {"guest": guest, "favourite": guest | {"preload": "always"}}})
    assert dealer.states() == {"guest": "loaded", "favourite": "unloaded"}
    assert dealer.chat("guest").status == 200
    assert len(dealer.events("start")) == 1


def test_a_favourite_comes_back_whenever_its_card_falls_free(dealer):
    cmd = dealer.standin(cards="ROCm0")
    models = {"favourite": {"cmd": cmd, "preload": "always"}, "guest": {"cmd": cmd, "ttl": 1}}
    dealer.start({"models": models})
    eventually(lambda: dealer.loaded() == {"favourite"})
    assert dealer.chat("guest").status == 200
    eventually(lambda: len(dealer.events("start", "favourite")) == 2)
    assert dealer.metric("dealer_evictions_total", model="guest", reason="ttl") == 1


def test_a_measured_favourite_is_loaded_at_the_start_beside_a_url(dealer):
    favourite = {"cmd": dealer.standin(cards="ROCm0"), "vram": "auto", "preload": "always"}
    far = {"url": f"http://127.0.0.1:{free_port()}"}
    dealer.start({"models": {"favourite": favourite, "far": far}})
    eventually(lambda: dealer.events("start", "favourite"), 15)
