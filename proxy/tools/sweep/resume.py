"""A sweep's folder, and the file in it from which an interrupted sweep goes on."""

import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import orjson
from pydantic import TypeAdapter

from proxy.errors import DealerError
from proxy.tools.sweep.cards import try_lock
from proxy.tools.sweep.results import Launch

FORMAT = 1
NAME = "journal.jsonl"
_FINISHED = b'{"finished":true}'
_LAUNCH = TypeAdapter(Launch)


@dataclass(frozen=True)
class _Header:
    format: int
    sweep: str  # a digest of the variants' keys and the workload


def default_folder(model: str, sweep: str) -> Path:
    """The same sweep finds its folder again, unless it was finished there."""
    stem = f"sweep-{re.sub(r'[^A-Za-z0-9._-]', '-', model)[:100]}-{sweep[:6]}"
    folders = (Path(f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
    return next(folder for folder in folders if not _is_finished(folder / NAME))


def _is_finished(path: Path) -> bool:
    return path.is_file() and path.read_bytes().rstrip().endswith(_FINISHED)


class Journal:
    """One JSON line for the sweep, one for each launch, and one at the end. Raises OSError."""

    def __init__(self, folder: Path, sweep: str, fresh: bool) -> None:
        self.folder = folder
        self.launches: list[Launch] = []
        self._path = folder / NAME
        if not self._path.exists() and any(folder.glob("results.*")) and not fresh:
            raise DealerError(f"{folder} holds results that are not a sweep's; name another --out")
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+b", buffering=0)
        try:
            if not try_lock(self._file.fileno()):
                raise DealerError(f"another sweep is at work in {folder}")
            # What follows the last line break was cut off by a crash.
            whole = b"" if fresh else b"".join(self._path.read_bytes().rpartition(b"\n")[:2])
            if whole:
                self._read(whole.splitlines(), sweep)
        except DealerError:
            self._file.close()
            raise
        self._file.truncate(len(whole))
        if not whole:
            for log in folder.glob("logs/variant-*.log"):
                log.unlink()
            self._append(orjson.dumps(_Header(FORMAT, sweep)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def log(self, name: object) -> Path:
        return self.folder / "logs" / f"variant-{name}.log"

    def add(self, launch: Launch) -> None:
        self._append(_LAUNCH.dump_json(launch))

    def finish(self) -> None:
        self._append(_FINISHED)

    def _append(self, line: bytes) -> None:
        self._file.write(line + b"\n")
        os.fsync(self._file.fileno())  # bad settings can take the whole machine down

    def _read(self, lines: list[bytes], sweep: str) -> None:
        def refusal(what: str) -> DealerError:
            return DealerError(f"{self._path} {what}; name another --out, or replace it: --fresh")

        try:
            header = orjson.loads(lines[0])
            if header["format"] != FORMAT:
                raise refusal(f"has format {header['format']}, and this version reads {FORMAT}")
            if header["sweep"] != sweep:
                raise refusal("was made with another model, binary, prompt or set of variants")
            if lines[-1] == _FINISHED:
                raise refusal("belongs to a finished sweep")
            launches = [_LAUNCH.validate_json(line) for line in lines[1:]]
        except (ValueError, LookupError, TypeError):
            raise refusal("is damaged") from None
        # Any other failure may have been mended since, so it gets another try.
        self.launches = [x for x in launches if not x.failure or x.out_of_memory]
