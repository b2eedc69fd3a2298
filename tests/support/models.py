"""The GGUF files that the tests load into a real llama-server.

smol-q8 is a real model, and smol-q4 a coarser copy that works as its draft. The tiny ones have
random weights and load in milliseconds, one for each kind of cache: plain attention (llama),
sliding window (gemma3) and hybrid (qwen35).
"""

import hashlib
import shutil
from pathlib import Path

import gguf
import numpy as np

from proxy.tools.demo import smol
from proxy.tools.demo.fetch import made_once


def kept_models(parent: Path) -> Path:
    """Return a folder in `parent` with every model, written anew when its writers have changed.

    A folder is named after the code that wrote it and never changes, so other checkouts may go on
    using theirs. SmolLM2 is slow to convert, and is kept apart from the quick tiny models.
    """

    def write_all(folder: Path) -> None:
        shutil.copytree(made_once(parent / f"smol-{_digest(smol.__file__)}", _write_smol), folder)
        _write_tiny_models(folder)

    return made_once(parent / f"models-{_digest(smol.__file__, __file__)}", write_all)


def _digest(*files: str) -> str:
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()[:12]


def _write_smol(folder: Path) -> None:
    folder.mkdir()
    smol.write_smol(folder / "smol-q8.gguf")
    smol.write_smol(folder / "smol-q4.gguf", smol.Quantisation.Q4_0)


def _write_tiny_models(folder: Path) -> None:
    for arch in ("llama", "gemma3", "qwen35"):
        write_tiny(folder / f"tiny-{arch}.gguf", arch)
    write_tiny(folder / "tiny-llama-other.gguf", "llama", seed=1)


def write_tiny(path: Path, arch: str, seed: int = 0) -> None:
    width, hidden, head, layers = 128, 256, 64, 6
    rng, out = np.random.default_rng(seed), gguf.GGUFWriter(path, arch)
    out.add_context_length(32768)
    out.add_embedding_length(width)
    out.add_block_count(layers)
    out.add_feed_forward_length(hidden)
    out.add_head_count(2)
    out.add_head_count_kv(2)
    out.add_key_length(head)
    out.add_value_length(head)
    out.add_layer_norm_rms_eps(1e-6)
    out.add_rope_freq_base(10000.0)
    if arch == "gemma3":
        out.add_sliding_window(128)
    if arch == "qwen35":
        out.add_ssm_conv_kernel(4)
        out.add_ssm_inner_size(64)
        out.add_ssm_state_size(32)
        out.add_ssm_time_step_rank(2)
        out.add_ssm_group_count(2)
        out.add_uint32("qwen35.full_attention_interval", 2)
        out.add_rope_dimension_count(16)
        out.add_rope_dimension_sections([3, 3, 2, 0])
    tokens = smol.add_tokenizer(out)

    def noise(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape) / np.sqrt(shape[-1])

    # Only whole ASCII words can be sampled, so replies are valid UTF-8 and never end early.
    words = np.array([t.startswith("Ġ") and t[1:].isascii() and t[1:].isalpha() for t in tokens])
    tensors = {
        "token_embd.weight": 3 * noise(len(tokens), width),
        "output_norm.weight": np.ones(width),
        "output.weight": 4 * noise(len(tokens), width) * words[:, None],
    }
    norms = {
        "llama": ["attn_norm", "ffn_norm"],
        "gemma3": ["attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"],
        "qwen35": ["attn_norm", "post_attention_norm"],
    }
    for n in range(layers):
        block = {f"{norm}.weight": np.ones(width) for norm in norms[arch]}
        block |= {f"ffn_{part}.weight": noise(hidden, width) for part in ("gate", "up")}
        block["ffn_down.weight"] = noise(width, hidden)
        if arch == "qwen35" and n % 2 == 0:
            block |= {
                "attn_qkv.weight": noise(192, width),
                "attn_gate.weight": noise(64, width),
                "ssm_conv1d.weight": noise(192, 4),
                "ssm_dt.bias": noise(2),
                "ssm_a": np.full(2, -0.02),
                "ssm_alpha.weight": noise(2, width),
                "ssm_beta.weight": noise(2, width),
                "ssm_norm.weight": np.ones(32),
                "ssm_out.weight": noise(width, 64),
            }
        else:
            block["attn_q.weight"] = noise((4 if arch == "qwen35" else 2) * head, width)
            block |= {f"attn_{part}.weight": noise(2 * head, width) for part in "kv"}
            block["attn_output.weight"] = noise(width, 2 * head)
            if arch != "llama":
                block |= {f"attn_{part}_norm.weight": np.full(head, 2) for part in "qk"}
        tensors |= {f"blk.{n}.{name}": weight for name, weight in block.items()}
    for name, weight in tensors.items():
        out.add_tensor(name, weight.astype(np.float32))
    smol.finish(out)
