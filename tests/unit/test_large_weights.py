import asyncio
from functools import partial

import pytest

from proxy.backends import prefetch
from proxy.catalog.models import Deployment
from tests.support.rig import Rig

GIB = 1 << 30


@pytest.fixture
def huge(tmp_path):
    """80 GiB of weights in two shards, which take no room on the disk."""
    for n in (1, 2):
        with (tmp_path / f"m-0000{n}-of-00002.gguf").open("wb") as shard:
            shard.truncate(40 * GIB)
    argv = ("llama-server", "--model", str(tmp_path / "m-00001-of-00002.gguf"))
    return Deployment("g", ("ROCm0",), argv, {}, is_llama=True)


async def test_reading_ahead_ends_with_the_free_memory(huge, monkeypatch):
    offsets = []
    monkeypatch.setattr(prefetch, "_spare_memory", lambda: GIB)
    monkeypatch.setattr(prefetch, "_read_piece", lambda _, at: offsets.append(at) or 32 << 20)
    await prefetch.prefetch(huge)
    assert 0.9 * GIB < offsets[-1] < GIB


async def test_reading_ahead_pauses_during_a_load(huge, monkeypatch):
    offsets, loads = [], []

    def read_piece(_, at):
        offsets.append(at)
        if len(offsets) == 2:
            loads.append("another model")
        return 32 << 20

    monkeypatch.setattr(prefetch, "_spare_memory", lambda: GIB // 4)
    monkeypatch.setattr(prefetch, "_read_piece", read_piece)
    reading = asyncio.create_task(prefetch.prefetch(huge, lambda: bool(loads)))
    await asyncio.wait([reading], timeout=0.05)
    assert len(offsets) <= 2
    while not loads:
        await asyncio.sleep(0)
    loads.clear()
    await reading
    assert len(offsets) == 7


async def test_the_likeliest_next_model_is_read_once_and_only_while_the_box_is_idle(monkeypatch):
    rig, read = Rig(a="0", b="0"), []
    rig.request("earlier", "a"), rig.ready("a"), rig.release("earlier"), rig.wait(500)
    rig.request("first", "b")

    async def note(deployment):
        read.append(deployment)

    monkeypatch.setattr(prefetch, "_IDLE_SECONDS", 0)
    monkeypatch.setattr(prefetch, "prefetch", note)
    view = partial(rig.scheduler.view, 1000)
    task = asyncio.create_task(prefetch.keep_next_model_cached(view, lambda *names: names))
    await asyncio.sleep(0.02)
    assert read == []
    rig.stopped("a"), rig.ready("b"), rig.release("first")
    await asyncio.sleep(0.02)
    task.cancel()
    assert read == [("a", "0")]
