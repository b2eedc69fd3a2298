"""Installed with one command, and with only its own dependencies, the proxy does its job."""

import os
import re
import subprocess
from pathlib import Path
from urllib.parse import urljoin

import pytest
from uv import find_uv_bin

from proxy.cli.main import COMMANDS
from tests.real.test_main_job import run_main_job

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder into which the README's `uv tool install` has put this checkout."""
    folder = tmp_path_factory.mktemp("install")
    places = {"UV_TOOL_DIR": str(folder / "tools"), "UV_TOOL_BIN_DIR": str(folder / "bin")}
    command = [find_uv_bin(), "tool", "install", "--reinstall-package", "llama-dealer", "."]
    subprocess.run(command, cwd=CHECKOUT, env=os.environ | places, check=True)
    return folder


@pytest.fixture
def dealer(dealer, installed):
    dealer.program = [str(installed / "bin/llama-dealer")]
    dealer.env.pop("PYTHONPATH", None)
    return dealer


def test_it_has_every_file_of_the_package(installed):
    def files(package):
        found = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
        return {path.relative_to(package) for path in found if path.is_file()}

    [package] = installed.glob("tools/llama-dealer/lib/python*/site-packages/proxy")
    assert files(package) >= files(CHECKOUT / "proxy")


def test_it_runs_the_main_job(dealer, installed, llama_server, models, rpc_cards):
    run_main_job(dealer, llama_server, models, rpc_cards)
    assert str(installed) in Path(f"/proc/{dealer.process.pid}/cmdline").read_text()

    page = dealer.get("/ui")
    assert page.status == 200
    assets = re.findall(r'(?:src|href)="([^":#]+\.(?:js|css))"', page.data.decode())
    assert assets
    for asset in assets:
        assert dealer.get(urljoin(page.url, asset)).status == 200, asset


def test_no_command_needs_an_extra_to_start(dealer):
    for command in COMMANDS:
        result = dealer.run(command, "--help")
        assert result.returncode == 0, result.stderr


def test_it_writes_out_the_grafana_folder(dealer, tmp_path):
    assert dealer.run("grafana", tmp_path / "out").returncode == 0
    for name in ("dashboards/llama-dealer.json", ".env.example"):
        assert (tmp_path / "out" / name).read_text() == (CHECKOUT / "grafana" / name).read_text()


def test_the_demo_names_the_extra_that_it_lacks(dealer):
    dealer.env["PATH"] = str(dealer.folder)  # so that it finds no llama-server
    result = dealer.run("demo")
    assert result.returncode == 1
    assert "install '.[demo]'" in result.stderr
