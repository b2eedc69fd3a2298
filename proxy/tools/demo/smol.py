"""Writes SmolLM2-135M-Instruct (Apache-2.0) from the Hugging Face hub as a GGUF file."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy the bfloat16 that the weights use)
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
Quantisation = gguf.GGMLQuantizationType


def write_smol(path: Path, quantisation: Quantisation = Quantisation.Q8_0) -> None:
    """Download the model, unless the hub's cache has it, and convert it."""
    config = _hub_json("config.json")
    out = gguf.GGUFWriter(path, "llama")
    out.add_name(path.stem)
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_block_count(config["num_hidden_layers"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    add_tokenizer(out)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(hf_hub_download(REPOSITORY, "model.safetensors")).items():
        weight = stored.astype(np.float32)
        if "q_proj" in name:
            weight = _pair_rotary_halves(weight, config["num_attention_heads"])
        elif "k_proj" in name:
            weight = _pair_rotary_halves(weight, config["num_key_value_heads"])
        kind = quantisation if weight.ndim == 2 else Quantisation.F32
        target = names.get_name(name, try_suffixes=(".weight",))
        assert target, name
        out.add_tensor(target, gguf.quantize(weight, kind), raw_dtype=kind)
    finish(out)


def add_tokenizer(out: gguf.GGUFWriter) -> list[str]:
    """Add SmolLM2's vocabulary and chat template, and return the tokens."""
    config, tokenizer = _hub_json("config.json"), _hub_json("tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    kinds = gguf.TokenType
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(tokens)
    out.add_token_types([kinds.CONTROL if token in special else kinds.NORMAL for token in tokens])
    out.add_token_merges(tokenizer["model"]["merges"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])
    out.add_add_bos_token(False)
    out.add_chat_template(_hub_json("tokenizer_config.json")["chat_template"])
    return tokens


def finish(out: gguf.GGUFWriter) -> None:
    """Write out all that was added, and close the file."""
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


@cache
def _hub_json(name: str) -> Any:
    return json.loads(Path(hf_hub_download(REPOSITORY, name)).read_bytes())


def _pair_rotary_halves(weight: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Reorder each head's rows: llama.cpp's RoPE pairs adjacent rows, the hub's the two halves."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)
