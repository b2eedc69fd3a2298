"""llama-dealer requests, cancel and history: single requests, and how fast models have been."""

import argparse
import json
import time
from urllib.parse import urlencode

from proxy.cli.connect import add_proxy_options, connect, count_argument
from proxy.cli.tables import Column, Report, Row, field, number
from proxy.cli.terminal import date_and_time, print_json, say, short_time
from proxy.text import duration
from proxy.tools.proxy_client import ProxyClient

_LISTED = 50  # of the requests in flight
_COUNTING_SECONDS = 0.3


class Requests:
    """Lists the running, waiting and recent requests, or shows one in full."""

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("id", nargs="?", type=count_argument, metavar="ID", help="one request")
        parser.add_argument(
            "-n",
            "--ended",
            type=count_argument,
            default=10,
            metavar="N",
            help="how many ended requests to list (default: 10; at most 1000)",
        )
        parser.add_argument("--all", action="store_true", help="list every waiting request")
        add_proxy_options(parser, "everything as JSON")

    @staticmethod
    def run(args: argparse.Namespace) -> int:
        limit = "" if args.all or args.json else f"&limit={_LISTED}"
        path = f"?ended={args.ended}{limit}" if args.id is None else f"/{args.id}"
        answer = fetch_requests(connect(args), path)
        if args.json:
            print_json(answer)
        elif args.id is None:
            _print_list(answer)
        else:
            _print_request(answer)
        return 0


class Cancel:
    """Ends one request. Its client gets an error."""

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("id", type=count_argument, metavar="ID", help="as `requests` lists it")
        add_proxy_options(parser)

    @staticmethod
    def run(args: argparse.Namespace) -> int:
        connect(args).call(f"/api/requests/{args.id}/cancel", {})
        say(f"cancelled request {args.id}")
        return 0


class History:
    """Shows median speeds for each setup, which is a model's group, build and flags."""

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "model", nargs="?", metavar="MODEL", help="one model, also by context depth"
        )
        add_proxy_options(parser, "everything as JSON")

    @staticmethod
    def run(args: argparse.Namespace) -> int:
        query = {} if args.model is None else {"model": args.model}
        answer = connect(args).call(f"/api/speeds?{urlencode(query, errors='replace')}")
        if args.json:
            print_json(answer)
        elif answer["setups"]:
            _print_speeds(answer["setups"], with_depths=bool(query))
        else:
            say(f"no reply of {args.model or 'any model'} has been timed yet")
        return 0


def fetch_requests(proxy: ProxyClient, path: str) -> Row:
    """Return the list of requests, or one. The proxy counts a prompt once somebody has looked."""
    answer: Row = proxy.call(f"/api/requests{path}")
    prefills = (request.get("prefill") for request in answer.get("requests", [answer]))
    if any(prefill and not prefill["total"] for prefill in prefills):
        time.sleep(_COUNTING_SECONDS)
        answer = proxy.call(f"/api/requests{path}")
    return answer


def _print_list(answer: Row) -> None:
    report = Report()
    report.add_table(_IN_FLIGHT, answer["requests"])
    if answer["unlisted"]:
        report.add_text(f"{answer['unlisted']} more are not listed; --all lists them", "dim")
    elif not answer["requests"]:
        report.add_text("No request is waiting or running.")
    report.add_table(_ENDED, answer["ended"][::-1])
    report.print()


def _print_request(request: Row) -> None:
    facts = {
        "Request": str(request["id"]),
        "Client": request["client"],
        "Route": request["route"],
        "Model": request["model"] + (f" on {request['group']}" if request["group"] else ""),
        "Priority": request["priority"],
    }
    if "phase" in request:
        facts |= {"Phase": request["phase"], "Progress": progress(request)}
    else:
        facts |= {
            "Ended": date_and_time(request["at"]),
            "Result": _result(request),
            "Error": request["error"],
            "Tokens": _tokens(request),
            "Cache miss": request["cache_miss"],
            "Build": request["build"],
            "Command": request["flags"],
        }
    report = Report()
    report.add_text("\n".join(f"{name:<12}{text}" for name, text in facts.items() if text))
    seconds = request["seconds"] | {"total": request["total_seconds"]}
    report.add_table([number(name.title(), name, "{:.2f} s") for name in seconds], [seconds])
    if capture := request["capture"]:
        report.add_text(f"As sent:\n{_indented(capture['sent'])}")
        if capture["forwarded"] == capture["sent"]:
            report.add_text("It was forwarded unchanged.")
        else:
            report.add_text(f"As forwarded:\n{_indented(capture['forwarded'])}")
        if capture["first_difference"]:  # last, so that a long body does not scroll it away
            report.add_text(_difference(capture["first_difference"]))
    elif request.get("cache_miss"):
        report.add_text(
            "With `capture` on, recent requests also show the text that differs.", "dim"
        )
    report.print()


def _print_speeds(setups: list[Row], with_depths: bool) -> None:
    rows = [{"number": n, **setup, **setup["overall"]} for n, setup in enumerate(setups, 1)]
    report = Report()
    if with_depths:
        report.add_table([field("#", "number"), *_SETUPS], rows)
        depths = [{"number": row["number"], **at} for row in rows for at in row["by_depth"]]
        report.add_table(_DEPTHS, sorted(depths, key=lambda row: row["depth"]))
        report.add_text(f"#{len(rows)} is {rows[-1]['flags']}", "dim")
    else:
        report.add_table(_SETUPS, sorted(rows, key=lambda row: row["model"]))
    report.print()


def progress(request: Row) -> str:
    if prefill := request["prefill"]:
        done = prefill["cached"] + prefill["processed"]
        return f"{done:,}" + (f" of {prefill['total']:,}" if prefill["total"] else "") + " tokens"
    if tokens := request["generated_tokens"]:
        rate = request["tokens_per_second"]
        return f"{tokens:,} tokens" + (f" at {rate:.1f} tok/s" if rate else "")
    loaded = request["load_progress"]
    return (request["cause"] or "") + ("" if loaded is None else f" ({loaded:.0%})")


def _result(request: Row) -> str:
    outcome: str = request["outcome"].replace("_", " ")
    return f"{request['status']} {outcome}" if request["status"] >= 400 else outcome


def _prompt_length(request: Row) -> str:
    prompt = request["prompt_tokens"]
    return "" if prompt is None else f"{prompt + request['cached_tokens']:,}"


def _tokens(request: Row) -> str:
    if request["prompt_tokens"] is None:
        return ""
    parts = [f"{_prompt_length(request)} in ({request['cached_tokens']:,} cached)"]
    if length := _output_length(request):
        parts.append(f"{length} out")
    parts += [
        pattern.format(request[key])
        for key, pattern in _USAGE_WORDING.items()
        if request[key] is not None
    ]
    return ", ".join(parts)


def _indented(body: str) -> str:
    try:
        return json.dumps(json.loads(body), indent=2, ensure_ascii=False)
    except (ValueError, RecursionError):
        return body


def _output_length(request: Row) -> str:
    """Return the tokens generated. A reply that broke off may have had more than were counted."""
    if (tokens := request["generated_tokens"]) is None:
        return ""
    return f"{tokens:,}" if request["outcome"] == "ok" else f"{tokens:,}+"


def _difference(found: Row) -> str:
    earlier, later = (
        "(ends before this)" if text is None else json.dumps(text, ensure_ascii=False)
        for text in (found["earlier"], found["later"])
    )
    return (
        f"First difference from request {found['earlier_request']}, at {found['path']}:\n"
        f"  then: {earlier}\n  now:  {later}"
    )


_USAGE_WORDING = {
    "prefill_rate": "prefill {:,.0f} tok/s",
    "output_rate": "output {:.1f} tok/s",
    "clocked_rate": "output {:.1f} tok/s by the proxy's clock",
    "acceptance": "{:.0%} of drafts accepted",
}
_IN_FLIGHT = (
    number("ID", "id", "{}"),
    field("Model", "model"),
    field("Client", "client"),
    field("Priority", "priority"),
    Column("Phase", lambda request: request["phase"], "state"),
    Column("For", lambda request: duration(request["total_seconds"]), "number"),
    Column("Progress", progress, "prose"),
)
_ENDED = (
    number("ID", "id", "{}"),
    Column("Ended", lambda request: short_time(request["at"])),
    field("Model", "model"),
    Column("Result", _result),
    Column("Waited", lambda request: duration(request["queue_seconds"]), "number"),
    Column("In", _prompt_length, "number"),
    number("Cached", "cache_reuse", "{:.0%}"),
    Column("Out", _output_length, "number"),
    Column("Total", lambda request: duration(request["total_seconds"]), "number"),
    Column("Notes", lambda request: request["error"] or request["cache_miss"] or "", "prose"),
)
_MEDIANS = (
    number("Replies", "replies"),
    number("Tok/s", "output_rate", "{:.1f}"),
    number("Clocked", "clocked_rate", "{:.1f}"),
    number("Prefill", "prefill_rate"),
    number("Accepted", "acceptance", "{:.0%}"),
)
_SETUPS = (
    field("Model", "model"),
    Column("Since", lambda setup: short_time(setup["first_at"])),
    field("Build", "build"),
    *_MEDIANS,
    Column("Changed", lambda setup: "; ".join(setup["changes"]), "prose"),
)
_DEPTHS = (number("Depth", "depth", "{:,}+"), field("#", "number"), *_MEDIANS)
