"""The real llama-server and its models, fetched once and kept in the user's cache folder."""

import os

import pytest
from playwright.sync_api import sync_playwright

from proxy.llama.binary import list_devices
from proxy.paths import cache_folder
from proxy.tools.demo.fetch import find_or_install_llama_server
from tests.support.models import kept_models
from tests.support.programs import lacking, need

# Read at import, before any test points XDG_CACHE_HOME at a scratch folder.
CACHE = cache_folder()


@pytest.fixture(scope="session")
def llama_server():
    return find_or_install_llama_server(CACHE / "demo")


@pytest.fixture(scope="session")
def models():
    return kept_models(CACHE / "tests")


@pytest.fixture(scope="session")
def vulkan_env(llama_server):
    """Variables under which llama-server sees Mesa's software driver as Vulkan0 to Vulkan3."""
    env = {"VK_LOADER_DRIVERS_SELECT": "*lvp*", "GGML_VK_VISIBLE_DEVICES": "0,0,0,0"}
    names = {device.name for device in list_devices([str(llama_server)], os.environ | env) or ()}
    if not names >= {f"Vulkan{n}" for n in range(4)}:
        lacking(
            f"{llama_server} lists no software Vulkan cards; install mesa-vulkan-drivers, "
            "and take a llama-server built without Vulkan off PATH"
        )
    return env


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=need("chromium"))
