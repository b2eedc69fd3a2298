"""Checks a deployment's files and flags against each other, and against its binary."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from proxy.catalog.memory import devices_of, model_devices
from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.preflight import missing_files
from proxy.errors import DealerError
from proxy.llama import flags, settings
from proxy.llama.binary import list_devices, refuses
from proxy.llama.devices import canonical, is_cpu
from proxy.llama.files import find_program
from proxy.llama.flags import Flag
from proxy.llama.gguf import Header, Layout, read_layout
from proxy.llama.memory import can_measure
from proxy.tools.check import splits_rows_in_vain
from proxy.tools.doctor.binaries import ArchitectureSupport
from proxy.tools.doctor.findings import Check, Finding, Severity
from proxy.tools.doctor.machine import family

_LEVEL_THAT_LOGS_LAYERS = 4
# Their files state a sliding window that llama.cpp does not use.
_UNUSED_WINDOWS = ("llama", "phi3", "qwen2", "qwen3")


@dataclass(frozen=True)
class Weights:
    """A model's keys, and the sizes of the tensors of all its shards."""

    header: Header
    tensor_bytes: Mapping[str, int]

    @property
    def has_own_output(self) -> bool:
        """Whether it has an output layer, which may be its embeddings a second time."""
        return not self.tensor_bytes.keys().isdisjoint(("output.weight", "token_embd.weight"))


class CommandChecker:
    """Checks one deployment after another, and reads each file only once. It blocks."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._architectures = ArchitectureSupport()
        self._layouts: dict[Path, Layout] = {}

    def weights(self, deployment: Deployment, flag: Flag) -> Weights | None:
        """Return a flag's file, or None if there is none here. Raises DealerError if damaged."""
        shards = deployment.command_line().weight_files(flag)
        if not shards or not all(os.access(shard, os.R_OK) for shard in shards):
            return None
        self._layouts |= {s: read_layout(s) for s in shards if s not in self._layouts}
        sizes = {n: size for s in shards for n, size in self._layouts[s].tensor_bytes.items()}
        return Weights(self._layouts[shards[0]].header, sizes)

    def check(self, model: Model, deployment: Deployment) -> Iterator[Finding]:
        for problem in missing_files(deployment):
            fix = "correct the path or its permissions, or install or download what is missing"
            yield Finding(Severity.ERROR, Check.MISSING_FILE, problem, fix)
        if (warning := deployment.warning) and len(deployment.cards) > 1:
            claim = f"so it claims {', '.join(deployment.cards)} and keeps others off them"
            yield Finding(Severity.NOTE, Check.WIDE_CLAIM, f"{warning.cause}, {claim}", warning.fix)
        if not deployment.is_llama:
            return
        files: dict[Flag, Weights] = {}
        for flag in (flags.MODEL, flags.DRAFT_MODEL, flags.PROJECTOR):
            try:
                if weights := self.weights(deployment, flag):
                    files[flag] = weights
            except DealerError as error:
                fix = "name a GGUF file, or download this one again"
                yield Finding(Severity.ERROR, Check.DAMAGED_FILE, str(error), fix)
        main, draft = files.get(flags.MODEL), files.get(flags.DRAFT_MODEL)
        yield from self._check_binary(deployment, main, draft)
        yield from self._check_split(deployment, main)
        yield from self._check_draft_cards(deployment, draft)
        yield from _check_heads(deployment, main, draft)
        yield from _check_fitting(deployment)
        if main and model.settings.kv_cache and self._catalog.config.kv_cache.enabled:
            yield from _check_slot_files(deployment, main.header)

    def _check_binary(self, deployment: Deployment, *files: Weights | None) -> Iterator[Finding]:
        line = deployment.command_line()
        program = line.program
        if deployment.help is None:
            # A wrapper script has not been asked, since it might start its model instead.
            if line.names_llama_server and find_program(program, line.env):
                fix = f"run `{program} --help` to see why; often LD_LIBRARY_PATH lacks a library"
                yield Finding(Severity.ERROR, Check.BINARY, f"{program} does not run", fix)
            return
        if not settings.has_model(line):
            problem, fix = "the command names no model", "add --model FILE, or -hf REPOSITORY"
            yield Finding(Severity.ERROR, Check.MISSING_FILE, problem, fix)
        for mistake in deployment.help.mistakes(line.args, program):
            severity = Severity.ERROR if refuses(line, mistake) else Severity.WARNING
            yield Finding(severity, Check.FLAG, mistake.cause, mistake.fix)
        yield from _check_listed(deployment)
        yield from _check_peer_access(deployment)
        for architecture in (weights.header.architecture for weights in files if weights):
            if self._architectures.is_unknown(line, architecture):
                problem = f"{program} does not know the {architecture} architecture"
                fix = "update llama.cpp, or name a build that does in this model's cmd"
                yield Finding(Severity.ERROR, Check.ARCHITECTURE, problem, fix)

    def _check_split(self, deployment: Deployment, main: Weights | None) -> Iterator[Finding]:
        line = deployment.command_line()
        use_layers = "use `split: layer` in its group, or --split-mode layer in its command"
        if can_measure(deployment.help) and splits_rows_in_vain(deployment):
            problem = "today's llama.cpp splits by row only on SYCL and Hexagon cards"
            yield Finding(
                Severity.ERROR, Check.TENSOR_SPLIT, problem, f"try tensor, or {use_layers}"
            )
        if line.get(flags.SPLIT_MODE) != "tensor":
            return
        if (line.get(flags.FLASH_ATTENTION) or "").lower() in ("off", "0", "false", "disabled"):
            problem = "a tensor split needs flash attention, which the command turns off"
            yield Finding(Severity.ERROR, Check.TENSOR_SPLIT, problem, "write --flash-attn on")
        architecture = main.header.architecture if main and deployment.help else None
        if architecture and self._architectures.lacks_tensor_split(line, architecture):
            problem = f"{line.program} refuses a tensor split of the {architecture} architecture"
            yield Finding(Severity.ERROR, Check.TENSOR_SPLIT, problem, use_layers)

    def _check_draft_cards(
        self, deployment: Deployment, draft: Weights | None
    ) -> Iterator[Finding]:
        """Check that a draft which borrows the model's output layer runs where that layer is."""
        line = deployment.command_line()
        borrows = draft is not None and (
            not draft.has_own_output or draft.header.architecture.endswith("assistant")
        )
        kinds = set(line.all_items(flags.SPEC_TYPE)) - {"draft-simple"}
        may_borrow = any(kind.startswith("draft-") for kind in kinds)
        if not (line.has(flags.DRAFT_DEVICE) and settings.may_load_draft(line)):
            return
        devices = model_devices(deployment, devices_of(deployment, self._catalog))
        shares = settings.stated_split(line, len(devices)) or [1] * len(devices)
        used = [device for device, share in zip(devices, shares, strict=True) if share]
        needed = used if line.get(flags.SPLIT_MODE) == "tensor" else used[-1:]
        placed = [canonical(name) for name in line.items(flags.DRAFT_DEVICE) if name != "none"]
        if (borrows or may_borrow) and not set(needed) <= set(placed):
            yield Finding(
                Severity.ERROR if borrows else Severity.WARNING,
                Check.DRAFT_CARDS,
                f"the draft is on {', '.join(placed) or 'the CPU'}, but it "
                f"{'shares' if borrows else 'may share'} tensors that the model keeps on "
                f"{', '.join(needed)}, and then fails to load",
                f"write --spec-draft-device {','.join(needed)}, or leave that flag out",
            )


def _check_listed(deployment: Deployment) -> Iterator[Finding]:
    """Check the command's cards against those that its binary lists under the command's masks."""
    line = deployment.command_line()
    listed = [device.name for device in list_devices(line.launcher, line.env) or ()]
    if not (listed or line.has(flags.DEVICE, flags.RPC)):
        problem = f"{line.program} lists no card, so the model runs on the CPU"
        fix = "use a build for your cards; if the CPU is what you want, write --device none"
        yield Finding(Severity.WARNING, Check.UNLISTED_CARD, problem, fix)
    named = map(canonical, [*line.items(flags.DEVICE), *line.items(flags.DRAFT_DEVICE)])
    local = (card for card in named if family(card) not in ("none", "RPC") and not is_cpu(card))
    if absent := [card for card in dict.fromkeys(local) if card not in listed]:
        yield Finding(
            Severity.ERROR,
            Check.UNLISTED_CARD,
            f"{line.program} does not list {', '.join(absent)}; "
            f"it lists {', '.join(listed) or 'none'}",
            "use the names that it lists, or a build for these cards; "
            "masks such as ROCR_VISIBLE_DEVICES, and missing permissions, hide cards",
        )


def _check_peer_access(deployment: Deployment) -> Iterator[Finding]:
    line = deployment.command_line()
    if "GGML_CUDA_P2P" not in line.env:
        return
    listed = [device.name for device in list_devices(line.launcher, line.env) or ()]
    seen, held = (
        [card for card in cards if family(card) in ("CUDA", "ROCm")]
        for cards in (listed, deployment.cards)
    )
    if len(seen) > len(held):
        problem = "GGML_CUDA_P2P takes a little memory on every visible card, claimed or not"
        fix = "hide the other cards with a mask in the model's env, or unset the variable"
        yield Finding(Severity.WARNING, Check.PEER_TO_PEER, problem, fix)


def _check_heads(
    deployment: Deployment, main: Weights | None, draft: Weights | None
) -> Iterator[Finding]:
    """Check that multi-token prediction has heads: in the draft if there is one, else the model."""
    line = deployment.command_line()
    part, weights = ("draft", draft) if settings.may_load_draft(line) else ("model", main)
    if weights is None or "draft-mtp" not in line.all_items(flags.SPEC_TYPE):
        return
    has_tensors = any("nextn" in name for name in weights.tensor_bytes)
    if not (has_tensors and weights.header.number("nextn_predict_layers")):
        yield Finding(
            Severity.ERROR,
            Check.MTP,
            f"--spec-type draft-mtp needs MTP heads, and the {part}'s file has none",
            "download a file that kept them, name their own file with --spec-draft-model, "
            "or remove the flag",
        )


def _check_fitting(deployment: Deployment) -> Iterator[Finding]:
    line = deployment.command_line()
    level = line.number(flags.VERBOSITY) or 0
    if settings.may_spill(line) and level < _LEVEL_THAT_LOGS_LAYERS and not line.has(flags.VERBOSE):
        yield Finding(
            Severity.WARNING,
            Check.SILENT_FIT,
            "llama.cpp may move layers to the CPU to fit, and at this verbosity does not say so; "
            "the status and the metrics cannot show its layers on GPU",
            "write -ngl all, so that a model that does not fit fails; or add -lv 4, which on CUDA "
            "also takes a little memory on every visible card",
        )


def _check_slot_files(deployment: Deployment, header: Header) -> Iterator[Finding]:
    """Say what keeps a model's conversations from being restored after a swap."""
    line, help = deployment.command_line(), deployment.help
    has_window = header.number("attention.sliding_window") and (
        header.architecture not in _UNUSED_WINDOWS
    )
    needs_checkpoints = has_window or header.number("ssm.state_size")
    # This flag is a little older than checkpoints in slot files. The proxy goes by a saved file.
    is_old = help is not None and not help.knows("--checkpoint-min-step")
    lost = "so its conversations are not kept across swaps"
    if is_old and needs_checkpoints:
        problem, fix = f"this build's slot files lack checkpoints, {lost}", "update llama.cpp"
    elif is_old and settings.has_draft(line):
        problem = "this build's slot files lack the draft's state, so it drafts worse after a swap"
        fix = "update llama.cpp"
    elif has_window and line.has(flags.FULL_WINDOW):
        problem, fix = f"a slot file holds too little for --swa-full, {lost}", "remove --swa-full"
    elif needs_checkpoints and line.number(flags.CHECKPOINTS) == 0:
        problem, fix = f"it makes no checkpoints, {lost}", "remove --ctx-checkpoints 0"
    else:
        return
    yield Finding(Severity.NOTE, Check.KV_CACHE, problem, fix)
