"""Request bodies as chat clients and coding agents send them."""

from collections.abc import Sequence
from random import Random
from typing import Any

import orjson

from bench.client import Reply

Message = dict[str, Any]

_NOUNS = ["order", "report", "table", "window", "letter", "record", "price", "garden", "engine"]
_VERBS = ["checks", "moves", "counts", "opens", "keeps", "finds", "sorts", "reads", "paints"]
SENTENCE_TOKENS = 9  # with SmolLM2's vocabulary, which the tiny models share


def request(
    model: str, messages: Sequence[Message], tokens: int, stream: bool = False, **more: Any
) -> bytes:
    """Return a chat request for exactly `tokens` tokens, without sampling."""
    options = {"max_tokens": tokens, "stream": stream, "temperature": 0, "ignore_eos": True}
    return orjson.dumps({"model": model, **options, **more, "messages": messages})


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def question(text: str = "Which files in this folder changed last week?") -> list[Message]:
    return [
        message("system", "You are a helpful assistant. Answer briefly."),
        message("user", text),
    ]


def notes(rng: Random, tokens: int) -> list[Message]:
    """Return a conversation of about this many tokens, in turns of 200."""
    messages = question("Here are my notes. Please keep them in mind.")
    for _ in range(tokens // 200):
        messages += [message("assistant", "Noted. Go on."), message("user", prose(rng, 180))]
    return messages


def followed_up(messages: Sequence[Message], reply: Reply, text: str) -> list[Message]:
    """Return the conversation with the reply's answer and one more message."""
    answer = reply.json()["choices"][0]["message"]["content"]
    return [*messages, message("assistant", answer), message("user", text)]


def prose(rng: Random, tokens: int) -> str:
    """Return random sentences of about this many tokens in all."""
    sentences = max(1, tokens // SENTENCE_TOKENS)
    drawn = ((rng.choice(_VERBS), *rng.sample(_NOUNS, 3)) for _ in range(sentences))
    return " ".join(f"The {a} {verb} the {b} near the {c}." for verb, a, b, c in drawn)


def agent_request(model: str, rng: Random, size: int, tokens: int) -> bytes:
    """Return at least `size` bytes: ten tools, then tool calls and the source that they read."""
    tools = [_tool(rng, f"tool_{n}") for n in range(10)]
    messages = question(prose(rng, 180))
    total = len(orjson.dumps([tools, messages]))
    while total < size:
        step = _step(rng, f"call_{rng.getrandbits(64):x}")
        messages += step
        total += len(orjson.dumps(step)) - 1
    return request(model, messages, tokens, tools=tools)


def _tool(rng: Random, name: str) -> dict[str, Any]:
    fields = {key: {"type": "string", "description": prose(rng, 18)} for key in ("path", "pattern")}
    schema = {"type": "object", "properties": fields, "required": ["path"]}
    function = {"name": name, "description": prose(rng, 180), "parameters": schema}
    return {"type": "function", "function": function}


def _step(rng: Random, call_id: str) -> list[Message]:
    arguments = f'{{"path": "src/{rng.choice(_NOUNS)}.py"}}'
    function = {"name": f"tool_{rng.randrange(10)}", "arguments": arguments}
    call = {"id": call_id, "type": "function", "function": function}
    source = "".join(
        f'{n:4}→\t{rng.choice(_NOUNS)} = {rng.choice(_VERBS)}("{rng.choice(_NOUNS)}", {n})\n'
        for n in range(rng.randint(5, 100))
    )
    thought = {"content": prose(rng, 9), "reasoning_content": prose(rng, 54)}
    return [
        {"role": "assistant", **thought, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call_id, "content": source},
    ]
