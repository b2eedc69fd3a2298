"""The official SDKs on every route of the real llama-server, and /metrics against the replies."""

import re
from collections import Counter
from contextlib import contextmanager

import anthropic
import openai
import pytest

from tests.support.dealer import Dealer, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # /v1/completions

KEY = "a-key-for-the-sdks"
HELLO = [{"role": "user", "content": "Hello"}]
TOO_LONG = "word " * 5000
FROM_TIMINGS = {
    "generated_tokens": ("predicted_n", 1),
    "generation_seconds": ("predicted_ms", 1000),
    "prompt_tokens": ("prompt_n", 1),
    "prompt_seconds": ("prompt_ms", 1000),
    "cached_tokens": ("cache_n", 1),
}
STREAM_OPTIONS = [
    {},
    {"stream_options": {"include_usage": True}},
    {"timings_per_token": True},
    {"return_progress": True},
    {"n": 2},
    {
        "n": 3,
        "stream_options": {"include_usage": True},
        "timings_per_token": True,
        "return_progress": True,
    },
]


@pytest.fixture(scope="module")
def dealer(tmp_path_factory, llama_server, models):
    tiny = f"{llama_server} -m {models}/tiny-llama.gguf -c 4096 -t 1 --no-warmup --device none"
    # Any three special tokens make a model fit for /infill.
    infill = ",".join(
        f"tokenizer.ggml.fim_{part}_token_id=int:{token}"
        for token, part in enumerate(("pre", "suf", "mid"), start=5)
    )
    commands = {
        "org/chat": f"{tiny} --override-kv {infill}",
        "one-slot": f"{tiny} -np 1 -b 32",
        "embed": f"{tiny} --embeddings --pooling mean",
        "rank": f"{tiny} --reranking",
    }
    with Dealer(tmp_path_factory.mktemp("sdks")) as dealer:
        served = {name: {"cmd": cmd} for name, cmd in commands.items()}
        served["org/chat"]["preload"] = True  # since its counters are read before it is asked
        dealer.start({"api_keys": [KEY], "models": served})
        eventually(dealer.loaded)
        yield dealer


@pytest.fixture
def client(dealer):
    with openai.OpenAI(base_url=f"{dealer.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def claude(dealer):
    with anthropic.Anthropic(base_url=dealer.url, api_key=KEY, max_retries=0) as client:
        yield client


@contextmanager
def counted(dealer, requests=1):
    """Yields a Counter to fill in the terms of `timings`. /metrics must grow by just that."""

    def read():
        return {name: dealer.metric(f"dealer_{name}_total") or 0 for name in FROM_TIMINGS}

    def ended():
        return dealer.metric("dealer_requests_total") or 0

    before, ended_before, expected = read(), ended(), Counter()
    yield expected
    eventually(lambda: ended() == ended_before + requests)
    grown = {name: value - before[name] for name, value in read().items()}
    wanted = {name: expected[key] / scale for name, (key, scale) in FROM_TIMINGS.items()}
    assert grown == pytest.approx(wanted, abs=1e-9)


@contextmanager
def timed_by_the_backend(dealer, expected):
    """For replies without `timings`: adds to `expected` what the backend's own counters rose by."""

    def read():
        text = dealer.get("/upstream/org/chat/metrics").data.decode()
        return {
            key: 1000 * float(re.search(rf"^llamacpp:{name}_seconds_total (.*)", text, re.M)[1])
            for key, name in [("prompt_ms", "prompt"), ("predicted_ms", "tokens_predicted")]
        }

    before = read()
    yield
    expected.update({key: value - before[key] for key, value in read().items()})
    assert expected["predicted_ms"] > 0


def final_timings(events):
    """A choice's last `timings`, also where they come in an event without choices."""
    latest, choice = {}, None
    for event in events:
        choice = event["choices"][0]["index"] if event.get("choices") else choice
        choice = event.get("index", choice)
        if event.get("timings"):
            latest[choice] = Counter(event["timings"])
    return sum(latest.values(), Counter())


def post(client, path, body, stream=False):
    """A route that the SDK has no method for."""
    url = str(client.base_url.join(path))
    options = {"stream": True, "stream_cls": openai.Stream[object]} if stream else {}
    return client.post(url, body=body | {"stream": stream}, cast_to=object, **options)


def test_both_list_the_models(client, claude):
    names = ["org/chat", "one-slot", "embed", "rank"]
    assert [model.id for model in client.models.list()] == names
    assert [model.id for model in claude.models.list()] == names
    assert client.models.retrieve("org/chat").context_length == 4096
    with pytest.raises(openai.NotFoundError, match="org/chat"):
        client.models.retrieve("nobody")


@pytest.mark.parametrize("n", [1, 2])
def test_chat_and_completions(dealer, client, n):
    with counted(dealer, requests=2) as expected:
        chat = client.chat.completions.create(model="org/chat", messages=HELLO, max_tokens=5, n=n)
        text = client.completions.create(model="org/chat", prompt="Once upon", max_tokens=5, n=n)
        expected.update(chat.timings)
        expected.update(text.timings)
    assert [len(choice.message.content.split()) for choice in chat.choices] == [5] * n
    assert [len(choice.text.split()) for choice in text.choices] == [5] * n
    assert chat.model == text.model == "org/chat"


@pytest.mark.parametrize("options", STREAM_OPTIONS, ids=lambda options: "+".join(options))
@pytest.mark.parametrize("route", ["chat", "completions", "native"])
def test_streams(dealer, client, route, options):
    common = {"model": "org/chat", "max_tokens": 5}
    asked = common | {"stream": True, "extra_body": options}
    with counted(dealer) as expected:
        if route == "chat":
            events = [e.to_dict() for e in client.chat.completions.create(messages=HELLO, **asked)]
            texts = [c["delta"].get("content") for event in events for c in event["choices"]]
        elif route == "completions":
            events = [e.to_dict() for e in client.completions.create(prompt="Once upon", **asked)]
            texts = [choice["text"] for event in events for choice in event["choices"]]
        else:
            events = list(post(client, "/completion", common | options | {"prompt": "Once"}, True))
            texts = [event["content"] for event in events]
        expected.update(final_timings(events))
    assert len(list(filter(None, texts))) == expected["predicted_n"] == 5 * options.get("n", 1)
    assert any("prompt_progress" in event for event in events) == ("return_progress" in options)


def test_native_completion_and_infill(dealer, client):
    common = {"model": "org/chat", "n_predict": 5}
    gap = common | {"input_prefix": "def f(", "input_suffix": "):"}
    with counted(dealer, requests=3) as expected:
        for reply in post(client, "/completion", common | {"prompt": "Once", "n": 2}):
            expected.update(reply["timings"])
        expected.update(post(client, "/infill", gap)["timings"])
        expected.update(final_timings(post(client, "/infill", gap, stream=True)))
    assert expected["predicted_n"] == 20


def test_responses(dealer, client):
    with counted(dealer) as expected, timed_by_the_backend(dealer, expected):
        reply = client.responses.create(model="org/chat", input="Hello", max_output_tokens=5)
        cached = reply.usage.input_tokens_details.cached_tokens
        expected.update(predicted_n=5, cache_n=cached, prompt_n=reply.usage.input_tokens - cached)
    assert len(reply.output_text.split()) == reply.usage.output_tokens == 5


@pytest.mark.parametrize("options", [{}, {"timings_per_token": True}], ids="+".join)
def test_a_stream_of_responses(dealer, client, options):
    with counted(dealer) as expected:
        *_, last = client.responses.create(
            model="org/chat", input="Hello", max_output_tokens=5, stream=True, extra_body=options
        )
        expected.update(last.timings)
    assert len(last.response.output_text.split()) == expected["predicted_n"] == 5


@pytest.mark.parametrize("stream", [False, True])
def test_messages(dealer, claude, stream):
    asked = {"model": "org/chat", "messages": HELLO}
    with counted(dealer, requests=2) as expected, timed_by_the_backend(dealer, expected):
        if stream:
            with claude.messages.stream(max_tokens=5, **asked) as events:
                reply = events.get_final_message()
        else:
            reply = claude.messages.create(max_tokens=5, **asked)
        usage = reply.usage
        expected.update(
            predicted_n=5, cache_n=usage.cache_read_input_tokens, prompt_n=usage.input_tokens
        )
        counted_tokens = claude.messages.count_tokens(**asked).input_tokens
    assert len(reply.content[0].text.split()) == usage.output_tokens == 5
    assert counted_tokens == usage.input_tokens + usage.cache_read_input_tokens


def test_embeddings(dealer, client):
    with counted(dealer) as expected:
        reply = client.embeddings.create(model="embed", input=["a cat", "a ship", "a cat"])
        expected["prompt_n"] = reply.usage.prompt_tokens
    cat, ship, again = (item.embedding for item in reply.data)
    assert (len(cat), expected["prompt_n"]) == (128, 6)
    assert cat == pytest.approx(again, abs=1e-3)
    assert cat != pytest.approx(ship, abs=1e-3)


def test_rerank(dealer, client):
    body = {"model": "rank", "query": "a cat", "documents": ["a dog", "a ship", "the sea"]}
    with counted(dealer) as expected:
        reply = post(client, "/v1/rerank", body)
        expected["prompt_n"] = reply["usage"]["prompt_tokens"]
    assert expected["prompt_n"] >= 12
    assert sorted(result["index"] for result in reply["results"]) == [0, 1, 2]


def test_tokens_and_templates(dealer, client):
    model = {"model": "org/chat"}
    with counted(dealer, requests=3):
        prompt = post(client, "/apply-template", model | {"messages": HELLO})["prompt"]
        tokens = post(client, "/tokenize", model | {"content": prompt})["tokens"]
        assert post(client, "/detokenize", model | {"tokens": tokens})["content"] == prompt
    assert "<|im_start|>user\nHello" in prompt


def test_a_form_reaches_the_backend_that_it_names(client):
    with pytest.raises(openai.APIStatusError, match="does not support audio"):
        client.audio.transcriptions.create(model="org/chat", file=("a.wav", b"RIFF"))


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_is_the_backends_own_400(dealer, client, claude, stream):
    common = {"model": "org/chat", "stream": stream}
    chat = common | {"messages": [{"role": "user", "content": TOO_LONG}], "max_tokens": 5}
    calls = [
        lambda: client.chat.completions.create(**chat),
        lambda: client.chat.completions.create(**chat, extra_body={"return_progress": True}),
        lambda: client.completions.create(prompt=TOO_LONG, **common),
        lambda: client.responses.create(input=TOO_LONG, **common),
        lambda: claude.messages.create(**chat),
    ]
    with counted(dealer, requests=len(calls)):
        for call in calls:
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as raised:
                call()
            error = raised.value.response.json()["error"]
            assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", 4096)
            assert "exceeds the available context size" in error["message"]


def test_leaving_during_prefill_does_not_count_the_slots_last_reply_again(dealer, client):
    common = {"model": "one-slot", "max_tokens": 20}
    client.chat.completions.create(messages=HELLO, **common)
    with (
        counted(dealer),
        client.chat.completions.create(
            messages=[{"role": "user", "content": "word " * 4000}],
            stream=True,
            extra_body={"return_progress": True, "timings_per_token": True},
            **common,
        ) as events,
    ):
        assert next(events).prompt_progress["processed"] < 4000
