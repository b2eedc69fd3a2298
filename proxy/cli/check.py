"""Shows what a configuration will do, and what may surprise its author."""

import argparse
import json
import shutil
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from proxy.catalog.build import load_catalog
from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.specs import card_sizes_of, specs_of
from proxy.cli.check_warnings import find_warnings
from proxy.cli.options import add_config_option
from proxy.config.json_schema import json_schema
from proxy.scheduler.placement import can_coexist
from proxy.text import some_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema, for editors")


def run(args: argparse.Namespace) -> int:
    if args.schema:
        print(json.dumps(json_schema(), indent=2))
        return 0
    catalog = load_catalog(args.config)
    partners, warnings = _partners(catalog), find_warnings(catalog)
    if args.json:
        print(json.dumps(_as_data(catalog, partners, warnings), indent=2))
        return 0
    for model in catalog.models.values():
        print(*_model_lines(model), "", sep="\n")
    if any(model.settings.is_llama for model in catalog.models.values()):
        print("At launch, each llama-server also gets its socket (--host) and slot folder.\n")
    if catalog.config.pools:
        pools = catalog.config.pools.items()
        print("Pools", *(f"  {pool}: {', '.join(names)}" for pool, names in pools), "", sep="\n")
    if len(catalog.models) > 1:
        print("Can run together", *_partner_lines(catalog, partners), "", sep="\n")
    for warning in warnings:
        print(f"warning: {warning}")
    counts = f"{_count(len(catalog.models), 'model')}, {_count(len(warnings), 'warning')}"
    print(f"{args.config} is valid: {counts}")
    return 0


def _partners(catalog: Catalog) -> dict[str, list[str]]:
    specs, sizes = specs_of(catalog), card_sizes_of(catalog)
    return {
        name: [other for other in specs if other != name and can_coexist(spec, specs[other], sizes)]
        for name, spec in specs.items()
    }


def _as_data(
    catalog: Catalog, partners: dict[str, list[str]], warnings: list[str]
) -> dict[str, Any]:
    models = {
        name: {
            "aliases": list(model.settings.aliases),
            "deployments": [
                {"group": d.group, "cards": d.cards, "command": model.shown_command(d)}
                for d in model.deployments
            ],
            "runs_with": partners[name],
        }
        for name, model in catalog.models.items()
    }
    pools = catalog.config.pools
    return {"cards": catalog.cards, "models": models, "pools": pools, "warnings": warnings}


def _model_lines(model: Model) -> Iterator[str]:
    aliases = ", ".join(model.settings.aliases)
    yield f"{model.name} (also {aliases})" if aliases else model.name
    for index, deployment in enumerate(model.deployments):
        yield f"  {'or ' if index else ''}{_place(model, deployment)}"
        yield from _command_lines(
            model.shown_words(deployment) or [model.shown_command(deployment)]
        )
    if model.stop_argv:
        yield f"  stopped by {model.secrets.mask(' '.join(model.stop_argv))}"


def _place(model: Model, deployment: Deployment) -> str:
    if model.settings.url:
        return "already running, on no card here"
    if not deployment.cards:
        return "on no card"
    cards = ",".join(deployment.cards)
    return f"on {cards}" if deployment.group == cards else f"on {cards} (group {deployment.group})"


def _command_lines(words: list[str]) -> list[str]:
    """Breaks only before a flag, with backslashes, so that the command can be pasted."""
    options: list[str] = []
    for word in words:
        if options and not word.startswith("-"):
            options[-1] += f" {word}"
        else:
            options.append(word)
    lines, width = [f"    {options[0]}"], _width()
    for option in options[1:]:
        if len(lines[-1]) + len(option) + 3 > width:
            lines[-1] += " \\"
            lines.append(f"      {option}")
        else:
            lines[-1] += f" {option}"
    return lines


def _partner_lines(catalog: Catalog, partners: dict[str, list[str]]) -> Iterator[str]:
    # Models on the same cards get the same answer, so two hundred need only a few lines.
    alike = defaultdict(list)
    for name, model in catalog.models.items():
        places = frozenset(frozenset(d.cards) for d in model.deployments)
        alike[places, model.settings.vram].append(name)
    for names in alike.values():
        company = set(partners[names[0]])
        others = [name for name in partners[names[0]] if name not in names]
        apart = [name for name in catalog.models if name not in company and name not in names]
        line = f"{some_of(names)}: {_company(others, apart)}"
        if len(names) > 1:
            first = catalog.models[names[0]]
            cards = " or ".join(",".join(d.cards) or "no card" for d in first.deployments)
            # Only pairs have been compared, and a third may find no room.
            is_sure = len(names) == 2 or not first.deployments[0].cards
            several = "all at once" if is_sure else "several at once"
            turns = several if names[1] in company else "one at a time"
            line = f"{some_of(names)} (on {cards}, {turns}): {_company(others, apart)}"
        yield from textwrap.wrap(
            line, _width(), initial_indent="  ", subsequent_indent="      ", break_on_hyphens=False
        )


def _company(names: list[str], apart: list[str]) -> str:
    if not names:
        return "with no other model"
    if not apart and len(names) > 2:
        return "with every other model"
    if len(names) > 5 > len(apart):
        return f"with every other model but {some_of(apart)}"
    return f"with {some_of(names)}"


def _width() -> int:
    return min(shutil.get_terminal_size().columns, 120) if sys.stdout.isatty() else 100


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
