"""Picks the command and reports its failure."""

import argparse
import errno
import importlib
import io
import pkgutil
import signal
import sys
from typing import NoReturn

from proxy.cli.terminal import printable
from proxy.errors import DealerError

# Command, its "module:" or "module:Class", its summary. Only the chosen one is imported, so
# commands start fast. Without the colon, resolve_name would hide a module's own ImportError.
COMMANDS = {
    "serve": ("serve:", "run the proxy"),
    "check": ("check:", "validate a configuration and show each model's cards and command"),
    "demo": ("demo:", "serve three small models on the CPU"),
    "status": ("status:", "show a running proxy's cards, models, holds and queue"),
    "requests": ("requests:Requests", "list running, waiting and recent requests, or show one"),
    "cancel": ("requests:Cancel", "end a request"),
    "history": ("requests:History", "show speeds by build and flags, across restarts"),
    "logs": ("logs:", "print the proxy's log or a model's"),
    "load": ("control:Load", "load a model"),
    "unload": ("control:Unload", "unload a model, or all of them"),
    "hold": ("control:Hold", "keep cards free for another program"),
    "release": ("control:Release", "give held cards back to the models"),
    "try": ("try_:", "run a model with other flags for a while"),
    "client": ("client:", "print the set-up for opencode, claude, codex or open-webui"),
    "opencode": ("opencode:", "print an opencode.json for these models"),
    "import": ("import_:", "convert a llama-swap configuration or a llama.cpp preset file"),
    "grafana": ("grafana:", "write out the Grafana dashboard, alerts and compose files"),
    "doctor": ("doctor:", "check the machine and the configuration"),
    "sweep": ("sweep:", "find a model's fastest settings"),
}


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit the locale
    try:
        try:
            sys.exit(_run_command())
        finally:
            _flush_output()
    except DealerError as error:
        sys.exit(printable(f"llama-dealer: {error}"))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        sys.stderr.close()  # or Python complains again while it flushes
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        what = error.filename or "its output"
        sys.exit(printable(f"llama-dealer: cannot write {what}: {error.strerror}"))


def _flush_output() -> None:
    """Write what is buffered. If that fails, close the stream, or Python tries again at exit."""
    if sys.stdout is None:
        return
    try:
        sys.stdout.flush()
    except OSError:
        sys.stdout.close()
        raise


def _run_command() -> int:
    parser = argparse.ArgumentParser(
        prog="llama-dealer", description="One endpoint for several llama-servers."
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (place, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if sys.argv[1:2] == [name]:
            chosen = pkgutil.resolve_name(f"proxy.cli.{place}")
            chosen.add_arguments(command)
            command.set_defaults(run=chosen.run)
    args = parser.parse_args()
    if args.version:
        print(importlib.import_module("importlib.metadata").version("llama-dealer"))
        return 0
    if "run" not in args:
        parser.print_help()
        return 2
    status: int = args.run(args)
    return status
