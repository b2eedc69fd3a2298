"""A model's context length, modalities and layers, as far as they are known without a load."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from proxy.catalog.load_reports import LoadReport
from proxy.catalog.models import Deployment, Model
from proxy.errors import DealerError
from proxy.llama import flags
from proxy.llama.claims import UNKNOWN_CARDS, runs_on_cpu
from proxy.llama.flags import CommandLine, Flag
from proxy.llama.gguf import Header, read_header

_NO_KV_UNIFIED = Flag(("--no-kv-unified", "-no-kvu"), takes_value=False)
_OVERRIDE_KV = Flag(("--override-kv",))
_ROPE_SCALING = (
    Flag(("--rope-scale",), "LLAMA_ARG_ROPE_SCALE"),
    Flag(("--rope-freq-scale",), "LLAMA_ARG_ROPE_FREQ_SCALE"),
)
_CELLS = 256  # llama.cpp rounds a context up to a multiple of this


@dataclass(frozen=True)
class Metadata:
    context: int | None  # per slot
    inputs: tuple[str, ...]
    chats: bool  # False for embedding and reranking models
    warning: str | None = None  # why a load may give another context


class _Context(NamedTuple):
    tokens: int
    warning: str | None = None


def metadata_of(model: Model, report: LoadReport | None) -> Metadata:
    """Blocks while it reads GGUF headers."""
    lines = [d.command_line() for d in model.deployments if d.is_llama]
    contexts = list(filter(None, map(_context, lines)))
    if model.settings.context:
        contexts = [_Context(model.settings.context)]
    elif report and report.context:
        differ = len({context.tokens for context in contexts}) > 1
        contexts = [_Context(report.context), *(contexts if differ else ())]
    # A request must fit wherever the model is placed, so of several groups the smallest counts.
    tokens, warning = min(contexts, key=lambda context: context.tokens, default=(None, None))
    inputs = ["text"]
    if report and report.inputs:
        inputs = report.inputs
    elif lines and (projector := _header(lines[0], flags.PROJECTOR)):
        inputs += ["image"] * projector.has_vision + ["audio"] * projector.has_audio
    chats = not (lines and lines[0].has(flags.EMBEDDINGS, flags.RERANK))
    return Metadata(tokens, tuple(inputs), chats, warning)


def layers_asked_for(deployment: Deployment, has_gpu: bool) -> tuple[int, int] | None:
    """Layers on GPU and in all, where the command leaves llama.cpp no choice. Blocks."""
    line = deployment.command_line()
    header = _header(line, flags.MODEL)
    if not header or not header.block_count:
        return None
    layers = header.block_count + 1  # llama.cpp counts the output layer too
    named = bool(line.items(flags.DEVICE))
    if runs_on_cpu(line) or not (named or (has_gpu and UNKNOWN_CARDS not in deployment.cards)):
        return 0, layers
    if line.get(flags.GPU_LAYERS) == "all":
        return layers, layers
    asked = line.number(flags.GPU_LAYERS)
    return None if asked is None or asked < 0 else (min(asked, layers), layers)


def _context(line: CommandLine) -> _Context | None:
    trained, asked = _trained_context(line), line.number(flags.CONTEXT)
    if not (whole := asked or trained):
        return None
    tokens = _rounded(_rounded(whole) // _shares(line))
    if trained and tokens > trained:
        scaled = line.has(*_ROPE_SCALING)
        return _Context(trained, "later builds allow more with RoPE scaling" if scaled else None)
    if asked is None and flags.is_on(line.get(flags.FIT) or "on") and not runs_on_cpu(line):
        return _Context(tokens, "without --ctx-size, llama.cpp lowers it until the model fits")
    return _Context(tokens, None if trained else "the model may have been trained for less")


def _trained_context(line: CommandLine) -> int | None:
    if overrides := re.findall(
        r"\w\.context_length=int:(\d+)", ",".join(line.values(_OVERRIDE_KV))
    ):
        return int(overrides[0])
    header = _header(line, flags.MODEL)
    return header.context_length if header else None


def _shares(line: CommandLine) -> int:
    """Into how many parts the context is cut. Left at its default, --parallel does not cut it."""
    slots = line.number(flags.PARALLEL) or -1
    if slots <= 1:
        return 1
    switches = flags.KV_UNIFIED.spellings + _NO_KV_UNIFIED.spellings
    last = [word for word in map(flags.spelling, line.args) if word in switches][-1:]
    unified = line.has(flags.KV_UNIFIED) and not set(last) & set(_NO_KV_UNIFIED.spellings)
    return 1 if unified else slots


def _rounded(tokens: int) -> int:
    return -(-tokens // _CELLS) * _CELLS


def _header(line: CommandLine, flag: Flag) -> Header | None:
    try:
        return next(map(read_header, line.weight_files(flag)), None)
    except DealerError:
        return None
