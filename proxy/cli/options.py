"""Options that several commands share."""

import argparse
import math
import os
from pathlib import Path

from proxy.config.values import seconds


def default_config() -> Path:
    return Path(os.environ.get("DEALER_CONFIG") or "config.yaml")


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--config",
        type=Path,
        default=default_config(),
        metavar="FILE",
        help="the configuration (default: $DEALER_CONFIG, or config.yaml)",
    )


def duration_argument(text: str) -> float:
    """Parse an option's value like 90s or 1h30m into seconds, as an argparse `type`."""
    try:
        value = float(seconds(text))
    except ValueError:
        value = 0
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration; write it like 90s or 1h30m")
    return value
