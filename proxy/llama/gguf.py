"""Reads what a GGUF file says about itself, without touching its weights.

The `gguf` package is not used for this, because it needs numpy and decodes the whole vocabulary.
"""

import math
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from stat import S_ISREG
from typing import Any, BinaryIO, NamedTuple

from proxy.errors import DealerError

# GGUF's value types, by their ids, as `struct` formats.
_FORMATS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT = 1024  # arrays with a value for each layer are wanted, vocabularies are not
_CHUNK = 1 << 20
# Several times what real files hold. A damaged count would otherwise be followed for minutes.
_MOST_STRINGS = 1 << 22
_MOST_ENTRIES = 1 << 17


class UnreadableError(DealerError):
    """The system did not let the file be read, which says nothing about its contents."""


@dataclass(frozen=True)
class Header:
    """A file's keys, without lists of strings, long lists and long texts."""

    metadata: Mapping[str, Any]
    tensor_count: int

    def value(self, key: str) -> Any:
        """Return a key of the file's own architecture, such as `attention.head_count`."""
        return self.metadata.get(f"{self.architecture}.{key}")

    def number(self, key: str) -> int | None:
        """Return such a key if it is a positive integer."""
        value = self.value(key)
        return value if isinstance(value, int) and value > 0 else None

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def context_length(self) -> int | None:
        return self.number("context_length")

    @property
    def block_count(self) -> int | None:
        return self.number("block_count")

    @property
    def has_vision(self) -> bool:
        return bool(self.metadata.get("clip.has_vision_encoder"))

    @property
    def has_audio(self) -> bool:
        return bool(self.metadata.get("clip.has_audio_encoder"))

    @property
    def generates_audio(self) -> bool:
        return bool(self.metadata.get("clip.has_gen_audio_encoder"))


@dataclass(frozen=True)
class Layout:
    """All of a file's keys, and the size of each of its tensors."""

    header: Header
    tensor_bytes: Mapping[str, int]
    header_bytes: int  # how much of the file had to be read for this


class _Tensor(NamedTuple):
    """An entry of the tensor table. Entries sort by their place in the file."""

    offset: int
    name: str
    kind: int
    elements: int


def read_header(path: Path) -> Header:
    """Read the keys that precede the vocabulary. Blocks, and raises DealerError.

    This is quick, but it does not notice that the weights are cut short.
    """
    with _open(path) as reader:
        return reader.header(stop_at_vocabulary=True)


def read_layout(path: Path) -> Layout:
    """Read every key and the tensor table. Blocks. A partial download raises DealerError."""
    with _open(path) as reader:
        header = reader.header(stop_at_vocabulary=False)
        tensors = sorted(reader.tensor() for _ in range(reader.tensor_count))
        alignment = header.metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0:
            raise ValueError("its alignment is damaged")
        data_start = math.ceil(reader.position / alignment) * alignment
        sizes = _tensor_sizes(tensors, reader.size - data_start, alignment)
        return Layout(header, sizes, reader.position)


def _tensor_sizes(tensors: list[_Tensor], data_bytes: int, alignment: int) -> dict[str, int]:
    """Take sizes from the offsets, which needs no table of quantisation types.

    The last tensor gets the rest of the file. Raises EOFError if that is too little, judged by the
    other tensors of its type.
    """
    if not tensors:
        return {}
    sizes = {this.name: following.offset - this.offset for this, following in pairwise(tensors)}
    *others, last = tensors
    sizes[last.name] = data_bytes - last.offset
    alike = (other for other in others if other.kind == last.kind and other.elements)
    least = max(
        ((sizes[other.name] - alignment) * last.elements // other.elements for other in alike),
        default=1,
    )
    if sizes[last.name] < least:
        raise EOFError
    return sizes


@contextmanager
def _open(path: Path) -> Iterator["_Reader"]:
    """Give a reader for the file, and turn whatever goes wrong into a DealerError."""
    try:
        status = path.stat()
        if not S_ISREG(status.st_mode):
            raise DealerError(f"{path} is not a file")
        with path.open("rb") as file:
            yield _Reader(file, status.st_size)
    except OSError as error:
        raise UnreadableError(f"cannot read {path}: {error.strerror}") from None
    except (EOFError, struct.error):
        raise DealerError(f"{path} is truncated; its download may not have finished") from None
    except ValueError as error:
        raise DealerError(f"{path} is not a usable GGUF file: {error}") from None


class _Reader:
    """Decodes a file in order. Raises EOFError if it ends early, ValueError if it is wrong."""

    def __init__(self, file: BinaryIO, size: int) -> None:
        self._file = file
        self._strings_skipped = 0
        self.size = size
        self.position = 0
        if self._take(4) != b"GGUF":
            raise ValueError("it does not begin with GGUF")
        version, self.tensor_count, self._key_count = self._unpack("IQQ")
        if version not in (2, 3):
            raise ValueError(f"its version is {version}, not 2 or 3")
        if max(self.tensor_count, self._key_count) > _MOST_ENTRIES:
            raise ValueError(f"it claims more than {_MOST_ENTRIES:,} keys or tensors")

    def header(self, stop_at_vocabulary: bool) -> Header:
        metadata: dict[str, Any] = {}
        header = Header(metadata, self.tensor_count)
        for _ in range(self._key_count):
            if not (key := self._string()):
                raise ValueError("its header is damaged")
            # Some writers put the vocabulary first, and then there is no stopping early.
            at_vocabulary = stop_at_vocabulary and key.startswith("tokenizer.")
            if at_vocabulary and header.context_length and header.block_count:
                break
            if (value := self._value()) is not None:
                metadata[key] = value
        return header

    def tensor(self) -> _Tensor:
        name = self._string()
        (dimensions,) = self._unpack("I")
        if not name or dimensions > 4:
            raise ValueError("its list of tensors is damaged")
        *shape, kind, offset = self._unpack(f"{dimensions}QIQ")
        return _Tensor(offset, name, kind, math.prod(shape))

    def _value(self) -> Any:
        """Return the next value, or None for one that is skipped."""
        (kind,) = self._unpack("I")
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._unpack(_format(kind))[0]
        kind, count = self._unpack("IQ")
        if kind == _STRING:
            self._skip_strings(count)
        elif count > _LONGEST_KEPT:
            self._skip(count * struct.calcsize(_format(kind)))
        else:
            return self._unpack(f"{count}{_format(kind)}")
        return None

    def _string(self) -> str | None:
        (length,) = self._unpack("Q")
        if length <= _LONGEST_KEPT:
            return self._take(length).decode(errors="replace")
        self._skip(length)
        return None

    def _skip_strings(self, count: int) -> None:
        """Step over a list of strings, a chunk at a time: a read for each string is slow."""
        self._strings_skipped += count
        if self._strings_skipped > _MOST_STRINGS:
            raise ValueError(f"it claims more than {_MOST_STRINGS:,} strings")
        length_at = struct.Struct("<Q").unpack_from
        while count:
            chunk = self._file.read(min(_CHUNK, count * 32))
            at, last_start = 0, len(chunk) - 8
            if last_start < 0:
                raise EOFError
            while count and at <= last_start:
                at += 8 + length_at(chunk, at)[0]
                count -= 1
            self._skip(at)

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def _take(self, length: int) -> bytes:
        self._advance(length)
        return self._file.read(length)

    def _skip(self, length: int) -> None:
        self._advance(length)
        self._file.seek(self.position)

    def _advance(self, length: int) -> None:
        self.position += length
        if self.position > self.size:
            raise EOFError


def _format(kind: int) -> str:
    if kind not in _FORMATS:
        raise ValueError(f"its header has a value of the unknown type {kind}")
    return _FORMATS[kind]
