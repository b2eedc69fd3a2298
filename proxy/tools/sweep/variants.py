"""Every combination of the axes, resolved by the same code as the proxy's own models."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from pydantic import ValidationError

from proxy.catalog.build import build_catalog
from proxy.catalog.models import Catalog, Deployment, Model
from proxy.config.load import explain
from proxy.config.schema import Config
from proxy.errors import DealerError, SettingError
from proxy.kv.identity import declared_key, digest
from proxy.llama.binary import find_program
from proxy.llama.flags import CommandLine
from proxy.tools.sweep.axes import GROUP, SET, UNSET, Axis, Choice, Spellings, split_options
from proxy.tools.sweep.edits import edited

MOST_VARIANTS = 2000
AS_CONFIGURED = "as configured"
_TUNING_VARIABLES = ("GGML_", "LLAMA_", "CUDA_", "HIP_", "HSA_", "ROCR_", "OMP_", "VK_", "LD_")


@dataclass(frozen=True)
class Variant:
    label: str
    values: tuple[str, ...]  # one for each axis
    choices: tuple[Choice, ...]
    config: Config
    model: Model
    key: str  # changes with its command, its variables, its binary and its files
    problem: str | None = None  # why it cannot be configured; `model` is then the original
    is_baseline: bool = False

    @property
    def deployment(self) -> Deployment:
        return self.model.deployments[0]


class Grid:
    """Its methods block."""

    def __init__(
        self, catalog: Catalog, model: Model, axes: Sequence[Axis], spellings: Spellings
    ) -> None:
        self.catalog = catalog
        self.model = model
        self.axes = axes
        self._spellings = spellings

    def variants(self) -> list[Variant]:
        """The baseline first. Combinations that come to the same command count once."""
        count = math.prod(len(axis.choices) for axis in self.axes)
        if count > MOST_VARIANTS:
            raise DealerError(
                f"that makes {count} variants, and a sweep takes {MOST_VARIANTS}; "
                "vary fewer things at a time"
            )
        first = self.variant(())
        values = tuple(self._configured(axis, first.deployment) for axis in self.axes)
        first = replace(first, label=AS_CONFIGURED, values=values, is_baseline=True)
        found = {first.key: first}
        for choices in itertools.product(*(axis.choices for axis in self.axes)):
            variant = self.variant(choices)
            if choices and variant.key == first.key and found[first.key] is first:
                label = f"{variant.label} ({AS_CONFIGURED})"
                found[first.key] = replace(variant, label=label, is_baseline=True)
            found.setdefault(variant.key, variant)
        return list(found.values())

    def variant(self, choices: Sequence[Choice]) -> Variant:
        config, model, problem = self.catalog.config, self.model, None
        try:
            config = edited(config, model.name, choices, self._spellings)
            model = build_catalog(config).models[model.name]
        except ValidationError as error:
            problem = explain(error.errors()[0])[1]
        except (SettingError, ValueError) as error:
            problem = str(error)
        mask = model.secrets.mask
        label = mask(" ".join(choice.label for choice in choices))
        values = tuple(mask(choice.value) for choice in choices)
        key = digest(label) if problem else self._key(model.name, model.deployments[0])
        return Variant(label, values, tuple(choices), config, model, key, problem and mask(problem))

    def _configured(self, axis: Axis, deployment: Deployment) -> str:
        if axis.name == GROUP:
            return deployment.group
        if axis.choices[0].env:
            return self.model.secrets.mask(deployment.environment().get(axis.name, UNSET))
        if " " in axis.name:
            return AS_CONFIGURED
        option = self._spellings.find(split_options(deployment.command_line().args), axis.name)
        return self.model.secrets.mask(" ".join(option[1:]) or SET) if option else UNSET

    def _key(self, name: str, deployment: Deployment) -> str:
        line = deployment.command_line()
        # A switch keeps its spelling, since --mmap and --no-mmap are one flag.
        options = [
            (self._spellings.name(flag) if values else flag, values)
            for flag, *values in split_options(line.args)
        ]
        options.sort(key=lambda option: self._spellings.name(option[0]))
        in_order = [word for flag, values in options for word in (flag, *values)]
        tuning = {k: v for k, v in line.env.items() if k.startswith(_TUNING_VARIABLES)}
        return digest(
            declared_key(name, CommandLine([*line.launcher, *in_order], line.env)),
            (line.launcher, options, deployment.cards),
            sorted((tuning | dict(deployment.env)).items()),
            list(_stamps([*line.weight_files(), *_libraries(line)])),
        )


def _libraries(line: CommandLine) -> list[Path]:
    """A rebuild of llama.cpp may leave the program as it was, and change only these."""
    program = find_program(line.launcher[-1], line.env)
    folders = [program.resolve().parent, program.resolve().parent.parent / "lib"] if program else []
    return [path for folder in folders for path in _libraries_in(folder)]


@cache
def _libraries_in(folder: Path) -> list[Path]:
    return sorted([*folder.glob("libggml*.so"), *folder.glob("libllama*.so")])


def _stamps(files: Sequence[Path]) -> Iterator[tuple[int, int]]:
    for file in files:
        with contextlib.suppress(OSError):
            status = file.stat()
            yield status.st_size, status.st_mtime_ns
