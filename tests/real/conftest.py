"""The real llama-server, its cards and its models. Programs and files are kept in the cache."""

import os
import re
import socket
import subprocess
from contextlib import ExitStack

import pytest
from playwright.sync_api import sync_playwright

from tests.support import downloads
from tests.support.dealer import eventually, free_port
from tests.support.llama_build import bin_folder
from tests.support.programs import lacking, need

# Read at import, before any test points XDG_CACHE_HOME at a scratch folder.
LLAMA_BIN = bin_folder(os.environ)


@pytest.fixture(scope="session")
def llama_server():
    """A recent build, with RPC and without Vulkan. `llama` and `ggml-rpc-server` lie beside it."""
    program = LLAMA_BIN / "llama-server"
    if not program.exists():
        pytest.fail(f"{program} is missing; run `make llama`, or set LLAMA_CPP_BIN", pytrace=False)
    return program


@pytest.fixture(scope="session")
def old_llama_server():
    """Conda-forge's build 9222, with Vulkan and without RPC."""
    return downloads.old_llama_server()


@pytest.fixture(scope="session")
def models():
    return downloads.models()


@pytest.fixture
def rpc_servers(llama_server):
    """Four ggml-rpc-server processes on loopback, by address. A test may stop or kill them."""

    def listens(port):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    servers = {}
    with ExitStack() as stack:
        for _ in range(4):
            port = free_port()
            command = [llama_server.with_name("ggml-rpc-server"), "-H", "127.0.0.1", "-t", "1"]
            process = subprocess.Popen(
                [*command, "-p", str(port)],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                # Leaves SIGPIPE ignored, as systemd does. Build f5e6915 dies of that signal when
                # its llama-server is killed in the middle of a batch.
                restore_signals=False,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            eventually(lambda port=port: listens(port), what="ggml-rpc-server listens")
            servers[f"127.0.0.1:{port}"] = process
        yield servers


@pytest.fixture
def rpc_cards(rpc_servers):
    """Four real cards, as the host:port names that a group or --rpc takes."""
    return list(rpc_servers)


@pytest.fixture(scope="session")
def vulkan_env(old_llama_server):
    """Variables under which the old build sees Mesa's software driver as Vulkan0 to Vulkan3."""
    env = {"VK_LOADER_DRIVERS_SELECT": "*lvp*", "GGML_VK_VISIBLE_DEVICES": "0,0,0,0"}
    command = [old_llama_server, "--list-devices"]
    listing = subprocess.run(command, env=os.environ | env, capture_output=True, text=True).stdout
    if len(re.findall(r"Vulkan\d:", listing)) != 4:
        lacking(f"{old_llama_server} lists no software Vulkan cards; install mesa-vulkan-drivers")
    return env


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"))


@pytest.fixture
def offline_env(tmp_path):
    """A clean environment for a client: an empty HOME, and no way to any host but this one.

    Requests for other hosts go to an HTTP proxy on a port that is reserved here and never opened.
    """
    (tmp_path / "home").mkdir()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        routes = {"http_proxy": nowhere, "https_proxy": nowhere, "no_proxy": "127.0.0.1"}
        routes |= {name.upper(): value for name, value in routes.items()}
        yield {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "home"), **routes}
