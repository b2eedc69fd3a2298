import os

import pytest

from tests.support.patient import Patient, model, write_server
from tests.support.sysfs import GIB, TIB

DEEPSEEK = """llama-server --host 0.0.0.0 --port 8080 --model moe.gguf --model-draft head.gguf
    --spec-type draft-dspark --spec-draft-n-max 3 --n-gpu-layers all --n-gpu-layers-draft all
    --parallel 1 --fit off --flash-attn on --ctx-size 524288
    --device ROCm3,ROCm2,ROCm1,ROCm0 --tensor-split 11,12,12,8 --split-mode layer
    --spec-draft-device ROCm0 --spec-draft-backend-sampling
    --batch-size 4096 --ubatch-size 256 --poll 50"""
MODELS = {
    "deepseek": {"cmd": DEEPSEEK},
    "gemma": {"groups": ["solo", "pair"], "cmd": "llama-server -m gemma.gguf --ctx-size 98304"},
}


@pytest.fixture
def patient(tmp_path, monkeypatch, capsys):
    return Patient(tmp_path, monkeypatch, capsys)


@pytest.fixture
def unlinked(tmp_path, monkeypatch, capsys):
    return Patient(tmp_path, monkeypatch, capsys, peers=False)


def test_a_healthy_machine_has_no_findings(patient):
    assert patient.examine(MODELS) == []
    status, output = patient.run(MODELS)
    assert (status, output.splitlines()[-1]) == (0, "No problems found.")


def test_a_slow_slot_is_seen_past_the_cards_own_switch(patient):
    for gpu in patient.machine.gpus[1:3]:
        gpu.train(speed=8, width=8)
    assert patient.examine(MODELS) == ["warning pcie-link"]
    [finding] = patient.findings
    assert finding["subjects"] == ["ROCm1 (0000:03:00.0)", "ROCm2 (0000:c3:00.0)"]
    assert "8 GT/s x8, but the card can do 16 GT/s x16" in finding["problem"]
    assert "all its slot offers" in finding["fix"]
    assert patient.examine(MODELS, "--ignore", "pcie-link") == []
    assert patient.examine(model("solo", "-m plain.gguf -c 512")) == []


def test_a_link_that_trained_badly(patient):
    patient.machine.gpus[0].train(width=4, slot=(16, 16))
    assert patient.examine(MODELS) == ["warning pcie-link"]
    assert "reseat" in patient.findings[0]["fix"]


def test_a_slow_link_only_counts_under_load(patient):
    patient.machine.gpus[0].train(speed=2.5, slot=(16, 16))
    patient.machine.gpus[1].train(width=8, card=(16, 8))  # a card with eight lanes
    assert patient.examine(MODELS) == []
    patient.machine.gpus[0].set(busy_percent=99)
    assert patient.examine(MODELS) == ["warning pcie-link"]


def test_peers_are_only_needed_within_a_tensor_split(unlinked):
    unlinked.machine.connect(*unlinked.machine.gpus[:3])
    assert unlinked.examine(MODELS) == ["warning peer-to-peer"]
    assert "ROCm2 and ROCm3" in unlinked.findings[0]["problem"]
    unlinked.machine.connect(*unlinked.machine.gpus[2:], kind="io_links")
    assert unlinked.examine(MODELS) == []


def test_bars_beyond_44_bits(unlinked):
    for n, gpu in enumerate(unlinked.machine.gpus):
        gpu.map_memory(56 * TIB + n * 128 * GIB)
    assert unlinked.examine(MODELS) == ["warning peer-to-peer", "warning high-bar"]
    assert len(unlinked.findings[1]["subjects"]) == 4


def test_instinct_cards_address_further(patient):
    for n, gpu in enumerate(patient.machine.gpus):
        gpu.map_memory(56 * TIB + n * 128 * GIB)
        properties = gpu.node / "properties"
        properties.write_text(properties.read_text().replace("100300", "90010"))
    assert patient.examine(MODELS) == []


def test_a_small_bar(unlinked):
    unlinked.machine.gpus[2].map_memory(4 * TIB, size=256 << 20)
    assert unlinked.examine(MODELS) == ["warning peer-to-peer", "warning small-bar"]


@pytest.mark.parametrize("kind", ["DMA", "DMA-FQ"])
def test_peers_without_passthrough_are_an_error(patient, kind):
    patient.machine.set_iommu(kind)
    assert patient.examine(MODELS) == ["error iommu"]
    assert "iommu=pt" in patient.findings[0]["fix"]


def test_translation_without_peers_is_a_warning(unlinked):
    unlinked.machine.set_iommu("DMA")
    assert unlinked.examine({"deepseek": MODELS["deepseek"]}) == ["warning iommu"]


def test_no_iommu_is_fine(patient):
    for gpu in patient.machine.gpus:
        (gpu.folder / "iommu_group").unlink()
    assert patient.examine(MODELS) == []


def test_device_files_that_this_user_may_not_open(patient, monkeypatch):
    access = os.access  # root may open anything, so the file's mode would not do

    def denied(path, mode, **options):
        return not (mode and str(path).endswith("/kfd")) and access(path, mode, **options)

    monkeypatch.setattr(os, "access", denied)
    assert patient.examine(MODELS) == ["error permissions"]
    assert patient.findings[0]["subjects"] == [str(patient.machine.root / "dev/kfd")]


def test_a_card_that_a_container_lacks(patient):
    patient.machine.gpus[3].render_file.unlink()
    write_server(patient.server.parent, ["ROCm0", "ROCm1", "ROCm2"])
    assert patient.examine(model("solo", "-m plain.gguf -c 512")) == []
    found = patient.examine(model("pair", "-m plain.gguf -c 512"))
    assert found == ["error permissions", "error unlisted-card"]


@pytest.mark.parametrize("through", ["kfd", "drm"])
def test_other_programs(patient, through):
    machine, gpu = patient.machine, patient.machine.gpus[2]
    machine.run(10, "llama-server", gpu, 9 * GIB, ["LLAMA_DEALER_LAUNCH=1"], through)
    machine.run(11, "python3", argv=["python3", "/usr/bin/llama-dealer", "serve"], env=None)
    machine.run(12, "llama-server", gpu, 9 * GIB, None, through, parent=11)
    (machine.root / "proc/12/stat").write_text(f"12 (llama-server) S 11{' 0' * 20}")
    machine.run(13, "Xorg", gpu, 60 << 20, through=through)
    assert patient.examine(MODELS) == []
    machine.run(14, "ollama", gpu, 5 * GIB, through=through)
    assert patient.examine(MODELS) == ["warning other-program"]
    assert "ollama (process 14) holds 5.0 GiB" in patient.findings[0]["problem"]


def test_memory_that_no_visible_process_explains(patient):
    patient.machine.gpus[0].set(vram_used=6 * GIB)
    assert patient.examine(MODELS) == ["warning other-program"]
    patient.machine.run(10, "llama-server", env=["LLAMA_DEALER_LAUNCH=1"])
    assert patient.examine(MODELS) == ["note other-program"]


def test_one_card_under_two_names(patient):
    models = model("solo", "-m plain.gguf -c 512")
    models["v"] = {"engine": "other", "groups": ["v"], "cmd": "sleep ${PORT}"}
    groups = {"solo": {"cards": ["ROCm0"]}, "v": {"cards": ["Vulkan0"]}}
    assert patient.examine(models, groups=groups) == ["note wide-claim"]
    assert patient.examine(models, groups=groups, same_cards={"Vulkan0": "ROCm1"}) == []


def test_two_builds_that_list_the_same_cards(patient):
    vulkan = write_server(patient.folder / "vulkan", ["Vulkan0", "Vulkan1"])
    models = model("solo", "-m plain.gguf -c 512")
    models["v"] = {"cmd": f"{vulkan} -m plain.gguf -c 512 --device Vulkan0"}
    assert patient.examine(models) == ["note telemetry", "note wide-claim"]
    assert "same_cards" in patient.findings[1]["fix"]
    assert patient.examine(models, same_cards={"Vulkan0": "ROCm0"}) == []
