"""A machine's devices, links and paths, as `ferrule topo` finds them."""

import dataclasses
import json
import os
import subprocess
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from ferrule._library import prefix

_Record = TypeVar("_Record", bound="Device | Link | Gpu | Net | Route")


@dataclass(frozen=True, kw_only=True)
class Device:
    """A NUMA node, switch, card or port."""

    kind: str
    """`cpu`, `switch`, `gpu`, `nic`, `port`, `nvswitch` or `junction`."""
    label: str
    busid: str | None
    parent: int | None
    """What it hangs under on the way to its CPU, as an index into `Topology.devices`."""


@dataclass(frozen=True, kw_only=True)
class Link:
    """One direction of a connection. Its ends are indices into `Topology.devices`."""

    source: int
    target: int
    kind: str
    bandwidth: float
    """GB/s."""


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A GPU, with its CUDA number and compute capability."""

    rank: int
    busid: str
    dev: int
    sm: int


@dataclass(frozen=True, kw_only=True)
class Net:
    """A network port."""

    dev: int
    name: str
    bandwidth: float
    """GB/s."""
    gdr: bool
    """Whether it can do GPUDirect RDMA."""


@dataclass(frozen=True, kw_only=True)
class Route:
    """The best path from one device to another."""

    kind: str
    """NCCL's name for it, such as `NVL`, `PIX` or `SYS`."""
    bandwidth: float
    """GB/s."""
    latency_us: float
    hops: int
    direct: bool
    """Whether data goes straight to or from GPU memory, by P2P or GPUDirect RDMA."""


@dataclass(frozen=True, kw_only=True)
class Topology:
    """A machine. The rows and columns of its matrices follow `gpus` and `nets`."""

    name: str | None
    devices: list[Device]
    links: list[Link]
    gpus: list[Gpu]
    nets: list[Net]
    gpu_to_gpu: list[list[Route]]
    gpu_to_net: list[list[Route]]
    net_to_gpu: list[list[Route]]
    notes: list[str]
    """What could not be found out, and what was assumed in its place."""


def topology(source: str | os.PathLike[str] | None = None) -> Topology:
    """This machine, or `source`: a file that `ferrule topo` reads, or a model such as `"dgx1"`.

    Raises `ValueError`, naming the cause, if that is neither.
    """
    command = [os.fspath(prefix() / "bin/ferrule"), "topo", "--json"]
    if source is not None:
        command += ["--", os.fspath(source)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    remarks = done.stderr.decode(errors="replace").strip().removeprefix("ferrule: ")
    if done.returncode != 0:
        raise ValueError(remarks or f"`ferrule topo` ended with status {done.returncode}")
    if remarks:
        warnings.warn(remarks, stacklevel=2)
    report = json.loads(done.stdout)
    return Topology(
        name=report["name"],
        devices=_records(Device, report["devices"]),
        links=_records(Link, report["links"]),
        gpus=_records(Gpu, report["gpus"]),
        nets=_records(Net, report["nets"]),
        gpu_to_gpu=[_records(Route, row) for row in report["gpu_to_gpu"]],
        gpu_to_net=[_records(Route, row) for row in report["gpu_to_net"]],
        net_to_gpu=[_records(Route, row) for row in report["net_to_gpu"]],
        notes=report["notes"],
    )


def _records(kind: type[_Record], entries: Iterable[dict[str, Any]]) -> list[_Record]:
    names = [field.name for field in dataclasses.fields(kind)]
    return [kind(**{name: entry[name] for name in names}) for entry in entries]
