"""What is read from a running server's process, and when that is in doubt."""

import os
import subprocess
import sys
import time

import pytest

from proxy.errors import DealerError
from proxy.kv.calls import Props
from proxy.kv.server import examine

# Keeps a library mapped, as a llama-server does, until its input closes.
HOLDER = "import mmap; f=open('libllama.so','r+b'); m=mmap.mmap(f.fileno(),0); print(); input()"
SHARDS = "m-00001-of-00002.gguf", "m-00002-of-00002.gguf"


@pytest.fixture
def examined(tmp_path):
    """Return a function that starts a process with some flags, and examines it."""
    for name in ("libllama.so", *SHARDS):
        (tmp_path / name).write_bytes(b"data")
    props = Props(model_path=SHARDS[0], total_slots=1, default_generation_settings={"n_ctx": 99})

    def run(flags="", meanwhile=lambda: None, seconds_ago=0):
        folder = tmp_path / f"slots-{time.time_ns()}"
        command = [sys.executable, "-uc", HOLDER, "--slot-save-path", folder, *flags.split()]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
            process.stdout.readline()
            try:
                meanwhile()
                return examine(folder, time.time_ns() - seconds_ago * 10**9, props, "")
            finally:
                process.communicate(b"\n")

    return run


@pytest.mark.parametrize(("name", "what"), [("libllama.so", "build"), (SHARDS[1], "weights")])
def test_files_that_no_command_names_are_part_of_the_identity(examined, tmp_path, name, what):
    before = examined().identity
    os.utime(tmp_path / name, (1, 1))
    assert what in examined().identity.difference(before)


def test_only_flags_that_may_change_the_cache_are_part_of_it(examined):
    plain = examined().identity
    assert examined("--device ROCm1 -ub 256 --temp 0.2").identity == plain
    assert examined("--not-yet-known").identity.difference(plain) == "saved with other flags"


def test_a_library_that_was_replaced_under_the_process_is_refused(examined, tmp_path):
    def rebuild():
        (tmp_path / "libllama.so").unlink()
        (tmp_path / "libllama.so").write_bytes(b"rebuilt")

    with pytest.raises(DealerError, match="replaced"):
        examined(meanwhile=rebuild)


def test_a_file_that_changed_during_the_load_is_refused(examined):
    with pytest.raises(DealerError, match="changed while it loaded"):
        examined(seconds_ago=60)
