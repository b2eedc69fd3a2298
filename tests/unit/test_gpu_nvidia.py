"""The real pynvml module, with stand-ins for its calls into the driver."""

from types import SimpleNamespace

import pynvml
import pytest

from proxy.gpu import nvidia
from proxy.gpu.card import CardReading, Temperature
from proxy.gpu.sensors import Sensors
from tests.support.sysfs import GIB, Machine, write

BUSES = [0x41, 0x01, 0x21]  # in NVML's order
NAMES = ["CUDA0", "CUDA1", "CUDA2"]
BY_BUS = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


def memory_temperature(celsius):
    field = pynvml.c_nvmlFieldValue_t()
    field.nvmlReturn = pynvml.NVML_SUCCESS if celsius else pynvml.NVML_ERROR_NOT_SUPPORTED
    field.value.uiVal = celsius or 12345
    return field


@pytest.fixture
def machine(tmp_path, monkeypatch):
    calls = {
        "Count": lambda: len(BUSES),
        "HandleByIndex": BUSES.__getitem__,
        "PciInfo": lambda bus: SimpleNamespace(domain=0, bus=bus, device=0),
        "UUID": lambda bus: f"GPU-{bus:02x}aabbcc-0000",
        "MemoryInfo": lambda bus, version=None: SimpleNamespace(used=bus, total=24 * GIB),
        "UtilizationRates": lambda bus: SimpleNamespace(gpu=40),
        "Temperature": lambda bus, sensor: 60,
        "TemperatureThreshold": lambda bus, kind: {1: 95, 2: 90}.get(kind) or unsupported(),
        "FieldValues": lambda bus, ids: [memory_temperature(70 if bus == 0x01 else None)],
        "GraphicsRunningProcesses": lambda bus: [
            SimpleNamespace(pid=pid, usedGpuMemory=GIB) for pid in (8, 9)
        ],
        "PowerUsage": lambda bus: 250_500,
        "TotalEnergyConsumption": lambda bus: 7_000,
        "P2PStatus": lambda a, b, kind: 0 if a + b == 0x22 else 1,
        "ComputeRunningProcesses": lambda bus: [SimpleNamespace(pid=9, usedGpuMemory=GIB)],
    }
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperatureV", unsupported, raising=False)
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", call)
    monkeypatch.setattr(nvidia, "ask", lambda *_: None)
    machine = Machine(tmp_path)
    for bus in BUSES:
        machine.add_nvidia(bus)
    return machine


def buses(machine, env):
    readings = Sensors(NAMES, machine.env | env).read()
    return [readings.get(name, CardReading()).vram_used for name in NAMES]


def test_readings(machine, monkeypatch):
    probe = Sensors(["CUDA0"], machine.env | BY_BUS)
    heat = (Temperature("core", 60, 95), Temperature("memory", 70, 90))
    assert probe.read() == {"CUDA0": CardReading(1, 24 * GIB, 0.4, 250.5, 60, 7, heat)}
    assert Sensors(["CUDA1"], machine.env | BY_BUS).read()["CUDA1"].temperatures == heat[:1]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", unsupported)
    assert probe.read() == {"CUDA0": CardReading(1, 24 * GIB, 0.4, 250.5, 60, None, heat)}
    machine.gpus[1].sleep()
    assert probe.read() == {"CUDA0": CardReading()}


def test_a_card_without_memory_of_its_own_shows_the_system_s(machine, monkeypatch):
    def lost(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    write(machine.root, {"proc/meminfo": "MemTotal: 8388608 kB\nMemAvailable: 2097152 kB"})
    card = Sensors(["CUDA0"], machine.env | BY_BUS).hardware["CUDA0"]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", unsupported)
    assert (card.read().vram_used, card.read().vram_total) == (6 * GIB, 8 * GIB)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lost)
    assert card.read().vram_used is None


def test_peers_and_holders(machine):
    a, b, c = Sensors(NAMES, machine.env | BY_BUS).hardware.values()
    assert (a.reaches(b), a.reaches(c), a.holders()) == (True, False, {8: GIB, 9: GIB})


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (BY_BUS, [0x01, 0x21, 0x41]),
        (BY_BUS | {"CUDA_VISIBLE_DEVICES": "2,0"}, [0x41, 0x01, None]),
        (BY_BUS | {"CUDA_VISIBLE_DEVICES": ""}, [None] * 3),
        ({}, [None] * 3),
        ({"CUDA_VISIBLE_DEVICES": "GPU-21aa,0,GPU-41aabbcc-0000"}, [0x21, None, 0x41]),
        ({"CUDA_VISIBLE_DEVICES": "MIG-21aa"}, [None] * 3),
    ],
)
def test_order(machine, env, expected):
    assert buses(machine, env) == expected


def test_the_driver_tells_its_default_order(machine, monkeypatch):
    monkeypatch.setattr(nvidia, "ask", lambda *_: "0000:21:00.0\n0000:41:00.0\n0000:01:00.0\n")
    assert buses(machine, {}) == [0x21, 0x41, 0x01]
    monkeypatch.setattr(nvidia, "ask", lambda *_: "0000:21:00.0\n")
    assert buses(machine, {}) == [None] * 3


def test_a_driver_older_than_pynvml(machine, monkeypatch):
    def too_old(*_):
        raise pynvml.NVMLLibraryMismatchError

    monkeypatch.setattr(pynvml, "nvmlDeviceGetGraphicsRunningProcesses", too_old)
    assert Sensors(NAMES, machine.env | BY_BUS).hardware["CUDA0"].holders() == {9: GIB}


def test_without_a_driver(machine, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", unsupported)
    assert buses(machine, BY_BUS) == [None] * 3
