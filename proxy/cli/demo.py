"""llama-dealer demo: three small models on the CPU, with nothing to set up."""

import argparse
import json
import os
import socket
from pathlib import Path

from proxy.paths import cache_folder
from proxy.tools.demo.fetch import fetch_model, find_or_install_llama_server
from proxy.tools.demo.layout import ALL, PAIR, SOLO, configuration

_USUAL_PORT = 8080


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--port", type=int, help=f"default: {_USUAL_PORT}, or a free one if that is taken"
    )


def run(args: argparse.Namespace) -> int:
    from proxy.app import serve

    folder = cache_folder(os.environ) / "demo"
    llama_server = find_or_install_llama_server(folder, os.environ)
    print(f"llama-server: {llama_server}", flush=True)
    model = fetch_model(folder)
    print(f"Model: {model}", flush=True)
    port = args.port or _free_port()
    config = folder / f"config-{port}.yaml"  # so that a second demo leaves the first one's alone
    config.write_text(configuration(llama_server, model, port))
    serve(config, os.environ, on_ready=lambda url: print(_welcome(url, config), flush=True))
    return 0


def _free_port() -> int:
    try:
        probe = socket.create_server(("127.0.0.1", _USUAL_PORT))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return int(probe.getsockname()[1])


def _welcome(url: str, config: Path) -> str:
    question = {"role": "user", "content": "What is a llama?"}
    body = json.dumps({"model": SOLO, "max_tokens": 60, "messages": [question]})
    return f"""
llama-dealer is serving at {url}

  {SOLO:<10} on CPU0
  {PAIR:<10} on CPU2 and CPU3, side by side with {SOLO}
  {ALL:<10} on all four, so it evicts the other two. It is its own draft model,
             which shows its acceptance rate but makes it slower.

Try this in another terminal, then again with the other names:

  curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d '{body}'

  Chat           {url}/
  Cards, live    {url}/ui
  Metrics        {url}/metrics
  Configuration  {config}

Ctrl-C stops it.
"""
