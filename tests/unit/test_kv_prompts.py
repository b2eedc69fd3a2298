"""What the hashes of prompts tell: what is shared, what can be reused, and why a cache missed."""

import json
import random

import orjson
import pytest

from proxy.kv.contents import CheckpointRule, after_turn
from proxy.kv.misses import RecentRequests
from proxy.kv.prompt import (
    ANTHROPIC,
    CHAT,
    RESPONSES,
    head_only,
    is_single_prompt,
    read_prompt,
    with_fields,
)
from proxy.records import Usage

TOOLS = [{"name": "read", "description": "t" * 900}]


def chat(*texts, system="s" * 2000, **more):
    """A prompt whose messages are by the user and the assistant in turn, 1,000 bytes each."""
    roles = ("user", "assistant")
    said = [{"role": roles[n % 2], "content": text * 1000} for n, text in enumerate(texts)]
    messages = [{"role": "system", "content": system}, *said]
    return read_prompt(CHAT, {"messages": messages, "tools": TOOLS} | more)


def test_later_turns_edits_and_other_sessions_are_told_apart():
    before = chat(*"abc")
    assert chat(*"abcde").extends(before)
    assert chat(*"abx").follows(before) and not chat(*"abx").extends(before)
    assert not chat(*"axc").follows(before)
    assert not chat("x").follows(chat("a"))
    assert chat("x").shared_size(before) == before.head_size
    assert chat("x").extends(before.head())


def test_what_claude_code_changes_in_each_request_does_not_count():
    def request(stamp, first, *more):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: v=1; cch={stamp};Hi"}]
        return read_prompt(ANTHROPIC, {"system": system, "messages": [first, *more]})

    marked = [{"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}]
    result = {"role": "user", "content": [{"type": "tool_result", "content": "42"}]}
    later = request("bbbbb", {"role": "user", "content": "Hello"}, result)
    assert later.extends(request("aaaaa", {"role": "user", "content": marked}))
    assert not later.is_question


def test_an_image_counts_by_its_hash_and_not_by_its_size():
    def showing(data):
        image = {"type": "image_url", "image_url": {"url": data * 1_000_000}}
        return read_prompt(CHAT, {"messages": [{"role": "user", "content": [image]}]})

    assert showing("a").size < 1000
    assert showing("a").extends(showing("a")) and not showing("a").extends(showing("b"))


def test_a_raw_prompt_that_grows_extends_itself():
    first, second = (read_prompt("/completion", {"prompt": [7] * n}) for n in (900, 1000))
    assert second.extends(first)


@pytest.mark.parametrize("route", [CHAT, ANTHROPIC, RESPONSES, "/completion", "/infill"])
def test_no_body_makes_it_raise(route):
    rng = random.Random(route)
    keys = "messages input system instructions tools role content type text prompt n name id_slot"
    leaves = [None, True, 1, -1.5, "", "user", "system", "image", "tool_result", "é" * 600]

    def value(depth):
        kind = rng.randrange(3) if depth else 0
        if kind == 1:
            return [value(depth - 1) for _ in range(rng.randrange(4))]
        return fields(depth - 1) if kind else rng.choice(leaves)

    def fields(depth):
        return {key: value(depth) for key in rng.sample(keys.split(), 5)}

    deep = orjson.loads(b"[" * 600 + b"]" * 600)
    nested = dict.fromkeys(("messages", "input", "prompt", "tools"), deep)
    unused = {"messages": [{"role": "system", "content": "s"}], "input": "?", "other": deep}
    recent = RecentRequests()
    for number, body in enumerate([nested, unused, *(fields(3) for _ in range(500))]):
        prompt = read_prompt(route, body)
        assert prompt.shared_size(prompt) <= prompt.size
        assert is_single_prompt(route, body) in (True, False)
        if prompt.hashes:
            recent.explain(prompt, Usage(500), None)
            recent.add(number, prompt, Usage(500))
        if prompt.head_size and (head := head_only(route, json.dumps(body).encode())):
            assert read_prompt(route, orjson.loads(head)).extends(prompt.head())


def test_fields_are_appended_without_touching_the_rest():
    assert with_fields(b'{"seed": 1e400 } \n', {"id_slot": 2}) == b'{"seed": 1e400 ,"id_slot":2}'


def test_a_hybrid_reuses_up_to_a_checkpoint_and_plain_attention_to_the_token():
    def after_two_turns(rule):
        first = after_turn(None, chat("a"), 0, 1000, 11, rule)
        return after_turn(first, chat(*"abc"), 1010, 1500, 11, rule)

    plain, hybrid = after_two_turns(None), after_two_turns(CheckpointRule(128, 32))
    assert plain.reusable(chat(*"abcde")) == hybrid.reusable(chat(*"abcde")) == 1510
    assert plain.reusable(chat(*"abx")) == pytest.approx(1250, abs=5)
    assert hybrid.reusable(chat(*"abx")) == 1010
    assert plain.reusable(chat("x")) > 700
    assert hybrid.reusable(chat("x")) == 0


@pytest.mark.parametrize(
    ("prompt", "cached", "sentence"),
    [
        (chat(*"abcdefg"), 2000, None),
        (chat("x"), 730, None),
        (chat(*"abcdefg", system="z" * 2000), 0, "the system prompt differs from request 41's"),
        (
            chat("x", system="s" * 600 + "z" * 1400),
            350,
            "the system prompt differs from request 41's",
        ),
        (chat(*"abcdefg", tools=[]), 0, "the tools changed since request 41"),
        (chat(*"abXdefg"), 1200, "the client rewrote message 4 since request 41"),
        (chat(*"cdefg"), 730, "the client rewrote message 2 since request 41"),
        (
            chat(*"abcdefg", reasoning_effort="high"),
            0,
            "the template options or adapters differ from request 41's",
        ),
        (chat(*"abcdefg"), 0, "the server no longer held what this shares with request 41"),
        (chat("x"), 0, "the server no longer held what this shares with request 41"),
        (chat("x", system="z", tools=[]), 0, "no recent request began like this one"),
    ],
)
def test_a_miss_is_explained(prompt, cached, sentence):
    recent, earlier = RecentRequests(), chat(*"abcde")
    recent.add(41, earlier, Usage(earlier.size // 4))
    recent.add(42, chat("t", system="Make a title.", tools=[]), Usage(260))
    assert recent.explain(prompt, Usage(prompt.size // 4 - cached, cached), None) == sentence
