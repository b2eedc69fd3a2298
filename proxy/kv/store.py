"""The snapshots on disk, and an index of them in memory.

    v2/snapshots/NAME.state   the file that llama-server saved, less its useless checkpoints
    v2/snapshots/NAME.json    its manifest, written last; neither changes afterwards
    v2/slots/NAME/            one backend's --slot-save-path, which holds only links to states

Nothing is synced to disk, since what a power cut damages fails its checksum. Another proxy may use
the same folder: each finds the other's snapshots at its next `refresh`.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from proxy.concurrency import BackgroundTasks, in_thread
from proxy.config.schema import GIB, KvSettings
from proxy.kv import slot_file
from proxy.kv.calls import Prediction
from proxy.kv.contents import Contents
from proxy.kv.former_folder import record_folder
from proxy.kv.prompt import Prompt
from proxy.kv.server import Identity
from proxy.process import procfs

log = logging.getLogger("dealer")

_FORMAT, _FORMER_FORMAT = "v2", "v1"
_ABANDONED_SECONDS = 900  # a state that has no manifest by then was left by a crash
_ABANDONED_SLOT_FOLDER_SECONDS = 86400


class Manifest(BaseModel, frozen=True):
    """What is known about a snapshot."""

    model: str
    identity: Identity
    reference: str  # the name of the reference that its server had passed; a reference names itself
    contents: Contents
    size: int
    created: float = Field(default_factory=time.time)
    checksum: str = ""
    checkpoint_bytes: int = 0  # of one checkpoint
    state_bytes: int = 0  # without any checkpoint
    dropped_bytes: int = 0  # what the server wrote and trimming removed
    moved_bytes: int = 0  # what trimming wrote again
    written_bytes: int = 0  # by the server, for this conversation, earlier snapshots included
    prefill_rate: float = 0
    prediction: Prediction = ()  # only of a reference


@dataclass(eq=False)
class Snapshot:
    """A saved slot. It is in the index at once, and can be read when `sealing` has ended."""

    path: Path
    manifest: Manifest
    used: float = field(default_factory=time.time)
    sealing: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def is_reference(self) -> bool:
        return self.manifest.reference == self.name

    def reusable(self, prompt: Prompt) -> int:
        return self.manifest.contents.reusable(prompt)

    async def sealed(self) -> None:
        if self.sealing:
            await asyncio.wait([self.sealing])


class Store:
    """The snapshots of all models. Only the event loop changes the index; threads do the I/O.

    `needed` gives the snapshots that must stay whatever the budget says.
    """

    def __init__(
        self, settings: KvSettings, folder: Path, needed: Callable[[], Iterable[Snapshot]]
    ) -> None:
        self.settings = settings
        self.weights_bytes: dict[str, int] = {}  # of the models that have been loaded
        self._folder = folder
        self._recorded_folder: Path | None = None
        self._needed = needed
        self._snapshots: dict[str, Snapshot] = {}
        self._losses: deque[tuple[str, Prompt, str]] = deque(maxlen=64)
        self._promised_bytes = 0
        self.tasks = BackgroundTasks()

    def __contains__(self, snapshot: Snapshot | None) -> bool:
        return snapshot is not None and snapshot.name in self._snapshots

    @property
    def size(self) -> int:
        return _total(self._snapshots.values())

    def of_model(self, model: str) -> list[Snapshot]:
        """Return the model's snapshots, the last used first."""
        found = [s for s in self._snapshots.values() if s.manifest.model == model]
        return sorted(found, key=lambda snapshot: -snapshot.used)

    def move_to(self, folder: Path) -> None:
        """Use another folder from now on, and empty the present one."""
        if folder != self._folder:
            self.discard(list(self._snapshots.values()))
            self._empty(self._folder)
            self._folder = folder

    async def empty_former_folder(self, record: Path) -> None:
        """Write the present folder to `record`, and empty the one that it named before.

        It acts once for each folder, since a second proxy may write its own to the same record.
        """
        if (folder := self._folder) != self._recorded_folder:
            former = await in_thread(record_folder, record, folder)
            self._recorded_folder = folder
            if former:
                self._empty(former)

    def create_slot_folder(self) -> Path:
        """Return a new folder for a backend's --slot-save-path. Blocks."""
        folder = self._folder / _FORMAT / "slots" / uuid.uuid4().hex
        self._create_root()
        folder.mkdir(0o700, parents=True)
        return folder

    def create_state_file(self) -> Path:
        """Return an empty file that only this user can read, for a backend to save to. Blocks."""
        self._create_root()
        self._snapshot_folder.mkdir(0o700, exist_ok=True)
        path = self._snapshot_folder / f"{uuid.uuid4().hex}.state"
        path.touch(0o600)
        return path

    async def refusal(
        self, kept_bytes: int, written_bytes: int, replaced: Iterable[Snapshot] = ()
    ) -> str | None:
        """Make room on the disk for a save, or return why there is none.

        `replaced` are the earlier turns that the save will make obsolete.
        """
        spare = self._droppable()
        if kept_bytes > self.settings.budget:
            return "it is larger than kv_cache.budget"
        if kept_bytes > self.settings.budget - self.size + _total({*spare, *replaced}):
            return "kv_cache.budget has no room for it beside what waiting requests need"
        lacking = written_bytes + self._promised_bytes - await in_thread(self._free_bytes)
        if lacking > _total(spare):
            return "the disk has no room for it"
        if lacking > 0:
            await asyncio.wait([self._drop(spare, lacking, "to keep the disk from filling")])
        return None

    @contextlib.contextmanager
    def promise(self, size: int) -> Iterator[None]:
        """Count a save in progress against the free space that other saves see."""
        self._promised_bytes += size
        try:
            yield
        finally:
            self._promised_bytes -= size

    def add(self, path: Path, manifest: Manifest) -> Snapshot:
        """Take in a state that a backend has saved, and trim and checksum it in the background."""
        snapshot = self._snapshots[path.stem] = Snapshot(path, manifest)
        snapshot.sealing = self.tasks.start(self._seal(snapshot))
        return snapshot

    def discard(self, snapshots: Collection[Snapshot], why: str = "") -> asyncio.Task[None]:
        """Delete snapshots. `why` will explain the miss if their conversations come back."""
        for snapshot in snapshots:
            self._snapshots.pop(snapshot.name, None)
            if why:
                self.note_loss(snapshot.manifest.model, snapshot.manifest.contents.prompt, why)
        return self._in_background(_delete, [snapshot.path for snapshot in snapshots])

    def delete_file(self, state: Path) -> None:
        """Delete a file from `create_state_file` that is not going to be added."""
        self._in_background(_delete, [state])

    def delete_folder(self, folder: Path) -> None:
        self._in_background(shutil.rmtree, folder, True)

    def note_use(self, snapshot: Snapshot) -> None:
        snapshot.used = time.time()
        self._in_background(os.utime, snapshot.path.with_suffix(".json"))
        self._relieve_page_cache(snapshot)

    def note_loss(self, model: str, prompt: Prompt, why: str) -> None:
        self._losses.appendleft((model, prompt, why))

    def loss(self, model: str, prompt: Prompt) -> str | None:
        """Return why the store lacks the turn before this prompt, if it knows."""
        found = (why for m, lost, why in self._losses if m == model and prompt.follows(lost))
        return next(found, None)

    async def refresh(self) -> None:
        """Bring the index in line with the folder, and apply the expiry and the budget."""
        folder, known = self._folder, dict(self._snapshots)
        sealed = [s for s in known.values() if not s.sealing or s.sealing.done()]
        used, new = await in_thread(_scan, folder, known.keys())
        if folder != self._folder:
            return
        for snapshot in sealed:
            if snapshot.name in used:
                snapshot.used = max(snapshot.used, used[snapshot.name])
            else:
                self._snapshots.pop(snapshot.name, None)
        self._snapshots = {snapshot.name: snapshot for snapshot in new} | self._snapshots
        oldest = time.time() - self.settings.expiry
        if expired := [snapshot for snapshot in self._droppable() if snapshot.used < oldest]:
            self.discard(expired, "its snapshot had expired")
        self._keep_budget()

    @property
    def _snapshot_folder(self) -> Path:
        return self._folder / _FORMAT / "snapshots"

    def _empty(self, folder: Path) -> None:
        self.delete_folder(folder / _FORMAT / "snapshots")

    def _create_root(self) -> None:
        root = self._folder / _FORMAT
        root.mkdir(0o700, parents=True, exist_ok=True)
        root.chmod(0o700)

    def _free_bytes(self) -> int:
        """Return the free space, less a reserve for everything else on the disk. Blocks."""
        self._create_root()
        disk = shutil.disk_usage(self._folder)
        return disk.free - min(GIB, disk.total // 20)

    def _droppable(self) -> list[Snapshot]:
        """Return the snapshots that nothing needs, the longest unused first."""
        needed = set(self._needed())
        referred = {s.manifest.reference for s in self._snapshots.values() if not s.is_reference}
        spare = [s for s in self._snapshots.values() if s not in needed and s.name not in referred]
        return sorted(spare, key=lambda snapshot: snapshot.used)

    def _keep_budget(self) -> None:
        """Drop what exceeds the budget. A snapshot counts only once it has been trimmed."""
        sealed = {snapshot for snapshot in self._snapshots.values() if snapshot.manifest.checksum}
        if (excess := _total(sealed) - self.settings.budget) > 0:
            spare = [snapshot for snapshot in self._droppable() if snapshot in sealed]
            self._drop(spare, excess, "to stay within kv_cache.budget")

    def _drop(self, spare: list[Snapshot], amount: int, why: str) -> asyncio.Task[None]:
        dropped: list[Snapshot] = []
        for snapshot in spare:
            if amount > 0:
                log.info("%s: deleting a KV snapshot %s", snapshot.manifest.model, why)
                dropped.append(snapshot)
                amount -= snapshot.manifest.size
        return self.discard(dropped, f"its snapshot was deleted {why}")

    async def _seal(self, snapshot: Snapshot) -> None:
        try:
            snapshot.manifest = await in_thread(_seal, snapshot.path, snapshot.manifest)
        except OSError as error:
            if snapshot in self:
                log.warning("%s: cannot store a KV snapshot: %s", snapshot.manifest.model, error)
            self._snapshots.pop(snapshot.name, None)
        if snapshot not in self:  # it failed, or was discarded meanwhile
            self.discard([snapshot])
            return
        needed = set(self._needed())
        others = self.of_model(snapshot.manifest.model)
        self.discard([s for s in others if s not in needed and _supersedes(snapshot, s)])
        self._keep_budget()
        if snapshot in self and snapshot not in needed:
            self._relieve_page_cache(snapshot)

    def _relieve_page_cache(self, snapshot: Snapshot) -> None:
        """Drop a snapshot from the page cache, unless that has room for all weights as well."""
        wanted = self.size + sum(self.weights_bytes.values())

        def drop() -> None:
            if wanted > procfs.system_memory()["MemAvailable"]:
                slot_file.drop_from_page_cache(snapshot.path)

        # Nothing waits for this, not even a shutdown: it may take as long as writing the file.
        in_thread(drop).add_done_callback(lambda done: done.cancelled() or done.exception())

    def _in_background(self, job: Callable[..., object], *arguments: object) -> asyncio.Task[None]:
        async def run() -> None:
            try:
                await in_thread(job, *arguments)
            except FileNotFoundError:
                pass  # the user or another proxy may delete snapshots at any time
            except OSError as error:
                log.warning("cannot change the KV cache's folder: %s", error)

        return self.tasks.start(run())


def _total(snapshots: Iterable[Snapshot]) -> int:
    return sum(snapshot.manifest.size for snapshot in snapshots)


def _supersedes(new: Snapshot, old: Snapshot) -> bool:
    """Return whether `old` is an earlier turn of the conversation in `new`."""
    prompt, earlier = new.manifest.contents.prompt, old.manifest.contents.prompt
    is_older = old is not new and old.manifest.created <= new.manifest.created
    is_comparable = old.manifest.reference == new.manifest.reference
    return is_older and is_comparable and earlier.is_earlier_turn_of(prompt)


def _seal(path: Path, manifest: Manifest) -> Manifest:
    """Trim a state, and write its manifest."""
    contents, trimmed = manifest.contents, slot_file.Trimmed()
    if contents.checkpoints is not None:
        # A reference is only ever continued, never rewound.
        choose = (lambda _: set()) if manifest.prediction else contents.useful_checkpoints
        trimmed = slot_file.trim(path, choose)
        kept = trimmed.checkpoints
        contents = replace(contents, checkpoints=kept, most_checkpoints=len(kept))
    size = manifest.size - trimmed.dropped_bytes
    sealed = manifest.model_copy(
        update={
            "contents": contents,
            "size": size,
            "checksum": slot_file.checksum(path),
            "checkpoint_bytes": trimmed.checkpoint_bytes,
            "state_bytes": size - trimmed.kept_bytes,
            "dropped_bytes": trimmed.dropped_bytes,
            "moved_bytes": trimmed.moved_bytes,
        }
    )
    unfinished = path.with_suffix(".part")
    unfinished.touch(0o600)
    unfinished.write_text(sealed.model_dump_json())
    unfinished.rename(path.with_suffix(".json"))
    return sealed


def _delete(states: list[Path]) -> None:
    for state in states:
        state.with_suffix(".json").unlink(missing_ok=True)
        state.unlink(missing_ok=True)


def _delete_former_format(root: Path) -> None:
    """Delete the snapshots of release 0.1.0. A `v1` with another layout is left alone."""
    parts = [root / name for name in ("snapshots", "work", "distrusted")]
    with contextlib.suppress(OSError):
        if all(part.is_dir() for part in parts):
            for part in parts:
                shutil.rmtree(part)
            root.rmdir()


def _scan(folder: Path, known: Collection[str]) -> tuple[dict[str, float], list[Snapshot]]:
    """Return when each `known` snapshot was last used, and the new ones. Deletes leftover files."""
    _delete_former_format(folder / _FORMER_FORMAT)
    for slot_folder in (folder / _FORMAT).glob("slots/*"):
        with contextlib.suppress(OSError):
            if time.time() - slot_folder.stat().st_mtime > _ABANDONED_SLOT_FOLDER_SECONDS:
                shutil.rmtree(slot_folder)
    used, new = {}, []
    for path in (folder / _FORMAT).glob("snapshots/*"):
        with contextlib.suppress(FileNotFoundError):
            modified, state = path.stat().st_mtime, path.with_suffix(".state")
            if path.suffix != ".json":
                is_abandoned = time.time() - modified > _ABANDONED_SECONDS
                if is_abandoned and not path.with_suffix(".json").exists():
                    path.unlink()
            elif path.stem in known and state.exists():
                used[path.stem] = modified
            elif state.exists() and (manifest := _read_manifest(path)):
                new.append(Snapshot(state, manifest, modified))
            else:
                _delete([state])
    return used, new


def _read_manifest(path: Path) -> Manifest | None:
    try:
        return Manifest.model_validate_json(path.read_bytes())
    except ValidationError:
        log.warning("deleting the KV snapshot %s, whose manifest is damaged", path.stem)
        return None
