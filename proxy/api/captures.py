"""Keeps the bodies of recent requests in memory, for `capture`, and finds where two differ."""

import os
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import orjson

# The fields that make up a prompt, in the order in which chat templates usually render them.
_PROMPT_FIELDS = ("system", "instructions", "tools", "messages", "input", "prompt")
_MOST_COMPARED = 20
_OVERHEAD = 400  # bytes that Python needs to keep one capture, besides its bodies
_EXCERPT = 40  # characters on either side of a difference


@dataclass(frozen=True)
class Capture:
    """One request's body, as the client sent it and as the backend got it."""

    request_id: int
    model: str
    sent: bytes
    forwarded: bytes

    @property
    def size(self) -> int:
        forwarded = 0 if self.forwarded is self.sent else len(self.forwarded)
        return _OVERHEAD + len(self.sent) + forwarded


@dataclass(frozen=True)
class Difference:
    """The first place at which a prompt departs from that of an earlier request."""

    earlier_request: int
    path: str  # as in messages[3].content
    earlier: str | None  # None where the earlier prompt had ended, so that this one only adds to it
    later: str | None


class Captures:
    """The latest bodies that fit in a size limit, which is zero unless the user sets it."""

    def __init__(self, limit: Callable[[], int]) -> None:
        self._limit = limit
        self._kept: OrderedDict[int, Capture] = OrderedDict()  # oldest first
        self._size = 0

    def add(self, capture: Capture) -> None:
        if (capture.sent or capture.forwarded) and capture.size <= self._limit():
            self._kept[capture.request_id] = capture
            self._size += capture.size
        self._trim()

    def _trim(self) -> None:
        while self._size > self._limit():
            self._size -= self._kept.popitem(last=False)[1].size

    def get(self, request_id: int) -> Capture | None:
        self._trim()  # a reload may have lowered the limit
        return self._kept.get(request_id)

    def before(self, capture: Capture) -> list[Capture]:
        """Return the latest earlier captures of the same model, newest first."""
        same = (c for c in reversed(self._kept.values()) if c.model == capture.model)
        return list(islice((c for c in same if c.request_id < capture.request_id), _MOST_COMPARED))


def first_difference(capture: Capture, earlier: Iterable[Capture]) -> Difference | None:
    """Compare a prompt with the earlier one that is most like it. Blocks."""
    own = _leaves(capture)
    best: tuple[int, Difference] | None = None
    for other in earlier if own else ():
        if theirs := _leaves(other):
            likeness, difference = _compare(other.request_id, theirs, own)
            if best is None or likeness > best[0]:
                best = likeness, difference
    return best[1] if best and best[1].path else None


def _leaves(capture: Capture) -> list[tuple[str, str]]:
    """Return every value of the prompt as text, with its path, in order."""
    try:
        body = orjson.loads(capture.forwarded)
    except orjson.JSONDecodeError:
        return []
    fields = body if isinstance(body, dict) else {}
    leaves = []
    pending: list[tuple[str, Any]] = [
        (n, fields[n]) for n in reversed(_PROMPT_FIELDS) if n in fields
    ]
    while pending:
        path, value = pending.pop()
        if isinstance(value, dict):
            pending += [(f"{path}.{key}", item) for key, item in reversed(value.items())]
        elif isinstance(value, list):
            pending += [(f"{path}[{n}]", item) for n, item in reversed(list(enumerate(value)))]
        else:
            leaves.append((path, str(value)))
    return leaves


def _compare(
    request_id: int, earlier: list[tuple[str, str]], later: list[tuple[str, str]]
) -> tuple[int, Difference]:
    """Return how many characters two prompts have in equal values, and their first difference."""
    likeness = sum(len(text) for _, text in set(earlier) & set(later))
    for (old_path, old), (path, new) in zip(earlier, later, strict=False):
        if (old_path, old) != (path, new):
            at = len(os.path.commonprefix([old, new]))  # noqa: RUF071
            excerpt = slice(max(0, at - _EXCERPT), at + _EXCERPT)
            return likeness + at, Difference(request_id, path, old[excerpt], new[excerpt])
    if len(later) > len(earlier):
        path, text = later[len(earlier)]
        return likeness, Difference(request_id, path, None, text[:_EXCERPT])
    path, text = earlier[len(later)] if len(earlier) > len(later) else ("", "")
    return likeness, Difference(request_id, path, text[:_EXCERPT], None)
