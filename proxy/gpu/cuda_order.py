"""A program that prints the PCI address of CUDA0, CUDA1 and so on, as the driver numbers them.

It has a process of its own because CUDA reads its masks only once, and cannot be unloaded. It
creates no context, so it takes no VRAM.
"""

import ctypes


def main() -> None:
    cuda = ctypes.CDLL("libcuda.so.1")
    count, device, address = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(32)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return
    for index in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), index):
            return
        if cuda.cuDeviceGetPCIBusId(address, len(address), device):
            return
        print(address.value.decode().lower())


if __name__ == "__main__":
    main()
