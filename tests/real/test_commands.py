"""The real llama-server accepts the final commands, and uses just the cards that they claim."""

import json
import re
import subprocess
import tempfile

import pytest

from proxy.catalog.build import load_catalog
from proxy.tools.importers.convert import convert
from proxy.tools.importers.preset_options import option_words

QUICK = "-t 1 -c 256 --no-warmup --fit off -lv 4"


@pytest.fixture(autouse=True)
def four_cards(monkeypatch, vulkan_env, llama_server):
    for name, value in vulkan_env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(llama_server.parent), prepend=":")


def deployment_of(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(text)
    return load_catalog(path).models["m"].deployments[0]


def cards_used(deployment):
    """Loads the model, and reads from the log where its buffers went."""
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
                if "server is listening" in line:
                    return set(re.findall(r"(Vulkan\d) +\w+ buffer size", "".join(log)))
        finally:
            server.kill()
    raise AssertionError("".join(log[-20:]))


@pytest.mark.parametrize(
    ("flags", "group", "cards"),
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
def test_the_cards_used_are_the_cards_claimed(tmp_path, models, flags, group, cards):
    weights = models / "tiny-llama.gguf"
    flags = flags.format(draft=f"-md {weights} --spec-type draft-simple")
    model = {"cmd": f"llama-server -m {weights} {QUICK} {flags}", "groups": group and ["g"]}
    text = json.dumps({"groups": group and {"g": group}, "models": {"m": model}})
    deployment = deployment_of(tmp_path, text)
    assert [card for card in deployment.cards if "CPU" not in card] == cards.split()
    used = cards_used(deployment)
    # The tiny model has too few layers to fill four cards.
    assert used == set(cards.split()) if flags else len(used) > 1


def test_a_mask_renumbers_cards_from_zero(tmp_path, models):
    # The software driver has one card to show, so only the count of names can differ.
    command = f"GGML_VK_VISIBLE_DEVICES=0 llama-server -m {models}/tiny-llama.gguf {QUICK}"
    model = {"cmd": command, "groups": ["g"]}
    text = json.dumps({"groups": {"g": {"cards": "Vulkan3"}}, "models": {"m": model}})
    deployment = deployment_of(tmp_path, text)
    assert deployment.cards == ("Vulkan3",)
    assert cards_used(deployment) == {"Vulkan0"}


def test_an_imported_preset_loads(tmp_path, models):
    (preset := tmp_path / "models.ini").write_text(
        "[*]\nt = 1\nc = 256\nwarmup = false\nfit = off\nlv = 4\nfa = false\n"
        f"[m]\nm = {models}/tiny-llama.gguf\nLLAMA_ARG_DEVICE = Vulkan2\nno-mmap = true\nnp = 1\n"
    )
    assert cards_used(deployment_of(tmp_path, convert(preset).render())) == {"Vulkan2"}


def test_every_key_of_a_preset_becomes_its_own_option(llama_server):
    manual = subprocess.run([llama_server, "--help"], capture_output=True, text=True).stdout
    checked = 0
    for entry in re.split(r"\n(?=-)", manual):
        head = re.match(r"((?:-[-\w.]+,\s+)*-[-\w.]*\w)( \S)?", entry)
        if not head or "removed" in entry or head[1].startswith(("-h,", "-cl,")):
            continue
        spellings, takes_value = re.split(r",\s+", head[1]), bool(head[2])
        for key in [*(s.lstrip("-") for s in spellings), *re.findall(r"env: (\w+)", entry)]:
            flag, *value = option_words(key, "7" if takes_value else "true")[1]
            assert (flag in spellings, bool(value)) == (True, takes_value), key
            checked += 1
    assert checked > 300
