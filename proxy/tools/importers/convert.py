"""Converts a file, then reads the result back to make sure of it and to compare the two."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pydantic import ValidationError

from proxy.catalog.build import build_catalog
from proxy.catalog.models import Catalog
from proxy.catalog.specs import card_sizes_of, specs_of
from proxy.config.document import Document
from proxy.config.load import ConfigFile, explain, read_config, read_text
from proxy.errors import DealerError, KeyPath, SettingError
from proxy.scheduler.placement import can_coexist
from proxy.text import some_of
from proxy.tools.importers.draft import Draft
from proxy.tools.importers.llama_swap import convert_swap
from proxy.tools.importers.preset import convert_preset, is_preset
from proxy.tools.importers.swap_file import SwapDocument
from proxy.tools.importers.swap_macros import VARIABLE

_STAND_IN = "http://unset"  # passes as a key, a path and a url


def convert(path: Path) -> Draft:
    text = read_text(path)
    variables = dict.fromkeys(VARIABLE.findall(re.sub(r"(?m)^\s*#.*", "", text)))
    unset = [name for name in variables if name not in os.environ]
    with _environment(VARIABLE.findall(text)):
        if is_preset(path, text):
            draft = convert_preset(path, text)
        else:
            document = SwapDocument(text)
            with ConfigFile(path, document).locating():
                draft = convert_swap(document.read())
        catalog = _read_back(draft)
    _compare(draft, catalog)
    for name in unset:
        draft.note(name, "not set here; `check` and `serve` need it in their environment")
    return draft


@contextmanager
def _environment(wanted: list[str]) -> Iterator[None]:
    """Lets the file be read where its secrets are not set, and apart from DEALER_ settings."""
    before = dict(os.environ)
    for name in before:
        if name.startswith("DEALER_"):
            del os.environ[name]
    for name in wanted:
        os.environ.setdefault(name, before.get(name, _STAND_IN))
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _read_back(draft: Draft) -> Catalog:
    """Takes out whatever `check` would refuse."""
    while draft.models:
        _prune_pools(draft)
        try:
            return build_catalog(read_config(Document(draft.render())))
        except SettingError as error:
            _reject(draft, error.path, str(error))
        except ValidationError as error:
            _reject(draft, *explain(error.errors()[0]))
    raise DealerError("\n".join(["no model could be converted", *draft.notes()]))


def _prune_pools(draft: Draft) -> None:
    known = draft.holders()
    pools = draft.settings.get("pools", {})
    for name, members in list(pools.items()):
        pools[name] = [member for member in members if member in known]
        if missing := [member for member in members if member not in known]:
            draft.note(name, f"no such model, so left out of the pool: {', '.join(missing)}")
        if not pools[name]:
            del pools[name]


def _reject(draft: Draft, path: KeyPath, message: str) -> None:
    section, name = (*map(str, path), "", "")[:2]
    where = ".".join(map(str, path[2:]))
    if section == "models" and name in draft.models:
        draft.rejected[name] = draft.models.pop(name)
    elif section == "pools" and name in draft.settings["pools"]:
        del draft.settings["pools"][name]
    else:
        raise DealerError(f"cannot convert {section}: {message}")
    draft.note(name, f"left out, because of its {where or 'settings'}: {message}")


def _compare(draft: Draft, catalog: Catalog) -> None:
    specs, sizes = specs_of(catalog), card_sizes_of(catalog)
    local = [name for name, model in catalog.models.items() if not model.settings.url]
    parted, joined = defaultdict(list), []
    for name in local:
        blocked = {n for n in local if n != name and not can_coexist(specs[name], specs[n], sizes)}
        before = {n for n in local if n != name and draft.ran_together(name, n)}
        if blocked & before:
            parted[catalog.models[name].deployments[0].cards].append(name)
        if len(blocked | before) < len(local) - 1:
            joined.append(name)
        if name in draft.persistent:
            if blocked or "ttl" in draft.models[name]:
                reason = f"block {some_of(sorted(blocked))}" if blocked else "undo its ttl"
                draft.note(name, f"persistent is dropped, since `pinned: true` would {reason}")
            else:
                draft.models[name]["pinned"] = True
    for cards, names in parted.items():
        draft.note(
            f"{some_of(names, most=12)} (on {','.join(cards)})",
            f"{draft.source} could run these beside models that they now take turns with, since "
            "their cards overlap. Give them cards of their own (--device, `none` for the CPU, or "
            "groups), or state `vram` on each so that they share while they fit",
        )
    if joined:
        draft.note(
            some_of(joined, 12),
            f"{draft.source} kept these apart from models that they may now run beside, since "
            "they use different cards. Make sure that the machine's memory suffices",
        )
