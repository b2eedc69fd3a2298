"""Converts a file, checks the result as `check` would, and keeps the models running as they ran."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from pydantic import ValidationError

from proxy.catalog.build import build_catalog
from proxy.catalog.models import Catalog, Model
from proxy.catalog.preflight import find_errors
from proxy.config.document import Document
from proxy.config.load import ConfigFile, explain, read_config, read_text
from proxy.config.schema import AUTO
from proxy.config.shell import split_command, take_assignments
from proxy.errors import DealerError, KeyPath, SettingError
from proxy.gpu.sensors import match_family
from proxy.llama import flags, settings
from proxy.llama.devices import ALL_CARDS, MASK_VARIABLES, is_rpc, visible_ids
from proxy.llama.flags import CommandLine
from proxy.llama.memory import can_measure
from proxy.text import some_of
from proxy.tools.importers.draft import Draft
from proxy.tools.importers.llama_swap import convert_swap
from proxy.tools.importers.preset import convert_preset, is_preset
from proxy.tools.importers.swap_file import SwapDocument
from proxy.tools.importers.swap_macros import VARIABLE

_PLACEHOLDER = "http://unset"  # for a variable that is not set; it passes as a key, path and url
_MOST_NAMED = 12
# For each family of cards, the variables that select them. The first can replace them all.
_SELECTING = {
    "CUDA": ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
    "ROCm": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
}


def convert(path: Path, env: Mapping[str, str], program: str = "llama-server") -> Draft:
    """Return the file as our configuration. A preset's models run `program`. Blocks."""
    text = read_text(path)
    used = dict.fromkeys(VARIABLE.findall(re.sub(r"(?m)^\s*#.*", "", text)))
    unset = [name for name in used if name not in env]
    # The file must be readable where its secrets are not set, and apart from DEALER_ settings.
    own = {k: v for k, v in env.items() if k in used or not k.startswith("DEALER_")}
    env = dict.fromkeys(VARIABLE.findall(text), _PLACEHOLDER) | own
    if is_preset(path, text):
        draft = convert_preset(path, text, program, env)
    else:
        document = SwapDocument(text, env)
        with ConfigFile(path, env, document).locating():
            draft = convert_swap(document.read(), env)
    catalog = _read_back(draft, env)
    llamas = [model for model in catalog.models.values() if model.settings.is_llama]
    for model in llamas:
        written = _as_written(draft, catalog, model)
        _keep_fitting(draft, model, written)
        _note_moved_parts(draft, model, written)
        _resolve_mask(draft, model, env)
        for problem in find_errors(model.deployments[0]):
            draft.note(model.name, model.secrets.mask(f"`check` will refuse it: {problem}"))
    _keep_together(draft, _read_back(draft, env))
    _read_back(draft, env)
    for name in used:
        if name in unset:
            draft.note(name, "not set here; `check` and `serve` need it in their environment")
        elif len(env[name].split()) > 1:
            draft.note(name, "in a command, its value now stays one word; put flags in a fragment")
    return draft


def _read_back(draft: Draft, env: Mapping[str, str]) -> Catalog:
    """Load the draft, taking out of it each model or pool that makes it invalid."""
    while draft.models:
        _prune_pools(draft)
        try:
            return build_catalog(read_config(Document(draft.render(), env)), env)
        except SettingError as error:
            _reject(draft, error.path, str(error))
        except ValidationError as error:
            _reject(draft, *explain(error.errors()[0]))
    raise DealerError("\n".join(["no model could be converted", *draft.notes()]))


def _prune_pools(draft: Draft) -> None:
    known = draft.model_by_name()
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


def _as_written(draft: Draft, catalog: Catalog, model: Model) -> CommandLine:
    """Return a llama-server's command without the proxy's changes."""
    words = split_command(draft.models[model.name]["cmd"], catalog.config.fragments, catalog.env)
    assigned, words = take_assignments(words)
    env = {**catalog.env, **model.settings.env, **assigned}
    return CommandLine(words, env, model.deployments[0].ini)


def _note_moved_parts(draft: Draft, model: Model, written: CommandLine) -> None:
    """Left alone, llama.cpp may put a draft or a projector on a card outside --device."""
    parts = {flags.DRAFT_MODEL: flags.DRAFT_DEVICE, flags.PROJECTOR: flags.PROJECTOR_DEVICE}
    for part, device in parts.items():
        if written.has(flags.DEVICE) and written.has(part) and not written.has(device):
            draft.note(
                model.name,
                f"{flags.PART_DEVICES[device]} is kept on the model's cards; "
                f"if it ran on another, name that with {device.spellings[0]}",
            )


def _keep_fitting(draft: Draft, model: Model, written: CommandLine) -> None:
    """Write out llama.cpp's default of fitting a model to its cards, which the proxy turns off."""
    deployment, command = model.deployments[0], draft.models[model.name]["cmd"]
    if settings.chooses_offload(written) or settings.runs_on_cpu(deployment.command_line()):
        return
    if deployment.help and not deployment.help.knows(flags.FIT):
        draft.note(model.name, "it gets --n-gpu-layers all; state a number if it does not fit so")
    elif settings.fits_itself(written):
        draft.note(
            model.name,
            "`--fit on` is added, so that layers which do not fit still go to the CPU; "
            "without it, such a load fails",
        )
        lines = command.rstrip("\n").split("\n")
        if len(lines) == 1 and "#" not in command:
            draft.models[model.name]["cmd"] = f"{lines[0]} --fit on"
        else:
            indent = lines[-1].removesuffix(lines[-1].lstrip())
            draft.models[model.name]["cmd"] = "\n".join([*lines, f"{indent}--fit on\n"])


def _resolve_mask(draft: Draft, model: Model, env: Mapping[str, str]) -> None:
    """Rewrite a mask that the catalog cannot read, such as one by UUID, if the driver can."""
    if not _has_unreadable_mask(model):
        return
    own = draft.models[model.name].get("env", {})
    its_env = {**env, **model.settings.env}
    for family, variables in _SELECTING.items():
        ours, its = match_family(family, env, ()), match_family(family, its_env, ())
        # A mask counts the driver's cards, of which the proxy's own mask may show only some.
        ids = visible_ids(family, env) or [name.removeprefix(family) for name in ours]
        id_at = {card.address: id_ for card, id_ in zip(ours.values(), ids, strict=False)}
        mask = [id_at[card.address] for card in its.values() if card.address in id_at]
        replaced = [name for name in variables if name in own]
        is_complete = len(ours) == len(ids) and len(mask) == len(
            visible_ids(family, its_env) or ids
        )
        if mask and replaced and is_complete:
            kept = {name: value for name, value in own.items() if name not in replaced}
            draft.models[model.name]["env"] = kept | {variables[0]: ",".join(mask)}
            draft.note(
                model.name,
                "its mask now names the same cards by the driver's numbers; "
                "look at it again if you add or move a card",
            )
            return
    draft.note(model.name, f"it claims every card, since {model.deployments[0].warning}")


def _has_unreadable_mask(model: Model) -> bool:
    deployment = model.deployments[0]
    return bool(deployment.warning) and any(name in deployment.env for name in MASK_VARIABLES)


def _can_share(model: Model) -> bool:
    """Whether `vram: auto` would let the model share its cards."""
    deployment = model.deployments[0]
    if not model.settings.is_llama or (deployment.help and not can_measure(deployment.help)):
        return False
    if _has_unreadable_mask(model) or ALL_CARDS in deployment.cards:
        return False
    # An RPC server takes one client, and --fit divides a model by whatever memory is free.
    is_divided = len(deployment.cards) > 1 and settings.may_spill(deployment.command_line())
    return not (is_divided or any(map(is_rpc, deployment.cards)))


def _keep_together(draft: Draft, catalog: Catalog) -> None:
    """Let models that ran together share their cards, and note where that differs from before."""
    local = {name: m for name, m in catalog.models.items() if not m.settings.is_remote}
    cards = {name: set(model.deployments[0].cards) for name, model in local.items()}
    measurable = {name for name, model in local.items() if _can_share(model)}
    rivals = {a: {b for b in local if a != b and cards[a] & cards[b]} for a in local}
    companions = {a: {b for b in local if a != b and draft.ran_together(a, b)} for a in local}
    sharing = {name for name in measurable if rivals[name] & companions[name] & measurable}
    parted, joined = defaultdict(list), []
    for name, model in local.items():
        blocked = rivals[name] - sharing if name in sharing else rivals[name]
        if name in sharing:
            draft.models[name]["vram"] = AUTO
        if blocked & companions[name]:
            parted[model.deployments[0].cards].append(name)
        if len(blocked | companions[name]) < len(local) - 1:
            joined.append(name)
        if name in draft.persistent:
            _pin_if_harmless(draft, name, rivals[name])
    if sharing:
        draft.note(
            some_of([name for name in local if name in sharing], _MOST_NAMED),
            f"{draft.source} ran these beside others on the same cards, so they got `vram: auto` "
            "and share while they fit. One that has `--fit on` and no --ctx-size may fill its "
            "cards, and takes turns until you give it a --ctx-size",
        )
    for shared, names in parted.items():
        is_unread = any(_has_unreadable_mask(local[name]) for name in names)
        fix = (
            "Give them cards of their own (--device, `none` for the CPU, or groups), "
            "write `groups: auto` for llama-servers, or state `vram` on each"
        )
        draft.note(
            f"{some_of(names, _MOST_NAMED)} (on {','.join(shared)})",
            f"{draft.source} could run these beside models that they now take turns with, since "
            + (
                "the proxy cannot tell which cards their masks leave"
                if is_unread
                else f"their cards overlap. {fix}"
            ),
        )
    if joined:
        draft.note(
            some_of(joined, _MOST_NAMED),
            f"{draft.source} kept these apart from models that they may now run beside, since "
            "their cards allow it. Make sure that the machine's memory suffices",
        )


def _pin_if_harmless(draft: Draft, name: str, rivals: set[str]) -> None:
    if rivals or "ttl" in draft.models[name]:
        reason = f"block {some_of(sorted(rivals))}" if rivals else "undo its ttl"
        draft.note(name, f"persistent is dropped, since `pinned: true` would {reason}")
    else:
        draft.models[name]["pinned"] = True
