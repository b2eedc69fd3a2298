"""llama-dealer status: a running proxy's cards, models, holds and queue."""

import argparse

from proxy.cli.connect import add_proxy_options, connect
from proxy.cli.requests import fetch_requests, progress
from proxy.cli.tables import Column, Report, Row, field, number
from proxy.cli.terminal import hold_end, print_json, short_time
from proxy.errors import DealerError
from proxy.text import duration, some_of

_FEW = 20  # with more models than this, the unloaded ones are only counted
_GIB = 1 << 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="list unloaded models, however many")
    add_proxy_options(parser, "everything as JSON")


def run(args: argparse.Namespace) -> int:
    proxy = connect(args)
    status = proxy.call("/api/status")
    # An earlier release has the same format, but not all the keys.
    if not isinstance(status, dict) or status.get("format") != 1 or "holds" not in status:
        raise DealerError(f"{proxy.url} is not a llama-dealer that this version understands")
    if args.json:
        print_json(status)
    else:
        running = status["replying"] and fetch_requests(proxy, f"?limit={status['replying']}")
        _print_status(status, running["requests"] if running else [], proxy.url, args.all)
    return 0


def _print_status(status: Row, running: list[Row], url: str, everything: bool) -> None:
    report, prefilling = Report(), [request for request in running if request["prefill"]]
    models = [
        model | {"prefills": [progress(r) for r in prefilling if r["model"] == model["name"]]}
        for model in status["models"]
    ]
    report.add_text(f"llama-dealer at {url}, up {duration(status['now'] - status['started'])}")
    if problem := status["config_problem"]:
        report.add_text(f"The configuration file on disk is not in force:\n{problem}", "yellow")
    if problem := status["history_problem"]:
        report.add_text(problem, "yellow")
    if len(models) > _FEW and not everything:
        models = [model for model in models if model["state"] != "unloaded" or model["trial"]]
    report.add_table(_CARDS, status["cards"])
    report.add_table(_HOLDS, status["holds"])
    report.add_table(_MODELS, models)
    report.add_table(_WAITS, status["waiting"])
    if hidden := len(status["models"]) - len(models):
        report.add_text(f"{hidden} unloaded models are not listed; --all lists them", "dim")
    for model in models:
        if model["state"] == "failed":
            report.add_text(model["failure"], "red")
    report.print()


def _owners(card: Row) -> str:
    names = (
        owner["model"] + ("" if owner["state"] == "loaded" else f" ({owner['state']})")
        for owner in card["owners"]
    )
    return ", ".join(names) or "free"


def _vram(card: Row) -> str:
    amounts = card["vram_used"], card["vram_total"]
    if amounts[0] is None:
        return ""
    return "/".join(f"{amount / _GIB:.1f}" for amount in amounts if amount is not None)


def _cards(model: Row) -> str:
    places = [model["load"]] if model["load"] else model["copies"]
    return " + ".join(",".join(place["cards"]) for place in places)


def _layers(model: Row) -> str:
    return " + ".join(f"{b['gpu_layers']}/{b['layers']}" for b in model["copies"] if b["layers"])


def _notes(model: Row) -> str:
    backends, usual = model["copies"], model["load_seconds"]
    notes = ["pinned"] if model["pinned"] else []
    if (server := model["server"]) and server["status"] != "loaded":
        notes.append(server["error"] or server["status"])
    if trial := model["trial"]:
        notes.append(f"trying {trial['flags']} until {short_time(trial['ends_at'])}")
    if replies := sum(backend["replies"] for backend in backends):
        speed = sum(backend["tokens_per_second"] or 0 for backend in backends)
        notes.append(f"{replies} replying" + (f" at {speed:.1f} tok/s" if speed else ""))
    notes += [f"prefill at {tokens}" for tokens in model["prefills"]]
    for backend in backends:
        if backend["state"] == "loading":
            if backend["load_progress"] is not None:
                notes.append(f"{backend['load_progress']:.0%}")
            expected = f" of about {duration(usual)}" if usual else ", first load"
            notes.append(duration(backend["seconds"]) + expected)
    if load := model["load"]:
        if load["blocked_by"]:
            notes.append(f"blocked by {some_of(load['blocked_by'])}")
        if load["waits_for"]:
            notes.append(f"would wait for {some_of(load['waits_for'])}")
        if load["evicts"]:
            notes.append(f"would evict {some_of(load['evicts'])}")
    return "; ".join(notes)


_CARDS = (
    field("Card", "name"),
    Column("Held by", _owners),
    Column("VRAM GiB", _vram, "number"),
    number("Load", "busy", "{:.0%}"),
    number("Power", "watts", "{:.0f} W"),
    number("Temp", "celsius", "{:.0f} °C"),
)
_HOLDS = (
    field("Hold", "id"),
    Column("Cards", lambda hold: ",".join(hold["cards"])),
    Column("Lasts", lambda hold: hold_end(hold["until"])),
    Column("Not free yet", lambda hold: hold["cause"] or "", "prose"),
)
_MODELS = (
    field("Model", "name"),
    Column("State", lambda model: model["state"], "state"),
    Column("Cards", _cards),
    Column("GPU layers", _layers, "number"),
    number("Tok/s", "mean_tokens_per_second", "{:.1f}"),
    number("Tok/Wh", "tokens_per_watt_hour", "{:.0f}"),
    Column("Notes", _notes, "prose"),
)
_WAITS = (
    field("Waiting", "model"),
    number("Requests", "requests"),
    Column("For", lambda wait: duration(wait["seconds"]), "number"),
    Column("Because", lambda wait: wait["cause"], "prose"),
)
