"""Splits and draft placements that llama.cpp refuses, and fitting that it keeps quiet about."""

from collections.abc import Iterator, Mapping

from proxy.llama import flags
from proxy.llama.flags import CommandLine
from proxy.tools.doctor import options
from proxy.tools.doctor.binaries import Binary
from proxy.tools.doctor.estimate import Files, Placement, is_head
from proxy.tools.doctor.findings import Check, Finding, Severity
from proxy.tools.doctor.options import DRAFT, MAIN

_KNOWN_REFUSALS = ("deepseek2", "deepseek32", "deepseek4", "glm-dsa")
_LEVEL_THAT_REPORTS_LAYERS = 4


def check_tensor_split(line: CommandLine, files: Files, binary: Binary | None) -> Iterator[Finding]:
    if line.get(flags.SPLIT_MODE) != "tensor":
        return
    if (line.get(options.FLASH_ATTENTION) or "").lower() in ("off", "0", "false", "disabled"):
        problem = "a tensor split needs flash attention, which the command turns off"
        yield Finding(Severity.ERROR, Check.TENSOR_SPLIT, problem, "write --flash-attn on")
    if files.model:
        architecture = files.model.header.architecture
        answer = binary.splits_by_tensor(architecture) if binary else None
        fix = "use `split: layer` in its group, or --split-mode layer in its command"
        if answer is False or (answer is None and architecture in _KNOWN_REFUSALS):
            problem = f"llama.cpp refuses a tensor split of the {architecture} architecture"
            yield Finding(Severity.ERROR, Check.TENSOR_SPLIT, problem, fix)
        elif architecture in _KNOWN_REFUSALS:
            # Some builds lack the refusal without having the support.
            problem = f"other builds refuse a tensor split of the {architecture} architecture"
            yield Finding(Severity.WARNING, Check.TENSOR_SPLIT, problem, f"if it fails, {fix}")


def check_draft(line: CommandLine, files: Files, sizes: Mapping[str, int]) -> Iterator[Finding]:
    """A draft that borrows the model's output layer or cache has to run where those are."""
    if not line.has(flags.DRAFT_MODEL, flags.DRAFT_HF_REPO):
        return
    draft = files.draft
    borrows = draft and (not draft.output_tensor or draft.header.architecture.endswith("assistant"))
    if not (borrows or is_head(line)):
        return
    needed = _output_cards(line, files, sizes)
    placed = options.devices(line, DRAFT, list(sizes))
    if set(needed) <= set(placed):
        return
    yield Finding(
        Severity.ERROR if borrows else Severity.WARNING,
        Check.DRAFT_CARDS,
        f"the draft is on {', '.join(placed) or 'the CPU'}, but it "
        f"{'shares' if borrows else 'may share'} tensors that the model keeps on "
        f"{', '.join(needed)}, and then fails to load",
        f"write --spec-draft-device {','.join(needed)}, or leave that flag out",
    )


def check_fitting(line: CommandLine) -> Iterator[Finding]:
    level = line.number(flags.VERBOSITY) or 0
    reports = level >= _LEVEL_THAT_REPORTS_LAYERS or line.has(options.VERBOSE)
    if options.may_spill(line) and not reports:
        yield Finding(
            Severity.WARNING,
            Check.SILENT_FIT,
            "llama.cpp may move layers to the CPU to fit, and at this verbosity does not say so; "
            "the status and the metrics cannot show its layers on GPU",
            "add -lv 4, or write -ngl all so that a model that does not fit fails",
        )


def _output_cards(line: CommandLine, files: Files, sizes: Mapping[str, int]) -> list[str]:
    layers = (files.model.header.block_count if files.model else None) or 1000
    cards = options.devices(line, MAIN, list(sizes))
    placement = Placement(line, MAIN, layers, dict.fromkeys(cards, 1) | dict(sizes))
    return list(placement.of_layer(layers))
