import asyncio
import threading
import time

import pytest

from proxy.gpu import sampler as module
from proxy.gpu.amd import AmdCard
from proxy.gpu.card import CardReading, joules_between
from proxy.gpu.sampler import Sampler
from proxy.records import BackendInfo, Reason
from tests.support.sysfs import GIB, four_cards

NAMES = ["ROCm0", "ROCm1", "ROCm2", "ROCm3"]


@pytest.fixture
def machine(tmp_path):
    return four_cards(tmp_path)


@pytest.fixture
async def sampler(machine, monkeypatch):
    monkeypatch.setattr(module, "TICK_SECONDS", 0.02)
    sampler = Sampler(machine.env)
    sampler.watch([*NAMES, "CPU0"], {})
    return sampler


@pytest.fixture
async def running(sampler):
    task = asyncio.create_task(sampler.run())
    await until(lambda: len(sampler.readings) == 4)
    yield sampler
    task.cancel()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


async def test_a_hung_card_costs_one_thread_and_only_its_own_readings(machine, running, caplog):
    threads = threading.active_count()
    with machine.gpus[0].hung():
        await until(lambda: "ROCm0" not in running.readings)
        async with asyncio.timeout(20):  # far less than a timeout for each call
            for _ in range(40):
                assert list(await running.vram_used(NAMES[:2])) == ["ROCm1"]
                await running.wait_for_release({"ROCm0": 0})
        running.watch(NAMES, {})
        machine.gpus[1].set(watts=99)
        await until(lambda: running.readings["ROCm1"].watts == 99)
        await until(lambda: threading.active_count() <= threads + 1)
        assert running.silent == {"ROCm0"}
    await until(lambda: "ROCm0" in running.readings)
    assert not running.silent
    assert caplog.text.count("ROCm0 has no readings") == 1


async def test_a_driver_that_hangs_while_cards_are_matched_is_waited_for_once(machine, sampler):
    with machine.gpus[0].hung(machine.gpus[0].node / "properties"):
        async with asyncio.timeout(20):
            for _ in range(40):
                assert await sampler.vram_used(NAMES) == {}


async def test_a_bug_in_a_read_is_logged_once_with_its_traceback(sampler, monkeypatch, caplog):
    monkeypatch.setattr(AmdCard, "read", lambda _: 1 / 0)
    assert await sampler.vram_used(["ROCm0"]) == await sampler.vram_used(["ROCm0"]) == {}
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]


async def test_the_wait_for_memory_ends_when_it_is_back_or_at_its_timeout(
    machine, sampler, monkeypatch
):
    machine.gpus[0].set(vram_used=20 * GIB)
    monkeypatch.setattr(module, "RELEASE_TIMEOUT", 0.1)
    await sampler.wait_for_release({"ROCm0": 0})
    monkeypatch.setattr(module, "RELEASE_TIMEOUT", 600)
    waiting = asyncio.create_task(sampler.wait_for_release({"ROCm0": 0, "ROCm1": 0}))
    await asyncio.sleep(0.2)
    assert not waiting.done()
    machine.gpus[0].set(vram_used=100 << 20)
    await asyncio.wait_for(waiting, 30)


async def test_models_that_share_a_card_share_its_energy(sampler):
    a, b = (BackendInfo(n, model, "g", ("ROCm0",)) for n, model in enumerate("ab"))
    sampler.launched(a, Reason.REQUEST)
    sampler.launched(b, Reason.REQUEST)
    for _ in range(2):
        await sampler.read(NAMES)
    half = sampler.card_joules["ROCm0"] / 2
    sampler.stopped(b)
    await sampler.read(NAMES)
    rest = sampler.card_joules["ROCm0"] - half
    assert sampler.model_joules == pytest.approx({("a", "g"): rest, ("b", "g"): half})
    assert rest > half > 0


async def test_work_is_metered_only_if_every_card_tells_throughout(machine, sampler):
    began = time.monotonic()
    result, joules = await sampler.metered(NAMES[:2], lambda: asyncio.sleep(0.3, "done"))
    assert result == "done"
    assert 2 * 7 * 0.29 <= joules <= 2 * 7 * (time.monotonic() - began)

    async def fall_asleep():
        machine.gpus[1].sleep()

    assert await sampler.metered(NAMES[:2], fall_asleep) == (None, None)
    assert await sampler.metered(["ROCm0", "ROCm9"], fall_asleep) == (None, None)


@pytest.mark.parametrize(
    ("before", "after", "seconds", "joules"),
    [
        (CardReading(watts=100), CardReading(watts=200), 2, 300),
        (CardReading(watts=1, joules=50), CardReading(watts=1, joules=9050), 3600, 9000),
        (CardReading(watts=9, joules=900), CardReading(watts=9, joules=5), 1, None),
        (CardReading(watts=100), CardReading(vram_used=1), 1, None),
        (CardReading(watts=100), CardReading(watts=100), 500, None),
    ],
)
def test_energy_between_two_readings(before, after, seconds, joules):
    assert joules_between(before, after, seconds) == joules
