"""The real OpenCode, offline, on the file that `llama-dealer opencode` prints."""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import downloads
from tests.support.dealer import STANDIN, eventually
from tests.support.programs import need

KEY = "a-key-for-opencode"
OFFLINE = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "CLAUDE_CODE")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Shared, so that OpenCode sets up its database once."""
    return tmp_path_factory.mktemp("home")


class Project:
    def __init__(self, dealer, home):
        self.dealer = dealer
        self.home = home
        self.folder = dealer.folder / "project"
        self.folder.mkdir()
        self.program = downloads.agent("opencode")
        need("rg", "ripgrep")

    def serve(self, models, **config):
        groups = {"only": {"cards": ["CPU0"]}}
        self.dealer.start({"api_keys": [KEY], "groups": groups, "models": models} | config)
        dealer = self.dealer
        printed = dealer.run("opencode", "--config", dealer.config_path, "--url", dealer.url)
        assert printed.returncode == 0, printed.stderr
        (self.folder / "opencode.json").write_text(printed.stdout)

    def serve_script(self, *steps, **config):
        """Two models that need the same card, and play one script between them."""
        (self.dealer.folder / "script.json").write_text(json.dumps(steps))
        program = shlex.join([sys.executable, str(STANDIN.with_name("scripted_model.py"))])
        command = f"{program} ${{PORT}} {shlex.quote(str(self.dealer.folder))}"
        settings = {"engine": "other", "groups": ["only"], "context": 32768}
        self.serve({n: settings | {"cmd": f"{command} {n}"} for n in ("org/a", "b")}, **config)

    def run(self, *arguments):
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.home),
            "DEALER_API_KEY": KEY,
            "OPENCODE_PURE": "1",
            "npm_config_registry": f"{self.dealer.url}/no-packages/",
            **{f"OPENCODE_DISABLE_{name}": "1" for name in (*OFFLINE, "EXTERNAL_SKILLS")},
        }
        result = subprocess.run(
            [self.program, "run", *arguments],
            cwd=self.folder,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        print(result.stdout, result.stderr)
        return result

    def requests(self):
        path = self.dealer.folder / "requests"
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


@pytest.fixture
def project(dealer, home):
    return Project(dealer, home)


def test_a_tool_call_goes_on_across_a_swap(project, dealer):
    # The tool waits until the other model has had the card.
    command = "while [ ! -e swapped ]; do sleep 0.05; done; cat swapped"
    project.serve_script(
        {"call": "bash", "with": {"command": command, "description": "Reads a file"}},
        {"say": "For somebody else."},
        {"say": "The file has been read."},
    )
    with ThreadPoolExecutor() as pool:
        running = pool.submit(project.run, "Read the file")
        eventually(lambda: project.requests() or running.done(), 120)
        try:
            assert dealer.chat("b", stream=True).read().endswith(b"[DONE]\n\n")
        finally:
            (project.folder / "draft").write_text("forty-two")
            (project.folder / "draft").rename(project.folder / "swapped")
    assert running.result().returncode == 0
    assert "The file has been read." in running.result().stdout
    first, other, second = project.requests()  # and so no title request
    assert [r["model"] for r in (first, other, second)] == ["org/a", "b", "org/a"]
    assert first["max_tokens"] == 8192
    assert second["messages"][-1]["role"] == "tool"
    assert "forty-two" in second["messages"][-1]["content"]
    assert dealer.metric("dealer_launches_total", model="org/a") == 2


def test_after_a_crash_it_asks_the_same_again_without_the_broken_answer(project, dealer):
    project.serve_script({"say": "Half an ans", "crash": True}, {"say": "A whole answer."})
    result = project.run("--model", "llama-dealer/b", "Hello")
    assert result.returncode == 0
    assert "A whole answer." in result.stdout
    broken, again = project.requests()
    assert again == broken  # when it loops, it appends the broken answer each time
    assert dealer.metric("dealer_evictions_total", model="b", reason="crash") == 1


def test_an_overflow_after_keep_alives_makes_it_compact(project):
    project.serve_script(
        {"overflow": True, "after": 1},
        {"say": "So far the user has greeted us."},
        {"say": "Going on from the summary."},
        timeouts={"hold_status": 0.2, "keep_alive": 0.2},
    )
    result = project.run("Hello")
    assert "Going on from the summary." in result.stdout
    _, summary, last = project.requests()
    assert not summary.get("tools")
    assert last["tools"]
    assert "So far the user has greeted us." in json.dumps(last["messages"])


def test_a_plain_run_on_the_real_server(project, dealer, llama_server, models):
    command = f"{llama_server} -m {models}/tiny-llama.gguf -c 16384 -t 1 --no-warmup"
    project.serve({"tiny": {"groups": ["only"], "cmd": command, "overrides": {"max_tokens": 6}}})
    result = project.run("Hello")
    assert result.returncode == 0
    assert len(result.stdout.split()) == 6
    assert dealer.metric("dealer_generated_tokens_total", model="tiny") == 6
