"""The size of each layer's KV cache or recurrent state, by llama.cpp's rules."""

from proxy.llama import flags
from proxy.llama.flags import CommandLine
from proxy.llama.gguf import Header
from proxy.tools.doctor import options
from proxy.tools.doctor.options import Role
from proxy.tools.doctor.weights import Weights

_BITS = {"f32": 32, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}
_BITS |= {"f16": 16, "bf16": 16}
# One layer in so many sees the whole context. These files do not say so themselves.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "llama4": 4}
_UNSTATED_WINDOWS = {"gemma2": 4096, "llama4": 8192}
_IGNORED_WINDOWS = ("llama", "phi3", "qwen2", "qwen3")
# Any other key under `attention.` may describe a cache that is smaller than these rules say.
_UNDERSTOOD = (
    *("head_count", "key_length", "value_length", "sliding_window", "shared_kv_layers", "causal"),
    *("layer_norm", "group_norm", "q_lora_rank", "kv_lora_rank", "scale", "output_scale"),
    *("temperature", "clamp_kqv", "max_alibi_bias"),
)
_KEY_TENSORS = {"attn_k", "attn_qkv", "attn_kv_a_mqa"}


def layer_caches(
    weights: Weights, line: CommandLine, role: Role, context: int
) -> dict[int, float] | None:
    """Bytes for each layer, or None if this kind of cache is not understood."""
    header = weights.header
    if weights.is_encoder or line.has(options.CACHE_ON_CPU):
        return {}
    key_bits, value_bits = (
        _BITS.get(line.get(f) or "f16") for f in (role.key_type, role.value_type)
    )
    windowed = _windowed_layers(header, weights.own_layers)
    if windowed is None or not (key_bits and value_bits and _is_understood(header)):
        return None
    slots, _ = options.slots(line)
    caches: dict[int, float] = {}
    sharing = header.number("attention.shared_kv_layers") or 0
    for layer in range(weights.own_layers - sharing):
        parts = set(weights.layers.get(layer, {}).values())
        if "ssm_conv1d" in parts:
            caches[layer] = slots * _state_bytes(header)
        elif parts & _KEY_TENSORS and not any(part.startswith("ssm_") for part in parts):
            keys, values = _widths(header, layer, layer in windowed)
            cells = _cells(line, context, _window(header) if layer in windowed else None)
            caches[layer] = cells * (keys * key_bits + values * value_bits) / 8
    return caches


def _is_understood(header: Header) -> bool:
    prefix = f"{header.architecture}.attention."
    keys = (key.removeprefix(prefix) for key in header.metadata if key.startswith(prefix))
    # A hybrid's other layers can only be told apart where they are state-space layers.
    if header.number("full_attention_interval") and not header.number("ssm.state_size"):
        return False
    return header.architecture != "deepseek4" and all(k.startswith(_UNDERSTOOD) for k in keys)


def _window(header: Header) -> int | None:
    if header.architecture in _IGNORED_WINDOWS:
        return None
    return header.number("attention.sliding_window") or _UNSTATED_WINDOWS.get(header.architecture)


def _windowed_layers(header: Header, count: int) -> set[int] | None:
    if not _window(header):
        return set()
    pattern = header.value("attention.sliding_window_pattern")
    if isinstance(pattern, tuple):
        return {layer for layer, slides in enumerate(pattern) if slides}
    period = header.number("attention.sliding_window_pattern")
    if period := period or _WINDOW_PERIODS.get(header.architecture):
        return {layer for layer in range(count) if (layer + 1) % period}
    return None


def _widths(header: Header, layer: int, windowed: bool) -> tuple[int, int]:
    """How many numbers a token leaves as keys, and as values."""

    def of_layer(key: str) -> int | None:
        value = header.value(f"attention.{key}")
        if isinstance(value, tuple):
            value = value[layer] if layer < len(value) else 0
        return value if isinstance(value, int) else None

    def length(key: str) -> int:
        even_share = (header.number("embedding_length") or 0) // (heads or 1)
        return (windowed and of_layer(f"{key}_swa")) or of_layer(key) or even_share

    heads = of_layer("head_count") or 0
    kept = heads if (stated := of_layer("head_count_kv")) is None else stated
    # Latent attention reads its values out of its keys.
    values = 0 if of_layer("key_length_mla") else length("value_length")
    return kept * length("key_length"), kept * values


def _cells(line: CommandLine, context: int, window: int | None) -> int:
    slots, unified = options.slots(line)
    streams = 1 if unified else slots
    cells = _padded(_padded(context) // streams)
    if window and not line.has(flags.FULL_WINDOW):
        microbatch = line.number(flags.MICROBATCH) or 512
        cells = _padded(min(cells, window * slots // streams + microbatch))
    return cells * streams


def _padded(cells: int) -> int:
    return cells + -cells % 256


def _state_bytes(header: Header) -> int:
    kernel, inner, state, groups = (
        header.number(f"ssm.{key}") or 0
        for key in ("conv_kernel", "inner_size", "state_size", "group_count")
    )
    return 4 * (max(kernel - 1, 0) * (inner + 2 * groups * state) + state * inner)
