import pytest

from proxy.backends import prefetch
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


async def test_reading_ahead_ends_with_the_free_memory(huge, monkeypatch):
    offsets = []
    monkeypatch.setattr(prefetch, "_spare_memory", lambda: GIB)
    monkeypatch.setattr(prefetch, "_read_piece", lambda _, at: offsets.append(at) or 32 << 20)
    await prefetch.prefetch(huge)
    assert 0.9 * GIB < offsets[-1] < GIB
