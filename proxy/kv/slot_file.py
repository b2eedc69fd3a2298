"""Reads and trims the files that llama-server saves slots to. Every function blocks.

A file has these parts, all little-endian:

    "qsgg", u32 version, the tokens, and the model's state, which does not give its length
    "SCKP", u32 1, u32 count, and for each checkpoint: i64 tokens, two i32 positions, three blobs
    "SDFT", u32 1, and two blobs with the draft's state

A blob is a u64 length and that many bytes. The last two parts are optional, and build 9222 writes
neither.
"""

import os
import struct
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from proxy.llama.client import retry_at_shortage

_VERSION = 4
_CHECKPOINTS = b"SCKP\1\0\0\0"
_DRAFT = b"SDFT\1\0\0\0"
_CHECKPOINT_HEADER_BYTES = 16
_MOST_CHECKPOINTS = 4096
_CHUNK_BYTES = 1 << 20  # searching a chunk holds the GIL, so it must take well under a millisecond


class _Checkpoint(NamedTuple):
    """One checkpoint's place in a file."""

    tokens: int
    start: int
    end: int


@dataclass(frozen=True)
class Trimmed:
    """What trimming found in a file, and what it left."""

    checkpoints: tuple[int, ...] = ()  # the tokens before each that was kept
    checkpoint_bytes: int = 0  # of the largest
    kept_bytes: int = 0  # of those kept
    dropped_bytes: int = 0
    moved_bytes: int = 0


def is_of_old_build(path: Path) -> bool:
    """Return whether a file has an older version than today's. Build 9222 writes version 2."""
    with path.open("rb") as file:
        return int.from_bytes(file.read(8)[4:], "little") < _VERSION


def trim(path: Path, choose: Callable[[list[int]], set[int]]) -> Trimmed:
    """Remove the checkpoints that `choose` does not pick. An unknown layout is left as it is."""
    with path.open("r+b", buffering=0) as file:
        descriptor, size = file.fileno(), path.stat().st_size
        candidates = (_read_checkpoints(descriptor, at, size) for at in _search(descriptor, size))
        if not (found := next(filter(None, candidates), None)):
            return Trimmed()
        chosen = choose([checkpoint.tokens for checkpoint in found])
        kept = [checkpoint for checkpoint in found if checkpoint.tokens in chosen]
        end, moved = found[0].start, 0
        os.pwrite(descriptor, struct.pack("<I", len(kept)), end - 4)
        for start, stop in [*((c.start, c.end) for c in kept), (found[-1].end, size)]:
            if start != end:
                _move_down(descriptor, start, stop, end)
                moved += stop - start
            end += stop - start
        file.truncate(end)
    return Trimmed(
        checkpoints=tuple(checkpoint.tokens for checkpoint in kept),
        checkpoint_bytes=max(checkpoint.end - checkpoint.start for checkpoint in found),
        kept_bytes=sum(checkpoint.end - checkpoint.start for checkpoint in kept),
        dropped_bytes=size - end,
        moved_bytes=moved,
    )


def checksum(path: Path, unwanted: threading.Event | None = None) -> str:
    """Return a hash of every byte, or "" if the file is unreadable or `unwanted` gets set."""
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(_CHUNK_BYTES))
    try:
        with retry_at_shortage(lambda: path.open("rb", buffering=0))() as file:
            while length := file.readinto(buffer):
                if unwanted and unwanted.is_set():
                    return ""
                digest.update(buffer[:length])
    except OSError:
        return ""
    return digest.hexdigest()


def drop_from_page_cache(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        os.fdatasync(file)  # the kernel keeps pages that it has yet to write
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _search(descriptor: int, size: int) -> Iterator[int]:
    """Yield each offset of the bytes that open the checkpoints. A state may hold them by chance."""
    for start in range(0, size, _CHUNK_BYTES):
        chunk = os.pread(descriptor, _CHUNK_BYTES + len(_CHECKPOINTS) - 1, start)
        at = -1
        while (at := chunk.find(_CHECKPOINTS, at + 1)) >= 0:
            yield start + at


def _read_checkpoints(descriptor: int, offset: int, size: int) -> list[_Checkpoint]:
    """Return the checkpoints at `offset`, or none unless their lengths lead to the file's end."""

    def number(at: int, width: int) -> int:
        return int.from_bytes(os.pread(descriptor, width, min(at, size)), "little")

    def after_blobs(at: int, count: int) -> int:
        for _ in range(count):
            at += 8 + number(at, 8)
        return at

    count, end = number(offset + len(_CHECKPOINTS), 4), offset + len(_CHECKPOINTS) + 4
    if count > _MOST_CHECKPOINTS:
        return []
    found = []
    for _ in range(count):
        start, end = end, after_blobs(end + _CHECKPOINT_HEADER_BYTES, 3)
        found.append(_Checkpoint(number(start, 8), start, end))
    if end < size and os.pread(descriptor, len(_DRAFT), end) == _DRAFT:
        end = after_blobs(end + len(_DRAFT), 2)
    return found if end == size else []


def _move_down(descriptor: int, start: int, stop: int, target: int) -> None:
    for at in range(start, stop, _CHUNK_BYTES):
        chunk = os.pread(descriptor, min(_CHUNK_BYTES, stop - at), at)
        if os.pwrite(descriptor, chunk, target + at - start) != len(chunk):
            raise OSError("a write was cut short; the disk may be full")
