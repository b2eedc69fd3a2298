import asyncio
import errno
import os
import threading
from pathlib import Path

import pytest

from proxy.catalog import folders, watcher
from proxy.catalog.folders import Kind, scan_folders
from tests.support.gguf_files import write_gguf

KEYS = {"context_length": 4096, "block_count": 2}
TENSORS = {"a": (64, 64), "b": (64, 64)}


@pytest.fixture
def add(tmp_path):
    def add(name, architecture="llama", other=None, **keys):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return write_gguf(path, architecture, KEYS | keys, TENSORS, other=other)

    return add


def companions(scan):
    return {
        name: [path.name for path in (model.projector, model.draft) if path]
        for name, model in scan.models.items()
    }


def test_models_get_the_plainest_name_that_is_theirs_alone(tmp_path, add):
    for name in ("Qwen-Q4_K_M", "old/twin", "new/twin", "phi/ggml-model-f16", "-a,b", ".git/x"):
        add(f"{name}.gguf")
    (tmp_path / "old/loop").symlink_to(tmp_path)
    scan = scan_folders([tmp_path])
    names = ["Qwen-Q4_K_M", "a_b", "new/twin", "old/twin", "phi/ggml-model-f16"]
    assert (list(scan.models), scan.notes) == (names, ())


def test_a_hugging_face_cache_is_named_as_llama_cpp_names_it(tmp_path, add):
    repository = tmp_path / "models--unsloth--Gemma-GGUF"
    files = [
        "rev2/Gemma-UD-Q4_K_XL.gguf",
        "rev1/mmproj-F16.gguf",
        "rev1/Q8_0/Gemma-Q8_0.gguf",
        "rev0/Gemma-UD-Q4_K_XL.gguf",
    ]
    for n, name in enumerate(files):
        blob = add(repository / f"blobs/{n}", "clip" if "mmproj" in name else "llama")
        link = repository / "snapshots" / name
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blob)
    newest = repository / "blobs/0"
    while newest.stat().st_ctime_ns <= blob.stat().st_ctime_ns:
        newest.touch()
    scan = scan_folders([tmp_path])
    assert companions(scan) == {
        "unsloth/Gemma-GGUF:Q8_0": ["mmproj-F16.gguf"],
        "unsloth/Gemma-GGUF:UD-Q4_K_XL": ["mmproj-F16.gguf"],
    }
    assert scan.models["unsloth/Gemma-GGUF:UD-Q4_K_XL"].path.resolve() == newest


def test_shards_are_one_model_once_all_are_there(tmp_path, add):
    first = add("big-00001-of-00002.gguf")
    scan = scan_folders([tmp_path])
    assert (scan.models, scan.notes) == ({}, (f"{tmp_path}/big has only 1 of its 2 shards",))
    write_gguf(tmp_path / "big-00002-of-00002.gguf", "", {}, TENSORS)
    assert {n: m.path for n, m in scan_folders([tmp_path], scan).models.items()} == {"big": first}


def test_companions_attach_to_their_own_models_and_are_not_listed(tmp_path, add):
    for name in ("gemma-4-31B-it-qat-Q4_0", "DeepSeek-V4-Flash-IQ2XXS", "Qwen3.8-27B-MTP-Q6_K"):
        add(f"{name}.gguf")
    add("mtp-gemma-4-31B-it-Q8_0.gguf", "gemma4-assistant")
    add("dspark-DeepSeek-V4-Flash-Q8_0.gguf", "dflash")
    for name in ("mmproj-gemma-4-31B-it-BF16", "mmproj-gemma-4-31B-it-F16", "mmproj-F16"):
        add(f"{name}.gguf", "clip")
    scan = scan_folders([tmp_path])
    assert companions(scan) == {
        "DeepSeek-V4-Flash-IQ2XXS": ["dspark-DeepSeek-V4-Flash-Q8_0.gguf"],
        "Qwen3.8-27B-MTP-Q6_K": [],
        "gemma-4-31B-it-qat-Q4_0": [
            "mmproj-gemma-4-31B-it-F16.gguf",
            "mtp-gemma-4-31B-it-Q8_0.gguf",
        ],
    }
    assert [m.draft_type for m in scan.models.values()] == ["draft-dspark", None, "draft-mtp"]
    [note] = scan.notes
    assert "/mmproj-F16.gguf belongs to no model" in note


def test_a_projector_of_another_width_is_not_attached(tmp_path, add):
    add("gemma-3-4b.gguf", embedding_length=2560)
    add("gemma-3-27b.gguf", embedding_length=5376)
    add("alone/qwen.gguf", embedding_length=4096)
    for name in ("mmproj-gemma-3.gguf", "alone/mmproj-F16.gguf"):
        add(name, "clip", {"general.type": "mmproj", "clip.vision.projection_dim": 5376})
    add("old/llava.gguf", embedding_length=4096)
    add("old/mmproj-model-f16.gguf", "clip", {"clip.vision.projection_dim": 768})
    assert companions(scan_folders([tmp_path])) == {
        "gemma-3-27b": ["mmproj-gemma-3.gguf"],
        "gemma-3-4b": [],
        "llava": ["mmproj-model-f16.gguf"],
        "qwen": [],
    }


def test_a_file_that_could_not_be_read_is_tried_again(tmp_path, add, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    path = add("m.gguf")
    with monkeypatch.context() as patch:
        patch.setattr(type(path), "open", fail)
        scan = scan_folders([tmp_path])
    assert scan.notes == (f"cannot read {path}: Input/output error",)
    assert list(scan_folders([tmp_path], scan).models) == ["m"]


def test_embedding_and_reranking_models_are_told_apart(tmp_path, add):
    add("chat.gguf")
    add("embed.gguf", "qwen3", pooling_type=3)
    add("judge.gguf", "qwen3", pooling_type=4)
    add("bge-reranker.gguf", "bert", **{"attention.causal": False})
    assert {name: model.kind for name, model in scan_folders([tmp_path]).models.items()} == {
        "chat": Kind.CHAT,
        "embed": Kind.EMBEDDING,
        "judge": Kind.RERANKING,
        "bge-reranker": Kind.RERANKING,
    }


def test_each_file_that_is_left_out_gets_a_note(tmp_path, add):
    cut = add("cut.gguf")
    os.truncate(cut, cut.stat().st_size - 4000)
    add("adapter.gguf", other={"general.type": "adapter"})
    write_gguf(tmp_path / "ggml-vocab-llama.gguf", "llama", KEYS)
    add("coming.gguf.part")
    add("reserved.gguf")
    (tmp_path / "reserved.gguf.aria2").touch()
    (tmp_path / "page.gguf").write_text("<html>Not found</html>")
    (tmp_path / "dangling.gguf").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.gguf")
    scan = scan_folders([tmp_path, tmp_path / "unmounted"])
    assert not scan.models
    assert sorted(note.replace(f"{tmp_path}/", "") for note in scan.notes) == [
        "adapter.gguf is not a language model",
        "cannot read dangling.gguf: No such file or directory",
        "cannot read unmounted: No such file or directory",
        "coming.gguf is still being downloaded",
        "cut.gguf is truncated; its download may not have finished",
        "ggml-vocab-llama.gguf is not a language model",
        "page.gguf is not a usable GGUF file: it does not begin with GGUF",
        "pipe.gguf is not a file",
        "reserved.gguf is still being downloaded",
    ]
    add("cut.gguf")
    assert list(scan_folders([tmp_path], scan).models) == ["cut"]


def test_a_large_folder_is_listed_at_once_and_verified_over_later_scans(tmp_path, add, monkeypatch):
    monkeypatch.setattr(folders, "_VERIFIED_BYTES_PER_SCAN", 1)
    cut = add("cut.gguf")
    os.truncate(cut, cut.stat().st_size - 4000)
    while add("newer.gguf").stat().st_ctime_ns <= cut.stat().st_ctime_ns:
        pass
    first = scan_folders([tmp_path])
    assert list(first.models) == ["cut", "newer"]
    assert list(scan_folders([tmp_path], first).models) == ["newer"]


async def test_a_folder_that_hangs_delays_no_reload(tmp_path, add, monkeypatch):
    model, stat = add("models/m.gguf"), Path.stat

    def hanging_stat(path, **options):
        if path == model:
            began.set()
            woke.wait()
        return stat(path, **options)

    config = tmp_path / "config.yaml"
    config.write_text(f"folders: [{{path: {tmp_path}/models, cmd: llama-server}}]")
    watching = watcher.ConfigWatcher(config, {"HOME": str(tmp_path)})
    watching.load()
    began, woke, catalogs = threading.Event(), threading.Event(), asyncio.Queue()
    monkeypatch.setattr(watcher, "_SCAN_SECONDS", 0)
    monkeypatch.setattr(Path, "stat", hanging_stat)
    running = asyncio.create_task(watching.run(catalogs.put_nowait))
    await asyncio.to_thread(began.wait)
    watching.ask()
    try:
        assert (await asyncio.wait_for(catalogs.get(), 20)).config.folders
    finally:
        running.cancel()
        woke.set()
