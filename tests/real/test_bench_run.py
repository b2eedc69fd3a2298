"""A smoke test of the benchmark, beside llama.cpp's router. No time is asserted here."""

import json
import os
import subprocess
import sys

from bench.models import ROOT
from bench.results import OURS


def test_a_row_runs_from_the_command_line_and_names_what_it_left_out(tmp_path, llama_server):
    env = {name: value for name, value in os.environ.items() if name != "LLAMA_SWAP"}
    options = ["--quick", "--only", "alternate", "--json", tmp_path / "run.json"]
    command = [sys.executable, "-m", "bench", *options]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "llama-swap is left out" in done.stdout
    assert "we logged" not in done.stdout
    (line,) = json.loads((tmp_path / "run.json").read_text())["alternate"]
    assert set(line["samples"]) == {OURS, "router", "no proxy"}
