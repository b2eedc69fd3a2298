"""The requests that a sweep times: the workload of every variant, and a handed-over prefill."""

import itertools
import time
from dataclasses import dataclass
from typing import Any

import orjson

from proxy.errors import BackendError
from proxy.llama.client import CONNECTION_ERRORS, BackendClient
from proxy.llama.usage import from_timings
from proxy.records import Usage
from proxy.text import duration
from proxy.tools.sweep.keys import digest

_WARM_UP_TOKENS = 32
_SNAPSHOT = {"filename": "handover.bin"}
_CLEAR_GAIN = 0.1  # of the time; a single timing proves no less
_ADVICE = "shorten the prompt, or lower --tokens"

BUILT_IN_PROMPT = """\
A town library lends books, films and garden tools from one desk, and keeps its records in a
spreadsheet that three volunteers edit by hand. Items go missing, two people are promised the same
ladder, and nobody knows who is late. The librarian wants a small program to replace it.

These are the rules. A member may hold eight items at once, of which two may be tools. Books go out
for three weeks, films for one week and tools for three days. A loan can be renewed twice, unless
another member is waiting for the item. Members who wait are served in the order in which they
asked, and have four days to collect what has been put aside for them. A late item costs ten cents
a day, a late tool one dollar a day, and never more than the item is worth. A member who owes more
than five dollars cannot borrow. The library is closed on Sundays and on public holidays, and those
days do not count as late.

Write the program in Python, with the standard library only. First explain the design in two
paragraphs of plain English. Then give the complete code, with classes for members, items, loans
and reservations, and functions to lend, return, renew and reserve. Finish with unit tests for each
of the rules above, and a page of instructions for the volunteers. Leave nothing out.
"""


class PromptTooLongError(BackendError):
    """The prompt and its reply do not fit in the variant's context."""


@dataclass(frozen=True)
class Workload:
    """The request that every variant answers: greedy, of a fixed length, with nothing cached."""

    prompt: str
    tokens: int

    async def warm_up(self, client: BackendClient) -> None:
        """Send a prompt that is as long, but other text, so that no drafter learns the answer."""
        jumbled = " ".join(reversed(self.prompt.split(" ")))
        other = Workload(f"{jumbled} Say it in French.", min(self.tokens, _WARM_UP_TOKENS))
        await other.answer(client, await other.rendered(client))

    async def rendered(self, client: BackendClient) -> str:
        """Return the prompt as a user's turn in the model's chat template."""
        messages = [{"role": "user", "content": self.prompt}]
        return str((await _post(client, "/apply-template", {"messages": messages})).get("prompt"))

    async def answer(self, client: BackendClient, prompt: str) -> tuple[Usage, str]:
        """Return the usage and the hash of one reply. Raises BackendError."""
        request = {
            "prompt": prompt,
            "n_predict": self.tokens,
            "ignore_eos": True,
            "cache_prompt": False,
            "temperature": 0,
            "seed": 1,
            "return_tokens": True,
        }
        reply = await _post(client, "/completion", request)
        usage = from_timings(reply.get("timings"))
        if usage and usage.generated_tokens < self.tokens and reply.get("truncated"):
            raise PromptTooLongError(
                f"its context was full after {usage.generated_tokens} of {self.tokens} tokens; "
                + _ADVICE
            )
        if not (usage and usage.output_rate and usage.prefill_rate):
            raise BackendError("its reply has no timings; take --no-perf out of its command")
        if usage.generated_tokens < self.tokens:
            raise BackendError(f"it stopped after {usage.generated_tokens} of {self.tokens} tokens")
        if usage.cached_tokens:
            raise BackendError("it reused a cached prompt, though it was told not to")
        return usage, digest(reply.get("tokens") or reply.get("content"))[:8]


@dataclass
class Handover:
    """Times a long prompt on a prefill group and on the model's own, as the proxy would run it.

    `prefill_there` and then `prefill_here` get backends that share one slot folder.
    """

    workload: Workload
    tokens: int
    seconds_there: float = 0
    seconds_here: float = 0
    save_seconds: float = 0
    restore_seconds: float = 0

    async def prefill_there(self, client: BackendClient) -> None:
        await self.workload.warm_up(client)
        usage = await self._prefill(client, self.tokens, cached=False)
        self.seconds_there = usage.prompt_seconds
        self.save_seconds = await _timed(client, "/slots/0?action=save")

    async def prefill_here(self, client: BackendClient) -> None:
        await self.workload.warm_up(client)
        self.restore_seconds = await _timed(client, "/slots/0?action=restore")
        usage = await self._prefill(client, self.tokens + 1, cached=True)
        if usage.cached_tokens < self.tokens // 2:
            raise BackendError(f"only {usage.cached_tokens} tokens were reused after the restore")
        self.seconds_here = (await self._prefill(client, self.tokens, cached=False)).prompt_seconds

    def verdict(self, there: str, here: str, load_seconds: float) -> str:
        """Say whether it pays. `load_seconds` is the load time on the prefill group."""
        transfer = self.save_seconds + self.restore_seconds
        gain = self.seconds_here - self.seconds_there - transfer
        times = (
            f"{self.tokens} tokens take {duration(self.seconds_there)} there and "
            f"{duration(transfer)} to hand over, against {duration(self.seconds_here)} on {here}"
        )
        if gain < _CLEAR_GAIN * self.seconds_here:
            return f"Prefill on {there} does not pay: {times}."
        break_even = round(self.tokens * load_seconds / gain)
        load = f"its load of {duration(load_seconds)}"
        if break_even <= self.tokens:
            return f"Prefill on {there} pays, even with {load}: {times}."
        return (
            f"Prefill on {there} pays once it is loaded: {times}. "
            f"With {load}, it pays from about {break_even} tokens."
        )

    async def _prefill(self, client: BackendClient, count: int, cached: bool) -> Usage:
        """Prefill the workload's prompt, repeated to this many tokens."""
        text = (await _post(client, "/tokenize", {"content": self.workload.prompt}))["tokens"]
        prompt = list(itertools.islice(itertools.cycle(text), count))
        request = {"prompt": prompt, "n_predict": 1, "cache_prompt": cached, "id_slot": 0}
        try:
            usage = from_timings((await _post(client, "/completion", request)).get("timings"))
        except PromptTooLongError:
            raise BackendError(f"min_tokens, {self.tokens}, exceeds its context") from None
        if usage is None:
            raise BackendError("its reply has no timings")
        return usage


async def _timed(client: BackendClient, slot_action: str) -> float:
    began = time.monotonic()
    await _post(client, slot_action, _SNAPSHOT)
    return time.monotonic() - began


async def _post(client: BackendClient, path: str, body: object) -> dict[str, Any]:
    headers = {"Content-Type": "application/json"}
    try:
        async with await client.send("POST", path, orjson.dumps(body), headers) as response:
            reply: dict[str, Any] = orjson.loads(await response.read())
    except (*CONNECTION_ERRORS, orjson.JSONDecodeError) as error:
        raise BackendError(f"{path} failed ({type(error).__name__})") from error
    if response.status != 200:
        detail = reply.get("error", {})
        message = f"{path} answered {response.status}: {str(detail.get('message'))[:200]}"
        if detail.get("type") == "exceed_context_size_error":
            raise PromptTooLongError(f"{message}; {_ADVICE}")
        raise BackendError(message)
    return reply
