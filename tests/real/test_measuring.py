"""Holds what llama.cpp's measure role says against what real loads allocate, on RPC cards."""

import asyncio
import os
import re
import shlex
import socket
import subprocess
from collections import Counter

import pytest

from proxy.llama.binary import read_help
from proxy.llama.flags import CommandLine
from proxy.llama.memory import MeasureError, is_idle_rpc_server, measure

ONE, TWO = ["RPC0"], ["RPC0", "RPC1"]
MTP = "--spec-type draft-mtp"
COMMANDS = {
    "layers": (TWO, "-m smol-q4.gguf -c 2048 -ts 3,2"),
    "tensors": (TWO, "-m tiny-qwen35.gguf -c 8192 -sm tensor"),
    "window": (ONE, "-m tiny-gemma3.gguf -c 8192 -ctk q8_0 -ctv q8_0 -fa on"),
    "a trained context for each slot": (ONE, "-m tiny-llama.gguf -np 2"),
    "draft": (ONE, "-m tiny-llama.gguf -c 2048 -md smol-q4.gguf -devd RPC1"),
    "own heads": (ONE, f"-m tiny-qwen35-mtp.gguf -c 16384 {MTP}"),
    "own heads, tensors": (TWO, f"-m tiny-qwen35-mtp.gguf -c 16384 -sm tensor {MTP}"),
    "borrowing draft": (ONE, f"-m tiny-gemma4.gguf -c 16384 -md tiny-gemma4-mtp.gguf {MTP}"),
    "dspark": (
        ONE,
        "-m tiny-long.gguf -c 16384 -md tiny-long-dspark.gguf --spec-type draft-dspark",
    ),
    "projector": (ONE, "-m tiny-llama.gguf -c 2048 --mmproj tiny-mmproj.gguf -mmdev RPC0"),
}


def allocated(argv, servers, folder):
    """The bytes of all buffers on each card, from the log of a real load."""
    argv, log = [*argv, "-lv", "4", "--no-warmup", "--host", folder / "s.sock"], ""
    with subprocess.Popen(argv, stderr=subprocess.PIPE, errors="replace") as server:
        try:
            for line in server.stderr:
                log += line
                if line.rstrip().endswith("model loaded"):
                    break
            else:
                pytest.fail(log[-3000:])
        finally:
            server.kill()
    # Trial runs of --fit come first. A context may reserve its compute buffers more than once.
    real = re.split(r"fitting params to free memory took", log)[-1]
    sizes = Counter()
    for context in real.split("constructing llama_context"):
        pattern = r"(Meta\(\)|RPC0\[\S+\]) +(\w+) buffer size = +(\S+)"
        buffers = re.findall(pattern, context)
        last_compute = {name: mib for name, kind, mib in buffers if kind == "compute"}
        others = [(name, mib) for name, kind, mib in buffers if kind != "compute"]
        for name, mib in (*others, *last_compute.items()):
            for device in TWO if name == "Meta()" else [f"RPC{servers.index(name[5:-1])}"]:
                sizes[device] += float(mib) * 2**20
    return dict(sizes)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_measurement_is_within_a_tenth_of_what_a_load_allocates(
    name, llama_server, models, rpc_cards, tmp_path, monkeypatch
):
    monkeypatch.chdir(models)
    devices, args = COMMANDS[name]
    argv = [str(llama_server), "--rpc", ",".join(rpc_cards[:2]), "-dev", ",".join(devices)]
    argv += ["-t", "1", "-ngl", "all", *shlex.split(args)]
    line = CommandLine(argv, os.environ)
    needs = asyncio.run(measure(line, read_help(line), devices)).needs
    real = allocated(argv, rpc_cards, tmp_path)
    assert {device: needs[device].total for device in real} == pytest.approx(real, rel=0.1)


def test_an_old_build_is_not_asked_and_would_not_load_if_it_were(
    llama_server, old_llama_server, models
):
    old = CommandLine([str(old_llama_server), "-m", str(models / "tiny-llama.gguf")], os.environ)
    with pytest.raises(MeasureError, match="can measure"):
        asyncio.run(measure(old, read_help(old), []))
    help_of_today = read_help(CommandLine([str(llama_server)], os.environ))
    # On a busy machine, the server may exit before its log thread has written anything.
    with pytest.raises(MeasureError, match=r"couldn't bind|gave no measurement"):
        asyncio.run(measure(old, help_of_today, []))


def test_a_failure_names_its_cause_and_the_models_log_is_left_alone(llama_server, tmp_path):
    (log := tmp_path / "server.log").write_text("of a running server")
    argv = [str(llama_server), "-m", str(tmp_path / "absent.gguf"), "--log-file", str(log)]
    line = CommandLine(argv, os.environ)
    with pytest.raises(MeasureError, match="failed to open GGUF file"):
        asyncio.run(measure(line, read_help(line), []))
    assert log.read_text() == "of a running server"


def test_an_rpc_server_with_a_client_is_not_idle(rpc_cards):
    host, _, port = rpc_cards[0].rpartition(":")
    assert asyncio.run(is_idle_rpc_server(rpc_cards[0]))
    with socket.create_connection((host, port)):
        assert not asyncio.run(is_idle_rpc_server(rpc_cards[0]))
