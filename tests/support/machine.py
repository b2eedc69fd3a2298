"""A scratch machine for reading configurations: no llama-server or mask but those a test adds."""

import os
import sys
import textwrap

import pytest

from proxy.catalog.build import load_catalog
from proxy.cli.main import main
from proxy.errors import DealerError
from proxy.llama.devices import MASK_VARIABLES

RADEONS = {f"ROCm{n}": "AMD Radeon PRO V620" for n in range(4)}


class Machine:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self._monkeypatch, self._capsys = folder, monkeypatch, capsys
        self.setenv = monkeypatch.setenv
        for name in list(os.environ):
            if name in MASK_VARIABLES or name.startswith(("LLAMA_", "DEALER_", "MTMD_")):
                monkeypatch.delenv(name)
        self.setenv("PATH", str(folder))
        self.setenv("HOME", "/home/user")
        for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "XDG_CACHE_HOME"):
            self.setenv(name, str(folder))
        monkeypatch.chdir(folder)

    def install(self, cards=RADEONS, name="llama-server"):
        """A program that lists these cards, of 32 GiB each, and notes that it ran."""
        lines = [f"echo '  {n}: {text} (32768 MiB, 32000 MiB free)'" for n, text in cards.items()]
        program = self.folder / name
        program.write_text("\n".join(["#!/bin/sh", f"echo >> '{program}.ran'", *lines, ""]))
        program.chmod(0o755)

    def write(self, text, name="config.yaml"):
        path = self.folder / name
        path.write_bytes(textwrap.dedent(text).lstrip("\n").encode())
        return path

    def load(self, text):
        return load_catalog(self.write(text), os.environ)

    def refusal(self, text):
        try:
            self.load(text)
        except DealerError as error:
            return str(error).replace(f"{self.folder}/", "")
        raise AssertionError("the file was accepted")

    def run(self, *arguments):
        """The exit status (or message), standard output and standard error of a command."""
        self._monkeypatch.setattr(sys, "argv", ["llama-dealer", *map(str, arguments)])
        try:
            main()
        except SystemExit as stop:
            return (stop.code, *self._capsys.readouterr())


@pytest.fixture
def machine(tmp_path, monkeypatch, capsys):
    return Machine(tmp_path, monkeypatch, capsys)
