"""The demo's configuration: a four-card server's layout, on made-up cards that are all the CPU."""

import os
import shlex
from pathlib import Path

import yaml

SOLO, PAIR, ALL = "smol-solo", "smol-pair", "smol-all"


def configuration(llama_server: Path, model: Path, port: int) -> str:
    """Return the text of a configuration file that serves `model` under the three names."""
    # Two models run at once, and llama.cpp crawls when it has more threads than cores.
    threads = max(1, min(4, len(os.sched_getaffinity(0)) // 2))
    weights = shlex.quote(str(model))
    cmd = (
        f"{shlex.quote(str(llama_server))} --model {weights}"
        f" --threads {threads} --ctx-size 8192 --temp 0.2"
    )
    # The model drafts for itself: SmolLM2 has no smaller sibling, and a Q4 copy is three times
    # slower than this Q8 one on conda-forge's build.
    draft = (
        f"--model-draft {weights} --spec-type draft-simple"
        " --spec-draft-n-max 3 --spec-draft-p-min 0.3"
    )
    settings = {
        "listen": f"127.0.0.1:{port}",
        "groups": {
            "solo": {"cards": ["CPU0"]},
            "pair": {"cards": ["CPU2", "CPU3"]},
            "all": {"cards": ["CPU3", "CPU2", "CPU1", "CPU0"]},
        },
        "models": {
            SOLO: {"groups": ["solo"], "cmd": cmd, "preload": True},
            PAIR: {"groups": ["pair"], "cmd": cmd},
            ALL: {"groups": ["all"], "cmd": f"{cmd} {draft}"},
        },
        "kv_cache": {"min_tokens": 64, "budget": "1GiB", "folder": str(model.parent / "kv")},
    }
    text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, width=1000)
    return f"# `llama-dealer demo` writes this file at every start. Edit a copy.\n{text}"
