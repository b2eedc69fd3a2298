"""Finds out what a running llama-server has loaded, and how it treats its slots.

It reads the process itself, so that a wrapper script or a download hides nothing.
"""

import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from proxy.errors import DealerError
from proxy.kv.calls import Props
from proxy.kv.contents import CheckpointRule
from proxy.llama import flags, settings
from proxy.llama.files import Stamp, file_stamp
from proxy.llama.flags import CommandLine
from proxy.llama.gguf import Header, read_header
from proxy.process import procfs
from proxy.process.guardian import MARK_VARIABLE

_LIBRARY = re.compile(r"/.*/lib(llama|ggml|mtmd)[^/]*$")
_UNLIKE_PLAIN_ATTENTION = re.compile(r"\.(ssm|wkv|kda|shortconv)\.|sliding_window|compress")
_DEFAULT_CHECKPOINTS = 32


class Identity(NamedTuple):
    """Hashes of all that decides what a saved state means. llama-server checks none of it."""

    build: str
    weights: str
    options: str

    def difference(self, saved: "Identity") -> str:
        """Return why this server cannot use a snapshot with the `saved` identity."""
        if saved.build != self.build:
            return "saved by another build"
        if saved.weights != self.weights:
            return "saved with other weights"
        if saved.options != self.options:
            return "saved with other flags"
        return "saved by a backend that predicts differently"


@dataclass(frozen=True)
class Server:
    """One running llama-server, as far as the KV store cares."""

    identity: Identity
    setup: str  # a hash of its whole command and environment, less what changes with each launch
    adapters: str
    weights_bytes: int
    slot_count: int
    context: int
    is_unified: bool  # its slots share one KV cache
    parks_idle_slots: bool  # each new request copies every idle slot to the RAM cache
    ram_cache_bytes: float
    sleep_seconds: int | None
    window: int  # 0 without sliding-window layers
    checkpoint_rule: CheckpointRule | None  # None for plain attention, which needs no checkpoints
    files: Mapping[Path, Stamp | None]  # its weights and adapters, as it loaded them

    def has_other_files(self) -> bool:
        """Return whether one of its files has changed since it loaded them. Blocks."""
        return any(file_stamp(file) != stamp for file, stamp in self.files.items())

    @property
    def clears_idle_slots(self) -> bool:
        """Whether each new request also empties every idle slot, as with the default flags."""
        return self.is_unified and self.parks_idle_slots


def examine(slot_folder: Path, launched_ns: int, props: Props, adapters: str) -> Server:
    """Describe the process that was given `slot_folder`. Blocks.

    Raises OSError or DealerError with the reason why its slots must not be saved.
    """
    pid = _find_process(slot_folder)
    env, argv = procfs.environment(pid), procfs.argv(pid)
    if not argv:
        raise DealerError("its process has gone")
    line = CommandLine(argv, env, flags.read_ini(env))
    weights = CommandLine(["llama-server", "--model", props.model_path], {}).weight_files()
    weights = [_as_seen_by(pid, file) for file in weights]
    header = _header(weights[0])
    is_plain = header is not None and not any(map(_UNLIKE_PLAIN_ATTENTION.search, header.metadata))
    window = (header and header.number("attention.sliding_window")) or 0
    if window and line.has(flags.FULL_WINDOW):
        # Build f5e6915 saves only the last window, and then rewinds past it with wrong results.
        raise DealerError("with --swa-full, llama-server restores slots wrongly; remove that flag")

    code_stamps, weight_stamps = _stamps(_code_files(pid)), _stamps(weights)
    named = {file: file_stamp(file) for file in _named_files(pid, line)}
    named_stamps = list(filter(None, named.values()))
    now = time.time_ns()  # later file times are ignored, since a file server's clock may be ahead
    stamps = (*code_stamps, *weight_stamps, *named_stamps)
    is_downloaded = line.has(flags.HF_REPO, flags.MODEL_URL)
    if not is_downloaded and any(launched_ns < stamp.changed_ns <= now for stamp in stamps):
        raise DealerError("one of its files changed while it loaded")

    ram_cache_bytes = settings.ram_cache_bytes(line)
    most_checkpoints = line.number(flags.CHECKPOINTS) or _DEFAULT_CHECKPOINTS
    rule = CheckpointRule(settings.microbatch(line), most_checkpoints)
    sleep_seconds = line.number(flags.SLEEP_IDLE) or -1
    return Server(
        identity=Identity(
            build=_digest(code_stamps, props.build_info),
            weights=_digest(weight_stamps),
            options=_digest([tuple(o) for o in line.cache_settings()], named_stamps, adapters),
        ),
        setup=_setup(argv, env, line.ini),
        adapters=adapters,
        weights_bytes=sum(stamp.size for stamp in weight_stamps),
        slot_count=props.total_slots,
        context=props.default_generation_settings.n_ctx,
        is_unified=settings.slots(line).unified,
        parks_idle_slots=ram_cache_bytes > 0 and line.get(flags.CACHE_IDLE_SLOTS) != "off",
        ram_cache_bytes=ram_cache_bytes,
        sleep_seconds=sleep_seconds if sleep_seconds > 0 else None,
        window=window,
        checkpoint_rule=None if is_plain else rule,
        files=dict(zip(weights, weight_stamps, strict=True)) | named,
    )


def _setup(argv: Sequence[str], env: Mapping[str, str], ini: flags.Ini) -> str:
    line = CommandLine(argv, env)
    line.remove(*flags.OWNED)
    per_launch = (MARK_VARIABLE, flags.API_KEY.variable)
    return _digest(
        line.argv, sorted(item for item in env.items() if item[0] not in per_launch), ini
    )


def _digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())


def _find_process(slot_folder: Path) -> int:
    """Return the innermost process whose command names this folder. Any other is a wrapper."""
    needle = os.fsencode(slot_folder.name)
    matches = (pid for pid in procfs.pids() if needle in procfs.read(pid, "cmdline"))
    parents = {pid: stat.parent for pid in matches if (stat := procfs.stat(pid))}
    innermost = parents.keys() - parents.values()
    if len(innermost) != 1:
        raise DealerError("its process cannot be found in /proc")
    return innermost.pop()


def _header(weights: Path) -> Header | None:
    """Return the model's header. If it is unreadable, the model is taken to need checkpoints."""
    try:
        return read_header(weights)
    except DealerError:
        return None


def _code_files(pid: int) -> list[Path]:
    rows = os.fsdecode(procfs.read(pid, "maps")).splitlines()
    libraries = sorted({match[0] for row in rows if (match := _LIBRARY.search(row))})
    program = (procfs.PROC / str(pid) / "exe").readlink()
    return [_as_seen_by(pid, file) for file in (program, *map(Path, libraries))]


def _named_files(pid: int, line: CommandLine) -> list[Path]:
    """Return every value that may name a file. Adapters come as `a,b` and as `a:scale`."""
    values = [value for option in line.cache_settings() for value in option.values]
    names = {name for value in values for name in (value, *re.split("[,:]", value))}
    return [file for name in sorted(names) if (file := _as_seen_by(pid, Path(name))).is_file()]


def _stamps(files: Sequence[Path]) -> list[Stamp]:
    """Stamp files that the process has loaded. /proc adds "(deleted)" to a replaced one's name."""
    stamps = list(filter(None, map(file_stamp, files)))
    if len(stamps) < len(files):
        raise DealerError("its binary or its weights have been replaced since it started")
    return stamps


def _as_seen_by(pid: int, file: Path) -> Path:
    process = procfs.PROC / str(pid)
    if file.is_absolute():
        return process / "root" / file.relative_to("/")
    return process / "cwd" / file
