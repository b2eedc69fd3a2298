"""Turns a reply's `timings` or `usage` into figures. Anything odd is left out."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import orjson

from proxy.records import Usage

_ABSURD = 1e12


def usage_of_body(body: bytes | bytearray) -> Usage | None:
    """For a reply that was not streamed. With `n` above 1, some routes answer with a list."""
    try:
        reply = orjson.loads(body)
    except orjson.JSONDecodeError:
        return None
    parts = [p for p in (reply if isinstance(reply, list) else [reply]) if isinstance(p, dict)]
    return total([from_timings(p.get("timings")) or from_usage(p.get("usage")) for p in parts])


def total(usages: Sequence[Usage | None]) -> Usage | None:
    known = [usage for usage in usages if usage]
    return reduce(Usage.__add__, known) if known else None


def from_timings(timings: Any) -> Usage | None:
    prompt, generated = _count(timings, "prompt_n"), _count(timings, "predicted_n")
    usage = Usage(prompt, _count(timings, "cache_n"), generated)
    if not (prompt or generated or usage.cached_tokens):
        return None
    usage.draft_tokens = _count(timings, "draft_n")
    usage.draft_accepted_tokens = min(_count(timings, "draft_n_accepted"), usage.draft_tokens)
    if prompt and (milliseconds := _number(timings, "prompt_ms")):
        usage.prefilled_tokens, usage.prompt_seconds = prompt, milliseconds / 1000
    if generated and (milliseconds := _number(timings, "predicted_ms")):
        usage.generation_seconds = milliseconds / 1000
        usage.decoded_tokens = generated - 1  # the first token comes out of the prefill
        usage.decode_steps = max(0, usage.decoded_tokens - usage.draft_accepted_tokens)
    return usage


def from_usage(usage: Any) -> Usage | None:
    if not isinstance(usage, dict):
        return None
    prompt = _count(usage, "prompt_tokens") or _count(usage, "input_tokens")
    generated = _count(usage, "completion_tokens") or _count(usage, "output_tokens")
    # OpenAI's prompt count includes the cached tokens. Anthropic's does not.
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    included = min(prompt, _count(details, "cached_tokens"))
    cached = included + _count(usage, "cache_read_input_tokens")
    return Usage(prompt - included, cached, generated) if prompt or cached or generated else None


def _number(figures: Any, key: str) -> float:
    value = figures.get(key) if type(figures) is dict else None
    return value if (type(value) is int or type(value) is float) and 0 < value < _ABSURD else 0


def _count(figures: Any, key: str) -> int:
    return int(_number(figures, key))
