import pytest

from proxy.backends import prefetch
from proxy.backends.server import default_load_timeout
from proxy.catalog.models import Deployment

GIB = 1 << 30


@pytest.fixture
def huge(tmp_path):
    """80 GiB of weights in two shards, which take no room on the disk."""
    for n in (1, 2):
        with (tmp_path / f"m-0000{n}-of-00002.gguf").open("wb") as shard:
            shard.truncate(40 * GIB)
    argv = ("llama-server", "--model", str(tmp_path / "m-00001-of-00002.gguf"))
    return Deployment("g", ("ROCm0",), argv, {}, is_llama=True)


def test_80_gib_from_a_slow_disk_is_no_time_out(huge):
    assert default_load_timeout(huge) > 80 * GIB / 20e6


@pytest.mark.parametrize(
    ("spare", "waits_for", "least", "most"), [(GIB, 999, 0.9, 1), (GIB, 2, 0.01, 0.1)]
)
async def test_reading_ahead_ends_with_the_free_memory_or_the_wait(
    huge, monkeypatch, spare, waits_for, least, most
):
    offsets = []
    monkeypatch.setattr(prefetch, "_spare_memory", lambda: spare)
    monkeypatch.setattr(prefetch, "_read", lambda path, offset: offsets.append(offset) or 32 << 20)
    await prefetch.prefetch(huge, lambda: len(offsets) < waits_for)
    assert least * GIB < offsets[-1] < most * GIB
