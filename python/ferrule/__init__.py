"""Ferrule: collective communication for CPUs and GPUs, with NCCL's API.

`preload` puts this package's libnccl in place of NVIDIA's, and `topology` describes a machine.
Importing `ferrule.torch` adds the `"ferrule"` back end to `torch.distributed`.
"""

from ferrule._library import library_path, prefix, preload
from ferrule._topology import Device, Gpu, Link, Net, Route, Topology, topology
from ferrule.lib._native import __version__

__all__ = [
    "Device",
    "Gpu",
    "Link",
    "Net",
    "Route",
    "Topology",
    "__version__",
    "library_path",
    "prefix",
    "preload",
    "topology",
]
