"""The programs under test. Each is a black box on loopback.

llama-dealer has its default settings. Each peer has the best settings that we know for it.
"""

import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import yaml

from bench.client import HOST, Client
from bench.models import LLAMA_SERVER, STAND_IN, Model, write_stand_in
from bench.processes import OUTPUT_LOG, BackendLog, Server, free_port, wait_until
from tests.support.sysfs import four_cards


class Contender:
    """A program that serves some models from a scratch folder, while it is entered."""

    name: str

    def __init__(self, models: Sequence[Model]) -> None:
        self.models = models
        self.port = free_port()
        self.env: dict[str, str] = {}
        self.resent: list[str] = []  # the errors after which a request was sent again

    @classmethod
    def why_absent(cls) -> str | None:
        return None

    def __enter__(self) -> Self:
        with ExitStack() as self._stack:
            scratch = tempfile.TemporaryDirectory(prefix="bench-")
            self.folder = Path(self._stack.enter_context(scratch))
            self.backend_log = BackendLog(self.folder)
            self._stack.enter_context(self.backend_log.collecting())
            write_stand_in(self.folder / STAND_IN)
            for model in self.models:
                model.write_files(self.folder)
            self.start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start(self) -> None:
        """Write the configuration, start `server`, and wait until it answers."""
        raise NotImplementedError

    def restart(self) -> None:
        self.server.stop()
        self.start()

    def client(self, model: Model) -> Client:
        """Return a client for requests to this model."""
        return Client(self.port)

    def serve(self, argv: Sequence[str], port: int) -> Server:
        server = Server(argv, self.folder, port, self.env)
        self._stack.callback(server.stop)
        server.wait_until_healthy()
        return server

    def _backend_argv(self, model: Model, port: int) -> list[str]:
        address = ["--alias", model.name, "--host", HOST, "--port", str(port)]
        return [*model.argv(self.folder), *address]

    def _write(self, name: str, text: str) -> str:
        (self.folder / name).write_text(text)
        return str(self.folder / name)


class Direct(Contender):
    """No proxy. The benchmark swaps the backends itself, with nothing between exit and start."""

    name = "no proxy"

    def start(self) -> None:
        self.running: dict[str, Server] = {}

    def client(self, model: Model) -> Client:
        if model.name not in self.running:
            for rival in self._rivals(model):
                if server := self.running.pop(rival.name, None):
                    server.terminate()
            port = free_port()
            self.running[model.name] = self.serve(self._backend_argv(model, port), port)
        return Client(self.running[model.name].port)

    def _rivals(self, model: Model) -> list[Model]:
        return [other for other in self.models if conflict(model, other)]


class NeverSwapped(Direct):
    """No proxy, and cards for every model at once. No backend is ever stopped."""

    def restart(self) -> None:
        pass

    def _rivals(self, model: Model) -> list[Model]:
        return []


class Nginx(Contender):
    """A plain relay to one backend. It parses no body, and keeps bodies off the disk."""

    name = "nginx"
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")

    @classmethod
    def why_absent(cls) -> str | None:
        return None if cls.program else "it is not installed"

    def start(self) -> None:
        (model,), port = self.models, free_port()
        self.serve(self._backend_argv(model, port), port)
        modules = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config = f"""
            daemon off; pid nginx.pid; events {{}}
            http {{
                access_log off;
                {" ".join(f"{module}_temp_path {module};" for module in modules)}
                client_body_buffer_size 1m;
                upstream backend {{ server {HOST}:{port}; keepalive 8; }}
                server {{
                    listen {HOST}:{self.port};
                    location / {{
                        proxy_pass http://backend;
                        proxy_http_version 1.1;
                        proxy_set_header Connection "";
                        proxy_buffering off;
                    }}
                }}
            }}"""
        files = ["-p", str(self.folder), "-e", "stderr", "-c", self._write("nginx.conf", config)]
        self.server = self.serve([str(self.program), *files], self.port)


class BareRelay(Contender):
    """aiohttp alone, relaying to one backend. It shows how much of our cost is the library's."""

    name = "bare aiohttp"

    def start(self) -> None:
        (model,), socket = self.models, str(self.folder / "backend.sock")
        argv = [*model.argv(self.folder), "--alias", model.name, "--host", socket]
        self._stack.callback(Server(argv, self.folder, self.port, self.env).stop)
        relay = [sys.executable, "-m", "bench.bare_relay", str(self.port), socket]
        self.server = self.serve(relay, self.port)  # its /health is the backend's


class Router(Contender):
    """llama-server's router mode: by measured memory, or one model at a time if all conflict.

    The router starts its backends from its own path. To give it stand-ins, a copy of it is started
    with no models, the copy's file is replaced by the stand-in, and the presets are reloaded.
    """

    name = "router"

    def start(self) -> None:
        program = self.folder / "router"
        program.unlink(missing_ok=True)
        shutil.copy(LLAMA_SERVER, program)
        self.env["LD_LIBRARY_PATH"] = str(LLAMA_SERVER.parent)
        limits = ["--models-max", "1"]
        if by_memory := not all(m.cards for m in self.models) or compatible_sets(self.models):
            limits = ["--models-max", str(len(self.models)), "--models-memory-margin", "1"]
        argv = [str(program), "--models-preset", self._write("presets.ini", ""), *limits]
        self.server = self.serve([*argv, "--host", HOST, "--port", str(self.port)], self.port)
        if any(model.profile for model in self.models):
            write_stand_in(program)
        self._write("presets.ini", "".join(map(self._preset, self.models)))
        self._listing("?reload=1")
        if by_memory:
            wait_until(self._has_measured, "the router to measure its models")

    def _preset(self, model: Model) -> str:
        lines = (f"{flag} = {value}\n" for flag, value in model.flags(self.folder).items())
        return f"[{model.name}]\n{''.join(lines)}"

    def _listing(self, query: str = "") -> Any:
        with Client(self.port) as client:
            return client.call(f"/models{query}").json()["data"]

    def _has_measured(self) -> bool:
        return all(model["memory"]["status"] == "measured" for model in self._listing())


class LlamaSwap(Contender):
    """llama-swap without captures, request log or monitoring, and told all that it can use.

    It gets a matrix of the models that can run together, their load times as eviction costs, and
    a priority for urgent models.
    """

    name = "llama-swap"

    @classmethod
    def why_absent(cls) -> str | None:
        if not (program := os.environ.get("LLAMA_SWAP")):
            return "LLAMA_SWAP does not name its binary"
        return None if shutil.which(program) else f"LLAMA_SWAP={program} is no program"

    def start(self) -> None:
        program = Path(shutil.which(os.environ["LLAMA_SWAP"]) or "").absolute()
        path = self._write("config.yaml", yaml.safe_dump(self.config()))
        argv = [str(program), "-config", path, "-listen", f"{HOST}:{self.port}"]
        self.server = self.serve(argv, self.port)

    def config(self) -> dict[str, Any]:
        priorities = {model.name: 1 for model in self.models if model.is_urgent}
        routing = {"scheduler": {"use": "fifo", "settings": {"fifo": {"priority": priorities}}}}
        if together := compatible_sets(self.models):
            sets = {f"set{n}": " & ".join(names) for n, names in enumerate(together)}
            costs = {
                m.name: 1 + round(10 * m.profile.load_seconds) for m in self.models if m.profile
            }
            matrix = {"sets": sets, "evict_costs": costs}
            routing["router"] = {"use": "matrix", "settings": {"matrix": matrix}}
        return {
            "captureBuffer": 0,
            "metricsMaxInMemory": 1,
            "logLevel": "warn",
            "performance": {"disabled": True},
            "routing": routing,
            "models": {model.name: self._entry(model) for model in self.models},
        }

    def _entry(self, model: Model) -> dict[str, Any]:
        port = free_port()
        command = shlex.join(self._backend_argv(model, port))
        return {"cmd": command, "proxy": f"http://{HOST}:{port}", "concurrencyLimit": 10_000}


class Dealer(Contender):
    """llama-dealer, on a mock /sys with four cards so that it reads sensors as it would at home."""

    name = "llama-dealer"

    def start(self) -> None:
        if not self.env:
            self.machine = four_cards(self.folder / "machine")
            self.env = self.machine.env
        path = self._write("config.yaml", yaml.dump(self.config(), Dumper=yaml.CSafeDumper))
        argv = [sys.executable, "-m", "proxy", "serve", "--config", path]
        self.server = self.serve(argv, self.port)

    def client(self, model: Model) -> Client:
        return Client(self.port, {"X-Dealer-Priority": "high"} if model.is_urgent else {})

    def config(self) -> dict[str, Any]:
        groups = {"-".join(m.cards): {"cards": list(m.cards)} for m in self.models if m.cards}
        models = {model.name: self._entry(model) for model in self.models}
        return {"listen": f"{HOST}:{self.port}", "groups": groups, "models": models}

    def warnings(self) -> list[str]:
        log = (self.folder / OUTPUT_LOG).read_text(errors="replace")
        return list(dict.fromkeys(re.findall(r"(?m)^\S+ \S+ (?:WARNING|ERROR) (.*)", log)))

    def _entry(self, model: Model) -> Mapping[str, Any]:
        placed = {"groups": ["-".join(model.cards)]} if model.cards else {}
        return {"cmd": shlex.join(model.argv(self.folder)), **placed, **model.settings}


SWAPPERS = (Dealer, LlamaSwap, Router)
PROXIES = (*SWAPPERS, BareRelay, Nginx)
ALL = (*PROXIES, Direct)


def conflict(one: Model, other: Model) -> bool:
    """Return whether two models share a card. One that names no cards takes them all."""
    return not (one.cards and other.cards and set(one.cards).isdisjoint(other.cards))


def compatible_sets(models: Sequence[Model]) -> list[list[str]]:
    """Return the largest sets of two or more models that can run together."""
    sets: list[list[Model]] = [[]]
    for model in models:
        sets += [[*others, model] for others in sets if not any(conflict(model, o) for o in others)]
    names = [[model.name for model in members] for members in sets if len(members) > 1]
    return [one for one in names if not any(set(one) < set(other) for other in names)]
