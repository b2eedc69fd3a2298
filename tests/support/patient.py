"""A four-card machine with models and a stand-in llama-server, for `doctor` to examine."""

import argparse
import json

from proxy.cli import doctor
from tests.support import gguf_files
from tests.support.sysfs import four_cards

_VALUED = """--model,-m --ctx-size,-c --device --tensor-split,-ts --alias --parallel --fit -ot -lv
    --n-gpu-layers,-ngl --n-gpu-layers-draft --spec-draft-model,--model-draft --spec-draft-n-max
    --spec-draft-device --spec-type --split-mode,-sm --flash-attn --batch-size --ubatch-size --poll
    --n-cpu-moe --mmproj --hf-token --rpc --checkpoint-min-step"""
_SWITCHES = "--spec-draft-backend-sampling --swa-full --no-mmproj-offload"
GROUPS = {
    "solo": {"cards": ["ROCm0"], "split": "none"},
    "pair": {"cards": ["ROCm2", "ROCm3"], "split": "tensor"},
    "all": {"cards": ["ROCm3", "ROCm2", "ROCm1", "ROCm0"], "split": "layer"},
}


def write_server(folder, cards, description="AMD Radeon PRO V620"):
    """It answers --help and --list-devices, and fails at all else. It cannot measure memory."""
    entries = [f"{names.replace(',', ', ')} X    'all' or .sock" for names in _VALUED.split()]
    entries += [f"{name}    text" for name in _SWITCHES.split()]
    devices = [f"  {card}: {description} (32768 MiB, 32700 MiB free)" for card in cards]
    help_text, listing = "\n".join(entries), "\n".join(devices)
    folder.mkdir(exist_ok=True)
    path = folder / "llama-server"
    path.write_text(
        f'#!/bin/sh\ncase $1 in\n--help) echo "{help_text}";;\n'
        f"--list-devices) echo '{listing}';;\n*) exit 1;;\nesac\n"
    )
    path.chmod(0o755)
    return path


class Patient:
    """Runs `doctor` in this process. Checks in `ignored` are left out of every run."""

    ignored = ("memory",)  # tests/real/test_doctor_real.py has those, on a real llama-server

    def __init__(self, folder, monkeypatch, capsys, peers=True):
        self.folder = folder
        self.config = {"groups": GROUPS}
        self.machine = four_cards(folder / "root", peers)
        self.server = write_server(folder / "bin", GROUPS["all"]["cards"][::-1])
        self._capsys = capsys
        monkeypatch.chdir(folder)
        monkeypatch.setenv("LLAMA_DEALER_ROOT", str(self.machine.root))
        monkeypatch.setenv("PATH", str(self.server.parent), prepend=":")
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        gguf_files.plain(folder / "plain.gguf")
        gguf_files.windowed(folder / "gemma.gguf", kind="q4_0")
        gguf_files.latent(folder / "moe.gguf", architecture="deepseek4", kind="q2_k")
        gguf_files.head(folder / "head.gguf")

    def run(self, models, *options, **config):
        """The exit status and the output."""
        config = {**self.config, "models": models, **config}
        (self.folder / "config.yaml").write_text(json.dumps(config))
        parser = argparse.ArgumentParser()
        doctor.add_arguments(parser)
        options += tuple(word for check in self.ignored for word in ("--ignore", check))
        status = doctor.run(parser.parse_args(["-c", "config.yaml", *options]))
        return status, self._capsys.readouterr().out

    def examine(self, models, *options, **config):
        """Each finding as `severity check`. The whole of them stays in `findings`."""
        status, output = self.run(models, "--json", *options, **config)
        report = json.loads(output)
        self.findings, self.estimates = report["findings"], report["estimates"]
        assert status == any(finding["severity"] == "error" for finding in self.findings)
        assert all(finding["problem"] and finding["fix"] for finding in self.findings)
        return [f"{finding['severity']} {finding['check']}" for finding in self.findings]


def model(group, args, **keys):
    return {"m": {"groups": [group], "cmd": f"llama-server {args}", **keys}}
