"""The clients that the tests run, each installed from its maker's package and kept in the cache.

`python -m tests.support.downloads` gets them, the models and the old llama-server beforehand, so
that no test spends its time limit on a download.
"""

import os
import re
import subprocess
from importlib.metadata import distributions
from pathlib import Path

from uv import find_uv_bin

from proxy.paths import cache_folder
from proxy.tools.demo.fetch import install_llama_server, made_once
from tests.support.models import kept_models
from tests.support.programs import need

# Read at import, before any test points XDG_CACHE_HOME at a scratch folder.
CACHE = cache_folder(os.environ)
AGENTS = {
    "opencode": ("opencode-ai", "1.19.5"),
    "claude": ("@anthropic-ai/claude-code", "2.1.358"),
    "codex": ("@openai/codex", "0.177.4"),
}
OPEN_WEBUI_VERSION = "0.12.4"
# Open WebUI needs these only for models that it runs itself. With torch they take 6 GB.
OPEN_WEBUI_LEFT_OUT = {
    "accelerate",
    "einops",
    "faster-whisper",
    "opencv-python-headless",
    "rapidocr",
    "sentence-transformers",
    "sentencepiece",
    "transformers",
}


def old_llama_server() -> Path:
    return install_llama_server(CACHE / "demo")


def models() -> Path:
    return kept_models(CACHE / "tests")


def agent(name: str) -> Path:
    """Return the program of one of AGENTS."""
    package, version = AGENTS[name]

    def install(folder: Path) -> None:
        npm = [need("npm"), "install", "--no-audit", "--no-fund", "--prefix", folder]
        subprocess.run([*npm, f"{package}@{version}"], check=True)

    return made_once(CACHE / "tests" / f"{name}-{version}", install) / "node_modules/.bin" / name


def open_webui() -> Path:
    """Return Open WebUI's program, in a virtual environment of its own."""

    def install(folder: Path) -> None:
        uv = [find_uv_bin(), "--quiet", "--no-cache"]
        python = ">=3.11,<3.13"  # all that it supports
        subprocess.run([*uv, "venv", "--relocatable", "--python", python, folder], check=True)
        pip = [*uv, "pip", "install", "--python", folder]
        subprocess.run([*pip, "--no-deps", f"open-webui=={OPEN_WEBUI_VERSION}"], check=True)
        [package] = distributions(path=list(map(str, folder.glob("lib/*/site-packages"))))
        wanted = [
            requirement
            for requirement in package.requires
            if "extra ==" not in requirement
            and re.match(r"[\w-]+", requirement)[0] not in OPEN_WEBUI_LEFT_OUT
        ]
        subprocess.run([*pip, *wanted], check=True)

    folder = CACHE / "tests" / f"open-webui-{OPEN_WEBUI_VERSION}"
    return made_once(folder, install) / "bin/open-webui"


if __name__ == "__main__":
    old_llama_server()
    models()
    for name in AGENTS:
        agent(name)
    open_webui()
