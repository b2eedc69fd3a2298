"""Decides whether a save or a restore is worth its time and its wear on the disk."""

import math
import time
from dataclasses import dataclass

from proxy.kv.calls import SAVE_TIMEOUT
from proxy.kv.contents import Contents
from proxy.kv.store import Manifest
from proxy.records import Usage

LEAST_TOKENS = 32  # fewer are never worth a save or a restore
_WRITE_ALLOWANCE = 5  # times a conversation's size: the most that its optional saves may write
_NEGLIGIBLE_SECONDS = 0.25  # a save or a restore that is this quick always pays
_RATE_SAMPLE_TOKENS = 256  # a shorter prefill is mostly overhead
_SPEED_SAMPLE_SECONDS = 0.5  # a shorter save is mostly overhead
_ASSUMED_BYTES_PER_SECOND = 1e9
_DISK_RETRY_SECONDS = 3600  # after that, a disk that was slow or full gets another try
_KEPT_CHECKPOINTS = 4


@dataclass(frozen=True)
class Sizes:
    """The bytes that a conversation is expected to take."""

    whole: int  # in the server's RAM cache, and in the file that it saves
    trimmed: int  # as a sealed snapshot


class Costs:
    """What prefills and saves have cost one model on one group."""

    def __init__(self) -> None:
        self.prefill_rate = 0.0
        self._largest: Manifest | None = None
        self._bytes_per_second = _ASSUMED_BYTES_PER_SECOND
        self._failed_bytes = math.inf
        self._forget_at = math.inf

    def learn_size(self, manifest: Manifest) -> None:
        """Keep the longest sealed snapshot to estimate from: its fixed parts matter least."""
        known = self._largest
        is_other = known is None or known.identity != manifest.identity
        if is_other or (known and manifest.contents.tokens > known.contents.tokens):
            self._largest = manifest
        self.prefill_rate = self.prefill_rate or manifest.prefill_rate

    def learn_prefill(self, usage: Usage) -> None:
        if usage.prefilled_tokens >= _RATE_SAMPLE_TOKENS and (rate := usage.prefill_rate):
            self.prefill_rate = (rate + (self.prefill_rate or rate)) / 2

    def learn_save(self, size: int, seconds: float) -> None:
        if seconds >= _SPEED_SAMPLE_SECONDS:
            self._bytes_per_second = size / seconds
            self._forget_at = time.monotonic() + _DISK_RETRY_SECONDS

    def learn_failure(self, size: int) -> None:
        """Rule out saves of about this size or more for a while, since one has failed."""
        self._failed_bytes = min(self._failed_bytes, 0.75 * size)
        self._forget_at = time.monotonic() + _DISK_RETRY_SECONDS

    def sizes(self, contents: Contents, window: int) -> Sizes:
        """Estimate a conversation's sizes from the longest snapshot's.

        A state has a part that grows with its tokens, and a fixed part (the window, or the
        recurrent state). Each checkpoint is a copy of the fixed part.
        """
        if (known := self._largest) is None:
            return Sizes(0, 0)
        tokens, fixed = known.contents.tokens, float(known.checkpoint_bytes)
        growing = max(0, known.state_bytes - fixed) * contents.tokens / tokens
        if window:
            fixed *= max(1, min(window, contents.tokens) / tokens)
        count = contents.most_checkpoints
        state = growing + fixed
        return Sizes(int(state + fixed * count), int(state + fixed * min(count, _KEPT_CHECKPOINTS)))

    def prefill_seconds(self, tokens: float) -> float:
        return tokens / self.prefill_rate if self.prefill_rate else math.inf

    def objection_to_save(self, size: int, unsaved_tokens: float) -> str | None:
        """Return why a save of `size` bytes would not finish or not pay, or None if it would."""
        seconds = self._transfer_seconds(size)
        if size >= self._failed_bytes:
            return "a save of that size has failed within the last hour"
        if seconds > SAVE_TIMEOUT:
            return "the disk is too slow to finish the save in time"
        # Twice the time, since the restore takes as long as the save.
        if seconds > _NEGLIGIBLE_SECONDS and 2 * seconds > self.prefill_seconds(unsaved_tokens):
            return "saving and restoring it would take longer than its prefill"
        return None

    def restore_pays(self, size: int, gained_tokens: float) -> bool:
        seconds = self._transfer_seconds(size)
        is_quick = seconds <= max(_NEGLIGIBLE_SECONDS, self.prefill_seconds(gained_tokens))
        return gained_tokens >= LEAST_TOKENS and is_quick

    def _transfer_seconds(self, size: int) -> float:
        if time.monotonic() > self._forget_at:
            self._bytes_per_second = _ASSUMED_BYTES_PER_SECOND
            self._failed_bytes = self._forget_at = math.inf
        return size / self._bytes_per_second


def is_within_allowance(written: int, sizes: Sizes) -> bool:
    """Return whether a conversation that has had `written` bytes saved may be saved once more.

    Its first turns are each saved. Later it must grow by about a quarter between saves, so all its
    saves together stay within a fixed multiple of its size.
    """
    return written == 0 or written + sizes.whole <= _WRITE_ALLOWANCE * sizes.trimmed
