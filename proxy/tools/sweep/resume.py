"""A sweep's folder, and the file in it from which an interrupted sweep goes on."""

import fcntl
import itertools
import os
import re
from pathlib import Path
from typing import Self

import orjson
from pydantic import TypeAdapter

from proxy.errors import DealerError
from proxy.tools.sweep.ranking import Run

FILE_NAME = "journal.jsonl"
_FORMAT = 1
_FINISHED = b'{"finished":true}'
_RUN = TypeAdapter(Run)


def default_folder(model: str, sweep_id: str) -> Path:
    """Return the folder where this sweep was interrupted, or else a new one."""
    stem = f"sweep-{re.sub(r'[^A-Za-z0-9._-]', '-', model)[:100]}-{sweep_id[:6]}"
    folders = (Path(f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
    return next(folder for folder in folders if not _is_finished(folder / FILE_NAME))


def _is_finished(path: Path) -> bool:
    return path.is_file() and path.read_bytes().rstrip().endswith(_FINISHED)


class ResumeFile:
    """A JSON line with the format and the sweep's id, one for each run, and one at the end.

    It is locked while it is open. Its methods raise OSError.
    """

    def __init__(self, folder: Path, sweep_id: str, fresh: bool) -> None:
        self.folder = folder
        self.earlier_runs: list[Run] = []
        self._path = folder / FILE_NAME
        if not self._path.exists() and any(folder.glob("results.*")) and not fresh:
            raise DealerError(f"{folder} holds results that are not a sweep's; name another --out")
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        self._file = self._path.open("a+b", buffering=0)
        try:
            self._lock()
            # What follows the last line break was cut off by a crash.
            whole_lines = b"" if fresh else b"".join(self._path.read_bytes().rpartition(b"\n")[:2])
            if whole_lines:
                self._read(whole_lines.splitlines(), sweep_id)
        except DealerError:
            self._file.close()
            raise
        self._file.truncate(len(whole_lines))
        if not whole_lines:
            for log in folder.glob("logs/variant-*.log"):
                log.unlink()
            self._append(orjson.dumps({"format": _FORMAT, "sweep": sweep_id}))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def log_path(self, name: int | str) -> Path:
        return self.folder / "logs" / f"variant-{name}.log"

    def add(self, run: Run) -> None:
        self._append(_RUN.dump_json(run))

    def finish(self) -> None:
        self._append(_FINISHED)

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DealerError(f"another sweep is at work in {self.folder}") from None

    def _append(self, line: bytes) -> None:
        self._file.write(line + b"\n")
        os.fsync(self._file.fileno())  # a bad variant can take the whole machine down

    def _read(self, lines: list[bytes], sweep_id: str) -> None:
        def refusal(what: str) -> DealerError:
            return DealerError(f"{self._path} {what}; name another --out, or replace it: --fresh")

        try:
            header = orjson.loads(lines[0])
            if header["format"] != _FORMAT:
                raise refusal(f"has format {header['format']}, and this version reads {_FORMAT}")
            if header["sweep"] != sweep_id:
                raise refusal("was made with another model, binary, prompt or set of variants")
            if lines[-1] == _FINISHED:
                raise refusal("belongs to a finished sweep")
            runs = [_RUN.validate_json(line) for line in lines[1:]]
        except (ValueError, LookupError, TypeError):
            raise refusal("is damaged") from None
        # A failure other than out of memory may have been fixed since, so it gets another try.
        self.earlier_runs = [run for run in runs if not run.failure or run.out_of_memory]
