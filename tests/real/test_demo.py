"""`llama-dealer demo`, used as its own output says."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from tests.support.dealer import Dealer, eventually, free_port
from tests.support.programs import need


@pytest.fixture
def demo(tmp_path, old_llama_server):
    """Not yet started, on the build that the demo installs, in a folder that needs quoting."""
    env = {
        "PATH": f"{old_llama_server.parent}{os.pathsep}{os.environ['PATH']}",
        "HF_HUB_CACHE": HF_HUB_CACHE,  # the model is converted anew, but not downloaded again
    }
    with Dealer(tmp_path / "it's $HOME", env) as dealer:
        yield dealer


def test_the_printed_curl_line_works_for_every_model(demo):
    need("curl")
    with demo.log_path.open("w") as log:
        command = [sys.executable, "-m", "proxy", "demo", "--port", str(free_port())]
        demo.process = subprocess.Popen(command, env=demo.env, stdout=log, stderr=log)
    eventually(lambda: "Ctrl-C" in demo.log() or demo.process.poll() is not None, 240)
    demo.url = re.search(r"serving at (\S+)", demo.log())[1]
    curl = re.search(r"curl .*", demo.log())[0]

    def ask(model):
        reply = json.loads(subprocess.check_output(shlex.split(curl.replace("smol-solo", model))))
        assert reply["model"] == model
        assert "llama" in reply["choices"][0]["message"]["content"].lower()
        return reply["timings"]

    ask("smol-solo")
    ask("smol-pair")
    assert demo.loaded() == {"smol-solo", "smol-pair"}
    timings = ask("smol-all")
    assert demo.loaded() == {"smol-all"}
    assert timings["draft_n"] >= timings["draft_n_accepted"] > 0
    assert demo.metric("dealer_draft_tokens_total") == timings["draft_n"]
    for link in re.findall(rf"  {demo.url}(\S+)$", demo.log(), re.MULTILINE):
        assert (
            demo.get(link, headers={"Accept": "text/html", "Accept-Encoding": "gzip"}).status == 200
        )
    demo.process.send_signal(signal.SIGINT)
    assert demo.process.wait(60) == 0


def test_a_failed_download_is_one_message_and_leaves_no_model(demo):
    demo.env |= {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(demo.folder / "empty")}
    result = demo.run("demo")
    assert result.returncode == 1
    assert "failed while fetching SmolLM2" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(demo.folder.glob("cache/llama-dealer/demo/*.gguf"))
