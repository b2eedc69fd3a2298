"""Watches an event stream go by. Only the few events that carry usage or an error are parsed."""

import re
from collections import deque
from typing import Any

import orjson

from proxy.llama.usage import from_timings, from_usage, total
from proxy.records import Usage

# Quotes inside a JSON string are escaped, so a model's own words can match none of these.
_TOKEN = re.compile(
    rb'"(?:content|reasoning_content|reasoning|text|delta|thinking|partial_json)": ?"[^"]'
    rb'|"tool_calls": ?\['
)
_WORTH_PARSING = re.compile(rb'"(?:timings|usage|error)": ?\{')
_UNFINISHED = re.compile(rb'"finish_reason": ?(?:null|"")|"stop": ?false')
_DONE = re.compile(rb"(?m)^data: ?\[DONE\]")
_END_OF_CHOICE = re.compile(
    rb'"finish_reason": ?"[^"]|"stop": ?true'
    rb'|"type": ?"(?:message_stop|response\.(?:completed|incomplete|failed))"'
)
_PING = re.compile(rb'data: ?\{"type": ?"ping"')
_NO_CHOICES = re.compile(rb'"choices": ?\[\]')
_CHOICE = re.compile(rb'"index": ?(\d+)')
_LONGEST_LINE = 64 << 20  # a longer one is passed on, but not looked at


class StreamWatcher:
    """Follows a stream in any of llama-server's dialects, however its bytes are cut."""

    def __init__(self, prompts: int = 1) -> None:
        self.tokens = 0  # estimated, as events since the first that had text
        self.error: str | None = None
        self._unanswered = prompts if prompts > 1 else 0  # counted only for a list of prompts
        self._partial = bytearray()
        self._recent: deque[bytes] = deque(maxlen=6)
        self._final_timings: list[Any] = []  # one for each choice
        self._running_total: bytes | None = None
        self._usage: dict[str, Any] = {}

    def feed(self, chunk: bytes) -> bool:
        """Take the next bytes, and return whether they hold data and not just pings."""
        is_whole = chunk.endswith(b"\n") and not self._partial
        if not (lines := chunk if is_whole else self._whole_lines(chunk)):
            return self._partial.startswith(b"data:")
        self._recent.append(lines)
        if self._unanswered > 0:
            self._unanswered -= len(_END_OF_CHOICE.findall(lines))
        events = lines.count(b"data:")
        if b'"ping"' in lines:
            events -= len(_PING.findall(lines))
        if self.tokens or _TOKEN.search(lines):
            self.tokens += events
        if b'"timings"' in lines or b'"usage"' in lines or b"error" in lines:
            for line in lines.split(b"\n"):
                self._read(line)
        return events > 0

    @property
    def between_events(self) -> bool:
        """Whether the stream stands between two events, so that one of the proxy's could follow."""
        tail = b"".join(lines[-3:] for lines in self._recent)
        return not self._partial and (not tail or tail.endswith((b"\n\n", b"\n\r\n")))

    @property
    def finished(self) -> bool:
        """Whether the reply is complete, and not merely cut off.

        It is after `data: [DONE]`, or in dialects without that once the last events have ended each
        choice that they mention: `"finish_reason":"stop"`, `"stop":true`, `"type":"message_stop"`.
        """
        tail = b"".join((*self._recent, self._partial))
        if _DONE.search(tail):
            return True
        if self._unanswered > 0:
            return False
        ended: dict[bytes | None, bool] = {}  # with n above 1, one choice's end is not the reply's
        for line in tail.split(b"\n"):
            if (ends := bool(_END_OF_CHOICE.search(line))) or _UNFINISHED.search(line):
                index = _CHOICE.search(line)
                choice = index[1] if index else None
                ended[choice] = ends or ended.get(choice, False)
        return bool(ended) and all(ended.values())

    def usage(self) -> Usage | None:
        """Return the reply's usage. Call it once, when the stream has ended."""
        self._read(bytes(self._partial))
        timings = self._final_timings or [_parsed(self._running_total or b"").get("timings")]
        return total([from_timings(t) for t in timings]) or from_usage(self._usage)

    def _whole_lines(self, chunk: bytes) -> bytes:
        end = chunk.rfind(b"\n") + 1
        lines = b""
        if end:
            lines = bytes(self._partial) + chunk[:end]
            self._partial.clear()
        if len(self._partial) < _LONGEST_LINE:
            self._partial += chunk[end:]
        return lines

    def _read(self, line: bytes) -> None:
        if line.startswith((b"event: error", b"error:")):
            self.error = self.error or "the backend reported an error"
        if not line.startswith(b"data:") or not _WORTH_PARSING.search(line):
            return
        if b'"timings"' in line and not (_END_OF_CHOICE.search(line) or _NO_CHOICES.search(line)):
            # With prefill progress come timings that are left from the slot's last reply.
            if b'"prompt_progress"' not in line:
                self._running_total = line  # timings_per_token: only the latest matters
            return
        event = _parsed(line)
        timings = event.get("timings")
        repeated = event.get("choices") == [] and timings in self._final_timings[-1:]
        if isinstance(timings, dict) and not repeated:
            self._final_timings.append(timings)
        for holder in (event, event.get("response"), event.get("message")):
            if not isinstance(holder, dict):
                continue
            if isinstance(error := holder.get("error"), dict):
                self.error = str(error.get("message"))
            if isinstance(usage := holder.get("usage"), dict):
                self._usage |= {key: value for key, value in usage.items() if value}


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        event = orjson.loads(line[len(b"data:") :])
    except orjson.JSONDecodeError:
        return {}
    return event if isinstance(event, dict) else {}
