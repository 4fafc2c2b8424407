"""One DistributedDataParallel step between two processes, checked, then a timed all-reduce.

`ddp.py ferrule` expects Ferrule in LD_PRELOAD; `ddp.py nvidia` uses the NCCL that PyTorch carries.
"""

import copy
import ctypes
import importlib
import os
import sys
import tempfile
import time

# By name, so that checking this file's types needs no PyTorch.
torch = importlib.import_module("torch")

RANKS = 2
TIMED_BYTES = 16 << 20


def run(rank: int, library: str, store: str) -> None:
    shared = torch.cuda.device_count() < RANKS
    if library == "nvidia" and shared:
        # NVIDIA's NCCL takes two ranks on a GPU only if it believes them to be on two hosts.
        os.environ["NCCL_HOSTID"] = f"host{rank}"
    torch.cuda.set_device(rank % torch.cuda.device_count())
    distributed = torch.distributed
    distributed.init_process_group("nccl", f"file://{store}", rank=rank, world_size=RANKS)

    torch.manual_seed(0)
    model = torch.nn.Linear(256, 64).double().cuda()
    batches = torch.randn(RANKS, 32, 256, dtype=torch.float64).cuda()
    alone = copy.deepcopy(model)
    alone(batches).square().mean().backward()
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(batches[rank]).square().mean().backward()
    torch.testing.assert_close(model.weight.grad, alone.weight.grad)

    data = torch.randn(TIMED_BYTES // 4, device="cuda")
    seconds = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        distributed.all_reduce(data)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if rank == 0:
        rate = TIMED_BYTES / sorted(seconds[1:])[2] / 1e9
        caveat = " (processes take turns on one GPU)" if shared else ""
        print(f"speed: PyTorch over {library}, {rate:.2f} GB/s at {TIMED_BYTES >> 20} MiB{caveat}")
    distributed.destroy_process_group()


def main() -> None:
    library = sys.argv[1]
    if library == "ferrule":
        process = ctypes.CDLL(None)
        ours = ctypes.CDLL(os.environ["LD_PRELOAD"])
        found, wanted = (
            ctypes.cast(each.ncclAllReduce, ctypes.c_void_p) for each in (process, ours)
        )
        if found.value != wanted.value:
            sys.exit("the preloaded library is not the one that answers")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, (library, f"{folder}/store"), RANKS)


if __name__ == "__main__":
    main()
