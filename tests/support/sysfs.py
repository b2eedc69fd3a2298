"""Builds /sys, /dev and /proc for a machine with GPUs, to the kernel's documented layout.

Point LLAMA_DEALER_ROOT at `Machine.root`. As built, the machine is healthy.
"""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

GIB = 1 << 30
TIB = 1 << 40


def write(folder: Path, files: dict) -> None:
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")


def link(path: Path, target: Path | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def _link_files(speed, width, max_speed, max_width):
    return {
        "current_link_speed": f"{speed:.1f} GT/s PCIe",
        "current_link_width": width,
        "max_link_speed": f"{max_speed:.1f} GT/s PCIe",
        "max_link_width": max_width,
    }


@dataclass
class Gpu:
    folder: Path
    slot: Path  # the root port
    edge: Path  # the card's port that faces the slot
    vram: int
    node: Path | None = None
    gpu_id: int = 0
    render_file: Path | None = None
    uuid: str = ""

    @property
    def address(self):
        return self.folder.name

    def set(self, vram_used=None, busy_percent=None, watts=None, celsius=None):
        files = {
            "mem_info_vram_used": vram_used,
            "gpu_busy_percent": busy_percent,
            "hwmon/hwmon3/power1_average": watts and round(watts * 1e6),
            "hwmon/hwmon3/temp1_input": celsius and round(celsius * 1e3),
        }
        write(self.folder, {name: value for name, value in files.items() if value is not None})

    def heat(self, junction, memory):
        """Give it the other two temperature sensors, and the limits of a Navi 21."""
        values = {"1_crit": 100, "2_input": junction, "2_crit": 100}
        values |= {"3_input": memory, "3_crit": 98}
        write(self.folder, {f"hwmon/hwmon3/temp{k}": v * 1000 for k, v in values.items()})

    @contextmanager
    def hung(self, file="mem_info_vram_used"):
        """Make reads of one file block, as in a hung driver, by putting a FIFO in its place."""
        path, fifo, kept = (self.folder / name for name in (file, "fifo", "kept"))
        os.mkfifo(fifo)
        writer = os.open(fifo, os.O_RDWR)  # readers block until this is closed
        os.link(path, kept)
        fifo.replace(path)
        try:
            yield
        finally:
            kept.replace(path)
            os.close(writer)

    def sleep(self):
        write(self.folder, {"power/runtime_status": "suspended"})

    def train(self, speed=16, width=16, slot=None, card=(16, 16)):
        """`slot` and `card` are what each end can do; by default the slot does just this."""
        write(self.slot, _link_files(speed, width, *(slot or (speed, width))))
        write(self.edge, _link_files(speed, width, *card))

    def map_memory(self, start, size=None):
        bars = [(start, size or self.vram), None, (start - GIB, 2 << 20), None, None]
        bars += [(0xFC000000, 1 << 20), (0xFC100000, 1 << 17)]
        rows = [(b[0], b[0] + b[1] - 1, 0x14220C) if b else (0, 0, 0) for b in bars]
        lines = (" ".join(f"{value:#018x}" for value in row) for row in rows)
        write(self.folder, {"resource": "\n".join(lines)})


class Machine:
    def __init__(self, root: Path):
        self.root = root
        self.gpus: list[Gpu] = []
        self._kfd = root / "sys/devices/virtual/kfd/kfd"
        self._nodes = 0
        for name in ("sys", "dev", "proc"):
            (root / name).mkdir(parents=True)

    @property
    def env(self):
        return {"LLAMA_DEALER_ROOT": str(self.root)}

    def add_amd(self, bus: int, vram=32 * GIB) -> Gpu:
        """The next KFD node. Like every Navi card, it sits behind a switch of its own."""
        if not self._nodes:
            link(self.root / "sys/class/kfd/kfd", self._kfd)
            write(self.root / "dev", {"kfd": ""})
            self._add_node(0, {"cpu_cores_count": 16, "simd_count": 0})
        slot = self._add_slot()
        edge = self._add_device(slot, f"0000:{bus - 2:02x}:00.0", 0x1002, 0x060400)
        inner = self._add_device(edge, f"0000:{bus - 1:02x}:00.0", 0x1002, 0x060400)
        gpu = Gpu(
            self._add_device(inner, f"0000:{bus:02x}:00.0", 0x1002, 0x038000), slot, edge, vram
        )
        minor, unique_id = 128 + len(self.gpus), 0x0A1B2C3D4E5F0000 + bus
        gpu.gpu_id, gpu.uuid = 40000 + bus, f"GPU-{unique_id:016x}"
        gpu.render_file = self.root / f"dev/dri/renderD{minor}"
        properties = {"cpu_cores_count": 0, "simd_count": 144, "location_id": bus << 8, "domain": 0}
        properties |= {"drm_render_minor": minor, "unique_id": unique_id}
        properties |= {"gfx_target_version": 100300}
        gpu.node = self._add_node(gpu.gpu_id, properties)
        write(gpu.node, {"io_links/0/properties": f"type 2\nnode_from {gpu.node.name}\nnode_to 0"})
        write(self.root, {f"dev/dri/renderD{minor}": ""})
        write(gpu.folder, {"mem_info_vram_total": vram, f"drm/renderD{minor}/dev": f"226:{minor}"})
        write(gpu.folder, {"hwmon/hwmon3/name": "amdgpu", "hwmon/hwmon3/temp1_label": "edge"})
        gpu.set(vram_used=16 << 20, busy_percent=0, watts=7, celsius=30)
        return self._finish(gpu)

    def add_nvidia(self, bus: int, vram=24 * GIB) -> Gpu:
        """Only the PCI device: its readings come from NVML."""
        slot = self._add_slot()
        folder = self._add_device(slot, f"0000:{bus:02x}:00.0", 0x10DE, 0x030000)
        write(self.root / "dev", {"nvidiactl": "", f"nvidia{len(self.gpus)}": ""})
        return self._finish(Gpu(folder, slot, folder, vram))

    def connect(self, *gpus: Gpu, kind="p2p_links"):
        for one, other in permutations(gpus, 2):
            index = len(list(one.node.glob(f"{kind}/*")))
            text = f"type 2\nnode_from {one.node.name}\nnode_to {other.node.name}"
            write(one.node, {f"{kind}/{index}/properties": text})

    def set_iommu(self, kind: str):
        """identity is what iommu=pt gives; DMA and DMA-FQ translate."""
        for gpu in self.gpus:
            write(gpu.folder, {"iommu_group/type": kind})

    def run(self, pid, name, gpu=None, vram=0, env=(), through="kfd", parent=1, argv=()):
        """A process that holds VRAM through ROCm (kfd) or a render node (drm)."""
        process = self.root / f"proc/{pid}"
        write(process, {"comm": name, "status": f"Name:\t{name}\nPPid:\t{parent}"})
        (process / "cmdline").write_text("".join(f"{word}\0" for word in argv or [name]))
        if env is not None:  # another user's cannot be read
            (process / "environ").write_text("".join(f"{item}\0" for item in ("A=1", *env)))
        if gpu is None:
            return
        gpu.set(vram_used=int((gpu.folder / "mem_info_vram_used").read_text()) + vram)
        if through == "kfd":
            write(self._kfd, {f"proc/{pid}/vram_{gpu.gpu_id}": vram})
            return
        info = f"pos:\t0\ndrm-driver:\tamdgpu\ndrm-client-id:\t{pid}\ndrm-pdev:\t{gpu.address}\n"
        for descriptor in (5, 6):  # duplicates of one client
            link(process / f"fd/{descriptor}", f"/dev/dri/{gpu.render_file.name}")
            write(process, {f"fdinfo/{descriptor}": f"{info}drm-memory-vram:\t{vram >> 10} KiB"})

    def _finish(self, gpu: Gpu) -> Gpu:
        group = self.root / f"sys/kernel/iommu_groups/{len(self.gpus)}"
        write(group, {"type": "identity"})
        link(gpu.folder / "iommu_group", group)
        gpu.map_memory(4 * TIB + len(self.gpus) * 128 * GIB)
        self.gpus.append(gpu)
        return gpu

    def _add_slot(self) -> Path:
        bridge = self.root / "sys/devices/pci0000:00"
        return self._add_device(bridge, f"0000:00:{len(self.gpus) + 1:02x}.0", 0x8086, 0x060400)

    def _add_device(self, parent: Path, address: str, vendor: int, kind: int) -> Path:
        folder = parent / address
        write(folder, {"vendor": f"{vendor:#06x}", "class": f"{kind:#08x}"})
        write(folder, {"power/runtime_status": "active", **_link_files(16, 16, 16, 16)})
        link(self.root / "sys/bus/pci/devices" / address, folder)
        return folder

    def _add_node(self, gpu_id: int, properties: dict) -> Path:
        node = self._kfd / f"topology/nodes/{self._nodes}"
        self._nodes += 1
        lines = "\n".join(f"{name} {value}" for name, value in properties.items())
        write(node, {"gpu_id": gpu_id, "properties": lines})
        return node


def four_cards(root: Path, peers=True) -> Machine:
    """Four 32 GiB AMD cards, ROCm0 to ROCm3, whose order is not that of the bus."""
    machine = Machine(root)
    for bus in (0x83, 0x03, 0xC3, 0x43):
        machine.add_amd(bus)
    if peers:
        machine.connect(*machine.gpus)
    return machine
