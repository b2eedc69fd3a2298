"""The options of the commands that talk to a running proxy."""

import argparse
from pathlib import Path

from proxy.tools.proxy_client import DEFAULT_URL, ProxyClient

_USUAL_CONFIG = Path("config.yaml")


def add_remote_options(parser: argparse.ArgumentParser) -> None:
    """They go with `add_config_option`."""
    parser.add_argument(
        "--url",
        help=f"the proxy (default: $DEALER_URL, the configuration's listen, or {DEFAULT_URL})",
    )
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        help="its key (default: $DEALER_API_KEY, or the first of the configuration's api_keys)",
    )


def remote_of(args: argparse.Namespace) -> ProxyClient:
    """A configuration that was asked for by name has to exist; the usual one need not."""
    is_absent = args.config == _USUAL_CONFIG and not args.config.exists()
    return ProxyClient.find(None if is_absent else args.config, args.url, args.api_key)
