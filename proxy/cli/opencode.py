"""OpenCode never asks a server for its models, so this prints them as its configuration."""

import argparse
import json
import os
import re
import sys
from collections import defaultdict
from typing import Any

from proxy.catalog.build import load_catalog
from proxy.catalog.listing import Listing, offered_names
from proxy.catalog.load_reports import LoadReports
from proxy.catalog.metadata import Metadata
from proxy.catalog.models import Catalog
from proxy.cli.options import add_config_option
from proxy.config.schema import Config
from proxy.config.values import Address
from proxy.errors import DealerError
from proxy.paths import state_folder
from proxy.tools.proxy_client import ProxyClient

_PROVIDER = "llama-dealer"
_KEY_VARIABLE = "DEALER_API_KEY"
_MOST_OUTPUT = 32000  # OpenCode asks for no more, whatever the limit
_LEAST_USEFUL_CONTEXT = 16384
_OWN_PROMPT = 7400
_USUAL_TIMEOUT = 300
# OpenCode expands these anywhere in the file's text, so also in a model's name.
_REFERENCE = re.compile(rf"\{{(?=file:|env:(?!{_KEY_VARIABLE}\}}))")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    parser.add_argument(
        "--url",
        help="where OpenCode reaches the proxy (default: $DEALER_URL, or the listen address)",
    )


def run(args: argparse.Namespace) -> int:
    catalog = load_catalog(args.config)
    options = _options(catalog.config, args.url)
    metadata = Listing(LoadReports(state_folder())).metadata(catalog, offered_names(catalog))
    chats = {name: t for name, t in metadata.items() if t.chats}
    if not chats:
        raise DealerError(f"{args.config} lists no chat model")
    document = {
        "$schema": "https://opencode.ai/config.json",
        # Left to itself, OpenCode may begin with a hosted model.
        "model": f"{_PROVIDER}/{min(chats, key=lambda n: _rank(catalog, n, chats[n]))}",
        # A title request can go to another model, or take the slot that the conversation needs.
        "agent": {"title": {"disable": True}},
        "provider": {
            _PROVIDER: {
                "npm": "@ai-sdk/openai-compatible",
                "name": _PROVIDER,
                "options": options,
                "models": {name: _model(catalog, name, t) for name, t in chats.items()},
            }
        },
    }
    print(_REFERENCE.sub(r"\\u007b", json.dumps(document, indent=2)))
    concerned = defaultdict(list)
    for name, t in chats.items():
        concerned[_note(catalog, name, t)].append(name)
    notes = [f"{', '.join(names)}: {note}" for note, names in concerned.items() if note]
    if catalog.config.api_keys:
        notes.append(f"set {_KEY_VARIABLE} to one of the api_keys where OpenCode runs")
    for note in notes:
        print(f"llama-dealer: {note}", file=sys.stderr)
    return 0


def _options(config: Config, url: str | None) -> dict[str, Any]:
    url = url or os.environ.get("DEALER_URL")
    listen = Address.parse(config.listen)
    if not (url or listen.port):
        raise DealerError(f"listen is {config.listen}, which names no port; give --url")
    key = {"apiKey": f"{{env:{_KEY_VARIABLE}}}"} if config.api_keys else {}
    # However long a request waits, the proxy is never silent for longer than these two.
    return {
        "baseURL": f"{ProxyClient.find(None, url or listen.url).url}/v1",
        **key,
        "headerTimeout": _milliseconds_to_outwait(config.timeouts.hold_status),
        "chunkTimeout": _milliseconds_to_outwait(
            max(config.timeouts.hold_status, config.timeouts.keep_alive)
        ),
    }


def _milliseconds_to_outwait(seconds: float) -> int:
    longest_timer = 2**31 - 1  # JavaScript fires a longer one at once
    return min(longest_timer, round(1000 * max(_USUAL_TIMEOUT, seconds + 60)))


def _rank(catalog: Catalog, name: str, metadata: Metadata) -> tuple[bool, bool]:
    """The default is a model that OpenCode's prompt fits in, and at best one that is loaded."""
    settings = catalog.names[name][0].model.settings
    return (metadata.context or 0) < _LEAST_USEFUL_CONTEXT, not (
        settings.preload or settings.pinned
    )


def _model(catalog: Catalog, name: str, metadata: Metadata) -> dict[str, Any]:
    model = catalog.models.get(name)
    entry: dict[str, Any] = {
        "name": (model and model.settings.name) or name,
        "attachment": len(metadata.inputs) > 1,
        "modalities": {"input": metadata.inputs, "output": ["text"]},
    }
    if context := metadata.context:
        # OpenCode compacts at the context less the output limit.
        entry["limit"] = {"context": context, "output": min(_MOST_OUTPUT, context // 4)}
    return entry


def _note(catalog: Catalog, name: str, metadata: Metadata) -> str | None:
    is_llama = all(target.model.settings.is_llama for target in catalog.names[name])
    fix = "state `context` in the configuration"
    fix = f"load it once and run this again, or {fix}" if is_llama else fix
    if not metadata.context:
        return f"its context limit is unknown, so OpenCode cannot compact in time; {fix}"
    if metadata.warning:
        return f"its context limit of {metadata.context} is a guess: {metadata.warning}; {fix}"
    if metadata.context < _LEAST_USEFUL_CONTEXT:
        size = "tight" if metadata.context > _OWN_PROMPT else "too small"
        return (
            f"a context of {metadata.context} is {size}; OpenCode's prompt is about {_OWN_PROMPT}"
        )
    return None
