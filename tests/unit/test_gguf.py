import os
import struct

import gguf
import numpy as np
import pytest

from proxy.errors import DealerError
from proxy.llama.gguf import read_header, read_layout
from tests.support.gguf_files import write_gguf

KEYS = {"context_length": 4096, "block_count": 2}
TENSORS = {"a": (64, 64), "b": (64,), "c": (64, 64)}


def test_reads_what_the_reference_writer_wrote(tmp_path):
    path = tmp_path / "m.gguf"
    out = gguf.GGUFWriter(path, "llama")
    out.add_name("né")
    out.add_context_length(8192)
    out.add_block_count(3)
    out.add_head_count_kv([2, 0, 4])
    # Lengths vary, so that strings straddle the reader's chunks.
    out.add_token_list(["é" * (n % 50 + 1) for n in range(60_000)] + ["x" * 3_000_000, "last"])
    out.add_token_scores([0.5] * 60_002)
    out.add_chat_template("{{ x }}" * 1000)
    out.add_uint64("llama.late", 1 << 40)
    kind = gguf.GGMLQuantizationType.Q4_0
    out.add_tensor("quantised", gguf.quantize(np.ones((64, 64), "f4"), kind), raw_dtype=kind)
    out.add_tensor("plain", np.ones((8, 32), "f2"))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()

    header, layout = read_header(path), read_layout(path)
    assert (header.architecture, header.context_length, header.block_count) == ("llama", 8192, 3)
    assert header.value("attention.head_count_kv") == (2, 0, 4)
    assert header.metadata["general.name"] == "né"
    assert not header.has_vision and not header.has_audio
    assert header.value("late") is None  # it stopped before the vocabulary
    assert layout.header.value("late") == 1 << 40
    assert layout.tensor_bytes == {"quantised": 64 * 2 * 18, "plain": 512}


def test_keys_after_the_vocabulary_are_found(tmp_path):
    late = {"tokenizer.ggml.tokens": ["a", "b"], "llama.context_length": 77}
    path = write_gguf(tmp_path / "m.gguf", "llama", {"block_count": 2}, other=late)
    assert read_header(path).context_length == 77


@pytest.mark.parametrize("lists", [[2_000_000_000], [1000, 4_194_000]])
def test_a_file_that_claims_too_many_strings_is_refused_before_they_are_read(tmp_path, lists):
    path = tmp_path / "m.gguf"
    with path.open("wb") as file:
        file.write(struct.pack("<4sIQQ", b"GGUF", 3, 0, len(lists)))
        for count in lists:
            file.write(struct.pack("<Q1sIIQ", 1, b"k", 9, 8, count))
            file.seek(8 * count, os.SEEK_CUR)  # a hole reads as empty strings
        file.truncate(20 << 30)
    with pytest.raises(DealerError, match="claims more than 4,194,304 strings"):
        read_header(path)


def test_projector(tmp_path):
    keys = {"has_vision_encoder": False, "has_audio_encoder": True}
    header = read_header(write_gguf(tmp_path / "p.gguf", "clip", keys))
    assert (header.has_vision, header.has_audio, header.context_length) == (False, True, None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"", "truncated"),
        (b"version https://git-lfs", "does not begin with GGUF"),
        (b"GGUF\x03" + bytes(7) + b"\x01" + bytes(40), "claims more than 131,072"),
        (b"GGUF\x09" + bytes(40), "version is 9"),
        (b"GGUF\x03" + bytes(11) + b"\x05" + bytes(900), "damaged"),
    ],
)
def test_unusable_files_name_their_cause(tmp_path, content, cause):
    path = tmp_path / "m.gguf"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(DealerError, match=cause) as error:
        read_header(path)
    assert str(path) in str(error.value)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(DealerError, match="not a file"):
        read_header(tmp_path)


def test_a_partial_download_is_noticed_wherever_it_ends(tmp_path):
    words = {"tokenizer.ggml.tokens": ["word"] * 20}
    path = write_gguf(tmp_path / "m.gguf", "llama", KEYS, TENSORS, other=words)
    assert read_layout(path).tensor_bytes == {"a": 8192, "b": 256, "c": 8192}
    for length in [*range(path.stat().st_size - 64, 700, -97), *range(700, -1, -1)]:
        os.truncate(path, length)
        with pytest.raises(DealerError, match="truncated"):
            read_layout(path)
