"""The options of the commands that talk to a running proxy, and how they reach it."""

import argparse
import os
from pathlib import Path

from proxy.cli.options import add_config_option
from proxy.tools.proxy_client import DEFAULT_URL, ProxyClient, find_proxy

_USUAL_CONFIG = Path("config.yaml")


def add_proxy_options(parser: argparse.ArgumentParser, as_json: str = "") -> None:
    """Add the options that `connect` reads. `as_json` says what --json prints, if there is one."""
    if as_json:
        parser.add_argument("--json", action="store_true", help=f"print {as_json}")
    add_config_option(parser)
    add_address_options(parser)


def add_address_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        help=f"the proxy (default: $DEALER_URL, the configuration's listen, or {DEFAULT_URL})",
    )
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        help="its key (default: $DEALER_API_KEY, or the configuration's first admin key)",
    )


def connect(args: argparse.Namespace) -> ProxyClient:
    """Return the proxy's client. A configuration must exist only if it was asked for by name."""
    is_absent = args.config == _USUAL_CONFIG and not args.config.exists()
    return find_proxy(os.environ, None if is_absent else args.config, args.url, args.api_key)


def count_argument(text: str) -> int:
    """Parse a count or an id, as an argparse `type`."""
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError("expected a whole number, 0 or more")
    return int(text)
