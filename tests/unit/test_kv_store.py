"""Slot files, the store's limits, and the rules for saving at the sizes of real models."""

import asyncio
import os
import shutil
import struct
import time
from types import SimpleNamespace

import pytest

from proxy.config.schema import GIB, MIB, KvSettings
from proxy.kv import calls, slot_file
from proxy.kv.contents import Contents
from proxy.kv.costs import Costs
from proxy.kv.occupancy import Held, RamCache
from proxy.kv.prompt import Prompt, read_prompt
from proxy.kv.server import Identity
from proxy.kv.slot_keeper import SlotKeeper
from proxy.kv.store import Manifest, Store
from proxy.process import procfs
from tests.support.dealer import eventually

MARKER = b"SCKP\1\0\0\0"


def blob(data):
    return struct.pack("<Q", len(data)) + data


def saved_slot(state, checkpoints, draft=b""):
    parts = [
        struct.pack("<qii", tokens, 0, 0) + blob(bytes([tokens]) * 600_000) + blob(b"d") + blob(b"")
        for tokens in checkpoints
    ]
    appendix = b"SDFT\1\0\0\0" + blob(draft) + blob(b"") if draft else b""
    return state + MARKER + struct.pack("<I", len(parts)) + b"".join(parts) + appendix


@pytest.mark.parametrize("draft", [b"", b"draft" * 300_000], ids=["alone", "drafted"])
def test_trimming_keeps_the_chosen_checkpoints_and_all_else(tmp_path, draft):
    # The state holds the marker by chance, and the true one lies across two reads.
    state = (MARKER + b"\2\0\0\0").ljust(MIB - 3, b"\xff")
    (path := tmp_path / "slot").write_bytes(saved_slot(state, [1, 2, 3, 4, 5], draft))
    trimmed = slot_file.trim(path, lambda made: {made[0], *made[-2:]})
    assert path.read_bytes() == saved_slot(state, [1, 4, 5], draft)
    assert (trimmed.checkpoints, trimmed.dropped_bytes) == ((1, 4, 5), 2 * trimmed.checkpoint_bytes)


def test_a_file_with_a_part_that_is_not_known_is_left_alone(tmp_path):
    (path := tmp_path / "slot").write_bytes(data := saved_slot(b"state", [1, 2]) + b"NEW!")
    assert slot_file.trim(path, lambda _: set()) == slot_file.Trimmed()
    assert path.read_bytes() == data


def manifest(contents, size, **more):
    identity = Identity("build", "weights", "options")
    return Manifest(
        model="m", identity=identity, reference="r", contents=contents, size=size, **more
    )


class Folder:
    """A store whose snapshots each take 1,000 bytes."""

    def __init__(self, path, **settings):
        self.needed = []
        self.store = Store(KvSettings(**settings), path, lambda: self.needed)

    async def save(self, text):
        (path := self.store.create_state_file()).write_bytes(bytes(1000))
        contents = Contents(read_prompt("/completion", {"prompt": text}), 100)
        snapshot = self.store.add(path, manifest(contents, 1000))
        await self.store.tasks.wait()
        return snapshot


async def test_the_budget_drops_the_oldest_that_no_request_needs(tmp_path):
    folder = Folder(tmp_path, budget=2500)
    first, second = await folder.save("a" * 600), await folder.save("b" * 600)
    folder.needed.append(first)
    third = await folder.save("c" * 600)
    assert [s.path.exists() for s in (first, second, third)] == [True, False, True]
    assert "budget" in folder.store.loss("m", read_prompt("/completion", {"prompt": "b" * 700}))


async def test_a_later_turn_replaces_the_earlier(tmp_path):
    folder = Folder(tmp_path)
    await folder.save("a" * 600)
    later = await folder.save("a" * 1200)
    assert folder.store.of_model("m") == [later]


async def test_a_save_never_eats_into_the_disks_reserve(tmp_path, monkeypatch):
    folder = Folder(tmp_path)
    old = await folder.save("a" * 600)
    disk = SimpleNamespace(total=100 * GIB, free=GIB + 500)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    assert await folder.store.refusal(400, 400) is None
    with folder.store.promise(1200):
        assert await folder.store.refusal(400, 400) == "the disk has no room for it"
    assert old.path.exists()
    assert await folder.store.refusal(400, 1200) is None
    assert not old.path.exists()


async def test_another_proxy_finds_snapshots_and_clears_up_what_is_of_no_use(tmp_path):
    folder = Folder(tmp_path)
    good, damaged, expired = [await folder.save(letter * 600) for letter in "abc"]
    damaged.path.with_suffix(".json").write_text("{")
    abandoned, being_saved = folder.store.create_state_file(), folder.store.create_state_file()
    for path in (expired.path.with_suffix(".json"), abandoned):
        os.utime(path, (0, time.time() - 8 * 86400))
    other = Folder(tmp_path).store
    await other.refresh()
    await other.tasks.wait()
    assert [snapshot.manifest for snapshot in other.of_model("m")] == [good.manifest]
    assert set(good.path.parent.glob("*.state")) == {good.path, being_saved}


async def test_snapshots_leave_the_page_cache_when_weights_need_it(tmp_path, monkeypatch):
    dropped = []
    monkeypatch.setattr(slot_file, "drop_from_page_cache", dropped.append)
    monkeypatch.setattr(procfs, "system_memory", lambda: {"MemAvailable": 64 * GIB})
    folder = Folder(tmp_path)
    await folder.save("a" * 600)
    folder.store.weights_bytes["m"] = 80 * GIB
    second = await folder.save("b" * 600)
    await asyncio.to_thread(eventually, lambda: dropped)
    assert dropped == [second.path]


@pytest.fixture
def gemma():
    """Costs after a reference of 300 tokens: 80 KiB a token, and 800 KiB in a window of 1,024."""
    costs, window = Costs(), 300 * 800 * 1024
    state = window + 300 * 80 * 1024
    reference = Contents(Prompt(), 300)
    known = {"state_bytes": state, "checkpoint_bytes": window, "prefill_rate": 100}
    costs.learn_size(manifest(reference, state, **known))
    return costs


def test_sizes_of_a_long_conversation_are_known_from_the_reference(gemma):
    sizes = gemma.sizes(Contents(Prompt(), 50_000, most_checkpoints=32), window=1024)
    assert sizes.whole == 50_000 * 80 * 1024 + 33 * 800 * MIB
    assert sizes.trimmed == 50_000 * 80 * 1024 + 5 * 800 * MIB


def test_twenty_gib_are_saved_for_minutes_of_prefill_but_not_for_seconds(gemma):
    assert gemma.objection_to_save(20 * GIB, 50_000) is None
    assert "longer than its prefill" in gemma.objection_to_save(20 * GIB, 500)
    assert gemma.restore_pays(7 * GIB, 7400) and not gemma.restore_pays(7 * GIB, 100)
    gemma.learn_save(GIB, seconds=10)
    assert "too slow" in gemma.objection_to_save(20 * GIB, 50_000)
    assert gemma.objection_to_save(5 * GIB, 50_000) is None


async def test_a_large_snapshot_gets_longer_to_be_restored(monkeypatch):
    monkeypatch.setattr(calls, "_LEAST_READ_TIMEOUT", 0.01)
    slow = calls.SlotCalls(SimpleNamespace(call=lambda *_: asyncio.sleep(0.1)))
    await slow.restore(0, "large", 20 * GIB)
    with pytest.raises(calls.CallTimeoutError):
        await slow.restore(0, "small", 1000)


async def test_a_folder_that_is_only_named_like_the_former_format_is_left_alone(tmp_path):
    (theirs := tmp_path / "v1/snapshots/checkpoint").mkdir(parents=True)
    await Folder(tmp_path).store.refresh()
    assert theirs.exists()


async def test_a_save_counts_neither_its_untrimmed_size_nor_the_turn_that_it_replaces(tmp_path):
    folder = Folder(tmp_path, budget=1500)
    old = await folder.save("a" * 600)
    contents = Contents(read_prompt("/completion", {"prompt": "b" * 600}), 100)
    missing = tmp_path / "being-trimmed.state"
    folder.store.add(missing, manifest(contents, 9000))
    folder.store._keep_budget()
    await folder.store.tasks.wait()
    assert old in folder.store
    folder.needed.append(old)
    assert "no room" in await folder.store.refusal(1200, 1200)
    assert await folder.store.refusal(1200, 1200, replaced=[old]) is None


def test_a_slot_that_the_server_has_given_away_is_not_free():
    keeper = SlotKeeper(None, SimpleNamespace(slot_count=1), None, None, None)
    [slot] = keeper._slots
    assert keeper._free_slot() is slot
    slot.is_processing = True  # as for the second choice of a request with `n: 2`
    assert keeper._free_slot() is None


async def test_two_proxies_with_one_record_do_not_keep_emptying_each_others_folder(tmp_path):
    folders, record = [Folder(tmp_path / name) for name in "ab"], tmp_path / "record.json"
    for folder in folders:
        await folder.store.empty_former_folder(record)
        await folder.store.tasks.wait()
    snapshots = [await folder.save("a" * 600) for folder in folders]
    for folder in folders:
        await folder.store.empty_former_folder(record)
        await folder.store.tasks.wait()
    assert [snapshot.path.exists() for snapshot in snapshots] == [True, True]


def test_a_request_that_never_reached_its_slot_is_not_believed_to_be_parked():
    transfers = SimpleNamespace(sizes=lambda _: SimpleNamespace(whole=1), unsaved_tokens=bool)
    server = SimpleNamespace(slot_count=1, clears_idle_slots=True)
    keeper = SlotKeeper(None, server, None, transfers, None)
    keeper._ram = RamCache(1000)
    [slot] = keeper._slots
    slot.held = Held(Contents(Prompt(), 0), None, is_exact=False, earlier_tokens=500)
    keeper._correct(
        slot, calls.SlotStatus(id=0, is_processing=False, id_task=1, n_prompt_tokens=500)
    )
    assert not keeper.is_in_use
