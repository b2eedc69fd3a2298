"""What the catalog makes of a binary's answers, of its absence, and of its config.ini."""

import asyncio
import os
import threading

from proxy.catalog import preflight
from proxy.catalog.build import load_catalog
from proxy.catalog.files import file_stamps
from proxy.catalog.specs import card_sizes_of, specs_of

# Like ik_llama.cpp: an indented help that ends with status 1, hidden flags and no Unix socket.
FORK = """#!/bin/sh
echo '  -m,    --model FNAME            model path'
echo '  -c,    --ctx-size N             size of the prompt context'
echo '  -ngl,  --gpu-layers N           number of layers to store in VRAM'
echo '         --host HOST              ip address to listen (default: 127.0.0.1)'
exit 1
"""
TWO = "models: {a: {cmd: llama-server -m x, vram: 1GiB}, b: {cmd: llama-server -m x, vram: 1GiB}}"


def install(machine, text):
    machine.write(text, "llama-server").chmod(0o755)


def only_deployment(machine, args):
    return machine.load(f"models: {{a: {{cmd: llama-server {args}}}}}").models["a"].deployments[0]


def test_a_fork_without_unix_sockets_gets_a_port_a_key_and_flags_that_it_knows(machine):
    install(machine, FORK)
    deployment = only_deployment(machine, "-m x --hidden-flag")
    assert (deployment.listens_on_socket, deployment.needs_key) == (False, True)
    assert "--n-gpu-layers 999" in " ".join(deployment.argv)
    assert preflight.find_errors(deployment) == []


def test_a_reload_while_the_binary_is_missing_keeps_its_last_answers(machine):
    machine.install()
    path = machine.write(TWO)
    before = load_catalog(path, os.environ)
    (machine.folder / "llama-server").unlink()
    during = load_catalog(path, os.environ, load_catalog(path, os.environ, before))
    assert during.models["b"].deployments[0].cards == ("ROCm0", "ROCm1", "ROCm2", "ROCm3")
    assert (specs_of(during), card_sizes_of(during)) == (specs_of(before), card_sizes_of(before))
    machine.install({"ROCm0": "the only one left"})
    assert load_catalog(path, os.environ, during).cards == ["ROCm0"]


def test_a_card_that_lists_as_empty_is_asked_again(machine):
    install(machine, '#!/bin/sh\nread size < size\necho "  ROCm0: Card ($size MiB, 0 MiB free)"')
    sizes = []
    for size in ("0", "1024"):
        machine.write(size, "size")
        sizes.append(card_sizes_of(machine.load(TWO)).get("ROCm0"))
    assert sizes == [None, 1 << 30]


def test_config_ini_counts_for_claims_and_cannot_lock_the_proxy_out(machine):
    machine.install()
    machine.setenv("XDG_CONFIG_HOME", str(machine.folder))
    assert not only_deployment(machine, "-m x").needs_key
    (machine.folder / "llama.cpp").mkdir()
    ini = "device = ROCm1\not = a=ROCm2\ndevd = ROCm3\napi-key = k\napi-prefix = /p\n"
    machine.write(ini, "llama.cpp/config.ini")
    deployment = only_deployment(machine, "-m x")
    assert deployment.cards == ("ROCm1", "ROCm3", "ROCm2")
    assert deployment.needs_key
    assert deployment.argv[deployment.argv.index("--api-prefix") + 1] == ""
    machine.write("rpc = box:1", "llama.cpp/config.ini")
    grouped = "groups: {g: {cards: ROCm0}}\nmodels: {a: {cmd: llama-server, groups: g}}"
    assert "`rpc` in llama.cpp's config.ini" in machine.refusal(grouped)


def test_a_models_projector_variable_does_not_reach_the_question_about_cards(machine):
    install(
        machine, '#!/bin/sh\n[ -z "$MTMD_BACKEND_DEVICE" ] && echo " ROCm0: C (9 MiB, 9 MiB free)"'
    )
    catalog = machine.load("models: {a: {cmd: MTMD_BACKEND_DEVICE=RPC0 llama-server -hf a/b}}")
    assert list(catalog.devices) == ["ROCm0"]


def test_the_stamps_follow_the_binary_its_libraries_and_the_weights(machine):
    machine.install()
    deployment = only_deployment(machine, "-m a.gguf --shard b.gguf")
    seen = [file_stamps(deployment)]
    for name in ("a.gguf", "b.gguf", "libllama.so", "llama-server"):
        machine.write("changed", name)
        seen.append(file_stamps(deployment))
    machine.write("changed", "unrelated")
    assert len({*seen, file_stamps(deployment)}) == 5


def test_a_disk_that_hangs_fails_the_load_in_bounded_time(machine, monkeypatch):
    model, woken = machine.load(TWO).models["a"], threading.Event()
    monkeypatch.setattr(preflight, "_FILES_TIMEOUT", 0.05)
    monkeypatch.setattr(preflight, "missing_files", lambda _: [woken.wait()])
    problem = asyncio.run(preflight.find_problem(model, model.deployments[0]))
    woken.set()
    assert problem.startswith("a cannot start: its files did not open")
