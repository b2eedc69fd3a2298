"""llama-dealer check: shows what a configuration will do, and what is wrong with it."""

import argparse
import json
import shlex
import shutil
import sys
import textwrap
import time
from collections.abc import Iterator
from typing import Any

from proxy.catalog.models import Catalog, Deployment, Model
from proxy.catalog.sizing import Fit
from proxy.cli.source import add_source_options, source_of
from proxy.config.json_schema import json_schema
from proxy.llama.devices import is_rpc
from proxy.text import counted, duration, some_of
from proxy.tools.check import Peers, Report, check


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_options(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema, for editors")


def run(args: argparse.Namespace) -> int:
    if args.schema:
        print(json.dumps(json_schema(), indent=2))
        return 0
    source = source_of(args)
    catalog = source.load()
    report = check(catalog)
    if args.json:
        print(json.dumps(_as_data(catalog, report), indent=2))
    else:
        print(*_lines(catalog, report), sep="\n")
        counts = [counted(len(catalog.models), "model"), counted(len(report.warnings), "warning")]
        verdict = f"has {counted(len(report.errors), 'error')}" if report.errors else "is valid"
        print(f"{source.path or 'the configuration'} {verdict}: {', '.join(counts)}")
    return 1 if report.errors else 0


def _as_data(catalog: Catalog, report: Report) -> dict[str, Any]:
    def described(model: Model, deployments: tuple[Deployment, ...]) -> list[dict[str, Any]]:
        return [
            {"group": d.group, "cards": d.cards, "command": model.shown_command(d)}
            for d in deployments
        ]

    models = {
        name: {
            "aliases": list(model.settings.aliases),
            "deployments": described(model, _as_launched(model, report.fits.get(name, []))),
            "fits": [
                {"cards": f.cards, "bytes": f.needs, "shares": f.shares, "reason": f.reason}
                for f in report.fits.get(name, [])[: len(model.deployments)]
            ],
            "prefill": described(model, model.prefill.deployments if model.prefill else ()),
            "runs_with": list(filter(report.runs_with(name).__contains__, catalog.models)),
        }
        for name, model in catalog.models.items()
    }
    return {
        "cards": catalog.cards,
        "models": models,
        "pools": catalog.config.pools,
        "errors": report.errors,
        "warnings": report.warnings,
    }


def _lines(catalog: Catalog, report: Report) -> Iterator[str]:
    for model in catalog.models.values():
        yield from (*_model_lines(model, report.fits.get(model.name, [])), "")
    if any(model.settings.is_llama for model in catalog.models.values()):
        yield "At launch, each llama-server also gets its socket (--host) and slot folder.\n"
    if pools := catalog.config.pools:
        yield from ("Pools", *(f"  {pool}: {', '.join(pools[pool])}" for pool in pools), "")
    if len(catalog.models) > 1:
        yield from ("Can run together", *(_peers_text(catalog, p) for p in report.peers), "")
    yield from (f"warning: {warning}" for warning in report.warnings)
    yield from (f"error: {error}" for error in report.errors)


def _as_launched(model: Model, fits: list[Fit]) -> tuple[Deployment, ...]:
    """Return the model's deployments. With `groups: auto`, that is the one on an idle machine."""
    fitted = (fit.deployment(base) for fit, base in zip(fits, model.deployments, strict=False))
    return tuple(fitted) or model.deployments


def _model_lines(model: Model, fits: list[Fit]) -> Iterator[str]:
    aliases = ", ".join(model.settings.aliases)
    yield f"{model.name} (also {aliases})" if aliases else model.name
    prefills = model.prefill.deployments if model.prefill else ()
    for index, deployment in enumerate(_as_launched(model, fits) + prefills):
        role = "prefills " if index >= len(model.deployments) else "or " if index else ""
        yield f"  {role}{_place(model, deployment)}"
        if fits and index < len(model.deployments):
            yield _wrapped(_fit_text(fits[index]), "    ")
        yield from _command_lines(
            model.shown_words(deployment) or [model.shown_command(deployment)]
        )
    notes = []
    if model.settings.url and not model.is_remote:
        notes.append(f"reached at {model.settings.url}")
    if model.stop_argv:
        notes.append(f"stopped by {shlex.join(model.stop_argv)}")
    if model.trial:
        left = duration(model.trial.ends_at - time.time())
        notes.append(f"trying {shlex.join(model.trial.flags)} for another {left}")
    if keys := dict(model.deployments[0].ini):
        notes.append(f"llama.cpp's config.ini also sets {', '.join(keys)}")
    yield from (f"  {model.secrets.mask(note)}" for note in notes)


def _place(model: Model, deployment: Deployment) -> str:
    if model.is_remote:
        return "already running, on no card here"
    if not deployment.cards:
        return "on no card"
    cards = ",".join(deployment.cards)
    if model.deployments[0].is_auto and deployment not in model.all_deployments:
        others = len(model.deployments[0].cards) > len(deployment.cards)
        return f"on {cards}, or on whichever cards evict least" if others else f"on {cards}"
    return f"on {cards}" if deployment.group == cards else f"on {cards} (group {deployment.group})"


def _fit_text(fit: Fit) -> str:
    can_share = fit.shares and not all(map(is_rpc, fit.cards))
    return f"it {fit.reason}{', and leaves the rest to other models' if can_share else ''}"


def _command_lines(words: list[str]) -> list[str]:
    """Wrap a command only before a flag, with backslashes, so that it can be pasted."""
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


def _peers_text(catalog: Catalog, peers: Peers) -> str:
    who = some_of(peers.names)
    if len(peers.names) > 1:
        deployments = catalog.models[peers.names[0]].deployments
        cards = " or ".join(",".join(d.cards) or "no card" for d in deployments)
        # Only pairs have been compared, and a third model may find no room.
        all_fit = len(peers.names) == 2 or not deployments[0].cards
        together = "all at once" if all_fit else "several at once"
        who += f" (on {cards}, {together if peers.share_cards else 'one at a time'})"
    return _wrapped(f"{who}: {_company(peers)}", "  ")


def _wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        text, _width(), initial_indent=indent, subsequent_indent="      ", break_on_hyphens=False
    )


def _company(peers: Peers) -> str:
    if not peers.beside:
        return "with no other model"
    if not peers.apart and len(peers.beside) > 2:
        return "with every other model"
    if len(peers.beside) > 5 > len(peers.apart):
        return f"with every other model but {some_of(peers.apart)}"
    return f"with {some_of(peers.beside)}"


def _width() -> int:
    return min(shutil.get_terminal_size().columns, 120) if sys.stdout.isatty() else 100
