"""One DistributedDataParallel step between two processes, checked, then a timed all-reduce.

`ddp.py ferrule` expects Ferrule in LD_PRELOAD; `ddp.py nvidia` uses the NCCL that PyTorch carries.
`ddp.py gloo` rehearses this script on the CPU.
"""

import copy
import importlib
import os
import sys
import tempfile
import time
from pathlib import Path

# By name, so that checking this file's types needs no PyTorch.
torch = importlib.import_module("torch")

RANKS = 2
TIMED_BYTES = 16 << 20


def is_served_by_ferrule() -> bool:
    """Whether it has started its threads. A PyTorch with NCCL linked in ignores LD_PRELOAD."""
    names = (task / "comm" for task in Path("/proc/self/task").iterdir())
    return any(name.exists() and name.read_text().startswith("ferrule") for name in names)


def run(rank: int, library: str, store: str) -> None:
    backend, device, shared = "gloo", torch.device("cpu"), False
    if library != "gloo":
        gpus = torch.cuda.device_count()
        backend, device, shared = "nccl", torch.device("cuda", rank % gpus), gpus < RANKS
        torch.cuda.set_device(device)
    if library == "nvidia" and shared:
        # NVIDIA's NCCL takes two ranks on a GPU only if it believes them to be on two hosts.
        os.environ["NCCL_HOSTID"] = f"host{rank}"
    synchronize = getattr(torch, device.type).synchronize
    distributed = torch.distributed
    distributed.init_process_group(backend, f"file://{store}", rank=rank, world_size=RANKS)

    torch.manual_seed(0)
    model = torch.nn.Linear(256, 64).double().to(device)
    batches = torch.randn(RANKS, 32, 256, dtype=torch.float64).to(device)
    alone = copy.deepcopy(model)
    alone(batches).square().mean().backward()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(batches[rank]).square().mean().backward()
    torch.testing.assert_close(model.weight.grad, alone.weight.grad)
    if is_served_by_ferrule() != (library == "ferrule"):
        raise RuntimeError(f"the step was not served by {library}")

    data = torch.randn(TIMED_BYTES // 4, device=device)
    seconds = []
    for _ in range(6):
        synchronize()
        start = time.perf_counter()
        distributed.all_reduce(data)
        synchronize()
        seconds.append(time.perf_counter() - start)
    if rank == 0:
        rate = TIMED_BYTES / sorted(seconds[1:])[2] / 1e9
        caveat = " (processes take turns on one GPU)" if shared else ""
        print(f"speed: PyTorch over {library}, {rate:.2f} GB/s at {TIMED_BYTES >> 20} MiB{caveat}")
    distributed.destroy_process_group()


def main() -> None:
    if sys.argv[1:] not in (["ferrule"], ["nvidia"], ["gloo"]):
        sys.exit(__doc__)
    library = sys.argv[1]
    if library != "gloo" and not torch.cuda.is_available():
        sys.exit("this PyTorch cannot use a GPU")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (library, f"{folder}/store"), RANKS)


if __name__ == "__main__":
    main()
