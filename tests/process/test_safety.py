import socket
import stat
from pathlib import Path

import pytest
from yarl import URL

from tests.support.dealer import Dealer

KEY = "the-clients-key"
FRIEND = "https://chat.example.org"


@pytest.fixture(scope="module")
def unkeyed(tmp_path_factory):
    with Dealer(tmp_path_factory.mktemp("unkeyed")) as dealer:
        models = {"a": {"cmd": dealer.standin("--host 0.0.0.0 --port 8080", "ROCm0")}}
        allowed = {"allowed_origins": [FRIEND], "allowed_hosts": ["llm.example.org"]}
        yield dealer.start({"models": models, **allowed})


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    with Dealer(tmp_path_factory.mktemp("keyed"), {"DEALER_API_KEYS": f"other,{KEY}"}) as dealer:
        env = {"HF_TOKEN": "hf-secret-value", "LLAMA_API_KEY": "pasted-secret"}
        models = {
            "a": {"cmd": dealer.standin("--api-key pasted-secret", "ROCm0"), "env": env},
            "bad": {
                "cmd": dealer.standin("--x-fail 'error: hf-secret-value'", "ROCm1"),
                "env": env,
            },
        }
        dealer.start({"models": models}).key = KEY
        yield dealer


def test_listening_wider_needs_keys_or_consent(dealer):
    dealer.write_config({"listen": "0.0.0.0:0", "models": {"a": {"cmd": "x --device none"}}})
    result = dealer.run("serve", "--config", dealer.config_path, timeout=60)
    assert result.returncode == 1
    assert "api_keys" in result.stderr
    assert "allow_anonymous" in result.stderr


@pytest.mark.parametrize(
    "path", ["/v1/models", "/metrics", "/props", "/upstream/a/props", "/api/status", "/slots"]
)
def test_keys_guard_everything_but_health(keyed, path):
    assert keyed.get(path, headers={}).status == 401
    assert keyed.get(path, headers={"Authorization": "Bearer wrong-é"}).status == 401
    assert keyed.get(path, headers={"x-api-key": KEY}).status != 401
    assert keyed.get("/health", headers={}).status == 200


def test_no_key_reaches_a_backend(keyed):
    assert keyed.chat("a", headers={}).status == 401
    echo = keyed.chat("a", headers={"Authorization": f"bearer {KEY}", "x-api-key": KEY}).json()[
        "echo"
    ]
    seen = str(echo) + keyed.post("/upstream/a/x/env").data.decode()
    assert "hf-secret-value" in seen
    assert KEY not in seen
    assert "pasted-secret" not in seen


def test_secrets_and_prompts_stay_out_of_errors_logs_and_metrics(keyed):
    keyed.post("/v1/chat/completions", {"model": "a", "messages": ["private words"]})
    keyed.post("/v1/chat/completions", {"model": "private words"})
    with socket.create_connection(("127.0.0.1", URL(keyed.url).port)) as connection:
        connection.sendall(f"GET / HTTP/1.1\r\nAuthorization : {KEY}\r\n\r\n".encode())
        assert b" 400 " in connection.recv(100)
    failure = keyed.chat("bad").json()["error"]["message"]
    assert "error: ***" in failure
    shown = [
        failure,
        keyed.log(),
        *(keyed.get(p).data.decode() for p in ("/metrics", "/v1/models")),
    ]
    for secret in (KEY, "hf-secret-value", "private words"):
        assert secret not in "".join(shown)


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({}, True),
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, True),
        ({"Host": "host.docker.internal:8080"}, True),
        ({"Host": "[::1]:8080"}, True),
        ({"Host": "LLM.example.org"}, True),
        ({"Origin": "app://obsidian.md"}, True),
        ({"Origin": FRIEND}, True),
        ({"Origin": "https://elsewhere.example"}, False),
        ({"Origin": f"{FRIEND}.elsewhere.example"}, False),
        ({"Origin": "http://localhost:3000"}, False),
        ({"Origin": "null"}, False),
        ({"Sec-Fetch-Site": "cross-site"}, False),
        ({"Host": "rebound.example:8080", "Origin": "http://rebound.example:8080"}, False),
        ({"Host": "rebound.example:8080"}, False),
    ],
)
def test_other_origins_and_rebound_names_are_refused(unkeyed, headers, allowed):
    for reply in (unkeyed.chat("a", headers=headers), unkeyed.get("/metrics", headers=headers)):
        assert reply.status == (200 if allowed else 403)
        assert allowed or "Access-Control-Allow-Origin" not in reply.headers


def test_an_allowed_origin_gets_exactly_one_set_of_cors_headers(unkeyed):
    origin = {"Origin": FRIEND}
    asking = origin | {"Access-Control-Request-Headers": "authorization"}
    preflight = unkeyed.request("OPTIONS", "/v1/chat/completions", headers=asking)
    assert preflight.headers["Access-Control-Allow-Headers"] == "authorization"
    for reply in (
        preflight,
        unkeyed.chat("a", headers=origin),
        unkeyed.chat("a", stream=True, headers=origin),
        unkeyed.chat("unknown", headers=origin),
    ):
        assert reply.headers.getlist("Access-Control-Allow-Origin") == [FRIEND]
    assert "Access-Control-Allow-Origin" not in unkeyed.chat("a").headers


def test_a_backend_listens_only_in_a_private_folder(unkeyed):
    argv = unkeyed.post("/upstream/a/x/env").json()["argv"]
    assert (argv.count("--host"), argv.count("--port")) == (1, 0)
    address = Path(argv[argv.index("--host") + 1])
    assert address.is_socket()
    assert stat.S_IMODE(address.parent.stat().st_mode) == 0o700


@pytest.mark.parametrize("path", ["slots/0", "/slots/0", "%73lots%2F0", "x/%2e%2e/slots/0"])
def test_slot_files_cannot_be_written_through_the_proxy(unkeyed, path):
    assert unkeyed.post(f"/upstream/a/{path}?action=save", {"filename": "x"}).status in (400, 403)


@pytest.mark.parametrize("path", ["tools", "/tools/", "%74ools", "cors-proxy"])
def test_a_models_tools_need_a_key(unkeyed, keyed, path):
    assert unkeyed.post(f"/upstream/a/{path}", {}).status == 403
    assert keyed.post(f"/upstream/a/{path}", {}).status == 200
    assert keyed.post("/tools", {"model": "a"}).status == 403


@pytest.mark.parametrize("path", ["/predict?model=a", "/upstream/a/predict"])
def test_predict_is_no_way_round_the_guard_on_tools(unkeyed, path):
    for route, status in [("chatCompletions", 200), ("/tools", 403), ("corsProxy", 403)]:
        assert unkeyed.post(path, {"instances": [{"@requestFormat": route}]}).status == status


def test_a_crash_report_quotes_nothing_that_a_request_made_the_backend_print(keyed):
    keyed.chat("a", say="error parsing grammar: my\u2028diary")
    report = keyed.chat("a", crash_after=0).json()["error"]["message"]
    assert "exit status 134" in report
    assert "diary" not in report + keyed.log()


def test_the_tools_of_a_server_that_may_be_a_llama_server_need_a_key_too(unkeyed, dealer):
    dealer.start({"models": {"far": {"url": unkeyed.url}}})
    refused = dealer.post("/upstream/far/tools", {})
    assert "only with a key" in refused.json()["error"]["message"]


def test_a_guest_gets_past_neither_its_priority_nor_the_slots_nor_to_a_servers_options(dealer):
    guest = {"name": "guest", "key": "guest", "role": "use", "priority": "low"}
    models = {"a": {"cmd": dealer.standin(cards="ROCm0")}}
    dealer.start({"models": models, "api_keys": ["own", guest]})
    headers = {"Authorization": "Bearer guest", "X-Dealer-Priority": "high"}
    assert dealer.chat("a", headers=headers).json()["echo"]["headers"]["X-Dealer-Priority"] == "low"
    form = dealer.request("POST", "/completion", headers=headers, fields={"model": "a"})
    assert "takes JSON" in form.json()["error"]["message"]

    for method, route, status in [
        ("POST", "txt2img", 200),
        ("GET", "loras", 200),
        ("POST", "options", 403),
        ("GET", "progress", 403),
    ]:
        path = f"/sdapi/v1/{route}?model=a"
        assert dealer.request(method, path, headers=headers, json={}).status == status
