import asyncio
import json
import threading

from proxy.catalog import metadata
from proxy.catalog.build import build_catalog
from proxy.catalog.metadata import LoadReports, MetadataCache
from proxy.config.schema import Config
from proxy.llama.gguf import read_header
from tests.support.gguf_files import write_gguf


def catalog_of(**args):
    models = {name: {"cmd": f"llama-server --device none {text}"} for name, text in args.items()}
    return build_catalog(Config(models=models), {"PATH": ""})


async def contexts(cache, catalog):
    return [m.context for m in (await cache.metadata(catalog, list(catalog.models))).values()]


def test_the_listing_follows_the_file_and_the_command(tmp_path, monkeypatch):
    monkeypatch.setattr(metadata, "_HEADER_TIMEOUT", 60)
    path, cache = tmp_path / "m.gguf", MetadataCache(LoadReports(tmp_path))
    first = catalog_of(a=f"-m {path}")

    async def scenario():
        assert await contexts(cache, first) == [None]
        write_gguf(path, "llama", {"context_length": 8192, "block_count": 2})
        assert await contexts(cache, first) == [8192]
        write_gguf(path, "llama", {"context_length": 4096, "block_count": 2}, {"weight": (64,)})
        assert await contexts(cache, first) == [4096]
        assert await contexts(cache, catalog_of(a=f"-m {path} -c 1024")) == [1024]

    asyncio.run(scenario())


def test_a_file_that_hangs_costs_one_thread_and_only_its_own_entry(tmp_path, monkeypatch):
    for name in ("asleep", "awake"):
        write_gguf(tmp_path / name, "llama", {"context_length": 4096, "block_count": 2})
    catalog = catalog_of(a=f"-m {tmp_path}/asleep", b=f"-m {tmp_path}/awake")
    cache, woken, opened = MetadataCache(LoadReports(tmp_path)), threading.Event(), []

    def slowly(path):
        opened.append(path.name)
        if path.name == "asleep":
            woken.wait()
        return read_header(path)

    async def until(expected):
        while await contexts(cache, catalog) != expected:
            await asyncio.sleep(0.01)

    async def scenario():
        await asyncio.gather(*(until([None, 4096]) for _ in range(20)))
        assert opened.count("asleep") == 1
        woken.set()
        await until([4096, 4096])

    monkeypatch.setattr(metadata, "read_header", slowly)
    monkeypatch.setattr(metadata, "_HEADER_TIMEOUT", 0.05)
    asyncio.run(asyncio.wait_for(scenario(), 60))


def test_a_report_counts_only_for_the_command_that_it_came_from(tmp_path):
    catalog = catalog_of(a="-m x")
    props = {"default_generation_settings": {"n_ctx": 512}, "modalities": {"vision": 1, "video": 1}}
    asyncio.run(LoadReports(tmp_path).record(catalog.models["a"], 7, props))
    reports = LoadReports(tmp_path)
    listed = asyncio.run(MetadataCache(reports).metadata(catalog, ["a"]))["a"]
    assert (listed.context, listed.inputs) == (512, ("text", "image", "video"))
    assert reports.load_seconds(catalog) == {"a": 7}
    assert reports.load_seconds(catalog_of(a="-m larger")) == {}


def test_a_loads_file_of_the_first_release_opens(tmp_path):
    report = {
        "command": "6239cf3c717f4f4c",
        "load_seconds": 3.5,
        "context": 512,
        "inputs": ["text"],
    }
    (tmp_path / "loads.json").write_text(json.dumps({"format": 1, "models": {"a": report}}))
    assert LoadReports(tmp_path).of(catalog_of(a="-m x").models["a"]).model_dump() == report


def test_a_folders_models_are_listed_without_reading_their_files_again(tmp_path, monkeypatch):
    path, cache, opened = tmp_path / "m.gguf", MetadataCache(LoadReports(tmp_path)), []
    monkeypatch.setattr(metadata, "read_header", opened.append)
    scans = []
    for length in (4096, 8192):
        write_gguf(path, "llama", {"context_length": length, "block_count": 2}, {"a": (length,)})
        catalog = build_catalog(Config(folders=[str(tmp_path)]), {"PATH": ""})
        assert asyncio.run(contexts(cache, catalog)) == [length]
        scans.append(catalog.scan)
    assert opened == []
    assert scans[0] != scans[1]  # which makes the watcher build a new catalog
