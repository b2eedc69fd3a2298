"""The real llama-server accepts the final commands, and uses just the cards that they claim."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import tempfile

import pytest

from proxy.catalog.build import load_catalog
from proxy.catalog.preflight import find_errors, find_problem
from proxy.llama import flags
from proxy.llama.binary import read_help
from proxy.llama.flags import CommandLine

QUICK = "-t 1 -c 256 --no-warmup --fit off -lv 4"


@pytest.fixture
def env(tmp_path):
    return {**os.environ, "XDG_CONFIG_HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}


def model_of(tmp_path, env, command, group=None):
    model = {"cmd": command, "groups": group and ["g"]}
    text = json.dumps({"groups": group and {"g": group}, "models": {"m": model}})
    (path := tmp_path / "config.yaml").write_text(text)
    return load_catalog(path, env).models["m"]


def deployment_of(*arguments):
    return model_of(*arguments).deployments[0]


def write_ini(folder, text):
    (folder / "llama.cpp").mkdir()
    (folder / "llama.cpp/config.ini").write_text(text)


def load_log(deployment):
    """Load the model, and return what the server has logged by then."""
    log = []
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [*deployment.argv, "--host", f"{folder}/server.sock"],
            env=deployment.environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        ) as server,
    ):
        try:
            for line in server.stdout:
                log.append(line)
                if "listening on" in line:
                    return "".join(log)
        finally:
            server.kill()
    raise AssertionError("".join(log[-20:]))


def cards_used(deployment):
    return set(re.findall(r"(Vulkan\d|127\.0\.0\.1:\d+)\]? +\w+ buffer size", load_log(deployment)))


@pytest.mark.parametrize(
    ("args", "group", "cards"),
    [
        ("--host 0.0.0.0 --port 1 -a x --api-key k -dev vulkan2", None, "Vulkan2"),
        ("", None, "Vulkan0 Vulkan1 Vulkan2 Vulkan3"),
        ("-dev Vulkan1 {draft}", None, "Vulkan1"),
        ("-dev Vulkan1 {draft} -devd Vulkan3", None, "Vulkan1 Vulkan3"),
        ("-dev Vulkan2,Vulkan3 -sm none -mg 1 {draft}", None, "Vulkan3"),
        ("-dev NONE {draft}", None, ""),
        ("-dev Vulkan0 {draft}", {"cards": "Vulkan3,Vulkan2", "split": "layer"}, "Vulkan3 Vulkan2"),
        ("-sm tensor {draft}", {"cards": "CPU0,CPU1"}, ""),
        ("-dev CPU0 -sm none", None, ""),
    ],
)
def test_build_9222_uses_the_cards_claimed(
    tmp_path, env, old_llama_server, vulkan_env, models, args, group, cards
):
    weights = models / "tiny-llama.gguf"
    args = args.format(draft=f"-md {weights} --spec-type draft-simple")
    command = f"{old_llama_server} -m {weights} {QUICK} {args}"
    deployment = deployment_of(tmp_path, env | vulkan_env, command, group)
    assert [card for card in deployment.cards if "CPU" not in card] == cards.split()
    used = cards_used(deployment)
    # The tiny model has too few layers to fill four cards.
    assert used == set(cards.split()) if args else len(used) > 1


def test_a_mask_renumbers_cards_from_zero(tmp_path, env, old_llama_server, vulkan_env, models):
    # The software driver has one card to show, so only the count of names can differ.
    command = f"GGML_VK_VISIBLE_DEVICES=0 {old_llama_server} -m {models}/tiny-llama.gguf {QUICK}"
    deployment = deployment_of(tmp_path, env | vulkan_env, command, {"cards": "Vulkan3"})
    assert deployment.cards == ("Vulkan3",)
    assert cards_used(deployment) == {"Vulkan0"}


def test_a_build_that_ignores_config_ini_stays_on_the_card_claimed_by_it(
    tmp_path, env, old_llama_server, vulkan_env, models
):
    write_ini(tmp_path, "[*]\ndevice = Vulkan1,Vulkan2\nsm = none\nmain-gpu = 1\n")
    command = f"{old_llama_server} -m {models}/tiny-llama.gguf {QUICK}"
    deployment = deployment_of(tmp_path, env | vulkan_env, command)
    assert cards_used(deployment) == set(deployment.cards) == {"Vulkan2"}


def test_an_rpc_server_in_config_ini_is_claimed(tmp_path, env, llama_server, models, rpc_cards):
    first, second = rpc_cards[:2]
    write_ini(tmp_path, f"rpc = {first} ; the attic\n")
    command = f"{llama_server} -m {models}/tiny-llama.gguf {QUICK} --rpc {second} -dev RPC0"
    deployment = deployment_of(tmp_path, env, command)
    assert deployment.cards == (first, second)
    assert cards_used(deployment) == {first}


def test_a_projector_loads_on_an_rpc_card(tmp_path, env, llama_server, models, rpc_cards):
    command = f"{llama_server} -m {models}/tiny-llama.gguf -mm {models}/tiny-mmproj.gguf {QUICK}"
    deployment = deployment_of(tmp_path, env, command, {"cards": rpc_cards[:1]})
    assert "mtmd_backends: using RPC0" in load_log(deployment)


@pytest.mark.parametrize("form", ["llama-server", "llama serve", "nice -n 1 my-fork"])
def test_a_server_is_known_by_its_answers(tmp_path, env, llama_server, models, form):
    shutil.copy(llama_server, tmp_path / "my-fork")
    folder = llama_server.parent
    env |= {"PATH": f"{tmp_path}:{folder}:{env['PATH']}", "LD_LIBRARY_PATH": str(folder)}
    command = f"{form} -m {models}/tiny-llama.gguf {QUICK} -dev none"

    def problem(command):
        model = model_of(tmp_path, env, command)
        return asyncio.run(find_problem(model, model.deployments[0]))

    assert problem(command) is None
    assert "does not know --ctx-sise; did you mean --ctx-size?" in problem(
        f"{command} --ctx-sise 9"
    )
    assert "write --load-mode none" in problem(f"{command} --no-mmap")
    assert "names no model" in problem(f"{form} -dev none")
    assert load_log(deployment_of(tmp_path, env, command))


def test_each_build_is_held_to_its_own_flags(tmp_path, env, llama_server, old_llama_server):
    def errors(program, args):
        return list(map(str, find_errors(deployment_of(tmp_path, env, f"{program} -m x {args}"))))

    assert errors(old_llama_server, "--no-mmap") == []
    assert errors(llama_server, "--spec-type draft-dspark") == []
    (error,) = errors(old_llama_server, "--spec-type draft-dspark")
    assert "does not know --spec-type draft-dspark" in error


def test_the_flag_table_agrees_with_todays_help(env, llama_server):
    help = read_help(CommandLine([str(llama_server)], env))
    for flag in set(flags.KNOWN) - {flags.DIRECT_IO}:
        real = help.entries[flag.spellings[0]].flag
        assert flag.takes_value == real.takes_value, flag
        if flag.spellings[0] not in real.negations:
            assert (set(flag.spellings), flag.variable) == (set(real.spellings), real.variable)
            assert set(flag.negations) <= set(real.negations)
