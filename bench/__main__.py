"""Measures llama-dealer beside llama-swap, llama.cpp's router, nginx and a backend with no proxy.

llama-swap takes part when LLAMA_SWAP names its binary. The exit status is 1 if a row or a
contender failed; a missed target is only reported.
"""

import argparse
import importlib
import os
import resource
import sys
import time
import traceback
from dataclasses import asdict
from pathlib import Path

import orjson

from bench.results import Line, table
from bench.run import Run

ROWS = [
    "warm",
    "prefills",
    "snapshot",
    "agents",
    "mixed",
    "alternate",
    "swap",
    "placement",
    "folder",
    "handover",
    "readahead",
    "latency",
    "cpu",
    "memory",
    "stalls",
    "day",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS)
    )
    parser.add_argument("--seed", type=int, default=1, help="generates the workloads")
    parser.add_argument("--quick", action="store_true", help="short rows, to see that they work")
    parser.add_argument("--once", action="store_true", help="one run in place of three")
    parser.add_argument("--no-peers", action="store_true", help="leave out the other proxies")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep the programs' logs here")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every sample here")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # for 1,000 clients
    runs: list[Run] = []
    rows: dict[str, list[Line]] = {}
    save(rows, args.json)  # a path that cannot be written fails before the work
    began = time.monotonic()
    for row in (row for row in ROWS if row in args.only):
        runs.append(Run(row, args.seed, args.quick, args.once, not args.no_peers, args.logs))
        rows[row] = measure(runs[-1])
        save(rows, args.json)
    minutes, cores = (time.monotonic() - began) / 60, len(os.sched_getaffinity(0))
    print(f"Seed {args.seed}, {cores} cores, {minutes:.0f} minutes.\n")
    print(table(rows, judged=not args.quick), end="\n\n")
    for note in dict.fromkeys(note for run in runs for note in (*run.notes, *run.failures)):
        print(f"- {note}")
    return 1 if any(run.failures for run in runs) else 0


def measure(run: Run) -> list[Line]:
    """Measure one row and print it. A row that raises has no lines, and the others still run."""
    began = time.monotonic()
    print(f"{run.row}...", flush=True)
    try:
        lines = importlib.import_module(f"bench.rows.{run.row}").measure(run)
    except Exception as error:
        traceback.print_exc()
        run.failures.append(f"{run.row} failed: {error!r}")
        lines = []
    print(table({run.row: lines}, judged=not run.quick), *run.failures, sep="\n")
    print(f"{run.row} took {time.monotonic() - began:.0f} s.\n", flush=True)
    return lines


def save(rows: dict[str, list[Line]], path: Path | None) -> None:
    if path:
        document = {row: list(map(asdict, lines)) for row, lines in rows.items()}
        path.write_bytes(orjson.dumps(document, option=orjson.OPT_INDENT_2))


if __name__ == "__main__":
    sys.exit(main())
