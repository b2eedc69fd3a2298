import shutil

import pytest

from proxy.gpu.card import CardReading, Temperature
from proxy.gpu.sensors import Sensors
from proxy.llama.binary import Device
from tests.support.sysfs import GIB, Machine, four_cards, write

NAMES = ["ROCm0", "ROCm1", "ROCm2", "ROCm3"]


@pytest.fixture
def machine(tmp_path):
    machine = four_cards(tmp_path)
    for n, gpu in enumerate(machine.gpus):
        gpu.set(vram_used=n)
    return machine


def matched(machine, names=NAMES, listed=None, **env):
    """Which of the machine's cards each name stands for."""
    probe = Sensors(names, machine.env | env, listed=listed)
    return {name: reading.vram_used for name, reading in probe.read().items()}


def test_readings(machine):
    machine.gpus[1].set(vram_used=5 * GIB, busy_percent=85, watts=212.5, celsius=71)
    machine.gpus[1].heat(junction=99, memory=84)
    probe = Sensors(["ROCm1", "ROCm9", "CPU0", "box:50052", "all"], machine.env)
    heat = ("edge", 71, 100), ("junction", 99, 100), ("memory", 84, 98)
    temperatures = tuple(Temperature(*row) for row in heat)
    expected = CardReading(5 * GIB, 32 * GIB, 0.85, 212.5, 71, None, temperatures)
    assert probe.read() == {"ROCm1": expected}


def test_a_card_without_an_edge_sensor_shows_its_junction(machine):
    machine.gpus[0].heat(junction=60, memory=50)
    (machine.gpus[0].folder / "hwmon/hwmon3/temp1_input").unlink()
    assert Sensors(NAMES, machine.env).read()["ROCm0"].celsius == 60


def test_system_memory_counts_only_on_an_apu(machine):
    for pid, gpu in enumerate(machine.gpus[:2], 10):
        write(gpu.folder, {"mem_info_gtt_used": 60 * GIB, "mem_info_gtt_total": 96 * GIB})
        machine.run(pid, "server", gpu, GIB, through="drm")
        info = machine.root / f"proc/{pid}/fdinfo/5"
        info.write_text(info.read_text() + "drm-resident-gtt:\t2048 MiB\n")
    write(machine.gpus[0].folder, {"hwmon/hwmon3/in1_input": 650})
    apu, discrete = Sensors(NAMES[:2], machine.env).hardware.values()
    assert (apu.read().vram_used, apu.read().vram_total) == (61 * GIB, 128 * GIB)
    assert (discrete.read().vram_used, discrete.read().vram_total) == (GIB + 1, 32 * GIB)
    assert (apu.holders(), discrete.holders()) == ({10: 3 * GIB}, {11: GIB})


def test_missing_and_garbled_readings_are_left_out(machine):
    folder = machine.gpus[0].folder
    (folder / "hwmon/hwmon3/power1_average").unlink()
    write(folder, {"gpu_busy_percent": "N/A"})
    probe = Sensors(NAMES, machine.env)
    edge = (Temperature("edge", 30, None),)
    assert probe.read()["ROCm0"] == CardReading(0, 32 * GIB, celsius=30, temperatures=edge)
    write(folder, {"hwmon/hwmon3/power1_input": 9_000_000})
    assert probe.read()["ROCm0"].watts == 9
    shutil.rmtree(folder)
    assert probe.read()["ROCm0"] == CardReading()


def test_a_sleeping_card_has_only_its_bookkeeping_read(machine, monkeypatch):
    machine.gpus[0].sleep()
    probe = Sensors(["ROCm0"], machine.env)
    opened, kind = [], type(machine.root)
    read_text = kind.read_text
    monkeypatch.setattr(
        kind, "read_text", lambda p, **o: opened.append(p.name) or read_text(p, **o)
    )
    assert probe.read() == {"ROCm0": CardReading(0, 32 * GIB)}
    harmless = {"runtime_status", "mem_info_vram_used", "mem_info_vram_total"}
    assert set(opened) == harmless


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, [0, 1, 2, 3]),
        ({"ROCR_VISIBLE_DEVICES": "3,1"}, [3, 1]),
        ({"HIP_VISIBLE_DEVICES": "2"}, [2]),
        ({"CUDA_VISIBLE_DEVICES": "1,0"}, [1, 0]),
        ({"ROCR_VISIBLE_DEVICES": "3,2,1", "HIP_VISIBLE_DEVICES": "2,0"}, [1, 3]),
        ({"ROCR_VISIBLE_DEVICES": "1,7,2"}, [1]),
        ({"ROCR_VISIBLE_DEVICES": "1,1,2"}, [1]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-0a1b2c3d4e5f00c3,0"}, [2, 0]),
        ({"ROCR_VISIBLE_DEVICES": "GPU-0a1b"}, []),
        ({"GPU_DEVICE_ORDINAL": "1"}, [0, 1, 2, 3]),
    ],
)
def test_masks(machine, env, expected):
    assert matched(machine, **env) == dict(zip(NAMES, expected, strict=False))


def test_nodes_are_ordered_as_numbers(tmp_path):
    machine = Machine(tmp_path)
    for n in range(11):
        machine.add_amd(200 - 4 * n).set(vram_used=n)
    assert matched(machine, ["ROCm1", "ROCm10"]) == {"ROCm1": 1, "ROCm10": 10}


def test_cards_that_the_runtime_cannot_open_renumber_the_rest(machine):
    machine.gpus[0].render_file.unlink()
    (machine.gpus[2].node / "properties").unlink()
    assert matched(machine) == {"ROCm0": 1, "ROCm1": 3}


def test_a_listing_that_disagrees_leaves_all_in_doubt(machine):
    listed = {name: Device(name, "AMD", 32 * GIB) for name in NAMES}
    assert len(matched(machine, listed=listed)) == 4
    del listed["ROCm3"]
    assert matched(machine, listed=listed) == {}


@pytest.mark.parametrize("partition_bits", [1, 1 << 28])
def test_partitions_of_one_card_are_left_out(machine, partition_bits):
    first, second = (gpu.node / "properties" for gpu in machine.gpus[:2])
    second.write_text(first.read_text().replace(str(0x8300), str(0x8300 | partition_bits)))
    write(machine.gpus[0].folder, {"current_compute_partition": "DPX"})
    write(machine.gpus[2].folder, {"current_compute_partition": "SPX"})
    assert matched(machine) == {"ROCm2": 2, "ROCm3": 3}


def test_vulkan_is_matched_only_for_a_lone_card(tmp_path):
    machine = Machine(tmp_path)
    machine.add_amd(3).set(vram_used=7)
    names = ["Vulkan0", "Vulkan1"]
    assert matched(machine, names) == {"Vulkan0": 7}
    assert matched(machine, names, GGML_VK_VISIBLE_DEVICES="1") == {}
    assert matched(machine, names, {"Vulkan0": Device("Vulkan0", "llvmpipe (LLVM)", 1)}) == {}
    machine.add_amd(9)
    assert matched(machine, names) == {}


def test_a_machine_without_cards(tmp_path):
    assert Sensors([*NAMES, "Vulkan0"], {"LLAMA_DEALER_ROOT": str(tmp_path)}).read() == {}
