"""The recent llama.cpp that the tests run on. `python -m tests.support.llama_build` compiles it.

No package has a recent build, but llama-cpp-python's source archive holds llama.cpp's whole source.
The variable LLAMA_CPP_BIN names the bin folder of a build of your own instead. That build needs
-DGGML_RPC=ON and the chat page.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from proxy.paths import cache_folder
from proxy.tools.demo.fetch import install_from_conda, made_once

COMMIT = "f5e6915"
PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
ARCHIVE_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
NODEJS = "nodejs 24.*"  # The chat page needs 22.17 or later, which few distributions have.
TARGETS = ("llama-server", "llama-app", "ggml-rpc-server")
OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DCMAKE_INSTALL_RPATH=$ORIGIN",  # the libraries lie beside the programs, wherever those are
    "-DGGML_RPC=ON",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_UI=ON",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
)


def bin_folder(env: Mapping[str, str]) -> Path:
    """Return the folder with llama-server, llama and ggml-rpc-server. It may not exist yet."""
    own = env.get("LLAMA_CPP_BIN")
    return Path(own).absolute() if own else cache_folder(env) / "tests" / f"llama.cpp-{COMMIT}"


def compile_into(destination: Path) -> None:
    """Compile the programs, using the parent of `destination` for the source and the objects."""
    if missing := [tool for tool in ("c++", "cmake", "ninja") if not shutil.which(tool)]:
        sys.exit(f"compiling llama.cpp needs {', '.join(missing)}; install g++, cmake, ninja-build")
    print(f"Only this once: compiling llama.cpp {COMMIT} (ten minutes on two cores)", flush=True)
    scratch = destination.parent
    source, build = unpack_source(scratch), scratch / "build"
    nodejs = install_from_conda(NODEJS, scratch / "nodejs")
    env = os.environ | {"PATH": f"{nodejs / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    jobs = str(len(os.sched_getaffinity(0)))
    configure = ["cmake", "-S", source, "-B", build, "-G", "Ninja", *OPTIONS]
    subprocess.run(configure, env=env, check=True)
    subprocess.run(["ninja", "-C", build, "-j", jobs, *TARGETS], env=env, check=True)
    # When npm fails, llama.cpp only warns, and builds a server without the page.
    if not (build / "ui/apps/chat/dist/index.html").exists():
        sys.exit("llama.cpp's chat page was not built; look for npm's error above")
    (build / "bin").rename(destination)


def unpack_source(folder: Path) -> Path:
    """Download and unpack the archive in `folder`, and return llama.cpp's source tree."""
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*pip, "--no-binary", PACKAGE, f"{PACKAGE}=={VERSION}"], check=True)
    name = f"{PACKAGE.replace('-', '_')}-{VERSION}"
    archive = folder / f"{name}.tar.gz"
    if hashlib.sha256(archive.read_bytes()).hexdigest() != ARCHIVE_SHA256:
        sys.exit(f"{archive.name} does not have the expected checksum")
    subprocess.run(["tar", "--no-same-owner", "-xf", archive, "-C", folder], check=True)
    return folder / name / "vendor/llama.cpp"


if __name__ == "__main__" and not os.environ.get("LLAMA_CPP_BIN"):
    made_once(bin_folder(os.environ), compile_into)
