"""The real Claude Code and Codex, offline, on the set-up that `llama-dealer client` prints."""

import shlex
import subprocess

import pytest

from tests.support import downloads

KEY = "a-key-for-the-agents"
ANSWER = "Forty-two llamas."
CODEX_OFFLINE = """check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
"""


class Terminal:
    """A shell in an empty project, beside a proxy whose two models need the same card."""

    def __init__(self, dealer, env):
        self.dealer = dealer
        self.env = env | {"DEALER_API_KEY": KEY}
        self.folder = dealer.folder / "project"
        self.folder.mkdir()

    def setup_for(self, client):
        options = ["--config", self.dealer.config_path, "--url", self.dealer.url]
        printed = self.dealer.run("client", client, "--model", "coder", *options)
        assert printed.returncode == 0, printed.stderr
        return printed.stdout

    def run(self, script):
        result = subprocess.run(
            ["sh", "-c", script],
            cwd=self.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=200,
        )
        print(result.stdout, result.stderr)
        assert result.returncode == 0
        return result.stdout.strip()

    def converse_across_a_swap(self, first, second):
        """Run the two turns, with another model on the card between them."""
        dealer = self.dealer
        assert self.run(first) == ANSWER
        first_prefill = dealer.metric("dealer_prompt_tokens_total", model="coder")
        hello = {"model": "other", "messages": [{"role": "user", "content": "Hello"}]}
        assert dealer.post("/v1/chat/completions", hello).status == 200
        assert dealer.loaded() == {"other"}
        assert self.run(second) == ANSWER
        assert dealer.loaded() == {"coder"}
        assert dealer.metric("dealer_launches_total") == 3
        assert dealer.metric("dealer_requests_total", model="coder") == 2
        # The conversation came back from disk, so the agent's long prompt was prefilled only once.
        assert first_prefill > 1000
        assert dealer.metric("dealer_cached_tokens_total", model="coder") >= first_prefill - 10


@pytest.fixture
def terminal(dealer, offline_env, llama_server, models):
    # A tiny model never ends a reply by itself, which agents take for an error.
    grammar = shlex.quote(f'root ::= "{ANSWER}"')
    command = f"{llama_server} -m {models}/tiny-long.gguf -c 65536 -t 1 -np 1 --grammar {grammar}"
    served = {name: {"groups": ["only"], "cmd": command} for name in ("coder", "other")}
    dealer.start({"api_keys": [KEY], "groups": {"only": {"cards": ["CPU0"]}}, "models": served})
    return Terminal(dealer, offline_env)


def test_claude_code_goes_on_across_a_swap(terminal):
    terminal.env |= {"DISABLE_AUTOUPDATER": "1", "DISABLE_TELEMETRY": "1"}
    claude = terminal.setup_for("claude") + shlex.quote(str(downloads.agent("claude")))
    terminal.converse_across_a_swap(f"{claude} -p 'How many?'", f"{claude} -p --continue 'Sure?'")


def test_codex_goes_on_across_a_swap(terminal, tmp_path):
    settings = tmp_path / "home/.codex/config.toml"
    settings.parent.mkdir()
    settings.write_text(CODEX_OFFLINE + terminal.setup_for("codex"))
    codex = f"{shlex.quote(str(downloads.agent('codex')))} exec --skip-git-repo-check"
    terminal.converse_across_a_swap(f"{codex} 'How many?'", f"{codex} resume --last 'Sure?'")
