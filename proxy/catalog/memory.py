"""Remembers what each command needs on its cards, until its files, its binary or its flags change.

One command has a *footprint* for each *variant*: a way of dividing it among cards, at one context
size. Needs are kept by position, so that one measurement serves any choice of cards.
"""

import contextlib
import hashlib
import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError

from proxy.catalog.files import file_stamps
from proxy.catalog.models import Catalog, Deployment
from proxy.llama import flags, settings
from proxy.llama.devices import canonical, family_and_number, is_cpu, is_rpc
from proxy.llama.files import file_stamp
from proxy.llama.memory import HOST, Measurement, Need
from proxy.paths import cache_folder, write_json

log = logging.getLogger("dealer")


class Variant(NamedTuple):
    """What the proxy adds to a command for one measurement or launch."""

    split: tuple[int, ...] = ()  # for --tensor-split; with `groups: auto`, none means the CPU
    context: int | None = None

    def added_to(self, deployment: Deployment) -> Deployment:
        line = deployment.command_line()
        if len(self.split) > 1:
            # Left alone, llama.cpp divides by the memory that happens to be free, not as measured.
            line.set(flags.TENSOR_SPLIT, ",".join(map(str, self.split)))
        if self.context:
            line.set(flags.CONTEXT, str(self.context))
        return replace(deployment, argv=line.argv)

    def __str__(self) -> str:
        return f"{','.join(map(str, self.split))}@{self.context or ''}"


class Footprint(BaseModel, frozen=True):
    """What one variant of a command takes. The tuples follow the order of its cards."""

    context: int
    needs: tuple[Need, ...]
    sizes: tuple[int, ...]  # of the cards that it was measured on; 0 where llama.cpp did not say
    seen: tuple[int, ...] = ()  # the VRAM that the latest load took, by the cards' sensors
    floors: tuple[int, ...] = ()  # just more than the room in which a load ran out of memory

    @classmethod
    def of(
        cls, measured: Measurement, deployment: Deployment, devices: Mapping[str, str]
    ) -> "Footprint":
        """Arrange a measurement by the deployment's cards. `devices` is from `devices_of`."""
        needs, sizes = [], []
        for card in deployment.cards:
            names = [HOST] if is_cpu(card) else [name for name in devices if devices[name] == card]
            needs.append(sum((measured.needs.get(name, Need()) for name in names), Need()))
            sizes.append(sum(measured.sizes.get(name, 0) for name in names))
        return cls(context=measured.context, needs=tuple(needs), sizes=tuple(sizes))

    @property
    def total(self) -> int:
        return sum(need.total for need in self.needs)

    def corrected(self, loaded: "Footprint", seen: tuple[int, ...]) -> "Footprint":
        """Take over the buffers that a server reported. Its report lacks the extras."""
        needs = tuple(
            replace(real, extras=planned.extras) if real.total else planned
            for planned, real in zip(self.needs, loaded.needs, strict=True)
        )
        return self.model_copy(update={"needs": needs, "seen": seen if any(seen) else self.seen})

    def raised_to(self, floors: list[int]) -> "Footprint":
        highest = map(max, zip_longest(self.floors, floors, fillvalue=0))
        return self.model_copy(update={"floors": tuple(highest)})

    def bookings(self, allowance: int) -> tuple[int, ...]:
        """Return the bytes to book on each card, with an allowance on each that it uses."""
        planned = (need.total + allowance if need.total else 0 for need in self.needs)
        return tuple(map(max, zip_longest(planned, self.seen, self.floors, fillvalue=0)))


class _File(BaseModel):
    """A record on disk."""

    format: Literal[1] = 1
    stamps: str
    footprints: dict[str, Footprint] = {}


class MemoryRecord:
    """The footprints of one command, in a file of its own in the cache folder.

    The proxy, `check` and `doctor` share these files. One that cannot be read is measured again.
    """

    def __init__(self, deployment: Deployment, env: Mapping[str, str]) -> None:
        """Read the record. Blocks."""
        line = deployment.command_line()
        variables = [item for item in line.env.items() if item[0].startswith(("LLAMA_", "GGML_"))]
        command = deployment.argv, sorted({*variables, *deployment.env.items()}), line.ini
        # A command without --device can stay the same while its cards change.
        cards = () if deployment.is_auto else deployment.cards
        self._path = cache_folder(env) / "memory" / f"{_digest((command, cards))}.json"
        self._file = _File(stamps=_digest(file_stamps(deployment)))
        self.file_bytes = sum(s.size for path in line.weight_files() if (s := file_stamp(path)))
        with contextlib.suppress(OSError, ValidationError):
            stored = _File.model_validate_json(self._path.read_bytes())
            if stored.stamps == self._file.stamps:
                self._file = stored

    def get(self, variant: Variant) -> Footprint | None:
        return self._file.footprints.get(str(variant))

    def put(self, variant: Variant, footprint: Footprint) -> None:
        """Keep a footprint, and write the record. Blocks."""
        self._file.footprints[str(variant)] = footprint
        try:
            write_json(self._path, self._file)
        except OSError as error:
            log.warning("cannot remember measurements in %s: %s", self._path, error.strerror)


def devices_of(deployment: Deployment, catalog: Catalog) -> dict[str, str]:
    """Return the card for each device name that the command may use, the model's own first."""
    line, numbering = deployment.command_line(), deployment.numbering
    servers = [server.lower() for server in line.all_items(flags.RPC)]
    names = [*map(canonical, line.items(flags.DEVICE))]
    if not names:  # it takes all that it sees, and llama.cpp puts RPC servers first
        names = [f"RPC{n}" for n in range(len(servers))]
        for card in deployment.cards:
            with contextlib.suppress(ValueError):
                if not (is_rpc(card) or is_cpu(card)):
                    names.append(numbering.to_model(card))
    names += [canonical(name) for flag in flags.PART_DEVICES for name in line.items(flag)]
    cards = {}
    for name in names:
        family, number = family_and_number(name)
        if family == "RPC" and servers and number is not None:
            # Nothing says how many devices a server has, so further ones count as the last one's.
            cards[name] = servers[min(number, len(servers) - 1)]
        elif number is not None and (ours := numbering.to_proxy(name)):
            cards[name] = catalog.main_name(ours[0])
    return cards


def model_devices(deployment: Deployment, devices: Mapping[str, str]) -> list[str]:
    """Return those of `devices_of` that hold the model itself, in the order of its split."""
    line = deployment.command_line()
    named = [canonical(name) for name in line.items(flags.DEVICE)] or list(devices)
    return settings.cards_in_use(line, [name for name in named if name != "none"])


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:32]
