"""The names that clients are offered, and what a request under each can count on."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from proxy.catalog.load_reports import LoadReports
from proxy.catalog.metadata import Metadata, metadata_of
from proxy.catalog.models import Catalog, Model


def offered_names(catalog: Catalog) -> list[str]:
    """Models, pools, and those aliases that change the request."""
    return [
        name
        for name in catalog.listed_names()
        if (alias := catalog.names[name][0].model.settings.aliases.get(name)) is None
        or alias.defaults
        or alias.overrides
        or alias.remove
    ]


class _Known(NamedTuple):
    model: Model
    files: set[Path]
    basis: object
    metadata: Metadata


class Listing:
    """Remembers what it has worked out, since the chat page asks twice a second during a load."""

    def __init__(self, reports: LoadReports) -> None:
        self._reports = reports
        self._known: dict[str, _Known] = {}

    def metadata(self, catalog: Catalog, names: Sequence[str]) -> dict[str, Metadata]:
        """Blocks while it reads GGUF headers."""
        return {
            name: _common({t.model.name: self._of(t.model) for t in catalog.resolve(name)})
            for name in names
        }

    def _of(self, model: Model) -> Metadata:
        known = self._known.get(model.name)
        if known and known.model is model:
            files = known.files
        else:
            lines = (d.command_line() for d in model.deployments if d.is_llama)
            known, files = None, {file for line in lines for file in line.weight_files()}
        report = self._reports.of(model)
        basis = report, list(map(_version, files))
        if not known or known.basis != basis:
            known = self._known[model.name] = _Known(
                model, files, basis, metadata_of(model, report)
            )
        return known.metadata


def _version(file: Path) -> tuple[int, int] | None:
    try:
        stat = file.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns


def _common(members: dict[str, Metadata]) -> Metadata:
    """A pool's request may go to any member."""
    first, *others = every = members.values()
    if not others:
        return first
    warnings = (
        t.warning if t.context else f"that of {name} is unknown" for name, t in members.items()
    )
    return Metadata(
        min(filter(None, (t.context for t in every)), default=None),
        tuple(kind for kind in first.inputs if all(kind in t.inputs for t in others)),
        all(t.chats for t in every),
        next(filter(None, warnings), None),
    )
