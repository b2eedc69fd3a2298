"""What each model's last load reported, remembered across restarts."""

import asyncio
import contextlib
import hashlib
import logging
import tempfile
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from proxy.catalog.models import Model

log = logging.getLogger("dealer")


class LoadReport(BaseModel):
    command: str  # a digest, so that a report does not outlive the settings it describes
    load_seconds: float
    context: int | None = None  # per slot
    inputs: list[str] | None = None  # modalities


class _File(BaseModel):
    format: Literal[1] = 1
    models: dict[str, LoadReport] = {}


class LoadReports:
    """Everything here can be measured again, so a file that cannot be read is ignored."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "loads.json"
        self._file = _File()
        self._writing = asyncio.Lock()
        with contextlib.suppress(OSError, ValidationError):
            self._file = _File.model_validate_json(self._path.read_bytes())

    def of(self, model: Model) -> LoadReport | None:
        report = self._file.models.get(model.name)
        return report if report and report.command == _digest(model) else None

    def load_seconds(self) -> dict[str, float]:
        return {name: report.load_seconds for name, report in self._file.models.items()}

    async def record(self, model: Model, load_seconds: float, props: Any) -> None:
        """`props` is the server's answer to /props, if it gave one."""
        report = LoadReport(command=_digest(model), load_seconds=load_seconds)
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
            report.context = int(props["default_generation_settings"]["n_ctx"]) or None
            kinds = {"vision": "image", "audio": "audio"}
            report.inputs = ["text", *(v for k, v in kinds.items() if props["modalities"].get(k))]
        self._file.models[model.name] = report
        async with self._writing:
            await asyncio.to_thread(self._write, self._file.model_dump_json())

    def _write(self, text: str) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as scratch:
                draft = Path(scratch, self._path.name)
                draft.write_text(text, "utf-8")
                draft.replace(self._path)
        except OSError as error:
            log.warning("cannot remember load times in %s: %s", self._path, error.strerror)


def _digest(model: Model) -> str:
    commands = [model.shown_command(deployment) for deployment in model.deployments]
    return hashlib.sha256(repr(commands).encode()).hexdigest()[:16]
