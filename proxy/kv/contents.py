"""What a slot or a snapshot holds, and how much of it a prompt can reuse."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from proxy.kv.prompt import Prompt

_MOST_MARKS = 256
# llama-server makes checkpoints this many tokens, and a microbatch more, before a prompt's end.
_CHECKPOINT_OFFSET = 4
_CHECKPOINT_SPACING = 8192  # the tokens that it leaves between checkpoints once it has too many


class Mark(NamedTuple):
    """The end of one turn's prompt, where its size and its count of tokens are both known."""

    size: int
    tokens: int
    is_question: bool


@dataclass(frozen=True, slots=True)
class Contents:
    """A conversation's KV cache, described without its text."""

    prompt: Prompt  # of the latest turn
    tokens: int  # with the reply; fewer than the prompt has, if its prefill was cancelled
    marks: tuple[Mark, ...] = ()
    # The tokens before each checkpoint. None for plain attention, which rewinds to any token.
    checkpoints: tuple[int, ...] | None = None
    # An upper bound on their number, since `checkpoints` only approximates the server's thinning.
    most_checkpoints: int = 0

    def reusable(self, prompt: Prompt) -> int:
        """Estimate how many of the prompt's tokens a backend can reuse from these contents."""
        if prompt.extends(self.prompt):
            return self.tokens
        shared = self.shared_tokens(prompt)
        if self.checkpoints is None:
            return shared
        return max((tokens for tokens in self.checkpoints if tokens <= shared), default=0)

    def covers(self, head: Prompt, prompt: Prompt) -> bool:
        """Return whether `prompt` can reuse nearly all of its head from this."""
        is_shared = self.prompt.extends(head)
        return is_shared and self.reusable(prompt) >= 0.9 * self._tokens_up_to(head.size)

    def shared_tokens(self, prompt: Prompt) -> int:
        """Estimate the tokens that `prompt` has in common with this."""
        return min(self.tokens, self._tokens_up_to(prompt.shared_size(self.prompt)))

    def useful_checkpoints(self, made: list[int]) -> set[int]:
        """Choose those of the server's checkpoints that a later turn is likely to go back to.

        The newest two are for a chat template that renders the last reply differently. Those at the
        last two questions are for an edited question, and a template that drops old reasoning.
        """
        questions = [mark.tokens for mark in self.marks if mark.is_question][-2:]
        before = (max((n for n in made if n <= end), default=0) for end in questions)
        return {*sorted(made)[-2:], *before} & set(made)

    def _tokens_up_to(self, size: int) -> int:
        """Estimate the tokens in the prompt's first `size` bytes, from the nearest marks."""
        below = Mark(0, 0, False)
        for above in self.marks:
            if above.size > size:
                part = (size - below.size) / (above.size - below.size)
                return below.tokens + int(part * (above.tokens - below.tokens))
            below = above
        return below.tokens


@dataclass(frozen=True, slots=True)
class CheckpointRule:
    """Where a server with a sliding-window, hybrid or recurrent model makes checkpoints."""

    microbatch: int
    most: int

    def after_turn(self, earlier: tuple[int, ...], cached: int, total: int) -> tuple[int, ...]:
        """Predict the checkpoints once a prompt of `total` tokens has been prefilled."""
        last = total - _CHECKPOINT_OFFSET
        made = {n for n in (cached, last - self.microbatch, last) if n >= max(cached, 1)}
        kept = [n for n in earlier if n < cached]
        if len(kept) + len(made) > self.most:
            spaced: list[int] = []
            for tokens in kept:
                if not spaced or tokens > spaced[-1] + _CHECKPOINT_SPACING:
                    spaced.append(tokens)
            kept = spaced
        return (*kept, *sorted(made))[-self.most :]


def after_turn(
    before: Contents | None,
    prompt: Prompt,
    cached: int,
    total: int,
    generated: int,
    rule: CheckpointRule | None,
) -> Contents:
    """Return what a slot holds after a turn that reused `cached` of its `total` prompt tokens."""
    shared = prompt.shared_size(before.prompt) if before else 0
    marks = [m for m in before.marks if m.size <= shared and m.size < prompt.size] if before else []
    marks.append(Mark(prompt.size, total, prompt.is_question))
    # The reply's last token is never fed back into the model.
    contents = Contents(prompt, total + max(0, generated - 1), tuple(marks[-_MOST_MARKS:]))
    if rule is None:
        return contents
    earlier, count = (before.checkpoints or (), before.most_checkpoints) if before else ((), 0)
    checkpoints = rule.after_turn(earlier, cached, total)
    count += sum(tokens >= cached for tokens in checkpoints) + prompt.is_question
    return replace(contents, checkpoints=checkpoints, most_checkpoints=min(count, rule.most))
