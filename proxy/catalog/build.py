"""Builds the catalog, and finds the mistakes that span several keys."""

import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import combinations, product
from pathlib import Path

from yarl import URL

from proxy.catalog.deployments import ModelBuilder
from proxy.catalog.folders import FoundModel, Kind, Scan, scan_folders
from proxy.catalog.inventory import Inventory
from proxy.catalog.models import Catalog, Deployment, Model, Target
from proxy.catalog.trials import Trial, TrialsFile
from proxy.config.document import Document
from proxy.config.load import ConfigFile, suggest
from proxy.config.schema import AUTO, Config, ModelSettings, Parameters
from proxy.config.secrets import secrets_in
from proxy.config.shell import PORT
from proxy.config.values import Address
from proxy.errors import KeyPath, SettingError
from proxy.llama import flags
from proxy.llama.devices import ALL_CARDS, canonical
from proxy.llama.files import file_stamp
from proxy.llama.flags import Problem

log = logging.getLogger("dealer")

NO_FILE = Path(os.devnull)


def load_catalog(
    path: Path | None, env: Mapping[str, str], previous: Catalog | None = None
) -> Catalog:
    """Read a configuration file and its trials. Raises DealerError with the file and line.

    Blocks while binaries answer. For a binary that does not, its answers in `previous` stand.
    Without a path, the configuration is what the DEALER_* variables say.
    """
    file = ConfigFile(path or NO_FILE, env, None if path else Document("{}", env))
    path = file.path
    config, trials = file.parse(), TrialsFile(path, env).read(time.time())
    with file.locating():
        return with_trials(config, env, previous, trials)


def with_trials(
    config: Config, env: Mapping[str, str], previous: Catalog | None, trials: Mapping[str, Trial]
) -> Catalog:
    """Build the catalog, leaving out any trial that no longer fits an edited configuration."""
    try:
        return build_catalog(config, env, previous, trials)
    except SettingError as error:
        if error.path[0] != "models" or error.path[1] not in trials:
            raise
        others = {name: trial for name, trial in trials.items() if name != error.path[1]}
        catalog = with_trials(config, env, previous, others)
        log.warning("leaving out the trial of %s: %s", error.path[1], error)
        return catalog


def build_catalog(
    config: Config,
    env: Mapping[str, str],
    previous: Catalog | None = None,
    trials: Mapping[str, Trial] | None = None,
) -> Catalog:
    """Resolve a configuration against the machine. Blocks, and raises SettingError."""
    _check_access(config)
    inventory = _inventory_of(config, env, previous)
    builders = [
        ModelBuilder(name, settings, config, inventory, (trials or {}).get(name))
        for name, settings in config.models.items()
    ]
    folders = folder_paths(config, env)
    if previous and folders == folder_paths(previous.config, env):
        scan = previous.scan  # the watcher keeps it fresh, and a folder that hangs delays no reload
    else:
        scan = scan_folders(folders, previous.scan if previous else None)
    found = _folder_builders(config, scan.models, inventory, trials or {})
    # An example for each folder shows a mistake in its command before the folder holds a model.
    examples = _folder_builders(config, _example_models(config), inventory, {})
    for builder in (*builders, *examples.values(), *found.values()):
        builder.survey()
    secrets = [*secrets_in(env), *(entry.key for entry in config.api_keys)]
    drafts = []
    for builder in builders:
        drafts.append(builder.build(secrets))
        inventory.note(card for d in drafts[-1].all_deployments for card in d.cards)
    served, notes = _not_overridden(config, drafts, scan)
    for builder in examples.values():
        builder.build(secrets)
    drafts += [found[name].build(secrets) for name in served]
    inventory.note(card for model in drafts for card in model.deployments[0].cards)
    # "Every card" can be resolved only now that all other claims are known.
    models = {model.name: _with_final_cards(model, config, inventory) for model in drafts}
    _check_fixed_addresses(models.values())
    names = _targets_by_name(config, models)
    devices = inventory.distinct_devices()
    catalog = Catalog(config, models, names, devices, env, inventory.answers, scan, notes)
    if (default := config.default_model) and not catalog.find(default):
        raise SettingError(
            ("default_model",), f"unknown model {default}; {suggest(default, names)}"
        )
    return catalog


def folder_paths(config: Config, env: Mapping[str, str]) -> list[Path]:
    """Return the paths of `folders`, with ~ standing for the home folder of `env`."""
    home = Path(env.get("HOME") or Path.home())
    paths = (folder.path for folder in config.folders)
    return [home.joinpath(*path.parts[1:]) if path.parts[:1] == ("~",) else path for path in paths]


def _example_models(config: Config) -> dict[str, FoundModel]:
    return {
        f"example-{index}": FoundModel(index, Path("example.gguf"), Kind.CHAT)
        for index in range(len(config.folders))
    }


def _folder_builders(
    config: Config,
    models: Mapping[str, FoundModel],
    inventory: Inventory,
    trials: Mapping[str, Trial],
) -> dict[str, ModelBuilder]:
    settings = [
        ModelSettings.model_validate({"cmd": folder.cmd, "groups": AUTO})
        for folder in config.folders
    ]
    return {
        name: ModelBuilder(name, settings[found.folder], config, inventory, trials.get(name), found)
        for name, found in models.items()
    }


def _not_overridden(
    config: Config, entries: list[Model], scan: Scan
) -> tuple[list[str], tuple[str, ...]]:
    """Return the folders' models whose name and file no entry has, and notes on all left out."""
    if not scan.models:
        return [], scan.notes
    names = {*config.pools, *(name for m in entries for name in (m.name, *m.settings.aliases))}
    lines = (model.deployments[0].command_line() for model in entries if model.settings.is_llama)
    stamps = {file_stamp(path) for line in lines for path in line.weight_files(flags.MODEL)[:1]}
    served, notes = [], list(scan.notes)
    for name, found in scan.models.items():
        if found.stamp in stamps:
            continue
        if name in names:
            notes.append(f"{found.path} would be named {name}, which the configuration uses")
        else:
            served.append(name)
    return served, tuple(notes)


def _check_access(config: Config) -> None:
    if not (Address.parse(config.listen).is_loopback or config.api_keys or config.allow_anonymous):
        raise SettingError(
            ("listen",),
            f"on {config.listen}, anyone who reaches this machine could use and unload its models "
            "and read their logs; set api_keys, or `allow_anonymous: true` if you trust them all",
        )


def _inventory_of(config: Config, env: Mapping[str, str], previous: Catalog | None) -> Inventory:
    """Return an inventory that knows the cards of the configuration's groups."""
    for name, card in config.same_cards.items():
        if config.same_cards.get(card, card) != card:
            message = f"{card} is itself renamed; give the last name"
            raise SettingError(("same_cards", name), message)
    inventory = Inventory(config.same_cards, env, previous.answers if previous else None)
    for group in config.groups.values():
        inventory.note(cards := list(map(canonical, group.cards)))
        if ALL_CARDS in cards:
            inventory.ask_default_binary()
    return inventory


def _with_final_cards(model: Model, config: Config, inventory: Inventory) -> Model:
    """Return the model with each claim widened to every card that its names may mean."""

    def final(deployment: Deployment) -> Deployment:
        cards, warning = inventory.settle(deployment.cards), deployment.warning
        for card in deployment.cards:
            if twins := inventory.possible_twins(card):
                warning = Problem(
                    f"{card} may be {' or '.join(twins)}", "say which under same_cards"
                )
                if deployment.is_auto:
                    raise SettingError(("models", model.name, "groups"), str(warning))
        group = deployment.group or _group_name(cards, model, config, inventory)
        return replace(deployment, cards=cards, group=group, warning=warning)

    prefill = model.prefill
    if prefill:
        prefill = replace(prefill, deployments=tuple(map(final, prefill.deployments)))
    return replace(model, deployments=tuple(map(final, model.deployments)), prefill=prefill)


def _group_name(cards: tuple[str, ...], model: Model, config: Config, inventory: Inventory) -> str:
    """Name a pasted command's group: the group that has just its cards, or else the cards."""
    taken = {deployment.group for deployment in model.all_deployments}
    for name, group in config.groups.items():
        if name not in taken and set(inventory.settle(map(canonical, group.cards))) == set(cards):
            return name
    named = [card for card in cards if card != ALL_CARDS]
    return ",".join(named or cards) or "none"


def _check_fixed_addresses(models: Iterable[Model]) -> None:
    """Refuse servers that could run at once at one address: one would get the other's requests."""
    sharing = defaultdict(list)
    for model in models:
        if (url := model.settings.url) and not model.is_remote and PORT not in url:
            sharing[URL(url).host, URL(url).port].append(model)
    for (host, port), together in sharing.items():
        for first, second in combinations(together, 2):
            pairs = product(first.deployments, second.deployments)
            always_overlap = all(set(a.cards) & set(b.cards) for a, b in pairs)
            if not always_overlap or (first.settings.vram and second.settings.vram):
                raise SettingError(
                    ("models", second.name, "url"),
                    f"{first.name} listens at {host}:{port} too, so the two must never run at "
                    "once; give both the same group (CPU0 will do as its card), and no vram",
                )


def _targets_by_name(config: Config, models: dict[str, Model]) -> dict[str, tuple[Target, ...]]:
    """Return every name that clients may ask for: models, then aliases, then pools."""
    names: dict[str, tuple[Target, ...]] = {n: (_target(m),) for n, m in models.items()}

    def add(name: str, targets: tuple[Target, ...], path: KeyPath) -> None:
        if name in names:
            holder = "a model" if name in models else f"an alias of {names[name][0].model.name}"
            raise SettingError(path, f"the name {name} is already {holder}; rename one of them")
        names[name] = targets

    for model in models.values():
        for alias, parameters in model.settings.aliases.items():
            add(alias, (_target(model, parameters),), ("models", model.name, "aliases", alias))
    single = dict(names)
    for pool, members in config.pools.items():
        for index, member in enumerate(members):
            if member not in single:
                message = f"unknown model {member}; {suggest(member, single)}"
                raise SettingError(("pools", pool, index), message)
        add(pool, tuple(single[member][0] for member in members), ("pools", pool))
    return names


def _target(model: Model, *alias: Parameters) -> Target:
    layers = (model.settings, *alias)
    priorities = [layer.priority for layer in layers if layer.priority is not None]
    changes = tuple(layer for layer in layers if layer.changes_body)
    return Target(model, changes, priorities[-1] if priorities else None)
