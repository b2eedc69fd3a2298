"""llama-dealer doctor: checks the machine and the configuration, without loading a model."""

import argparse
import asyncio
import json
import math

from rich.console import Console
from rich.text import Text

from proxy.cli.source import add_source_options, source_of
from proxy.errors import DealerError
from proxy.tools.doctor.findings import Check, Finding, Severity
from proxy.tools.doctor.report import Report, as_json, examine, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_options(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        choices=[check.value for check in Check if check is not Check.CONFIG],
        metavar="CHECK",
        help="leave out a check, by the name in brackets; may be repeated",
    )
    parser.add_argument(
        "--bandwidth",
        type=float,
        metavar="GB/S",
        help="each card's memory bandwidth, for the tok/s ceiling (default: by the card's name)",
    )


def run(args: argparse.Namespace) -> int:
    if args.bandwidth is not None and not 0 < args.bandwidth < math.inf:
        raise DealerError("--bandwidth must be a positive number of GB/s, like 512")
    try:
        catalog = source_of(args).load()
    except DealerError as error:
        fix = "fix that, then run doctor again; nothing else has been checked"
        report = Report([Finding(Severity.ERROR, Check.CONFIG, str(error), fix)])
    else:
        with Console(stderr=True).status("checking the machine") as status:

            def on_model(name: str) -> None:
                status.update(Text(f"checking {name}"))

            report = asyncio.run(examine(catalog, args.ignore, args.bandwidth, on_model))
    if args.json:
        print(json.dumps(as_json(report), indent=2))
    else:
        show(report)
    return 1 if report.count(Severity.ERROR) else 0
