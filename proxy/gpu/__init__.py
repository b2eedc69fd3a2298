"""The hardware behind the configuration's card names, and what its sensors say.

A *card name*, such as ROCm1, is a *family* (the runtime: ROCm, CUDA or Vulkan) and a position in
that runtime's list. *Matching* finds the hardware for a name. A name that cannot be matched for
certain gets no readings, since another card's readings would mislead. A *reading* is everything
that one card's sensors say at one moment.

    card      the Card protocol, CardReading, and the energy between two readings
    amd       Card for amdgpu, through /sys
    nvidia    Card for NVIDIA, through NVML; cuda_order is its helper program
    sysfs     reads /sys, which a container or a test may have mounted elsewhere
    sensors   matching
    sampler   reads the cards from the event loop, and counts their energy

Any call into a driver can hang for ever. Only `sampler` is safe on the event loop; the rest blocks.
"""
