import json
import textwrap
import threading

import pytest

from proxy.gpu import sensors
from proxy.scheduler.specs import overlap
from tests.support import sysfs
from tests.support.machine import RADEONS

DEEPSEEK = r"""llama-server --host 0.0.0.0 --port 8080 \
--model /models/DeepSeek-V4-Flash-IQ2XXS.gguf \
--model-draft /models/dspark-DeepSeek-V4-Flash-Q8_0.gguf \
--spec-type draft-dspark --spec-draft-n-max 3 --n-gpu-layers all --n-gpu-layers-draft all \
--parallel 1 --fit off --flash-attn on --ctx-size 524288 \
--device ROCm3,ROCm2,ROCm1,ROCm0 --tensor-split 11,12,12,8 --split-mode layer \
--spec-draft-device ROCm0 --spec-draft-backend-sampling \
--batch-size 4096 --ubatch-size 256 --poll 50"""
GEMMA = r"""llama-server --host 0.0.0.0 --port 8080 \
--model /models/gemma-4-31B-it-qat-Q4_0.gguf \
--spec-draft-model /models/mtp-gemma-4-31B-it-Q8_0.gguf \
--spec-draft-n-max 3 --spec-type draft-mtp \
--n-gpu-layers all --n-gpu-layers-draft all \
--device ROCm2,ROCm3 --ctx-size 98304 --split-mode tensor"""
QWEN = r"""llama-server --host 0.0.0.0 --port 8080 \
--model /models/Qwen3.8-27B-Q6_K.gguf \
--device ROCm2,ROCm3 --split-mode tensor \
--spec-type draft-mtp --spec-draft-n-max 4 \
-b 4096 -ub 256 --parallel 1\
--n-gpu-layers all --jinja \
--reasoning-effort medium"""
ALL = "ROCm0,ROCm1,ROCm2,ROCm3"


def file_of(*commands, cards=None, **settings):
    models = {f"m{n}": {"cmd": cmd} for n, cmd in enumerate(commands)}
    if cards:
        models["m0"]["groups"] = ["g"]
        settings["groups"] = {"g": {"cards": cards}}
    return json.dumps({"models": models, **settings})


def deploy(machine, command, cards=None):
    return machine.load(file_of(command, cards=cards)).models["m0"].deployments[0]


def claims(machine, *commands, **settings):
    models = machine.load(file_of(*commands, **settings)).models.values()
    return [",".join(model.deployments[0].cards) for model in models]


@pytest.mark.parametrize("style", ["|", ">", ""])
@pytest.mark.parametrize(
    ("command", "cards", "added"),
    [
        (DEEPSEEK, "ROCm3,ROCm2,ROCm1,ROCm0", ""),
        (GEMMA, "ROCm2,ROCm3", "--spec-draft-device ROCm2,ROCm3"),
        (QWEN, "ROCm2,ROCm3", ""),
    ],
    ids=["deepseek", "gemma", "qwen"],
)
def test_the_reference_commands_work_as_pasted(machine, style, command, cards, added):
    text = f"models:\n  m:\n    cmd: {style}\n{textwrap.indent(command, ' ' * 6)}\n"
    (deployment,) = machine.load(text).models["m"].deployments
    kept = command.replace("\\", " ").replace("--host 0.0.0.0 --port 8080", "")
    assert list(deployment.argv) == f"{kept} {added} --alias m".split()
    assert ",".join(deployment.cards) == cards


@pytest.mark.parametrize(
    ("command", "cards"),
    [
        ("llama-server", ALL),
        ("llama-server -ngl 0", ALL),
        ("llama-server -sm none -mg 2", ALL),
        ("llama-server -dev none", ""),
        ("llama-server -dev rocm2,ROCM1", "ROCm2,ROCm1"),
        ("llama-server -dev ROCm0 --device ROCm1", "ROCm1"),
        ("LLAMA_ARG_DEVICE=ROCm1 llama-server", "ROCm1"),
        ("LLAMA_ARG_DEVICE=ROCm1 llama-server -dev ROCm2", "ROCm2"),
        ("llama-server -dev ROCm2,ROCm3 --split_mode none -mg 1", "ROCm3"),
        ("llama-server -dev ROCm0 -md d --device-draft ROCm3", "ROCm0,ROCm3"),
        ("llama-server -dev none -md d -devd ROCm3", "ROCm3"),
        ("llama-server -dev ROCm0 -ot a=ROCm1,b=CPU -ot c=ROCm2", "ROCm0,ROCm1,ROCm2"),
        ("LLAMA_ARG_OVERRIDE_TENSOR=a=ROCm1 llama-server -dev ROCm0 -ot b=CPU", "ROCm0,ROCm1"),
        ("llama-server -dev ROCm0 --mmproj p -mmdev ROCm2", "ROCm0,ROCm2"),
        ("MTMD_BACKEND_DEVICE=ROCm2 llama-server -dev ROCm0 -hf a/b", "ROCm0,ROCm2"),
        ("llama-server -dev CPU1,CPU0", "CPU1,CPU0"),
        ("llama-server --rpc a:1 --rpc B:2,c:3 -dev ROCm0,RPC0", "ROCm0,a:1,b:2,c:3"),
        ("llama-server --rpc a:1 -md d -devd RPC0", f"{ALL},a:1"),
        ("HIP_VISIBLE_DEVICES=3,1 llama-server", "ROCm3,ROCm1"),
        ("CUDA_VISIBLE_DEVICES=3,1 llama-server -dev ROCm1", "ROCm1"),
        ("ROCR_VISIBLE_DEVICES=2,3 HIP_VISIBLE_DEVICES=1 llama-server", "ROCm3"),
        ("HIP_VISIBLE_DEVICES=2,3 llama-server -dev ROCm0 -md d -devd ROCm1", "ROCm2,ROCm3"),
        ("HIP_VISIBLE_DEVICES=-1 llama-server", ""),
        ("HIP_VISIBLE_DEVICES= llama-server", ALL),
        ("GGML_VK_VISIBLE_DEVICES=1 llama-server", ALL),
        ("ROCR_VISIBLE_DEVICES=GPU-1f llama-server -dev ROCm0", ALL),
        ("GGML_CUDA_DEVICES=8 llama-server -dev ROCm5", ALL),
        ("nice env HIP_VISIBLE_DEVICES=2 llama-server -dev ROCm0", "ROCm2"),
        ("numactl -m 0 llama-server -dev ROCm1", "ROCm1"),
    ],
)
def test_a_pasted_command_claims_what_it_can_touch(machine, command, cards):
    machine.install()
    assert claims(machine, command, "llama-server -dev none")[0] == cards


def test_names_are_those_of_the_proxys_own_environment(machine):
    machine.setenv("HIP_VISIBLE_DEVICES", "2,3")
    assert claims(machine, "HIP_VISIBLE_DEVICES=3 llama-server -dev ROCm0") == ["ROCm1"]
    hidden = file_of("HIP_VISIBLE_DEVICES=0 llama-server -dev ROCm0")
    assert "hidden from the proxy" in machine.refusal(hidden)
    assert claims(machine, "HIP_VISIBLE_DEVICES= llama-server -dev ROCm2") == ["ROCm0"]


@pytest.mark.parametrize("unset", ["-u ", "-u", "--unset ", "--unset="])
def test_a_mask_that_env_unsets_is_lifted(machine, unset):
    machine.setenv("HIP_VISIBLE_DEVICES", "2,3")
    lifted = f"nice env -u A {unset}HIP_VISIBLE_DEVICES llama-server"
    assert claims(machine, f"{lifted} -dev ROCm2") == ["ROCm0"]
    assert "--device ROCm3" in " ".join(deploy(machine, lifted, ["ROCm1"]).argv)


def test_cards_are_listed_under_the_proxys_mask_whatever_env_unsets(machine):
    machine.setenv("HIP_VISIBLE_DEVICES", "2")
    lists = '#!/bin/sh\necho "  ROCm${HIP_VISIBLE_DEVICES:+0}: Card (9 MiB, 9 MiB free)"'
    machine.write(lists, "llama-server").chmod(0o755)
    assert claims(machine, "/usr/bin/env -u HIP_VISIBLE_DEVICES llama-server") == ["ROCm0"]


def test_only_env_unsets_and_it_may_not_clear_everything(machine):
    machine.setenv("HIP_VISIBLE_DEVICES", "2,3")
    assert claims(machine, "run -i -u HIP_VISIBLE_DEVICES llama-server -dev ROCm0") == ["ROCm0"]
    assert "env -u NAME" in machine.refusal(file_of("env -i llama-server -dev ROCm0"))


@pytest.fixture
def uuids(machine):
    """The UUIDs of ROCm0 to ROCm3."""
    machine.install()
    box = sysfs.Machine(machine.folder / "root")
    machine.setenv("LLAMA_DEALER_ROOT", str(box.root))
    return [box.add_amd(bus).uuid for bus in (0x83, 0x03, 0xC3, 0x43)]


def test_a_mask_by_uuid_claims_the_cards_that_have_them(machine, uuids):
    masked = f"ROCR_VISIBLE_DEVICES={uuids[3]},{uuids[2]} llama-server"
    ambiguous = f"ROCR_VISIBLE_DEVICES={uuids[0][:8]} llama-server"
    expected = ["ROCm3,ROCm2", "ROCm2", ALL]
    assert claims(machine, masked, f"{masked} -dev ROCm1", ambiguous) == expected
    assert deploy(machine, masked, ["ROCm2"]).argv[1:3] == ("--device", "ROCm1")
    automatic = machine.load(json.dumps({"models": {"m": {"cmd": masked, "groups": "auto"}}}))
    assert automatic.models["m"].deployments[0].cards == ("ROCm2", "ROCm3")
    assert "--device ROCm0" in " ".join(automatic.models["m"].deployment("ROCm3").argv)
    machine.setenv("ROCR_VISIBLE_DEVICES", "2,3")
    machine.install({name: RADEONS[name] for name in ("ROCm0", "ROCm1")})
    assert claims(machine, masked) == ["ROCm1,ROCm0"]


def test_a_mask_by_uuid_claims_every_card_while_the_driver_hangs(machine, uuids, monkeypatch):
    woken = threading.Event()
    monkeypatch.setattr(sensors, "_MATCH_TIMEOUT", 0.01)
    monkeypatch.setattr(sensors, "match_family", lambda *_: woken.wait() and {})
    claimed = claims(machine, f"ROCR_VISIBLE_DEVICES={uuids[3]} llama-server")
    woken.set()
    assert claimed == [ALL]


def test_a_claim_on_every_card_covers_one_that_only_a_reload_names(machine):
    running, _ = claims(machine, "start.sh", "start.sh -dev ROCm1")
    assert overlap(running.split(","), ["ROCm2"])


@pytest.mark.parametrize(
    "other",
    [
        "llama-server",
        "llama-server -dev Vulkan1",
        "llama-server -dev CPU0",
        "CUDA_VISIBLE_DEVICES=1 llama-server",
        "CUDA_VISIBLE_DEVICES=GPU-1f llama-server",
    ],
)
def test_a_command_without_cards_conflicts_even_where_none_is_listed(machine, other):
    for commands in (("llama-server", other), (other, "llama-server")):
        first, second = claims(machine, *commands)
        assert set(first.split(",")) & set(second.split(","))


def test_two_spellings_of_one_mask_conflict_where_no_card_is_listed(machine):
    commands = ["CUDA_VISIBLE_DEVICES=0 llama-server", "HIP_VISIBLE_DEVICES=0 llama-server"]
    for order in (commands, commands[::-1]):
        first, second = claims(machine, *order)
        assert set(first.split(",")) & set(second.split(","))


def test_one_card_under_two_names_has_one_owner(machine):
    machine.install({"ROCm0": RADEONS["ROCm0"], "ROCm1": RADEONS["ROCm1"]})
    vulkan = {
        "Vulkan0": "Intel UHD",
        "Vulkan1": "AMD Radeon (RADV)",
        "Vulkan2": "AMD Radeon (RADV)",
    }
    machine.install(vulkan, "llama-server-vk")
    rocm = ["llama-server -dev ROCm0", "llama-server -dev ROCm1"]
    others = ["llama-server-vk -dev Vulkan0", "llama-server-vk -dev Vulkan1"]
    assert claims(machine, *others) == ["Vulkan0", "Vulkan1"]
    assert claims(machine, *rocm, *others)[2:] == ["Vulkan0", "Vulkan1,ROCm0,ROCm1"]
    assert claims(machine, *rocm, *others, same_cards={"Vulkan1": "ROCm1"})[3] == "ROCm1"


def test_a_vulkan_card_has_one_owner_where_either_name_is_not_listed(machine):
    machine.install({"Vulkan0": "NVIDIA GeForce RTX 4090", "Vulkan1": "NVIDIA GeForce RTX 4090"})
    text = """
        groups: {first: {cards: [CUDA0]}, second: {cards: [CUDA1]}}
        models:
          a: {cmd: llama-server -dev Vulkan0}
          b: {cmd: start.sh -dev Vulkan2}
          c: {engine: other, groups: first, cmd: "vllm --port ${PORT}"}
        """
    models = machine.load(text).models
    assert models["a"].deployments[0].cards == ("Vulkan0", "CUDA0", "CUDA1")
    assert models["b"].deployments[0].cards == ("Vulkan2", "CUDA0", "CUDA1")
    models = machine.load(text + "same_cards: {CUDA0: Vulkan0}").models
    assert [models[name].deployments[0].cards for name in "ac"] == [("Vulkan0",)] * 2


def test_a_wrapper_script_is_not_run_to_find_cards(machine):
    machine.install(name="start.sh")
    assert claims(machine, "start.sh", "llama-server -dev ROCm1") == ["ROCm1,all", "ROCm1"]
    assert claims(machine, "start.sh /bin/true") == ["all"]
    assert not (machine.folder / "start.sh.ran").exists()


def test_a_binary_is_asked_once(machine):
    machine.install()
    claims(machine, *["llama-server"] * 5)
    assert (machine.folder / "llama-server.ran").read_text() == "\n" * 2  # flags, and cards


@pytest.mark.parametrize(
    ("command", "cards", "arguments"),
    [
        ("-dev ROCm0 -md d", ["ROCm3", "rocm2"], "-md d --device ROCm3,ROCm2 -devd ROCm3,ROCm2"),
        ("-hf a/b --spec-type draft-mtp", ["ROCm1"], "--device ROCm1 -devd ROCm1"),
        ("--fim-qwen-7b-spec", ["ROCm1"], "--device ROCm1 -devd ROCm1"),
        ("-md d -sm tensor", ["CPU0"], "--device none --split-mode layer -devd none"),
        ("-mm p --mmproj-offload", ["CPU0"], "-mm p --device none --no-mmproj-offload"),
        ("-m x", ["b:2", "ROCm0", "a:1"], "--rpc b:2,a:1 -m x --device RPC0,ROCm0,RPC1"),
        ("", ["a:1/1", "a:1/0", "b:2/1"], "--rpc a:1,b:2 --device RPC1,RPC0,RPC3"),
    ],
)
def test_a_group_keeps_every_part_on_its_cards(machine, command, cards, arguments):
    argv = deploy(machine, f"llama-server {command}", cards).argv
    assert arguments.replace("-devd", "--spec-draft-device") in " ".join(argv)


@pytest.mark.parametrize(
    "command",
    [
        "llama-server -mm p",
        "llama-server -hf a/b",
        "llama-server --vision-gemma-4b-default",
        "llama-server -mm p --no-mmproj-offload --mmproj-offload",
        "MTMD_BACKEND_DEVICE= llama-server -mm p",
    ],
)
def test_a_projector_goes_to_the_models_first_card(machine, command):
    assert deploy(machine, command, ["ROCm3", "ROCm2"]).env["MTMD_BACKEND_DEVICE"] == "ROCm3"


def test_a_group_is_written_in_the_masks_numbers(machine):
    deployment = deploy(machine, "HIP_VISIBLE_DEVICES=3,2 llama-server", ["ROCm2"])
    assert deployment.cards == ("ROCm2",)
    assert deployment.argv[1:3] == ("--device", "ROCm1")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("llama-server -md d -devd ROCm0", "the draft is on ROCm0, outside this group"),
        ("llama-server -mm p -mmdev ROCm0", "the projector is on ROCm0"),
        ("llama-server -ot x=ROCm0", "--override-tensor is on ROCm0"),
        ("llama-server --rpc a:1", "not in this group"),
        ("llama-server -sm none -mg 1", "--main-gpu counts within ROCm1"),
        ("HIP_VISIBLE_DEVICES=0 llama-server", "does not show ROCm1"),
    ],
)
def test_reaching_outside_a_group_is_refused(machine, command, message):
    assert message in machine.refusal(file_of(command, cards=["ROCm1"]))


def test_the_proxy_owns_address_alias_key_and_slot_folder(machine):
    machine.setenv("LLAMA_ARG_PORT", "1")
    owned = "--host h --port 2 -a x --api-key k --slot_save_path /s --api-prefix /p"
    deployment = deploy(machine, f"LLAMA_API_KEY=k llama-server {owned} -dev none")
    assert deployment.argv == ("llama-server", "-dev", "none", "--alias", "m0")
    assert not {"LLAMA_ARG_PORT", "LLAMA_API_KEY"} & {*deployment.environment(), *deployment.env}


@pytest.mark.parametrize(
    ("flags", "added"),
    [
        *((flags, True) for flags in ("", "--fit off")),
        *((flags, False) for flags in ("-ngl 9", "--fit on", "-cmoe", "-ncffn 2", "--n-cpu-ffn 2")),
    ],
)
def test_layers_spill_to_the_cpu_only_by_choice(machine, flags, added):
    assert ("all" in deploy(machine, f"llama-server -dev ROCm0 {flags}").argv) == added


def test_another_engine_runs_as_written_and_its_groups_only_claim(machine):
    machine.install()
    catalog = machine.load("""
        groups: {every: {cards: [all]}}
        models:
          a: {engine: other, groups: [every], cmd: "vllm serve --port ${PORT} --host x"}
    """)
    (deployment,) = catalog.models["a"].deployments
    assert deployment.argv == ("vllm", "serve", "--port", "${PORT}", "--host", "x")
    assert deployment.cards == tuple(RADEONS)
