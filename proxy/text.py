"""Wording that messages share: counts, durations, sizes and lists of names."""

from collections.abc import Iterable


def counted(count: int, noun: str, plural: str = "") -> str:
    """Return "1 reply" or "2 replies". `plural` is needed where adding an s is wrong."""
    return f"{count} {noun if count == 1 else plural or noun + 's'}"


def duration(seconds: float) -> str:
    """Return a time span in the one unit that reads best, as in "3.3 s", "12 min" or "1.5 h"."""
    if seconds < 10:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 7200:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 172800 else f"{seconds / 86400:.0f} days"


def size(amount: float) -> str:
    """Return a number of bytes in MiB or GiB."""
    return f"{amount / 2**30:.1f} GiB" if amount >= 2**30 else f"{amount / 2**20:.0f} MiB"


def some_of(names: Iterable[str], most: int = 5) -> str:
    """Return the names as a list that stays short enough to read."""
    every = list(names)
    if len(every) <= most + 1:
        return ", ".join(every)
    return f"{', '.join(every[:most])} and {len(every) - most} more"
