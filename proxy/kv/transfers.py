"""Moves states between one backend's slots and the store, and guards against wrong ones.

llama-server accepts a file from other weights, and one with damaged contents, without complaint.
So a snapshot is used only by a server of the same identity, only if its checksum holds, and only
after a server of that setup has passed the prediction check on the snapshot's reference.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator
from pathlib import Path

from proxy import text
from proxy.concurrency import in_thread
from proxy.errors import BackendError, BackendStatusError, DealerError
from proxy.kv import slot_file
from proxy.kv.calls import CallTimeoutError, Saved, SlotCalls, deviation, read_timeout
from proxy.kv.contents import Contents
from proxy.kv.costs import LEAST_TOKENS, Costs, Sizes, is_within_allowance
from proxy.kv.model_cache import ModelCache
from proxy.kv.occupancy import Held
from proxy.kv.prompt import Prompt
from proxy.kv.server import Server
from proxy.kv.store import Manifest, Snapshot
from proxy.llama.files import file_stamp

log = logging.getLogger("dealer")

_TOLERANCE = 0.25  # other CPU kernels move log-probabilities by 0.05, another quant by 0.4
_MOST_REFERENCES_TRIED = 3
_MOST_UNREUSED = 3  # checks that reuse nothing, before the server counts as unable to restore
_REFERENCE_TOKENS = 300
_REFERENCE_TEXT = " ".join(
    f"On day {day} the dealer gave card {day * 7 % 13} to the player in seat {day % 4}."
    for day in range(1, 30)
)
_NO_CHECKPOINTS = (
    "its slot files lack the checkpoints that this kind of model needs;"
    " upgrade llama.cpp, and do not set --ctx-checkpoints 0"
)


class UnsupportedServerError(DealerError):
    """A server's slots cannot be saved and restored safely. It can still answer requests."""


class RestoreError(BackendError):
    """A backend died or hung in a restore, or may hold a wrong state, and must be replaced."""


class SlotEmptiedError(BackendError):
    """A request that the proxy does not control may have emptied the slot during the check."""

    def __init__(self) -> None:
        super().__init__("the prediction check found its slot emptied")


class Verification:
    """The checksum of one snapshot, computed on a thread from the moment that this is made."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._unwanted = threading.Event()
        self._checksum = in_thread(slot_file.checksum, snapshot.path, self._unwanted)

    async def is_intact(self) -> bool:
        await asyncio.wait([self._checksum], timeout=read_timeout(self.snapshot.manifest.size))
        return self._checksum.done() and self._checksum.result() == self.snapshot.manifest.checksum

    def cancel(self) -> None:
        self._unwanted.set()


class Transfers:
    """Saves and restores for one backend. The caller sees to it that the slot is not in use."""

    def __init__(
        self, model: ModelCache, server: Server, calls: SlotCalls, costs: Costs, slot_folder: Path
    ) -> None:
        self.reference: Snapshot | None = None
        self.is_old_build = False
        self._model = model
        self._store = model.store
        self._server = server
        self._calls = calls
        self._costs = costs
        self._slot_folder = slot_folder
        self._unreused = 0

    def sizes(self, contents: Contents) -> Sizes:
        return self._costs.sizes(contents, self._server.window)

    def best_snapshot(self, prompt: Prompt) -> Snapshot | None:
        return self.reference and self._model.best_snapshot(prompt, self.reference)

    def unsaved_tokens(self, held: Held) -> int:
        """Return what would have to be prefilled if the backend lost this conversation now."""
        contents = held.contents
        if not held.is_savable or contents.tokens < self._store.settings.min_tokens:
            return 0
        snapshot = self.best_snapshot(contents.prompt)
        if snapshot is None or snapshot.manifest.contents.prompt.options != contents.prompt.options:
            return contents.tokens
        unsaved = contents.tokens - snapshot.reusable(contents.prompt)
        return unsaved if unsaved >= LEAST_TOKENS else 0

    async def adopt_reference(self, slot: int) -> None:
        """Find a reference that this server reproduces, or else make one. May overwrite the slot.

        A reference is a snapshot of a fixed short text, with the prediction that followed it. The
        check uses it rather than a conversation, which the check's own token would spoil. A server
        that is started again exactly as before is not checked again, so swaps do not pay for it.
        """
        model, server = self._model, self._server
        async with model.adopting:
            stored = self._store.of_model(model.name)
            own = [s for s in stored if s.is_reference and s.manifest.identity == server.identity]
            reference = model.checked.get(server.setup)
            if reference is None or reference not in own:
                reference = await self._find_reference(slot, own)
            self.reference = model.reference = model.checked[server.setup] = reference
        self.is_old_build = await in_thread(slot_file.is_of_old_build, reference.path)
        self._store.note_use(reference)
        for snapshot in (reference, *stored):
            manifest = snapshot.manifest
            if manifest.reference == reference.name and manifest.checksum:
                self._costs.learn_size(manifest)
            elif manifest.reference != reference.name and not snapshot.is_reference:
                how = self._server.identity.difference(manifest.identity)
                self._model.warn_once(f"not using KV snapshots that were {how}")

    async def is_worth_saving(self, held: Held, is_last_chance: bool) -> bool:
        """Decide on a save, and make room for it. Only a last chance may exceed the allowance."""
        unsaved = self.unsaved_tokens(held)
        if not (unsaved and self._model.is_enabled and self.reference in self._store):
            return False
        contents, sizes = held.contents, self.sizes(held.contents)
        if not is_last_chance and not is_within_allowance(self._written(contents.prompt), sizes):
            return False
        if not self._model.is_likely_to_return(contents):
            objection: str | None = "the first turns that were saved lately never had a second"
        else:
            objection = self._costs.objection_to_save(sizes.whole, unsaved)
        stored = self._store.of_model(self._model.name)
        earlier = [
            s for s in stored if s.manifest.contents.prompt.is_earlier_turn_of(contents.prompt)
        ]
        objection = objection or await self._store.refusal(sizes.trimmed, sizes.whole, earlier)
        if objection:
            self._model.warn_once(f"not saving a conversation's KV cache: {objection}")
            self._store.note_loss(self._model.name, contents.prompt, f"not saved: {objection}")
        return not objection

    async def save(self, slot: int, held: Held) -> Snapshot | None:
        """Save a slot. Returns None if that failed, or if the slot held something else."""
        assert self.reference
        contents, size, started = held.contents, self.sizes(held.contents).whole, time.monotonic()
        try:
            with self._store.promise(size):
                path, saved = await self._write(slot)
        except (BackendStatusError, CallTimeoutError, OSError) as error:
            log.warning("%s: cannot save a KV snapshot: %s", self._model.name, error)
            self._costs.learn_failure(size)
            self._store.note_loss(self._model.name, contents.prompt, "its save failed")
            return None
        finally:
            self._model.stats.save_seconds += (seconds := time.monotonic() - started)
        if not (held.matches_tokens(saved.n_saved) and self._model.is_enabled):
            self._store.delete_file(path)
            return None
        held.request = None
        self._model.note_save(contents)
        self._report("saved", contents.prompt, saved.n_saved, saved.n_written, seconds)
        manifest = self._manifest(self.reference.name, contents, saved)
        return self._add(path, manifest)

    async def restore(
        self, slot: int, snapshot: Snapshot, begun: Verification | None
    ) -> str | None:
        """Put a snapshot into a slot, or return why not. Raises RestoreError."""
        started = time.monotonic()
        try:
            problem = await self._load(slot, snapshot, begun)
        finally:
            self._model.stats.restore_seconds += (seconds := time.monotonic() - started)
        if problem:
            log.warning("%s: cannot restore a KV snapshot: %s", self._model.name, problem)
        else:
            self._store.note_use(snapshot)
            contents, size = snapshot.manifest.contents, snapshot.manifest.size
            self._report("restored", contents.prompt, contents.tokens, size, seconds)
        return problem

    async def _load(self, slot: int, snapshot: Snapshot, begun: Verification | None) -> str | None:
        await snapshot.sealed()
        # A file that is a few bytes short aborts the server, so its size is checked first.
        if await in_thread(_size, snapshot.path) != snapshot.manifest.size:
            self._store.discard([snapshot])
            return "its snapshot was missing or cut short"
        verification = begun if begun and begun.snapshot is snapshot else Verification(snapshot)
        try:
            try:
                async with self._link(snapshot.path) as filename:
                    await self._calls.restore(slot, filename, snapshot.manifest.size)
                problem = None
            except (BackendStatusError, OSError):
                problem = "the server refused its snapshot, which may not fit its context"
            if await verification.is_intact():
                return problem
            self._store.discard([snapshot])
            await self._calls.erase(slot)
            return "its snapshot was damaged"
        except BackendError as error:
            self._store.discard([snapshot], "the server failed while restoring its snapshot")
            raise RestoreError(f"{self._model.name} failed in a KV restore: {error}") from error
        finally:
            verification.cancel()

    async def _find_reference(self, slot: int, candidates: list[Snapshot]) -> Snapshot:
        tokens = await self._calls.tokenize(_REFERENCE_TEXT)
        tokens = tokens[: min(_REFERENCE_TOKENS, self._server.context // 2) + 1]
        for reference in candidates[:_MOST_REFERENCES_TRIED]:
            if not (problem := await self._check(slot, reference, tokens)):
                return reference
            log.warning("%s: setting KV snapshots aside: %s", self._model.name, problem)
        return await self._create_reference(slot, tokens)

    async def _check(self, slot: int, reference: Snapshot, tokens: list[int]) -> str | None:
        """Restore a reference, and return how the server fails to continue it, if it does."""
        if self._server.adapters:
            await self._calls.reset(slot)
        if problem := await self._load(slot, reference, None):
            return problem
        seen = await self._calls.predict(slot, tokens)
        if seen.cached_tokens < len(tokens) - 1:
            self._unreused += 1
            if self._unreused < _MOST_UNREUSED:
                raise SlotEmptiedError
            return "the server does not reuse a restored state"
        if (shift := deviation(reference.manifest.prediction, seen.prediction)) > _TOLERANCE:
            return f"after a restore, log-probabilities moved by {shift:.2f}"
        return None

    async def _create_reference(self, slot: int, tokens: list[int]) -> Snapshot:
        if objection := await self._store.refusal(0, 1):
            raise UnsupportedServerError(f"nothing can be saved, as {objection}")
        prefill = await self._calls.predict(slot, tokens[:-1])
        try:
            path, saved = await self._write(slot)
        except BackendStatusError as error:
            # Build 9222 answers 501 with --mmproj.
            raise UnsupportedServerError(f"the server does not save slots ({error})") from None
        self._costs.prefill_rate = self._costs.prefill_rate or prefill.prefill_rate
        prediction = (await self._calls.predict(slot, tokens)).prediction
        rule = self._server.checkpoint_rule
        contents = Contents(Prompt(), len(tokens) - 1, checkpoints=() if rule else None)
        manifest = self._manifest(path.stem, contents, saved)
        reference = self._add(path, manifest.model_copy(update={"prediction": prediction}))
        await reference.sealed()
        if reference not in self._store:
            raise UnsupportedServerError("its first snapshot could not be stored")
        try:
            if saved.n_saved < contents.tokens:
                raise SlotEmptiedError
            if rule and not reference.manifest.checkpoint_bytes:
                raise UnsupportedServerError(_NO_CHECKPOINTS)
            if problem := await self._check(slot, reference, tokens):
                raise UnsupportedServerError(problem)
        except DealerError as error:
            self._store.discard([reference])
            if isinstance(error, UnsupportedServerError | RestoreError):
                self._model.mark_unsupported(self._server.identity, str(error))
            raise
        return reference

    async def _write(self, slot: int) -> tuple[Path, Saved]:
        path = await in_thread(self._store.create_state_file)
        try:
            async with self._link(path) as filename:
                saved = await self._calls.save(slot, filename)
            self._model.stats.written_bytes += saved.n_written
            # Build 9222 answers 200 even when the write has failed.
            if not saved.n_written or await in_thread(_size, path) != saved.n_written:
                raise OSError("the server could not write the whole file; is the disk full?")
        except BaseException:
            self._store.delete_file(path)
            raise
        self._costs.learn_save(saved.n_written, saved.timings.save_ms / 1000)
        return path, saved

    def _manifest(self, reference: str, contents: Contents, saved: Saved) -> Manifest:
        return Manifest(
            model=self._model.name,
            identity=self._server.identity,
            reference=reference,
            contents=contents,
            size=saved.n_written,
            written_bytes=self._written(contents.prompt) + saved.n_written,
            prefill_rate=self._costs.prefill_rate,
        )

    def _add(self, path: Path, manifest: Manifest) -> Snapshot:
        snapshot = self._store.add(path, manifest)

        async def learn() -> None:
            await snapshot.sealed()
            self._model.stats.written_bytes += snapshot.manifest.moved_bytes
            if snapshot.manifest.checksum:
                self._costs.learn_size(snapshot.manifest)

        self._store.tasks.start(learn())
        return snapshot

    def _written(self, prompt: Prompt) -> int:
        """Return the bytes that have been written for a conversation's earlier turns."""
        manifests = (snapshot.manifest for snapshot in self._store.of_model(self._model.name))
        earlier = (m for m in manifests if m.contents.prompt.is_earlier_turn_of(prompt))
        return max((m.written_bytes + m.moved_bytes for m in earlier), default=0)

    @contextlib.asynccontextmanager
    async def _link(self, state: Path) -> AsyncIterator[str]:
        """Link a state into the backend's slot folder, the only place that it reads and writes."""
        link = self._slot_folder / state.name

        def create() -> None:
            # The store deletes a slot folder that has been idle for a day.
            link.parent.mkdir(0o700, parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(state)

        await in_thread(create)
        try:
            yield link.name
        finally:
            await in_thread(link.unlink, True)

    def _report(self, verb: str, prompt: Prompt, tokens: int, size: int, seconds: float) -> None:
        what = f"{verb} a {'system prompt' if prompt.is_head else 'conversation'}"
        amount = f"{text.counted(tokens, 'token')}, {text.size(size)}"
        log.info("%s: %s (%s) in %s", self._model.name, what, amount, text.duration(seconds))


def _size(path: Path) -> int | None:
    stamp = file_stamp(path)
    return stamp.size if stamp else None
