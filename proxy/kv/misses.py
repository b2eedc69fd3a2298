"""Says in one sentence why a prompt was prefilled, from the hashes of a model's recent requests."""

from collections import deque
from dataclasses import dataclass

from proxy.kv.prompt import Prompt
from proxy.records import Usage

_REMEMBERED_REQUESTS = 64
_LEAST_MISSED_TOKENS = 64
_HIT_FRACTION = 0.8  # of the expected cached tokens; less than 1, since hashes give only estimates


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
        negligible = max(_LEAST_MISSED_TOKENS, total // 20)
        if usage.prompt_tokens < negligible:
            return None
        earlier = self._most_alike(prompt)
        expected = min(total, _reusable_tokens(prompt, earlier)) if earlier else 0
        if earlier is None or expected - usage.cached_tokens < _LEAST_MISSED_TOKENS:
            is_cold = usage.cached_tokens < negligible
            return cause or ("no recent request began like this one" if is_cold else None)
        if change := _change(prompt, earlier):
            return change
        if prompt.options != earlier.prompt.options:
            return f"the template options or adapters differ from request {earlier.id}'s"
        if usage.cached_tokens >= _HIT_FRACTION * expected:
            return cause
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
    is_related = one.messages[:1] == other.messages[:1] or 2 * count > len(set(other.messages))
    return count if is_related else 0


def _is_same_conversation(prompt: Prompt, before: Prompt) -> bool:
    return prompt.follows(before) or _common_messages(prompt, before) > 0


def _reusable_tokens(prompt: Prompt, earlier: _Request) -> float:
    """Return how much of the earlier prompt would be cached, had the client changed nothing."""
    before = earlier.prompt
    size = before.size if _is_same_conversation(prompt, before) else before.head_size
    return earlier.tokens * max(size, prompt.shared_size(before)) / before.size


def _change(prompt: Prompt, earlier: _Request) -> str | None:
    """Name the first thing that the client has changed since the earlier request."""
    before = earlier.prompt
    if prompt.tools != before.tools:
        return f"the tools changed since request {earlier.id}"
    if prompt.system != before.system:
        return f"the system prompt differs from request {earlier.id}'s"
    if _is_same_conversation(prompt, before):
        pairs = zip(prompt.messages, before.messages, strict=False)
        for number, (now, then) in enumerate(pairs, prompt.first_message_number):
            if now != then:
                return f"the client rewrote message {number} since request {earlier.id}"
    return None
