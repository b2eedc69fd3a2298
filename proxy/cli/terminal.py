"""How commands print what the proxy has told them."""

import json
import re
import sys
import time

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def printable(text: str) -> str:
    """Return text without control characters: a log or a prompt must not steer the terminal."""
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", _COLOUR.sub("", text))


def say(text: str) -> None:
    """Print a command's result."""
    print(printable(text), flush=True)


def remark(text: str) -> None:
    """Print something that is no part of the result, to standard error."""
    print(printable(f"llama-dealer: {text}"), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def date_and_time(at: float) -> str:
    return time.strftime("%F %T", time.localtime(at))


def short_time(at: float) -> str:
    """Return the time of day, or for another day its date and minute."""
    then = time.localtime(at)
    return time.strftime("%T" if then[:3] == time.localtime()[:3] else "%F %H:%M", then)


def hold_end(until: float | None) -> str:
    return f"until {short_time(until)}" if until else "until released"
