"""llama-dealer logs: the proxy's log or a model's, once or as it grows."""

import argparse
import json
import sys
import time
from typing import Any
from urllib.parse import urlencode

from proxy.cli.connect import add_remote_options, remote_of
from proxy.cli.options import add_config_option
from proxy.cli.terminal import add_json_option, harmless
from proxy.errors import ApiError, DealerError
from proxy.tools.proxy_client import ProxyClient

_PAUSE_SECONDS = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("model", nargs="?", metavar="MODEL", help="default: the proxy's own log")
    whose.add_argument("--all", action="store_true", help="the proxy's and every model's")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing new lines")
    parser.add_argument("-n", "--lines", type=_count, metavar="N", help="only the last N lines")
    add_json_option(parser, "each line as JSON")
    add_config_option(parser)
    add_remote_options(parser)


def run(args: argparse.Namespace) -> int:
    remote = remote_of(args)
    whose = {"all": 1} if args.all else {} if args.model is None else {"model": args.model}
    path = f"/api/logs?{urlencode(whose, errors='replace')}"
    answer = remote.call(path)
    lines = answer["lines"]
    _print(lines if args.lines is None else lines[max(0, len(lines) - args.lines) :], args)
    while args.follow:
        time.sleep(_PAUSE_SECONDS)
        started, answer = answer["started"], _ask(remote, f"{path}&after={answer['latest']}")
        if answer["started"] != started:
            _remark("the proxy has restarted")
            answer = _ask(remote, path)
        if answer["overflowed"]:
            _remark("lines came faster than they are kept; some may be missing here")
        _print(answer["lines"], args)
    return 0


def _ask(remote: ProxyClient, path: str) -> Any:
    """Waits for a proxy that has gone away."""
    has_complained = False
    while True:
        try:
            return remote.call(path)
        except ApiError:
            raise
        except DealerError:
            if not has_complained:
                _remark(f"lost the connection to {remote.url}; waiting for it")
            has_complained = True
            time.sleep(_PAUSE_SECONDS)


def _print(lines: list[dict[str, Any]], args: argparse.Namespace) -> None:
    for line in lines:
        if args.json:
            print(json.dumps(line))
        else:
            at = time.strftime("%F %T", time.localtime(line["at"]))
            source = f"[{line['model']}] " if line["model"] not in (None, args.model) else ""
            print(harmless(f"{at} {source}{line['text']}"))
    sys.stdout.flush()


def _remark(text: str) -> None:
    print(f"llama-dealer: {text}", file=sys.stderr)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError("expected a whole number, 0 or more")
    return int(text)
