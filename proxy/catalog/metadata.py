"""What the model list says of each name: its context length and the inputs that it takes.

Before a load this comes from the command and the GGUF headers. What a load then reports is
remembered across restarts, for as long as the command stays the same.
"""

import asyncio
import contextlib
import hashlib
import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from proxy.catalog.models import Catalog, Deployment, Model
from proxy.concurrency import in_thread
from proxy.errors import DealerError
from proxy.llama import flags
from proxy.llama.devices import ALL_CARDS
from proxy.llama.flags import CommandLine, Flag
from proxy.llama.gguf import Header, read_header
from proxy.llama.settings import Context, context_per_slot, runs_on_cpu
from proxy.paths import write_json

log = logging.getLogger("dealer")

_HEADER_TIMEOUT = 1.0
_INPUT_OF_MODALITY = {"vision": "image", "audio": "audio", "video": "video"}


@dataclass(frozen=True)
class Metadata:
    """What a request under one name can count on."""

    context: int | None  # per slot
    inputs: tuple[str, ...]
    chats: bool  # False for embedding and reranking models
    warning: str | None = None  # why a load may give another context
    outputs: tuple[str, ...] = ("text",)


def offered_names(catalog: Catalog) -> list[str]:
    """Return the names of the model list: models, pools, and aliases that change the request."""
    return [
        name
        for name in catalog.listed_names()
        if (alias := catalog.names[name][0].model.settings.aliases.get(name)) is None
        or alias.changes_body
        or alias.priority is not None
    ]


class LoadReport(BaseModel):
    """What a model's last load showed."""

    command: str  # a digest, so that a report does not outlive the settings it describes
    load_seconds: float
    context: int | None = None  # per slot
    inputs: list[str] | None = None


class _ReportsFile(BaseModel):
    """The layout of loads.json."""

    format: Literal[1] = 1
    models: dict[str, LoadReport] = {}


class LoadReports:
    """Each model's last load, kept in loads.json. A damaged file is set aside and refilled."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "loads.json"
        self._file = _ReportsFile()
        self._writing = asyncio.Lock()
        with contextlib.suppress(OSError, ValidationError):
            self._file = _ReportsFile.model_validate_json(self._path.read_bytes())

    def of(self, model: Model) -> LoadReport | None:
        """Return the model's report, unless its command has changed since."""
        report = self._file.models.get(model.name)
        return report if report and report.command == _command_digest(model) else None

    def load_seconds(self, catalog: Catalog) -> dict[str, float]:
        """Return how long each model took to load with the command that it has now."""
        reports = {name: self.of(model) for name, model in catalog.models.items()}
        return {name: report.load_seconds for name, report in reports.items() if report}

    async def record(self, model: Model, load_seconds: float, props: Any) -> None:
        """Remember a load. `props` is the server's answer to /props, if it gave one."""
        report = LoadReport(command=_command_digest(model), load_seconds=load_seconds)
        # Another engine's /props may hold anything.
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
            report.context = int(props["default_generation_settings"]["n_ctx"]) or None
            has = props["modalities"].get
            report.inputs = [
                "text",
                *(kind for key, kind in _INPUT_OF_MODALITY.items() if has(key)),
            ]
        self._file.models[model.name] = report
        async with self._writing:
            try:
                await in_thread(write_json, self._path, self._file.model_copy(deep=True))
            except OSError as error:
                log.warning("cannot remember load times in %s: %s", self._path, error.strerror)


def _command_digest(model: Model) -> str:
    commands = [model.shown_command(deployment) for deployment in model.deployments]
    return hashlib.sha256(repr(commands).encode()).hexdigest()[:16]


class _Description:
    """One model's Metadata, worked out again only when a header or its report has changed."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._commands = [(d.command_line(), d.help) for d in model.deployments if d.is_llama]
        self.files = {
            file
            for line, _ in self._commands
            for flag in (flags.MODEL, flags.PROJECTOR)
            for file in line.weight_files(flag)[:1]
        }
        self._last: tuple[object, Metadata] | None = None

    def metadata(
        self, headers: Mapping[Path, Header | None], report: LoadReport | None
    ) -> Metadata:
        basis = report, [headers.get(file) for file in self.files]
        if self._last is None or self._last[0] != basis:
            self._last = basis, self._work_out(headers, report)
        return self._last[1]

    def _work_out(
        self, headers: Mapping[Path, Header | None], report: LoadReport | None
    ) -> Metadata:
        def header(line: CommandLine, flag: Flag) -> Header | None:
            return next(map(headers.get, line.weight_files(flag)), None)

        contexts = []
        for line, help in self._commands:
            weights = header(line, flags.MODEL)
            if context := context_per_slot(line, weights.context_length if weights else None, help):
                contexts.append(context)
        if self.model.settings.context:
            contexts = [Context(self.model.settings.context)]
        elif report and report.context:
            groups_differ = len({context.tokens for context in contexts}) > 1
            contexts = [Context(report.context), *(contexts if groups_differ else ())]
        # A request must fit wherever the model is placed, so of several groups the smallest counts.
        tokens, warning = min(contexts, key=lambda context: context.tokens, default=(None, None))

        first = self._commands[0][0] if self._commands else None
        inputs = ["text"]
        if report and report.inputs:
            inputs = report.inputs
        elif first and (projector := header(first, flags.PROJECTOR)):
            inputs += ["image"] * projector.has_vision + ["audio"] * projector.has_audio
        chats = not (first and first.has(flags.EMBEDDINGS, flags.RERANK))
        outputs = ["text"]
        if first and (weights := header(first, flags.MODEL)) and weights.value("decision.type"):
            outputs = ["decisions"]
        if first and (projector := header(first, flags.PROJECTOR)) and projector.generates_audio:
            outputs.append("audio")
        return Metadata(tokens, tuple(inputs), chats, warning, tuple(outputs))


class MetadataCache:
    """Gives the metadata of names in bounded time, however slowly model files open.

    Each file is read on at most one thread. While a read hangs, as on a sleeping NAS, that file's
    last known header stands, and only the first second of the hang is waited for.
    """

    def __init__(self, reports: LoadReports) -> None:
        self._reports = reports
        self._descriptions: dict[str, _Description] = {}
        self._headers: dict[Path, Header | None] = {}
        self._reads: dict[Path, tuple[asyncio.Future[None], float]] = {}  # with their deadlines

    async def metadata(self, catalog: Catalog, names: Sequence[str]) -> dict[str, Metadata]:
        """Return the metadata of each name. Raises ApiError for an unknown one."""
        members = {name: [target.model for target in catalog.resolve(name)] for name in names}
        models = {model.name: model for group in members.values() for model in group}
        descriptions = await in_thread(self._describe, models)
        # The folders' files have been read already, and a change to one makes a new catalog.
        self._headers |= (scanned := catalog.scan.headers())
        await self._refresh({file for d in descriptions for file in d.files if file not in scanned})
        of_model = await in_thread(self._work_out, descriptions)
        return {
            name: _common({model.name: of_model[model.name] for model in group})
            for name, group in members.items()
        }

    def _describe(self, models: Mapping[str, Model]) -> list[_Description]:
        found = []
        for name, model in models.items():
            known = self._descriptions.get(name)
            if known is None or known.model is not model:
                known = self._descriptions[name] = _Description(model)
            found.append(known)
        return found

    def _work_out(self, descriptions: list[_Description]) -> dict[str, Metadata]:
        return {
            d.model.name: d.metadata(self._headers, self._reports.of(d.model)) for d in descriptions
        }

    async def _refresh(self, files: set[Path]) -> None:
        for file in files:
            if file not in self._reads or self._reads[file][0].done():
                self._reads[file] = in_thread(self._read, file), time.monotonic() + _HEADER_TIMEOUT
                await asyncio.sleep(0)  # hundreds of threads take a while to start
        for read, deadline in map(self._reads.__getitem__, files):
            if not read.done() and (seconds := deadline - time.monotonic()) > 0:
                await asyncio.wait([read], timeout=seconds)

    def _read(self, file: Path) -> None:
        self._headers[file] = _header_of(file)


def _common(members: dict[str, Metadata]) -> Metadata:
    """Return what all members of a pool offer, since a request may go to any of them."""
    first, *others = every = members.values()
    if not others:
        return first
    warnings = (
        member.warning if member.context else f"that of {name} is unknown"
        for name, member in members.items()
    )
    return Metadata(
        min(filter(None, (member.context for member in every)), default=None),
        tuple(kind for kind in first.inputs if all(kind in member.inputs for member in others)),
        all(member.chats for member in every),
        next(filter(None, warnings), None),
        tuple(kind for kind in first.outputs if all(kind in member.outputs for member in others)),
    )


def layers_asked_for(deployment: Deployment, has_gpu: bool) -> tuple[int, int] | None:
    """Return the layers on GPU and in all, if the command leaves llama.cpp no choice. Blocks."""
    line = deployment.command_line()
    header = next(map(_header_of, line.weight_files(flags.MODEL)), None)
    if not header or not header.block_count:
        return None
    layers = header.block_count + 1  # llama.cpp counts the output layer too
    named = bool(line.items(flags.DEVICE))
    if runs_on_cpu(line) or not (named or (has_gpu and ALL_CARDS not in deployment.cards)):
        return 0, layers
    asked = layers if line.get(flags.GPU_LAYERS) == "all" else line.number(flags.GPU_LAYERS)
    return None if asked is None or asked < 0 else (min(asked, layers), layers)


def _header_of(file: Path) -> Header | None:
    try:
        return read_header(file)
    except DealerError:
        return None
