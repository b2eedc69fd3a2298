"""llama-dealer load, unload, hold and release: the commands that decide who has the cards."""

import argparse
import errno
import itertools
import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from proxy.cli.connect import add_proxy_options, connect, count_argument
from proxy.cli.options import duration_argument
from proxy.cli.terminal import hold_end, print_json, printable, remark, say
from proxy.config.values import items
from proxy.errors import ApiError, DealerError
from proxy.text import counted, duration
from proxy.tools.proxy_client import ProxyClient

Step = dict[str, Any]  # one line of the proxy's answer
Display = Callable[[Step], None]

_STEPS_AS_JSON = "each step as a line of JSON"
_MOST_ESTIMATED = 0.95  # an estimate must not look finished
_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}
_PASSED_ON = _FROM_KEYBOARD | {signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_AWAITED = _PASSED_ON | {signal.SIGCHLD}
_SENT_BY_KERNEL = 0x80  # SI_KERNEL, in a signal's si_code
_CANNOT_RUN, _NOT_FOUND = 126, 127  # exit statuses, as in a shell


class Load:
    """Loads a model, and waits until it is ready."""

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument("model", metavar="MODEL", help="a model, an alias or a pool")
        add_proxy_options(parser, _STEPS_AS_JSON)

    @staticmethod
    def run(args: argparse.Namespace) -> int:
        end = _act(args, "/api/load", {"model": args.model}, "loaded")
        if args.json:
            return 0
        if end["remote"]:
            say(f"{end['model']} runs on another server; there is nothing to load here")
        elif end["already"]:
            say(f"{_on_cards(end)} is loaded already")
        else:
            say(f"loaded {_on_cards(end)} in {duration(end['seconds'])}")
        return 0


class Unload:
    """Unloads a model or all of them, and waits until their processes have gone."""

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        which = parser.add_mutually_exclusive_group(required=True)
        which.add_argument("model", nargs="?", metavar="MODEL", help="a model, an alias or a pool")
        which.add_argument("--all", action="store_true", help="every model, pinned ones too")
        parser.add_argument(
            "--force", action="store_true", help="end its running and waiting requests now"
        )
        add_proxy_options(parser, _STEPS_AS_JSON)

    @staticmethod
    def run(args: argparse.Namespace) -> int:
        which = {"all": True} if args.all else {"model": args.model}
        end = _act(args, "/api/unload", {**which, "force": args.force}, "unloaded")
        if args.json:
            return 0
        if ended := end.get("ended_requests"):
            say(f"ended {counted(ended, 'request')}")
        if end["models"]:
            say(f"unloaded {', '.join(end['models'])} in {duration(end['seconds'])}")
        else:
            say("nothing is loaded" if args.all else f"{args.model} is not loaded here")
        for name in end["wanted_again"]:
            say(f"{name} has been asked for again, and is coming back")
        return 0


class Hold:
    """Keeps cards free: for a time, until `release`, or while a command runs."""

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.usage = "%(prog)s [--cards A,B] [--for 1h] [--force] [-- COMMAND]"
        parser.add_argument(
            "command",
            nargs=argparse.REMAINDER,  # so that a --force of the command's is not taken for ours
            metavar="COMMAND",
            help="run it on the free cards, then release",
        )
        parser.add_argument("--cards", type=items, metavar="A,B", help="default: every card")
        parser.add_argument(
            "--for",
            dest="seconds",
            type=duration_argument,
            metavar="TIME",
            help="release them after this time",
        )
        parser.add_argument(
            "--force", action="store_true", help="end the replies in progress on them now"
        )
        add_proxy_options(parser)

    @staticmethod
    def run(args: argparse.Namespace) -> int:
        command = args.command[1:] if args.command[:1] == ["--"] else args.command
        if args.command and not command:  # as from `hold -- $UNSET`
            raise DealerError("no command follows --; no card is held")
        if command and not shutil.which(command[0]):
            remark(f"{command[0]} is not a program that can be run; no card is held")
            return _CANNOT_RUN if Path(command[0]).exists() else _NOT_FOUND
        proxy = connect(args)
        # Signals wait until the hold's id is known, since without it the hold could not be ended.
        usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        body = {"cards": args.cards, "seconds": args.seconds, "force": args.force}
        steps = proxy.stream("/api/holds", body)
        first, is_kept = next(steps), False
        try:
            with _exiting_on_signals():
                held = _follow(itertools.chain([first], steps), "held")
            cards = ", ".join(held["cards"])
            if command:
                remark(f"holding {cards} while {command[0]} runs")
                return _run_child(command, usual_mask)
            say(f"holding {cards} {hold_end(held['until'])} (hold {held['id']})")
            is_kept = True
            return 0
        finally:
            if not is_kept:
                _release_own(proxy, first["id"])


class Release:
    """Ends one hold, or all of them."""

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "id", nargs="?", type=count_argument, metavar="ID", help="default: every hold"
        )
        add_proxy_options(parser)

    @staticmethod
    def run(args: argparse.Namespace) -> int:
        holds = connect(args).call("/api/holds/release", {"id": args.id})["released"]
        lines = [f"released {', '.join(hold['cards'])} (hold {hold['id']})" for hold in holds]
        say("\n".join(lines) or "no card is held")
        return 0


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Let the blocked signals through, as a SystemExit, so that `finally` blocks still run."""
    for number in _PASSED_ON:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _PASSED_ON)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)


def _run_child(command: list[str], signal_mask: Iterable[int]) -> int:
    """Run a command to its end, and return its exit status. _AWAITED must be blocked."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # a parent may have left it ignored
    try:
        child = _spawn(command, signal_mask)
    except OSError as error:
        remark(f"cannot run {command[0]}: {error.strerror}")
        return _CANNOT_RUN
    while not (ended := os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG)):
        got = signal.sigwaitinfo(_AWAITED)
        # The terminal sends Ctrl-C to the child too, and many programs skip their clean-up at two.
        child_has_it = got.si_signo in _FROM_KEYBOARD and got.si_code == _SENT_BY_KERNEL
        if got.si_signo in _PASSED_ON and not child_has_it:
            os.kill(child, got.si_signo)
    return ended.si_status if ended.si_code == os.CLD_EXITED else 128 + ended.si_status


def _spawn(command: list[str], signal_mask: Iterable[int]) -> int:
    """Start a command as a shell would, and return its process id. Raises OSError."""
    ignored_by_python = signal.SIGPIPE, signal.SIGXFSZ
    spawn = partial(os.posix_spawnp, setsigmask=signal_mask, setsigdef=ignored_by_python)
    try:
        return spawn(command[0], command, os.environ)
    except OSError as error:
        if error.errno != errno.ENOEXEC:
            raise
    # A script without a #! line.
    return spawn("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command], os.environ)


def _release_own(proxy: ProxyClient, hold_id: int) -> None:
    """End the hold that this command made. A failure must not replace its child's exit status."""
    try:
        proxy.call("/api/holds/release", {"id": hold_id})
    except DealerError as error:
        if not (isinstance(error, ApiError) and error.status == 404):  # it had ended already
            remark(f"{error}\nThe cards stay held until `llama-dealer release {hold_id}`.")
    else:
        remark(f"released hold {hold_id}")


def _act(args: argparse.Namespace, path: str, body: object, last: str) -> Step:
    """Ask for a load or an unload, and return its last step."""
    try:
        return _follow(connect(args).stream(path, body), last, args.json)
    except KeyboardInterrupt:
        print("\nNo longer waiting; the proxy carries on.", file=sys.stderr)
        raise


def _follow(steps: Iterable[Step], last: str, as_json: bool = False) -> Step:
    """Return the step whose event is `last`. Progress goes to standard error."""
    with _display(as_json) as show:
        for step in steps:
            if as_json:
                print_json(step)
            if step["event"] == last:
                return step
            if step["event"] == "failed":
                raise DealerError(step["error"]["message"])
            show(step)
    raise DealerError("the proxy ended its answer early; see `llama-dealer status`")


def _on_cards(step: Step) -> str:
    return f"{step['model']} on {', '.join(step['cards'])}" if step["cards"] else step["model"]


def _describe(step: Step) -> str:
    if step["event"] != "loading":
        return printable(f"waiting: {step['cause']}")
    usual = f", usually {duration(step['expected_seconds'])}" if step["expected_seconds"] else ""
    return printable(f"loading {_on_cards(step)}{usual}")


@contextmanager
def _display(as_json: bool) -> Iterator[Display]:
    if as_json:
        yield lambda step: None
    elif sys.stderr.isatty():
        with _progress_bar() as show:
            yield show
    else:
        yield _progress_lines()


def _progress_lines() -> Display:
    said = ""

    def show(step: Step) -> None:
        nonlocal said
        text = _describe(step)
        if said != (gist := re.sub(r"[\d.]+ (s|min) more", "", text)):  # a countdown is no news
            said = gist
            print(text, file=sys.stderr)

    return show


@contextmanager
def _progress_bar() -> Iterator[Display]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
    from rich.table import Column

    text = TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold"))
    columns = BarColumn(bar_width=20), TimeElapsedColumn(), text
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=None)

        def show(step: Step) -> None:
            progress.update(task, description=_describe(step))
            done = step.get("progress")
            if done is None and step.get("expected_seconds"):
                done = min(_MOST_ESTIMATED, step["seconds"] / step["expected_seconds"])
            if done is not None:
                progress.update(task, total=1, completed=done)

        yield show
