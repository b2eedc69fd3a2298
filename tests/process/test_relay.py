import hashlib
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3

from tests.support.dealer import Dealer, eventually

CHAT = "/v1/chat/completions"
NAME = "org/chat:q4"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Dealer(tmp_path_factory.mktemp("relay")) as dealer:
        model = {
            "cmd": dealer.standin("--x-slots 120", "ROCm0"),
            "kv_cache": False,  # or a long prompt would have a slot named in its body
            "aliases": {
                "plain": {},
                "high": {
                    "defaults": {"temperature": 0.2, "kwargs": {"effort": "high"}},
                    "overrides": {"top_k": 1},
                    "remove": ["seed", "kwargs.secret"],
                },
            },
        }
        yield dealer.start({"models": {NAME: model}, "limits": {"body": "25MiB"}})


def test_events_arrive_as_they_come_with_a_live_rate(served):
    reply = served.chat(NAME, stream=True, id="endless", tokens=100_000, pause=0.02)
    assert reply.headers["X-Accel-Buffering"] == "no"
    lines = iter(reply)
    assert any(b"w3 " in line for line in lines)
    eventually(lambda: served.metric("dealer_live_tokens_per_second", model=NAME))
    assert served.metric("dealer_running_requests", model=NAME) == 1
    reply.close()
    eventually(lambda: "endless" in [e["id"] for e in served.events("cancelled")])
    assert served.metric("dealer_requests_total", outcome="cancelled") == 1
    assert served.metric("dealer_live_tokens_per_second") is None


def test_a_20_mb_body_passes_intact_also_in_chunks(served):
    body = json.dumps({"model": NAME, "messages": [{"content": "é" * 3_400_000}]}).encode()
    pieces = (body[n : n + 70_000] for n in range(0, len(body), 70_000))
    for sent in (body, pieces):
        echo = served.post(CHAT, body=sent).json()["echo"]
        assert echo["sha256"] == hashlib.sha256(body).hexdigest()


def test_2_mb_event_lines_and_long_replies_pass_and_are_counted(served):
    for stream in (True, False):
        before = served.metric("dealer_generated_tokens_total")
        reply = served.chat(NAME, stream=stream, tokens=3, token_size=2 << 20).data
        assert reply.count(b"x") >= 3 * ((2 << 20) - 3)
        eventually(lambda: served.metric("dealer_generated_tokens_total") == before + 3)  # noqa: B023


def test_a_form_is_routed_by_its_model_field(served):
    sound = b'name="model"\r\n\r\nother\r\n' + bytes(range(256)) * 4000

    def form(name):
        return urllib3.encode_multipart_formdata({"file": ("a.wav", sound), "model": name}, "edge")

    for name in (NAME, "plain"):
        body, kind = form(name)
        reply = served.post("/v1/audio/transcriptions", body=body, headers={"Content-Type": kind})
        assert reply.json()["echo"]["sha256"] == hashlib.sha256(form(NAME)[0]).hexdigest()


@pytest.mark.parametrize(
    "path",
    [
        *("/v1/completions", "/v1/responses", "/v1/messages/count_tokens", "/v1/embeddings"),
        *("/v1/rerank", "/v1/audio/speech", "/v1/images/generations", "/completion", "/infill"),
        *("/tokenize", "/detokenize", "/apply-template?beta=true"),
        *("/completions", "/chat/completions", "/responses", "/embeddings", "/embedding", "/tts"),
        *("/rerank", "/reranking", "/v1/reranking", "/audio/speech", "/v1/systemone"),
        *("/v1/chat/completions/input_tokens", "/responses/input_tokens", "/sdapi/v1/txt2img"),
        *("/predict", "/sdapi/v1/options"),
    ],
)
def test_every_route_goes_by_model(served, path):
    assert served.post(path, {"model": NAME}).json()["echo"]["path"] == path


@pytest.mark.parametrize(
    ("prefix", "path"),
    [("/v", "/chat/completions?a=b"), ("/v", "/messages"), ("/audioapi", "/v1/tasks/run")],
)
def test_llama_swaps_prefixes_do_not_reach_the_backend(served, prefix, path):
    assert served.post(prefix + path, {"model": NAME}).json()["echo"]["path"] == path


def test_a_post_of_props_reaches_the_backend(served):
    assert served.post("/props", {"model": NAME}).json()["total_slots"] > 0


def test_a_get_goes_by_the_model_in_its_query(served):
    served.chat(NAME)
    assert served.get("/v1/audio/voices?model=plain").json()["echo"]["method"] == "GET"


def test_an_alias_leaves_large_integers_and_odd_headers_alone(served):
    sent = {"model": "plain", "seed": 2**70 + 1}
    reply = served.post(CHAT, sent, headers={"X-Title": "caf\xe9"})
    assert reply.json()["echo"]["fields"]["seed"] == 2**70 + 1


def test_millions_of_values_are_refused_but_millions_of_commas_in_text_are_not(served):
    assert served.post(CHAT, {"model": NAME, "a": [[]] * 1_100_000}).status == 413
    assert served.post("/tokenize", {"model": NAME, "a": '\\",[' * 1_100_000}).status == 200


def test_a_put_whose_connection_drops_is_not_sent_again(served):
    body = {"x": {"id": "put", "drop": True}}
    assert served.request("PUT", f"/upstream/{NAME}{CHAT}", json=body).status == 502
    assert [event["id"] for event in served.events("request")].count("put") == 1


def test_the_default_model_and_patterns_answer_but_a_mistyped_name_does_not(dealer):
    model = {"cmd": dealer.standin(cards="ROCm0"), "aliases": ["claude-*"]}
    dealer.start({"models": {"qwen": model}, "default_model": "qwen"})
    for body in ({}, {"model": "claude-opus-5"}):
        assert dealer.post(CHAT, body).json()["model"] == "qwen"
    assert (dealer.get("/slots").status, dealer.chat("qwne").status) == (200, 404)


def test_an_alias_brings_its_parameters_without_a_reload(served):
    sent = {"model": "high", "temperature": 0.9, "top_k": 40, "seed": 1, "kwargs": {"secret": 1}}
    assert served.post(CHAT, sent).json()["echo"]["fields"] == {
        "model": NAME,
        "temperature": 0.9,
        "top_k": 1,
        "kwargs": {"effort": "high"},
    }
    assert served.post(CHAT, {"model": "high"}).json()["echo"]["fields"]["temperature"] == 0.2
    assert len(served.events("start")) == 1


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b'{"model": "chat",', 400, "not valid JSON"),
        (b"\xff\xfe", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"model": 7}', 400, '"model"'),
        (b'{"model":"plain","a":' + b"[" * 5000 + b"]" * 5000 + b"}", 400, "depth"),
        (b'{"model": "nope"}', 404, NAME),
    ],
    ids=["cut", "binary", "list", "no model", "deep", "unknown"],
)
def test_a_bad_body_gets_its_cause(served, body, status, words):
    reply = served.post(CHAT, body=body)
    assert reply.status == status
    assert words in reply.json()["error"]["message"]


def test_a_body_past_the_limit_is_refused_unread(served):
    assert served.post(CHAT, body=b"", headers={"Content-Length": str(1 << 40)}).status == 413
    assert served.post(CHAT, body=iter([b" " * (1 << 20)] * 26)).status == 413


def test_a_backends_error_arrives_as_it_was_sent(served):
    error = {"code": 400, "type": "exceed_context_size_error", "message": "too long", "n_ctx": 8}
    reply = served.chat(NAME, stream=True, status=400, error=error)
    assert (reply.status, reply.json()) == (400, {"error": error})


def test_odd_timings_spoil_nothing(served):
    before = served.metric("dealer_generation_seconds_total")
    for timings in (
        "fast",
        {"predicted_n": -5, "predicted_ms": 1e308},
        {"predicted_ms": []},
    ):
        assert served.chat(NAME, timings=timings).status == 200
        assert served.chat(NAME, stream=True, timings=timings).data.endswith(b"[DONE]\n\n")
    assert served.metric("dealer_generation_seconds_total") == before


def test_more_requests_than_a_connection_pool_holds_run_at_once(served):
    with ThreadPoolExecutor(120) as pool:
        replies = list(pool.map(lambda _: served.chat(NAME, True, stall_after=1), range(120)))
    assert served.metric("dealer_running_requests") == 120
    for reply in replies:
        reply.close()


def test_a_get_neither_loads_a_model_nor_keeps_it_loaded(dealer):
    dealer.start({"models": {"a/b": {"cmd": dealer.standin(cards="ROCm0"), "ttl": 1}}})
    looks = ["/upstream/a/b/props", "/props?model=a/b", "/v1/models/a/b", "/metrics", "/health"]
    assert [dealer.get(path).status for path in looks] == [400, 400, 200, 200, 200]
    assert not dealer.events("start")
    assert dealer.post("/upstream/a/b/own?x=%20", {}).json()["echo"]["path"] == "/own?x=%20"
    assert dealer.get(looks[0]).json()["total_slots"] == 4
    eventually(lambda: dealer.get(looks[0]).status == 400 and not time.sleep(0.1))
    assert dealer.metric("dealer_evictions_total", reason="ttl") == 1
