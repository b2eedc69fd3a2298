"""Reduces a request to hashes that tell how much of it an earlier request shared.

This needs no tokenizer and no chat template, so it only estimates what a backend can reuse. The
backend compares the real tokens, and a wrong estimate costs a prefill, never a wrong answer.
"""

import codecs
import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson
from xxhash import xxh3_64_intdigest

BYTES_PER_TOKEN = 3  # a cautious guess, for text that no backend has counted yet

CHAT, ANTHROPIC, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
_MESSAGES_KEY = {CHAT: "messages", ANTHROPIC: "messages", RESPONSES: "input"}
_SYSTEM_KEY = {ANTHROPIC: "system", RESPONSES: "instructions"}
# The routes that have `extra_params`. /v1/messages takes llama.cpp's own fields only in there.
_TAKE_EXTRA_PARAMS = (ANTHROPIC, RESPONSES)
_OPTION_KEYS = ("chat_template_kwargs", "reasoning_effort", "reasoning", "output_config", "lora")

_BLOCK_BYTES = 512
_MOST_BLOCKS = 1024  # of one message; the rest of it is one block
_MOST_MESSAGES = 20_000
_MEDIA = ("image", "image_url", "input_image", "input_audio", "input_video")
_REASONING = ("thinking", "redacted_thinking", "reasoning")
_CALL_KEYS = ("tool_calls", "name", "arguments", "input")
# Claude Code puts a new stamp in each request's system prompt, which llama-server blanks out.
_BILLING_STAMP = re.compile(r"\A(x-anthropic-billing-header:.{0,200}?cch=)\w{5}")


@dataclass(frozen=True, slots=True)
class Prompt:
    """The hashes of one request: its tools, its system prompt, and then its messages.

    The text is cut into blocks, and each block's hash covers everything before it too. Sizes are
    in bytes of that text. Tools and system prompt together are the head.
    """

    hashes: tuple[int, ...] = ()
    ends: tuple[int, ...] = ()  # where each block ends
    size: int = 0
    head_size: int = 0
    stem_size: int = 0  # up to the end of the last reply; 0 in a conversation's first turn
    is_question: bool = False  # the user spoke last, rather than a tool
    # Unchained hashes of the parts, to tell which one changed. 0 means that the part is absent.
    tools: int = 0
    system: int = 0
    options: int = 0
    messages: tuple[int, ...] = ()
    first_message_number: int = 1  # as the client counts, with its system messages

    def shared_size(self, other: "Prompt") -> int:
        """Return the size of the text that both prompts begin with."""
        blocks = range(min(len(self.hashes), len(other.hashes)))
        count = bisect_left(blocks, True, key=lambda n: self.hashes[n] != other.hashes[n])
        return self.ends[count - 1] if count else 0

    def extends(self, earlier: "Prompt") -> bool:
        """Return whether this prompt begins with the whole of the earlier one."""
        count = len(earlier.hashes)
        return count > 0 and self.hashes[count - 1 : count] == earlier.hashes[-1:]

    def follows(self, earlier: "Prompt") -> bool:
        """Return whether this continues the earlier conversation, or edits its last question."""
        return self.extends(earlier) or 0 < earlier.stem_size <= self.shared_size(earlier)

    def is_earlier_turn_of(self, later: "Prompt") -> bool:
        """Return whether `later` makes this one obsolete. A head never is: sessions share it."""
        return not self.is_head and later.follows(self)

    def head(self) -> "Prompt":
        """Return the prompt that consists of this one's tools and system prompt alone."""
        count = bisect_left(self.ends, self.head_size + 1)
        size = self.head_size
        return Prompt(self.hashes[:count], self.ends[:count], size, size, options=self.options)

    @property
    def is_head(self) -> bool:
        return self.size == self.head_size


def read_prompt(route: str, fields: Mapping[str, Any]) -> Prompt:
    """Hash a request. One that makes no sense gives an empty prompt, which matches nothing."""
    try:
        return _read_chat(route, fields) if route in _MESSAGES_KEY else _read_completion(fields)
    except (orjson.JSONEncodeError, RecursionError):  # nested hundreds of levels deep
        return Prompt()


def with_extra_params(route: str, fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a request's fields as llama-server sees them, once it has merged `extra_params` in."""
    extra = _extra_params(route, fields)
    return {**fields, **extra} if extra else fields


def _extra_params(route: str, fields: Mapping[str, Any]) -> dict[str, Any]:
    extra = fields.get("extra_params") if route in _TAKE_EXTRA_PARAMS else None
    return extra if isinstance(extra, dict) else {}


def is_single_prompt(route: str, fields: Mapping[str, Any]) -> bool:
    """Return whether a request takes one slot, and names none with `id_slot`."""
    prompt = None if route in _MESSAGES_KEY else fields.get("prompt")
    is_batch = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    choices = (fields.get("n"), fields.get("n_cmpl"))
    is_single = not is_batch and all(count in (None, 1) for count in choices)
    return is_single and fields.get("id_slot") in (None, -1)


def with_fields(body: bytes, fields: Mapping[str, object]) -> bytes:
    """Append fields to a non-empty JSON object. Of a repeated key, llama-server takes the last."""
    return b",".join((memoryview(body)[: body.rindex(b"}")], orjson.dumps(fields)[1:]))


def head_only(route: str, body: bytes) -> bytes | None:
    """Return a request with the same tools and system prompt, and a question of one token.

    llama-server makes a checkpoint four tokens before a prompt's end. Without the template's
    generation prompt, that falls just before the question, which is where sessions differ.
    """
    fields = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    messages = _messages(route, fields)
    question = {"role": "user", "content": "?"}
    fields[_MESSAGES_KEY[route]] = [*messages[: _count_system_messages(messages)], question]
    unopened = {"add_generation_prompt": False}
    extra = {
        key: value for key, value in _extra_params(route, fields).items() if key != "n_predict"
    }
    if route in _TAKE_EXTRA_PARAMS:
        fields["extra_params"] = extra | unopened
    try:
        return orjson.dumps(fields | unopened)
    except orjson.JSONEncodeError:  # nested too deeply
        return None


class _Blocks:
    """Collects the chained hashes of a text that arrives in parts."""

    def __init__(self) -> None:
        self.hashes: list[int] = []
        self.ends: list[int] = []
        self.size = 0

    def add(self, text: bytes) -> int:
        """Append a part, which begins a new block. Return its own hash, or 0 if it is empty."""
        view, chained = memoryview(text), self.hashes[-1] if self.hashes else 0
        starts = range(0, len(text), _BLOCK_BYTES)[:_MOST_BLOCKS]
        for start in starts:
            end = len(text) if start == starts[-1] else start + _BLOCK_BYTES
            chained = xxh3_64_intdigest(view[start:end], chained)
            self.hashes.append(chained)
            self.ends.append(self.size + end)
        self.size += len(text)
        return xxh3_64_intdigest(text) if text else 0


def _read_chat(route: str, fields: Mapping[str, Any]) -> Prompt:
    messages = _messages(route, fields)
    if not 0 < len(messages) <= _MOST_MESSAGES:
        return Prompt()
    blocks, system_count = _Blocks(), _count_system_messages(messages)
    tools = blocks.add(_tools_text(fields.get("tools")))
    own_field = fields.get(_SYSTEM_KEY[route]) if route in _SYSTEM_KEY else None
    system = blocks.add(_text(own_field) + _text(messages[:system_count]))
    head_size, stem_size, hashes = blocks.size, 0, []
    for message in messages[system_count:]:
        role = _role(message)
        hashes.append(blocks.add(role.encode() + _text(message)))
        if role == "assistant":
            stem_size = blocks.size
    return Prompt(
        hashes=tuple(blocks.hashes),
        ends=tuple(blocks.ends),
        size=blocks.size,
        head_size=head_size,
        stem_size=stem_size,
        is_question=_role(messages[-1]) == "user",
        tools=tools,
        system=system,
        options=xxh3_64_intdigest(orjson.dumps([fields.get(key) for key in _OPTION_KEYS])),
        messages=tuple(hashes),
        first_message_number=system_count + 1,
    )


def _read_completion(fields: Mapping[str, Any]) -> Prompt:
    """Hash a prompt of text or tokens. Its last, partial block will grow, so it is left out."""
    parts = (fields.get(key) for key in ("input_extra", "input_prefix", "prompt"))
    text = b"".join(p.encode() if isinstance(p, str) else orjson.dumps(p) for p in parts if p)
    blocks = _Blocks()
    blocks.add(text[: len(text) - len(text) % _BLOCK_BYTES])
    return Prompt(tuple(blocks.hashes), tuple(blocks.ends), len(text), is_question=True)


def _messages(route: str, fields: Mapping[str, Any]) -> list[Any]:
    messages = fields.get(_MESSAGES_KEY[route])
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    return messages if isinstance(messages, list) else []


def _count_system_messages(messages: list[Any]) -> int:
    others = (n for n, m in enumerate(messages) if _role(m) not in ("system", "developer"))
    return next(others, len(messages))


def _role(message: Any) -> str:
    """Return who speaks, with tool calls and their results named alike on every route."""
    if not isinstance(message, dict):
        return ""
    if message.get("type") == "function_call":
        return "assistant"
    content, role = message.get("content"), message.get("role")
    first = content[0] if isinstance(content, list) and content else None
    if isinstance(first, dict) and first.get("type") == "tool_result":
        return "tool"
    return role if isinstance(role, str) else ""


def _text(value: Any) -> bytes:
    """Return what a message or a part of one says, without what clients change from turn to turn.

    They drop old reasoning, move `cache_control`, and send one text as a string or as a list.
    """
    if isinstance(value, str):
        is_stamped = value.startswith("x-anthropic")
        return (_BILLING_STAMP.sub(r"\1", value) if is_stamped else value).encode()
    if isinstance(value, list):
        return b"".join(map(_text, value))
    if not isinstance(value, dict) or value.get("type") in _REASONING:
        return b""
    if value.get("type") in _MEDIA:
        # An image takes some hundred tokens, however many megabytes it has.
        return b"%016x" % xxh3_64_intdigest(_without_cache_control(value)) * 48
    said = _text(value.get("content") or value.get("text") or value.get("output"))
    return said + b"".join([orjson.dumps(value[key]) for key in _CALL_KEYS if value.get(key)])


def _tools_text(tools: Any) -> bytes:
    return b"".join(map(_without_cache_control, tools)) if isinstance(tools, list) else b""


def _without_cache_control(value: Any) -> bytes:
    if isinstance(value, dict):
        value = {key: item for key, item in value.items() if key != "cache_control"}
    return orjson.dumps(value)
