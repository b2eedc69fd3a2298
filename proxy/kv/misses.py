"""Says in one sentence why a prompt was prefilled, from the hashes of a model's recent requests."""

from collections import deque
from dataclasses import dataclass

from proxy.kv.prompt import Prompt
from proxy.records import Usage

_REMEMBERED_REQUESTS = 64
_LEAST_MISSED_TOKENS = 64
_ENOUGH = 0.8  # of what was expected to be cached; estimates from hashes are no more exact


@dataclass(frozen=True, slots=True)
class _Request:
    """A request that was answered."""

    id: int | str
    prompt: Prompt
    tokens: int


class RecentRequests:
    """The latest turn of each of one model's recent conversations, newest first."""

    def __init__(self) -> None:
        self._requests: deque[_Request] = deque(maxlen=_REMEMBERED_REQUESTS)

    def add(self, request_id: int | str, prompt: Prompt, usage: Usage) -> None:
        if earlier := self._earlier_turn(prompt):
            self._requests.remove(earlier)
        tokens = usage.prompt_tokens + usage.cached_tokens
        self._requests.appendleft(_Request(request_id, prompt, tokens))

    def is_second_turn(self, prompt: Prompt) -> bool:
        earlier = self._earlier_turn(prompt)
        return earlier is not None and not earlier.prompt.stem_size

    def explain(self, prompt: Prompt, usage: Usage, cause: str | None) -> str | None:
        """Return why a prompt was not cached, or None if little but its new part was prefilled.

        `cause` is what the KV store knows to have gone wrong, if anything.
        """
        total = usage.prompt_tokens + usage.cached_tokens
        if usage.prompt_tokens < max(_LEAST_MISSED_TOKENS, total // 20) or not prompt.hashes:
            return None
        earlier = self._most_alike(prompt)
        if earlier is None:
            is_cold = usage.cached_tokens < max(_LEAST_MISSED_TOKENS, total // 20)
            return cause or ("no recent request began like this one" if is_cold else None)
        before = earlier.prompt
        is_same_conversation = prompt.follows(before) or _common_messages(prompt, before) > 0
        # A new conversation can only have the head cached, or as much as a plain text shares.
        comparable = before.size if is_same_conversation else before.head_size
        comparable = max(comparable, prompt.shared_size(before))
        expected = min(total, earlier.tokens * comparable / before.size)
        missed = expected - usage.cached_tokens
        if missed < _LEAST_MISSED_TOKENS:
            return None
        if change := _change(prompt, earlier, is_same_conversation):
            return change
        if usage.cached_tokens >= _ENOUGH * expected:
            return None
        if prompt.options != before.options:
            return f"the template options or adapters differ from request {earlier.id}'s"
        return cause or f"the server no longer held what this shares with request {earlier.id}"

    def _earlier_turn(self, prompt: Prompt) -> _Request | None:
        return next((r for r in self._requests if prompt.extends(r.prompt)), None)

    def _most_alike(self, prompt: Prompt) -> _Request | None:
        def likeness(request: _Request) -> tuple[int, int, bool]:
            other = request.prompt
            has_same_system = prompt.system != 0 and prompt.system == other.system
            return _common_messages(prompt, other), prompt.shared_size(other), has_same_system

        best = max(self._requests, key=likeness, default=None)
        return best if best and any(likeness(best)) else None


def _common_messages(one: Prompt, other: Prompt) -> int:
    """Count the messages in both prompts, or 0 if they only have a stray "Go on" in common."""
    count = len(set(one.messages).intersection(other.messages))
    is_telling = one.messages[:1] == other.messages[:1] or 2 * count > len(set(other.messages))
    return count if is_telling else 0


def _change(prompt: Prompt, earlier: _Request, is_same_conversation: bool) -> str | None:
    """Name the first thing that the client has changed since the earlier request."""
    before = earlier.prompt
    if prompt.tools != before.tools:
        return f"the tools changed since request {earlier.id}"
    if prompt.system != before.system:
        return f"the system prompt differs from request {earlier.id}'s"
    if is_same_conversation:
        pairs = zip(prompt.messages, before.messages, strict=False)
        for number, (now, then) in enumerate(pairs, prompt.first_message_number):
            if now != then:
                return f"the client rewrote message {number} since request {earlier.id}"
    return None
