"""Checks what the user asked for against the model, before anything is loaded."""

import itertools
from collections.abc import Sequence

from proxy.catalog.models import Catalog, Model
from proxy.catalog.preflight import missing_files
from proxy.config.load import suggest
from proxy.errors import DealerError
from proxy.gpu.sensors import Sensors
from proxy.llama import flags
from proxy.llama.devices import is_cpu
from proxy.tools.sweep.axes import Axis, group_axis, value_axis
from proxy.tools.sweep.variants import Variant

_MOST_ORDERED = 6


def find_model(catalog: Catalog, name: str) -> Model:
    if name not in catalog.names:
        raise DealerError(f"unknown model {name}; {suggest(name, catalog.models)}")
    if name in catalog.config.pools:
        raise DealerError(f"{name} is a pool; sweep one of {', '.join(catalog.config.pools[name])}")
    model = catalog.names[name][0].model
    if not model.settings.is_llama:
        raise DealerError(f"{name} is a url or `engine: other`; only a llama-server can be swept")
    if model.deployments[0].command_line().has(flags.EMBEDDINGS, flags.RERANK):
        raise DealerError(f"{name} embeds or reranks; a sweep measures models that generate text")
    return model


def card_axes(
    catalog: Catalog, model: Model, groups: Sequence[str], orders: bool, is_alone: bool
) -> list[Axis]:
    """With nothing else to vary, the model's own groups are compared."""
    known = catalog.config.groups
    groups = [name for word in groups for name in word.split(",") if name]
    for group in groups:
        if group not in known:
            raise DealerError(f"unknown group {group}; {suggest(group, known)}")
    if is_alone and not (groups or orders) and len(model.deployments) > 1:
        groups = [deployment.group for deployment in model.deployments]
    axes = [group_axis(groups)] if groups else []
    if orders:
        if len(groups) > 1:
            raise DealerError("--orders takes the cards of one group; name only one")
        if group := next(iter([*groups, *(g.group for g in model.settings.groups or ())]), ""):
            cards = known[group].cards
        else:
            cards = model.deployments[0].command_line().items(flags.DEVICE)
        if not 2 <= len(cards) <= _MOST_ORDERED:
            raise DealerError(f"--orders needs a group or --device of 2 to {_MOST_ORDERED} cards")
        axes.append(value_axis("--device", map(",".join, itertools.permutations(cards))))
    return axes


def refuse_hopeless(variants: Sequence[Variant]) -> None:
    problems = [v.problem or "; ".join(missing_files(v.deployment)) for v in variants]
    if all(problems[1:] or problems):
        cause = variants[0].model.secrets.mask(problems[-1])
        raise DealerError(f"no variant can run: {cause}")


def require_power_readings(catalog: Catalog, variants: Sequence[Variant]) -> None:
    matched = Sensors(catalog.cards, listed=catalog.devices).cards
    for variant in variants:
        gpus = [card for card in variant.deployment.cards if not is_cpu(card)]
        if unread := [card for card in gpus or ["the CPU"] if card not in matched]:
            raise DealerError(f"cannot rank by energy: {unread[0]} gives no power readings")
