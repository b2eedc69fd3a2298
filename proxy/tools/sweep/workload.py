"""The request that every variant answers: greedy, of a fixed length, with nothing cached."""

from dataclasses import dataclass
from typing import Any

import aiohttp
import orjson

from proxy.errors import BackendError
from proxy.llama.client import BackendClient
from proxy.llama.usage import from_timings
from proxy.records import Usage
from proxy.tools.sweep.keys import digest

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


class PromptTooLong(BackendError):
    """The prompt and its reply do not fit in the variant's context."""


@dataclass(frozen=True)
class Workload:
    prompt: str
    tokens: int

    @property
    def warm_up(self) -> "Workload":
        """As long as the real one, but other text, so that no drafter learns the answer."""
        jumbled = " ".join(reversed(self.prompt.split(" ")))
        return Workload(f"{jumbled} Say it in French.", min(self.tokens, 32))

    async def rendered(self, client: BackendClient) -> str:
        """The prompt as a user's turn in the model's chat template."""
        messages = [{"role": "user", "content": self.prompt}]
        return str((await _post(client, "/apply-template", {"messages": messages})).get("prompt"))

    async def answer(self, client: BackendClient, prompt: str) -> tuple[Usage, str]:
        """The figures and the hash of one reply. Raises BackendError."""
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
            raise PromptTooLong(
                f"its context was full after {usage.generated_tokens} of {self.tokens} tokens"
            )
        if not (usage and usage.output_rate and usage.prefill_rate):
            raise BackendError("its reply has no timings; take --no-perf out of its command")
        if usage.generated_tokens < self.tokens:
            raise BackendError(f"it stopped after {usage.generated_tokens} of {self.tokens} tokens")
        if usage.cached_tokens:
            raise BackendError("it reused a cached prompt, though it was told not to")
        return usage, digest(reply.get("tokens") or reply.get("content"))[:8]


async def _post(client: BackendClient, path: str, body: object) -> dict[str, Any]:
    headers = {"Content-Type": "application/json"}
    try:
        async with await client.send("POST", path, orjson.dumps(body), headers) as response:
            reply: dict[str, Any] = orjson.loads(await response.read())
    except (aiohttp.ClientError, orjson.JSONDecodeError) as error:
        raise BackendError(f"{path} failed ({type(error).__name__})") from error
    if response.status != 200:
        detail = reply.get("error", {})
        kind = PromptTooLong if detail.get("type") == "exceed_context_size_error" else BackendError
        raise kind(f"{path} answered {response.status}: {str(detail.get('message'))[:200]}")
    return reply
