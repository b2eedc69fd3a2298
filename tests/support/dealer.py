"""Runs the real proxy as a process, from a configuration given as a dict."""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import urllib3
import yaml
from prometheus_client.parser import text_string_to_metric_families

REQUEST_TIMEOUT = float(os.environ.get("TEST_REQUEST_TIMEOUT", "120"))
STANDIN = Path(__file__).with_name("standin.py")


def eventually(condition, seconds=30, what=None):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s: {what or condition}"
        time.sleep(0.02)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Dealer:
    """Use it in a `with` block, as the `dealer` fixture does, and call `start`."""

    def __init__(self, folder, env=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.config_path = self.folder / "config.yaml"
        self.log_path = self.folder / "dealer.log"
        self.env = {
            **{name: value for name, value in os.environ.items() if not name.startswith("DEALER_")},
            "XDG_CACHE_HOME": str(self.folder / "cache"),
            "XDG_STATE_HOME": str(self.folder / "state"),
            **(env or {}),
        }
        self.program = [sys.executable, "-m", "proxy"]
        self.process = None
        self.url = None
        self.key = None

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        if self.process:
            self.stop()
            print(self.log()[-8000:])  # pytest shows it if the test failed
            assert failed or "Traceback" not in self.log()

    def standin(self, flags="", cards=None):
        """The command of a stand-in backend. With `cards`, it is a pasted command."""
        words = shlex.join([sys.executable, str(STANDIN), "--x-dir", str(self.folder)])
        return f"{words} {flags}" + (f" --device {cards}" if cards else "")

    def write_config(self, config):
        self.config_path.write_text(
            yaml.safe_dump({"listen": "127.0.0.1:0"} | config, sort_keys=False)
        )

    def start(self, config, env=None):
        self.write_config(config)
        self.env |= env or {}
        self.key = next(iter(config.get("api_keys", [])), None)
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [*self.program, "serve", "--config", self.config_path],
                env=self.env,
                stdout=log,
                stderr=log,
            )

        def address():
            assert self.process.poll() is None, self.log()
            return re.search(r"serving \d+ models? on (\S+)", self.log())

        self.url = eventually(address, 60)[1]
        return self

    def reload(self, config):
        before = self.log().count("reloaded ")
        self.write_config(config)
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: self.log().count("reloaded ") > before, what="the reload")

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(REQUEST_TIMEOUT / 2)
        finally:
            self.process.kill()

    def run(self, *arguments, **options):
        """Runs a llama-dealer command in this proxy's environment."""
        command = [*self.program, *map(str, arguments)]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, **options)

    def log(self):
        return self.log_path.read_text(errors="replace")

    def request(self, method, path, headers=None, timeout=None, **options):
        """A urllib3 response. With preload_content=False it can be read as it arrives."""
        key = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        headers = key if headers is None else headers
        return urllib3.PoolManager(retries=False).request(
            method, self.url + path, headers=headers, timeout=timeout or REQUEST_TIMEOUT, **options
        )

    def get(self, path, **options):
        return self.request("GET", path, **options)

    def post(self, path, json=None, **options):
        return self.request("POST", path, json=json, **options)

    def chat(self, model, stream=False, headers=None, **script):
        """A request to a stand-in; `script` is its "x". A stream is returned unread."""
        body = {"model": model, "messages": [], "stream": stream, "x": script}
        return self.post("/v1/chat/completions", body, headers=headers, preload_content=not stream)

    def states(self):
        return {m["id"]: m["status"]["value"] for m in self.get("/v1/models").json()["data"]}

    def loaded(self):
        return {name for name, state in self.states().items() if state == "loaded"}

    def metric(self, name, **labels):
        """The sum of the samples with these labels, or None if there are none."""
        values = [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics").data.decode())
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]
        return sum(values) if values else None

    def events(self, kind, model=None):
        """What the stand-ins have logged."""
        path = self.folder / "events"
        entries = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else ()
        return [e for e in entries if e["event"] == kind and model in (None, e["model"])]
