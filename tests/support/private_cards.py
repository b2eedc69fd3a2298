"""Runs the real llama-server on cards that look local, so that several models can share one.

A real RPC server takes one client. Here each process gets RPC servers of its own, and ROCm0 to
ROCm3 are translated to them. It takes two words before the usual ones: llama.cpp's bin folder, and
a folder for its files. While FOLDER/oom-MODEL exists, that model runs out of memory on any card
that another process has. If FOLDER/sensor exists, a load writes 100 MiB into it.
"""

import fcntl
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path


def install(folder, llama_server):
    """Return the path of a script that runs this."""
    script = folder / "llama-server"
    script.write_text(
        f'#!/bin/sh\nexec {sys.executable} -S {__file__} {llama_server.parent} {folder} "$@"\n'
    )
    script.chmod(0o755)
    return script


def start_rpc_server(binaries):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    argv = [binaries / "ggml-rpc-server", "-H", "127.0.0.1", "-p", str(port), "-t", "1"]
    server = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return f"127.0.0.1:{port}", server
        time.sleep(0.01)
    return start_rpc_server(binaries)  # another process took the port


def take(card, must_be_alone):
    file = os.open(card, os.O_CREAT)
    os.set_inheritable(file, True)
    try:
        fcntl.flock(file, (fcntl.LOCK_EX if must_be_alone else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit("cudaMalloc failed: out of memory")
    fcntl.flock(file, fcntl.LOCK_SH)


def main(binaries, folder, args):
    if args == ["--list-devices"]:
        print(*(f"  ROCm{n}: Radeon (32768 MiB, 32768 MiB free)" for n in range(4)), sep="\n")
        return
    cards = list(dict.fromkeys(re.findall(r"\bROCm\d", " ".join(args))))
    is_measuring = "LLAMA_SERVER_CHILD_ROLE" in os.environ
    with (folder / "runs").open("a") as runs:
        print("measure" if is_measuring else "other", file=runs)
    for card in () if is_measuring else cards:
        take(folder / card, (folder / f"oom-{args[args.index('--alias') + 1]}").exists())
    if cards and not is_measuring and (folder / "sensor").exists():
        (folder / "sensor").write_text(str(100 << 20))
    servers = dict(start_rpc_server(binaries) for _ in cards)
    args = [re.sub(r"\bROCm\d", lambda card: f"RPC{cards.index(card[0])}", word) for word in args]
    argv = [binaries / "llama-server", *(["--rpc", ",".join(servers)] if cards else []), *args]
    if not is_measuring:
        os.execv(argv[0], argv)  # the proxy stops the RPC servers with the rest of the session
    result = subprocess.run(argv, capture_output=True, text=True)
    for server in servers.values():
        server.kill()
    print(
        re.sub(r'"RPC(\d)"', lambda name: f'"{cards[int(name[1])]}"', result.stdout + result.stderr)
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
