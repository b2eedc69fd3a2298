"""Runs the checks of one model on one of its groups."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from proxy.catalog.models import Deployment, Model
from proxy.catalog.preflight import missing_files
from proxy.errors import DealerError
from proxy.llama import flags
from proxy.llama.binary import Device, find_program
from proxy.llama.claims import runs_on_cpu
from proxy.llama.devices import Numbering, canonical
from proxy.llama.flags import CommandLine
from proxy.tools.doctor import options, splits
from proxy.tools.doctor.bandwidth import bandwidth_of, ceiling
from proxy.tools.doctor.binaries import Binaries, Binary
from proxy.tools.doctor.box import family
from proxy.tools.doctor.estimate import Files, Need
from proxy.tools.doctor.findings import Check, Finding, Severity
from proxy.tools.doctor.memory import MemoryCheck
from proxy.tools.doctor.usage import check_flags
from proxy.tools.doctor.weights import Weights

_BUILT_IN_MODEL = re.compile(r"--(?!spec-).*-(?:default|spec)")  # as in --gpt-oss-20b-default


@dataclass(frozen=True)
class Footprint:
    model: str
    group: str
    context: int
    context_shrinks: bool  # llama.cpp takes as much more than `context` as fits
    cache_known: bool
    needs: Mapping[str, Need]
    sizes: Mapping[str, int]
    ceiling: float | None  # tokens a second


class ModelChecker:
    def __init__(self, machine: Mapping[str, Device], bandwidth: float | None) -> None:
        """`machine` has the cards to assume where a binary cannot be asked."""
        self.footprints: list[Footprint] = []
        self._machine = machine
        self._bandwidth = bandwidth
        self._binaries = Binaries()

    def check(self, model: Model) -> Iterator[Finding]:
        mask = model.secrets.mask
        for deployment in model.deployments:
            several = len(model.deployments) > 1
            subject = f"{model.name} on {deployment.group}" if several else model.name
            for found in self._check(model, deployment):
                yield replace(found, problem=mask(found.problem), fix=mask(found.fix)).about(
                    subject
                )

    def _check(self, model: Model, deployment: Deployment) -> Iterator[Finding]:
        for problem in missing_files(deployment):
            fix = "correct the path or its permissions, or install or download what is missing"
            yield Finding(Severity.ERROR, Check.MISSING_FILE, problem, fix)
        yield from _check_claim(deployment)
        if not deployment.is_llama:
            return
        line = deployment.command_line()
        damage: list[Finding] = []
        parts = (flags.MODEL, flags.DRAFT_MODEL, flags.PROJECTOR)
        files = Files(*(_read(line.weight_files(flag), damage) for flag in parts))
        yield from damage

        # A wrapper script may do more than pass --help on, so only llama-server itself is asked.
        program = line.launcher[-1]
        binary = None
        if flags.is_llama_server(program) and not _names_a_model(line):
            problem, fix = "the command names no model", "add --model FILE, or -hf REPO"
            yield Finding(Severity.ERROR, Check.MISSING_FILE, problem, fix)
        if flags.is_llama_server(program) and find_program(program, line.env):
            binary = self._binaries.of(deployment, line)
            yield from _check_binary(binary, line, files)
        if runs_on_cpu(line):
            return
        devices = _as_seen_by(line, {**self._machine, **(binary.devices if binary else {})})
        if binary and not line.has(flags.DEVICE):
            devices = _as_seen_by(line, binary.devices)
        sizes = {card: device.total_bytes for card, device in devices.items()}
        yield from splits.check_tensor_split(line, files, binary)
        yield from splits.check_draft(line, files, sizes)
        yield from splits.check_fitting(line)
        memory = MemoryCheck(line, files, sizes)
        yield from memory.findings(model.settings.vram)
        if (needs := memory.least) and needs.cards:
            rates = {c: self._bandwidth or bandwidth_of(d.description) for c, d in devices.items()}
            names = {card: devices[card].name if card in devices else card for card in needs.cards}
            self.footprints.append(
                Footprint(
                    model.name,
                    deployment.group,
                    needs.context,
                    context_shrinks=needs is not memory.wanted,
                    cache_known=needs.cache_known,
                    needs={names[card]: need for card, need in needs.cards.items()},
                    sizes={names[card]: sizes[card] for card in needs.cards if card in sizes},
                    ceiling=ceiling(needs, rates, at_once=options.splits_tensors(line)),
                )
            )


def _names_a_model(line: CommandLine) -> bool:
    sources = (flags.MODEL, flags.HF_REPO, flags.MODEL_URL, flags.DOCKER_REPO)
    return line.has(*sources) or any(map(_BUILT_IN_MODEL.fullmatch, line.args))


def _read(shards: list[Path], damage: list[Finding]) -> Weights | None:
    if not shards or not all(os.access(shard, os.R_OK) for shard in shards):
        return None
    try:
        return Weights.read(shards)
    except DealerError as error:
        fix = "name a GGUF file, or download this one again"
        damage.append(Finding(Severity.ERROR, Check.DAMAGED_FILE, str(error), fix))
        return None


def _as_seen_by(line: CommandLine, devices: Mapping[str, Device]) -> dict[str, Device]:
    """By the names that the command's own mask gives them, and in that order."""
    numbering, seen = Numbering(os.environ, line.env), {}
    for name, device in devices.items():
        try:
            seen[numbering.to_model(name)] = device
        except ValueError:
            continue
    return dict(sorted(seen.items(), key=lambda item: (len(item[0]), item[0])))


def _check_binary(binary: Binary, line: CommandLine, files: Files) -> Iterator[Finding]:
    if binary.options is None:
        fix = f"run `{binary.name} --help` to see why; often a library is not on LD_LIBRARY_PATH"
        yield Finding(Severity.ERROR, Check.BINARY, f"{binary.name} does not run", fix)
        return
    if binary.options:
        yield from check_flags(line.args, binary.options, binary.name)
    yield from _check_listed(binary, line)
    for weights in filter(None, (files.model, files.draft)):
        if not binary.knows(architecture := weights.header.architecture):
            problem = f"{binary.name} does not know the {architecture} architecture"
            fix = "update llama.cpp, or name a build that does in this model's cmd"
            yield Finding(Severity.ERROR, Check.ARCHITECTURE, problem, fix)


def _check_listed(binary: Binary, line: CommandLine) -> Iterator[Finding]:
    if not (line.has(flags.DEVICE, flags.RPC) or binary.devices):
        problem = f"{binary.name} lists no card, so the model runs on the CPU"
        fix = "use a build for your cards; if the CPU is what you want, write --device none"
        yield Finding(Severity.WARNING, Check.UNLISTED_CARD, problem, fix)
    numbering = Numbering(os.environ, line.env)
    named = map(canonical, [*line.items(flags.DEVICE), *line.items(flags.DRAFT_DEVICE)])
    local = (card for card in named if family(card) not in ("none", "RPC"))
    ours = dict.fromkeys(name for card in local for name in numbering.to_proxy(card) or ())
    if absent := [card for card in ours if card not in binary.devices]:
        listed = ", ".join(binary.devices) or "none"
        yield Finding(
            Severity.ERROR,
            Check.UNLISTED_CARD,
            f"{binary.name} does not list {', '.join(absent)}; it lists {listed}",
            "use the names that it lists, or a build for these cards; "
            "masks such as ROCR_VISIBLE_DEVICES, and missing permissions, hide cards",
        )


def _check_claim(deployment: Deployment) -> Iterator[Finding]:
    if deployment.warning and len(deployment.cards) > 1:
        cause, _, fix = deployment.warning.partition("; ")
        problem = f"{cause}, so it claims {', '.join(deployment.cards)} and keeps others off them"
        yield Finding(Severity.NOTE, Check.WIDE_CLAIM, problem, fix)
