"""The names that clients may ask for: models, aliases and pools."""

from proxy.catalog.models import Model, Target
from proxy.config.load import suggest
from proxy.config.schema import Config, Parameters
from proxy.errors import KeyPath, SettingError


def name_targets(config: Config, models: dict[str, Model]) -> dict[str, tuple[Target, ...]]:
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
    return Target(model, tuple(p for p in layers if p.defaults or p.overrides or p.remove))
