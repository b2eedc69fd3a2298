"""llama-dealer logs: the proxy's log or a model's, once or as it grows."""

import argparse
import json
import sys
import time
from typing import Any
from urllib.parse import urlencode

from tenacity import RetryCallState, Retrying, retry_if_exception, wait_fixed

from proxy.cli.connect import add_proxy_options, connect, count_argument
from proxy.cli.terminal import date_and_time, printable, remark
from proxy.errors import ApiError, DealerError
from proxy.tools.proxy_client import ProxyClient

_PAUSE_SECONDS = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("model", nargs="?", metavar="MODEL", help="default: the proxy's own log")
    whose.add_argument("--all", action="store_true", help="the proxy's and every model's")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing new lines")
    parser.add_argument(
        "-n", "--lines", type=count_argument, metavar="N", help="only the last N lines"
    )
    add_proxy_options(parser, "each line as JSON")


def run(args: argparse.Namespace) -> int:
    proxy = connect(args)
    whose = {"all": 1} if args.all else {} if args.model is None else {"model": args.model}
    path = f"/api/logs?{urlencode(whose, errors='replace')}"
    answer = proxy.call(path)
    lines = answer["lines"]
    _print(lines if args.lines is None else lines[max(0, len(lines) - args.lines) :], args)
    while args.follow:
        time.sleep(_PAUSE_SECONDS)
        started = answer["started"]
        answer = _call_or_wait(proxy, f"{path}&after={answer['latest']}")
        if answer["started"] != started:
            remark("the proxy has restarted")
            answer = _call_or_wait(proxy, path)
        if answer["overflowed"]:
            remark("lines came faster than they are kept; some may be missing here")
        _print(answer["lines"], args)
    return 0


def _call_or_wait(proxy: ProxyClient, path: str) -> Any:
    """Call the proxy, and wait for it if it has gone away. A refusal is final."""

    def tell_once(state: RetryCallState) -> None:
        if state.attempt_number == 1:
            remark(f"lost the connection to {proxy.url}; waiting for it")

    is_gone = retry_if_exception(
        lambda error: isinstance(error, DealerError) and not isinstance(error, ApiError)
    )
    retrying = Retrying(retry=is_gone, wait=wait_fixed(_PAUSE_SECONDS), before_sleep=tell_once)
    return retrying(proxy.call, path)


def _print(lines: list[dict[str, Any]], args: argparse.Namespace) -> None:
    for line in lines:
        if args.json:
            print(json.dumps(line))
        else:
            source = f"[{line['model']}] " if line["model"] not in (None, args.model) else ""
            print(printable(f"{date_and_time(line['at'])} {source}{line['text']}"))
    sys.stdout.flush()
