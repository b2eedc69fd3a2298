"""Reads a reply's usage from its `timings` or `usage`, or from llama-server's own counters.

A value that is missing or implausible is left out, never estimated.
"""

import contextlib
import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import orjson

from proxy.records import Usage

_IMPLAUSIBLE = 1e12
_LARGEST_PARSED = 1 << 20  # parsing 40 MiB of embeddings would stall every stream
_EDGE = 1 << 16
# Quotes inside a JSON string are escaped, so a model's own words cannot match this.
_USAGE_KEY = re.compile(r'"(timings|usage)": ?(?=\{)')
_COUNTER = re.compile(r'^llamacpp:(\w+)_total(?:\{position="(\d+)"\})? ([\d.e+]+)$', re.MULTILINE)


class BodyWatcher:
    """Watches a JSON reply go by. Of a large one it keeps the two ends, where the usage stands."""

    def __init__(self) -> None:
        self._kept = bytearray()
        self._is_whole = True

    def feed(self, chunk: bytes) -> None:
        self._kept += chunk
        if len(self._kept) > _LARGEST_PARSED:
            del self._kept[_EDGE:-_EDGE]
            self._is_whole = False

    def usage(self) -> Usage | None:
        reply: Any = {}
        with contextlib.suppress(ValueError, RecursionError):
            reply = orjson.loads(self._kept) if self._is_whole else self._usage_fields()
        # With `n` above 1, some routes answer with a list.
        parts = [p for p in (reply if isinstance(reply, list) else [reply]) if isinstance(p, dict)]
        return total([from_timings(p.get("timings")) or from_usage(p.get("usage")) for p in parts])

    def _usage_fields(self) -> dict[str, Any]:
        text, decoder = self._kept.decode(errors="replace"), json.JSONDecoder()
        return {key[1]: decoder.raw_decode(text, key.end())[0] for key in _USAGE_KEY.finditer(text)}


def total(usages: Sequence[Usage | None]) -> Usage | None:
    known = [usage for usage in usages if usage]
    return reduce(Usage.__add__, known) if known else None


def from_timings(timings: Any) -> Usage | None:
    """Read the `timings` that llama-server adds to replies on its own and OpenAI's routes."""
    usage = Usage(*(_count(timings, key) for key in ("prompt_n", "cache_n", "predicted_n")))
    if not (usage.prompt_tokens or usage.cached_tokens or usage.generated_tokens):
        return None
    _add_prefill_time(usage, _number(timings, "prompt_ms") / 1000)
    drafted, accepted = _count(timings, "draft_n"), _count(timings, "draft_n_accepted")
    _add_generation_time(usage, _number(timings, "predicted_ms") / 1000, drafted, accepted)
    return usage


def from_usage(usage: Any) -> Usage | None:
    """Read the `usage` of OpenAI's or Anthropic's dialect, which has counts and no times."""
    if not isinstance(usage, dict):
        return None
    prompt = _count(usage, "prompt_tokens") or _count(usage, "input_tokens")
    generated = _count(usage, "completion_tokens") or _count(usage, "output_tokens")
    # OpenAI's prompt count includes the cached tokens. Anthropic's does not.
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    included = min(prompt, _count(details, "cached_tokens"))
    cached = included + _count(usage, "cache_read_input_tokens")
    return Usage(prompt - included, cached, generated) if prompt or cached or generated else None


def from_slot(slot: Any) -> Usage | None:
    """Read a generating reply's counts so far from its entry in /slots.

    Builds without the prompt's counts there are left out: they show the last reply's `n_decoded`.
    """
    match slot:
        case {"n_prompt_tokens_processed": _, "next_token": [output, *_]}:
            if generated := _count(output, "n_decoded"):
                return Usage(
                    _count(slot, "n_prompt_tokens_processed"),
                    _count(slot, "n_prompt_tokens_cache"),
                    generated,
                )
    return None


@dataclass(frozen=True)
class Counters:
    """One reading of llama-server's /metrics: its totals since it started."""

    totals: dict[str, float] = field(default_factory=dict)
    accepted_by_position: tuple[int, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Counters":
        rows = _COUNTER.findall(text)
        return cls(
            {name: float(value) for name, position, value in rows if not position},
            tuple(int(float(value)) for _, position, value in rows if position),
        )

    def rise(self, name: str, since: "Counters") -> float:
        return self.totals.get(name, 0) - since.totals.get(name, 0)

    def add_times(self, usage: Usage, at_start: "Counters", previous: "Counters") -> None:
        """Give a reply without `timings` the times that these counters hold for it alone.

        Prompt counters rise with each batch, so they count from the request's start. The others
        rise when a reply ends, so they count from the previous reading. Either time is taken only
        if the tokens that were counted with it are exactly this reply's.
        """
        if self._rose_by(usage.prompt_tokens, "prompt_tokens", at_start):
            _add_prefill_time(usage, self.rise("prompt_seconds", at_start))
        if self._rose_by(usage.generated_tokens, "tokens_predicted", previous):
            _add_generation_time(
                usage,
                self.rise("tokens_predicted_seconds", previous),
                int(self.rise("spec_decode_num_draft_tokens", previous)),
                int(self.rise("spec_decode_num_accepted_tokens", previous)),
            )

    def _rose_by(self, tokens: int, name: str, since: "Counters") -> bool:
        now = self.totals.get(name, 0)
        rounding = 0 if now < 1e6 else now * 1e-5  # llama-server prints six significant digits
        return math.isclose(self.rise(name, since), tokens, abs_tol=rounding)


def _add_prefill_time(usage: Usage, seconds: float) -> None:
    if usage.prompt_tokens and seconds > 0:
        usage.prefilled_tokens, usage.prompt_seconds = usage.prompt_tokens, seconds


def _add_generation_time(usage: Usage, seconds: float, drafted: int, accepted: int) -> None:
    usage.draft_tokens, usage.draft_accepted_tokens = drafted, min(accepted, drafted)
    if usage.generated_tokens and seconds > 0:
        usage.generation_seconds = seconds
        usage.decoded_tokens = usage.generated_tokens - 1  # the first token comes from the prefill
        usage.decode_steps = max(0, usage.decoded_tokens - usage.draft_accepted_tokens)


def _number(fields: Any, key: str) -> float:
    value = fields.get(key) if type(fields) is dict else None
    return value if (type(value) is int or type(value) is float) and 0 < value < _IMPLAUSIBLE else 0


def _count(fields: Any, key: str) -> int:
    return int(_number(fields, key))
