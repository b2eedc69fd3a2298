"""The start with a folder of 500 models and no configuration.

The files are hard links to one tiny model with a vocabulary of 49,000 tokens, so they are in the
page cache. The time runs from the start of the process until /v1/models has listed them all.
llama-swap serves no folders.
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from bench.client import HOST, BenchError, Client
from bench.contenders import Contender, Dealer, Router
from bench.models import LLAMA_SERVER, gguf_file
from bench.results import Line, Target
from bench.run import Run


def measure(run: Run) -> list[Line]:
    count = run.size(500, quick=50)

    class DealerOnFolder(Dealer):
        """`llama-dealer serve --models`."""

        def start(self) -> None:
            self.env["PATH"] = f"{LLAMA_SERVER.parent}{os.pathsep}{os.environ['PATH']}"
            options = ["--models", folder, "--port", str(self.port)]
            self.server = self.serve([sys.executable, "-m", "proxy", "serve", *options], self.port)

    class RouterOnFolder(Router):
        """`llama-server --models-dir`."""

        def start(self) -> None:
            options = ["--models-dir", folder, "--host", HOST, "--port", str(self.port)]
            self.server = self.serve([str(LLAMA_SERVER), *options], self.port)

    def seconds_to_list(contender: Contender) -> float:
        with Client(contender.port) as client:
            listed = len(client.call("/v1/models").json()["data"])
        if listed != count:
            raise BenchError(f"it listed {listed} of {count} models")
        return time.perf_counter() - contender.server.started_at

    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        first = shutil.copy(gguf_file("tiny-llama"), Path(folder, "model-0.gguf"))
        for number in range(1, count):
            Path(folder, f"model-{number}.gguf").hardlink_to(first)
        seconds = run.repeat(
            lambda _: run.each([DealerOnFolder, RouterOnFolder], [], seconds_to_list)
        )
    return [Line(f"Start with a folder of {count} models", "s", seconds, [Target(2)])]
