"""Lock files that keep a user's other proxies and sweeps off the cards that this one uses."""

import fcntl
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from proxy.errors import BackendError
from proxy.scheduler.specs import ALL_CARDS


class CardsInUseError(BackendError):
    """Another program has locked one of the cards."""


class CardLocks:
    """One lock for each card, shared by this program's backends, whose overlaps it decides itself.

    A backend inherits its locks' files, so they stay locked for as long as it lives, even if the
    proxy is killed.
    """

    def __init__(self, state_folder: Path) -> None:
        self._folder = state_folder / "cards"
        self._files: dict[str, int] = {}
        self._users: Counter[str] = Counter()

    def acquire(self, cards: Sequence[str]) -> list[int]:
        """Lock all the cards or none, and return the files for the backend to inherit."""
        taken: list[str] = []
        try:
            for card in _with_wildcard(cards):
                if card not in self._files:
                    self._files[card] = self._lock(card, is_shared=card not in cards)
                self._users[card] += 1
                taken.append(card)
        except BaseException:
            self._give_back(taken)
            raise
        return [self._files[card] for card in taken]

    def release(self, cards: Sequence[str]) -> None:
        self._give_back(_with_wildcard(cards))

    def _lock(self, card: str, is_shared: bool) -> int:
        path = self._folder / quote(card, safe="")
        self._folder.mkdir(parents=True, exist_ok=True)
        file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            os.pwrite(file, b"%-10d" % os.getpid(), 0)
        except BlockingIOError:
            owner = os.read(file, 10).decode(errors="replace").strip()
            os.close(file)
            what = "a card" if card == ALL_CARDS else card
            message = f"{what} is in use by another llama-dealer or sweep (process {owner})"
            raise CardsInUseError(message) from None
        except OSError:
            pass  # a full disk costs only the owner's id in that message
        return file

    def _give_back(self, cards: Sequence[str]) -> None:
        for card in cards:
            self._users[card] -= 1
            if not self._users[card]:
                file = self._files.pop(card)
                fcntl.flock(file, fcntl.LOCK_UN)  # also for a daemon that inherited the file
                os.close(file)


def _with_wildcard(cards: Sequence[str]) -> list[str]:
    """Add ALL_CARDS, whose lock everyone shares but a backend that may be on any card."""
    return sorted({*cards, ALL_CARDS}) if cards else []
