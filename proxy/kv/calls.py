"""The proxy's own calls on a llama-server's slots, with every reply checked for its shape."""

import asyncio
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeVar

import orjson
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from proxy.config.schema import GIB
from proxy.errors import BackendError, BackendStatusError
from proxy.kv.prompt import with_fields
from proxy.llama.client import BackendClient, retry_at_shortage
from proxy.llama.usage import from_timings, from_usage
from proxy.records import Usage

T = TypeVar("T")

Prediction = tuple[tuple[int, float], ...]  # tokens and their log-probabilities, likeliest first

SAVE_TIMEOUT = 120.0
_LEAST_READ_TIMEOUT = 300.0
_READ_TIMEOUT_PER_GIB = 60.0  # enough for a disk that reads 18 MB/s
_MOST_READ_TIMEOUT = 1500.0  # below the default of timeouts.batch, which would stop the backend
_DEFAULT_TIMEOUT = 60.0  # build 9222 answers /slots only between batches
_TOKEN_TIMEOUT = 900.0  # even one token may have to wait for another slot's whole prefill

_RECORDED, _COMPARED = 40, 10  # of a prediction's likeliest tokens
_LEAST_LOGPROB = -60.0  # further down, llama.cpp's probabilities round to zero
_UNRELATED_TOKEN = 300


class CallTimeoutError(BackendError):
    """A backend did not answer one of these calls in time."""


class GenerationSettings(BaseModel):
    """The part of /props that tells a slot's context."""

    n_ctx: int = Field(gt=0)


class Props(BaseModel):
    """What the KV store needs of /props."""

    model_path: str
    total_slots: int = Field(gt=0)
    default_generation_settings: GenerationSettings
    build_info: str = ""
    is_sleeping: bool = False


class SlotStatus(BaseModel):
    """One entry of /slots."""

    id: int
    is_processing: bool
    id_task: int | None = None
    n_prompt_tokens: int | None = None

    @property
    def tokens(self) -> int | None:
        """The number of tokens in the slot. None on build 9222, which does not report it."""
        return 0 if self.id_task is None else self.n_prompt_tokens


class SaveTimings(BaseModel):
    """How long a save took, without its wait for the batch in progress."""

    save_ms: float = 0


class Saved(BaseModel):
    """The reply to a save."""

    n_saved: int
    n_written: int
    timings: SaveTimings = SaveTimings()


class _Tokens(BaseModel):
    """The reply to /tokenize."""

    tokens: list[int] = Field(min_length=2)


class _Candidate(BaseModel):
    """A token that might have come next. JSON has no minus infinity, so that comes as null."""

    id: int
    logprob: float | None


class _Position(BaseModel):
    """The candidates for one generated token."""

    top_logprobs: list[_Candidate] = Field(min_length=1)


class _PrefillTimings(BaseModel):
    """The part of a completion's timings that is about its prompt."""

    cache_n: int
    prompt_per_second: float | None = None


class _Completion(BaseModel):
    """The reply to a request for a prediction."""

    completion_probabilities: list[_Position] = Field(min_length=1)
    timings: _PrefillTimings


@dataclass(frozen=True)
class Evaluation:
    """What a model predicts after a prompt, with the statistics of that prefill."""

    prediction: Prediction
    cached_tokens: int
    prefill_rate: float


def read_timeout(size: int) -> float:
    """Return how long restoring a snapshot, or computing its checksum, may take."""
    return min(_MOST_READ_TIMEOUT, _LEAST_READ_TIMEOUT + _READ_TIMEOUT_PER_GIB * size / GIB)


def deviation(recorded: Prediction, seen: Prediction) -> float:
    """Return the mean shift in log-probability of the likeliest tokens.

    Probabilities themselves would hide a wrong state wherever one token is all but certain.
    """
    now, floor = dict(seen), seen[-1][1]
    return fmean(abs(then - now.get(token, floor)) for token, then in recorded[:_COMPARED])


class SlotCalls:
    """One backend's slot routes. Every method raises BackendError, and only that."""

    def __init__(self, client: BackendClient) -> None:
        self._client = client

    async def props(self) -> Props:
        """Ask for /props, which does not wake a sleeping server."""
        return _parse(Props, "/props", await self._call("/props"))

    async def adapters(self) -> str:
        """Return the LoRA adapters with their present scales as one text, or "" for none."""
        try:
            listed = await self._call("/lora-adapters")
        except BackendStatusError:
            return ""
        return orjson.dumps(listed).decode() if listed and isinstance(listed, list) else ""

    async def slots(self) -> list[SlotStatus]:
        """Return the slots, or an empty list under --no-slots."""
        try:
            return _parse(list[SlotStatus], "/slots", await self._call("/slots"))
        except BackendStatusError:
            return []

    async def save(self, slot: int, filename: str) -> Saved:
        path = f"/slots/{slot}?action=save"
        return _parse(Saved, path, await self._call(path, {"filename": filename}, SAVE_TIMEOUT))

    async def restore(self, slot: int, filename: str, size: int) -> None:
        path = f"/slots/{slot}?action=restore"
        await self._call(path, {"filename": filename}, read_timeout(size))

    async def erase(self, slot: int) -> None:
        await self._call(f"/slots/{slot}?action=erase", {}, _LEAST_READ_TIMEOUT)

    async def reset(self, slot: int) -> None:
        """Put one unrelated token into a slot. Unlike `erase`, that has three effects.

        What the slot held is parked. The slot's next request searches the RAM cache, which a
        request in an empty slot does not. And the slot takes on the server's LoRA adapters,
        without which its next request would clear a restored state.
        """
        request = {"prompt": [_UNRELATED_TOKEN], "n_predict": 0, "cache_prompt": False}
        await self._call("/completion", request | {"id_slot": slot}, _TOKEN_TIMEOUT)

    async def tokenize(self, text: str) -> list[int]:
        reply = await self._call("/tokenize", {"content": text, "add_special": True})
        return _parse(_Tokens, "/tokenize", reply).tokens

    async def predict(self, slot: int, tokens: list[int]) -> Evaluation:
        """Leave exactly `tokens` in a slot, and return what the model expects after them."""
        request = {
            "prompt": tokens,
            "id_slot": slot,
            "n_predict": 1,
            "n_probs": _RECORDED,
            "temperature": 0,
            # A token that is half a character would be held back, and its probabilities with it.
            "grammar": "root ::= [a-z]+",
            "cache_prompt": True,
            "n_cache_reuse": 0,
        }
        answer = await self._call("/completion", request, _TOKEN_TIMEOUT)
        reply = _parse(_Completion, "/completion", answer)
        prediction = tuple(
            (c.id, _LEAST_LOGPROB if c.logprob is None else max(_LEAST_LOGPROB, c.logprob))
            for c in reply.completion_probabilities[0].top_logprobs
        )
        return Evaluation(prediction, reply.timings.cache_n, reply.timings.prompt_per_second or 0)

    async def prefill(
        self, slot: int, route: str, body: bytes, timeout: float | None
    ) -> Usage | None:
        """Prefill a request's prompt in a slot, and return what the server counted."""
        earlier = await self._status(slot)
        limits = ("n_predict", "max_tokens", "max_completion_tokens", "max_output_tokens")
        body = with_fields(body, {"id_slot": slot, "stream": False, **dict.fromkeys(limits, 1)})
        try:
            reply = _parse(dict[str, Any], route, await self._call(route, body, timeout))
        except BackendStatusError as error:
            # With some templates the server fails to parse a reply of one token, after the prefill.
            now = await self._status(slot)
            is_new = earlier and now and now.id_task != earlier.id_task
            if error.status != 500 or not (is_new and now and now.tokens):
                raise
            return Usage(now.tokens, 0, 1)  # an idle slot no longer tells how many were cached
        return from_timings(reply.get("timings")) or from_usage(reply.get("usage"))

    async def _status(self, slot: int) -> SlotStatus | None:
        return next((status for status in await self.slots() if status.id == slot), None)

    async def _call(
        self, path: str, payload: object = None, timeout: float | None = _DEFAULT_TIMEOUT
    ) -> Any:
        try:
            async with asyncio.timeout(timeout):
                return await _call_despite_shortage(self._client, path, payload)
        except TimeoutError:
            raise CallTimeoutError(f"{path} did not answer in time") from None


@retry_at_shortage
async def _call_despite_shortage(client: BackendClient, path: str, payload: object) -> Any:
    return await client.call(path, payload)


def _parse(shape: type[T], path: str, reply: Any) -> T:
    try:
        return TypeAdapter(shape).validate_python(reply)
    except ValidationError as error:
        # Only the field is named, since its value could quote a prompt.
        field = ".".join(map(str, error.errors()[0]["loc"])) or "JSON"
        raise BackendError(f"its reply to {path} has no usable {field}") from None
