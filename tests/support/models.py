"""The GGUF files that the tests load into a real llama-server.

smol-q8 is a real model, and smol-q4 a coarser copy that works as its draft. The tiny ones have
random weights and load in milliseconds:

    tiny-llama, tiny-llama-other   plain attention; the same shape with other weights
    tiny-gemma3                    a sliding window
    tiny-qwen35                    a hybrid of attention and recurrent layers
    tiny-qwen35-mtp                the same with an MTP head in the file: --spec-type draft-mtp
    tiny-gemma4                    a sliding window; tiny-gemma4-mtp is its draft-mtp draft
    tiny-long                      plain attention with a small cache, for long contexts;
                                   tiny-long-dspark is its draft-dspark draft
    tiny-mmproj                    a vision projector for any of them; an image is four tokens

In the models that have a draft, the last token mostly decides the next and the context only
sometimes. Their drafts guess from the last token, so that at temperature 0 most guesses are
accepted, but not all.
"""

import hashlib
import shutil
from pathlib import Path

import gguf
import numpy as np

from proxy.tools.demo import smol
from proxy.tools.demo.fetch import made_once

WIDTH, HIDDEN, LAYERS = 128, 256, 6
NORMS = {
    "llama": ["attn_norm", "ffn_norm"],
    "dflash": ["attn_norm", "ffn_norm"],
    "qwen35": ["attn_norm", "post_attention_norm"],
    **dict.fromkeys(
        ["gemma3", "gemma4", "gemma4-assistant"],
        ("attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm"),
    ),
}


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
    _write_qwen_with_mtp(folder / "tiny-qwen35-mtp.gguf")
    _write_gemma_and_assistant(folder / "tiny-gemma4.gguf", folder / "tiny-gemma4-mtp.gguf")
    _write_long_and_dspark(folder / "tiny-long.gguf", folder / "tiny-long-dspark.gguf")
    _write_projector(folder / "tiny-mmproj.gguf")


class RandomFile:
    """A GGUF file in the making, whose `tensors` are drawn from one seeded generator."""

    def __init__(self, path: Path, arch: str, seed: int = 0) -> None:
        self.out = gguf.GGUFWriter(path, arch)
        self.tensors: dict[str, np.ndarray] = {}
        self._rng = np.random.default_rng(seed)

    def noise(self, *shape: int) -> np.ndarray:
        return self._rng.standard_normal(shape) / np.sqrt(shape[-1])

    def write(self) -> None:
        for name, weight in self.tensors.items():
            self.out.add_tensor(name, weight.astype(np.float32))
        smol.finish(self.out)


class TinyModel(RandomFile):
    """A language model or draft with SmolLM2's vocabulary. Every second layer attends in full."""

    def __init__(
        self, path, arch, seed=0, layers=LAYERS, width=WIDTH, head=64, kv_heads=2, context=32768
    ):
        super().__init__(path, arch, seed)
        self.arch, self.width, self.head, self.kv_heads = arch, width, head, kv_heads
        out = self.out
        out.add_context_length(context)
        out.add_embedding_length(width)
        out.add_block_count(layers)
        out.add_feed_forward_length(HIDDEN)
        out.add_head_count(2)
        out.add_head_count_kv(kv_heads)
        out.add_key_length(head)
        out.add_value_length(head)
        out.add_layer_norm_rms_eps(1e-6)
        out.add_rope_freq_base(10000.0)
        if arch.startswith("gemma"):
            out.add_sliding_window(128)
        if arch.startswith("gemma4"):
            out.add_sliding_window_pattern([n % 2 == 0 for n in range(layers)])
            out.add_uint32(f"{arch}.attention.key_length_swa", head)
            out.add_uint32(f"{arch}.attention.value_length_swa", head)
            out.add_uint32(f"{arch}.embedding_length_per_layer_input", 0)
            self.tensors["rope_freqs.weight"] = np.ones(head // 2)
        if arch == "qwen35":
            out.add_ssm_conv_kernel(4)
            out.add_ssm_inner_size(64)
            out.add_ssm_state_size(32)
            out.add_ssm_time_step_rank(2)
            out.add_ssm_group_count(2)
            out.add_uint32("qwen35.full_attention_interval", 2)
            out.add_rope_dimension_count(16)
            out.add_rope_dimension_sections([3, 3, 2, 0])
        self.tokens = smol.add_tokenizer(out)

    def add_trunk(self, embedding_size=3):
        """Add all tensors of a main model. Larger embeddings give the last token more say."""
        # Only whole ASCII words can be sampled, so replies are valid UTF-8 and never end early.
        words = [t.startswith("Ġ") and t[1:].isascii() and t[1:].isalpha() for t in self.tokens]
        self.tensors |= {
            "token_embd.weight": embedding_size * self.noise(len(words), WIDTH),
            "output_norm.weight": np.ones(WIDTH),
            "output.weight": 4 * self.noise(len(words), WIDTH) * np.array(words)[:, None],
        }
        for n in range(LAYERS):
            self.add_block(n, recurrent=self.arch == "qwen35" and n % 2 == 0)

    def add_block(self, number, recurrent=False):
        block = {f"{norm}.weight": np.ones(self.width) for norm in NORMS[self.arch]}
        block |= {f"ffn_{part}.weight": self.noise(HIDDEN, self.width) for part in ("gate", "up")}
        block["ffn_down.weight"] = self.noise(self.width, HIDDEN)
        block |= self._recurrence() if recurrent else self._attention()
        self.tensors |= {f"blk.{number}.{name}": weight for name, weight in block.items()}

    def _attention(self):
        head, width = self.head, self.width
        queries = 4 if self.arch == "qwen35" else 2  # Qwen's come with a gate for each head
        cached = "" if self.arch == "gemma4-assistant" else "kv"  # it reads its main model's cache
        block = {"attn_q.weight": self.noise(queries * head, width)}
        block |= {f"attn_{part}.weight": self.noise(self.kv_heads * head, width) for part in cached}
        block["attn_output.weight"] = self.noise(width, 2 * head)
        if self.arch != "llama":
            gain = 0.7 if self.arch.startswith("gemma4") else 2  # Gemma 4 does not scale its scores
            block |= {f"attn_{part}_norm.weight": np.full(head, gain) for part in "q" + cached[:1]}
        return block

    def _recurrence(self):
        return {
            "attn_qkv.weight": self.noise(192, WIDTH),
            "attn_gate.weight": self.noise(64, WIDTH),
            "ssm_conv1d.weight": self.noise(192, 4),
            "ssm_dt.bias": self.noise(2),
            "ssm_a": np.full(2, -0.02),
            "ssm_alpha.weight": self.noise(2, WIDTH),
            "ssm_beta.weight": self.noise(2, WIDTH),
            "ssm_norm.weight": np.ones(32),
            "ssm_out.weight": self.noise(WIDTH, 64),
        }


def write_tiny(path: Path, arch: str, seed: int = 0) -> None:
    model = TinyModel(path, arch, seed)
    model.add_trunk()
    model.write()


def _write_qwen_with_mtp(path: Path) -> None:
    model = TinyModel(path, "qwen35", layers=LAYERS + 1)
    model.out.add_nextn_predict_layers(1)
    model.add_trunk(embedding_size=150)
    model.add_block(LAYERS)
    # The head's input is the token's embedding beside the last hidden state. The first dominates.
    mix = np.hstack([10 * np.eye(WIDTH), 0.1 * model.noise(WIDTH, WIDTH)])
    model.tensors[f"blk.{LAYERS}.nextn.eh_proj.weight"] = mix
    model.tensors |= {f"blk.{LAYERS}.nextn.{part}norm.weight": np.ones(WIDTH) for part in "eh"}
    model.write()


def _write_gemma_and_assistant(path: Path, draft_path: Path) -> None:
    model = TinyModel(path, "gemma4")
    model.add_trunk(embedding_size=30)
    model.write()

    width = 192  # llama.cpp refuses an assistant as wide as its main model
    draft = TinyModel(draft_path, "gemma4-assistant", layers=2, width=width)
    draft.out.add_nextn_predict_layers(2)
    draft.out.add_uint32("gemma4-assistant.embedding_length_out", WIDTH)
    widen = np.eye(width, WIDTH)
    draft.tensors |= {
        "nextn.pre_projection.weight": np.hstack([widen, draft.noise(width, WIDTH)]),
        "nextn.post_projection.weight": widen.T.copy(),
        "output_norm.weight": np.ones(width),
        "token_embd.weight": np.pad(model.tensors["output.weight"], [(0, 0), (0, width - WIDTH)]),
    }
    for n in range(2):
        draft.add_block(n)
        draft.tensors[f"blk.{n}.layer_output_scale.weight"] = np.ones(1)
    draft.write()


def _write_long_and_dspark(path: Path, draft_path: Path) -> None:
    small_cache = {"head": 32, "kv_heads": 1, "context": 1 << 19}
    model = TinyModel(path, "llama", **small_cache)
    model.add_trunk(embedding_size=150)
    model.write()

    # As with the real one, its embeddings and output layer are the main model's.
    draft = TinyModel(draft_path, "dflash", layers=1, **small_cache)
    draft.out.add_uint32("dflash.block_size", 8)
    draft.out.add_array("dflash.target_layers", [2, 4])
    draft.out.add_mask_token_id(3)
    draft.tensors |= {
        "fc.weight": draft.noise(WIDTH, 2 * WIDTH),
        "enc.output_norm.weight": np.ones(WIDTH),
        "output_norm.weight": np.full(WIDTH, 0.05),  # so that the Markov head decides
        "markov_w1.weight": model.tensors["token_embd.weight"] * np.sqrt(WIDTH) / 150,
        "markov_w2.weight": model.tensors["output.weight"],
        "conf_proj.weight": np.zeros((1, 2 * WIDTH)),
        "conf_proj.bias": np.full(1, 5),  # always confident
    }
    draft.add_block(0)
    draft.write()


def _write_projector(path: Path) -> None:
    """Write Gemma 3's kind of projector: 8 by 8 patches, pooled to 2 by 2 tokens."""
    width, patch, side = 32, 4, 8
    file = RandomFile(path, "clip")
    out = file.out
    out.add_type("mmproj")
    out.add_clip_has_vision_encoder(True)
    out.add_clip_projector_type("gemma3")
    out.add_vision_image_size(patch * side)
    out.add_vision_patch_size(patch)
    out.add_vision_embedding_length(width)
    out.add_vision_feed_forward_length(2 * width)
    out.add_vision_projection_dim(WIDTH)
    out.add_vision_block_count(1)
    out.add_vision_head_count(1)
    out.add_vision_attention_layernorm_eps(1e-6)
    out.add_vision_image_mean([0.5] * 3)
    out.add_vision_image_std([0.5] * 3)
    file.tensors = {
        "v.patch_embd.weight": file.noise(width, 3, patch, patch),
        "v.position_embd.weight": file.noise(side * side, width),
        **{f"v.blk.0.ln{n}.weight": np.ones(width) for n in (1, 2)},
        **{f"v.blk.0.attn_{part}.weight": file.noise(width, width) for part in [*"qkv", "out"]},
        "v.blk.0.ffn_up.weight": file.noise(2 * width, width),
        "v.blk.0.ffn_down.weight": file.noise(width, 2 * width),
        "mm.soft_emb_norm.weight": np.ones(width),
        "mm.input_projection.weight": file.noise(width, WIDTH),
    }
    file.write()
