"""The timing loops of `cargo xtask compare --torch`: Ferrule and Gloo, turn about in one job.

    compare_torch.py RANKS REPETITIONS BYTES...

Prints JSON: for each back end and repetition, the microseconds of an all-reduce at each size, and
the milliseconds of a DDP step.
"""

import functools
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import ferrule.torch  # noqa: F401

WARM_UP_CALLS, LEAST_CALLS, SECONDS = 3, 9, 0.1
LAYERS, WIDTH, SAMPLES = 8, 1024, 32


def batch(action: Callable[[], object], calls: int) -> float:
    """The slowest rank's median seconds for a call.

    Where cores are few, some of Gloo's calls lose a time slice to its own threads. A mean would
    count those against it.
    """
    dist.barrier()
    times = [time.perf_counter()]
    for _ in range(calls):
        action()
        times.append(time.perf_counter())
    median = statistics.median(end - start for start, end in itertools.pairwise(times))
    spent = torch.tensor([median], dtype=torch.float64)
    dist.all_reduce(spent, dist.ReduceOp.MAX)
    return float(spent)


def measure(action: Callable[[], object]) -> float:
    return batch(action, max(LEAST_CALLS, int(SECONDS / batch(action, WARM_UP_CALLS))))


def all_reduce(group: dist.ProcessGroup, size: int) -> float:
    """Sums in place would overflow, so zeros are timed, and a call afterwards is checked."""
    data = torch.zeros(size // 4)
    call = functools.partial(dist.all_reduce, data, group=group)
    seconds = measure(call)
    pattern = (torch.arange(len(data)) % 4096).float()
    data += pattern + group.rank()
    call()
    if not data.equal(pattern * group.size() + sum(range(group.size()))):
        sys.exit(f"{group.name()} gave a wrong result at {size} bytes")
    return seconds


def training_step(group: dist.ProcessGroup | None) -> Callable[[], None]:
    """Without a group, the same step with no communication."""
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    model = DistributedDataParallel(layers, process_group=group) if group else layers
    optimizer, samples = torch.optim.SGD(model.parameters(), lr=1e-3), torch.randn(SAMPLES, WIDTH)

    def step() -> None:
        optimizer.zero_grad(set_to_none=False)
        model(samples).square().mean().backward()
        optimizer.step()

    return step


def main(rank: int, store: str, ranks: int, repetitions: int, *sizes: int) -> None:
    dist.init_process_group("ferrule", store, world_size=ranks, rank=rank)
    groups = {name: dist.new_group(backend=name) for name in ("ferrule", "gloo")}
    steps = {name: training_step(groups.get(name)) for name in (*groups, "alone")}
    calls: dict[str, list[list[float]]] = {
        name: [[] for _ in range(repetitions)] for name in groups
    }
    step_times: dict[str, list[float]] = {name: [] for name in steps}
    for repetition in range(repetitions):
        order = -1 if repetition % 2 else 1
        for size in sizes:
            for name in list(groups)[::order]:
                calls[name][repetition].append(all_reduce(groups[name], size) * 1e6)
        for name in list(steps)[::order]:
            step_times[name].append(measure(steps[name]) * 1e3)
    if rank == 0:
        step = {name: statistics.median(times) for name, times in step_times.items()}
        model = f"{LAYERS} linear layers of {WIDTH}, {SAMPLES} samples a rank"
        print(
            json.dumps(
                {"torch": torch.__version__, "runs_us": calls, "ddp_ms": step, "model": model}
            )
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    numbers = [int(word) for word in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        arguments = (f"file://{folder}/store", *numbers)
        torch.multiprocessing.start_processes(main, arguments, numbers[0], start_method="fork")
