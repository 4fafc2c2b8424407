"""Starts the ranks of a Python client."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from pathlib import Path

RANKS = 3


def fork_ranks(work: Callable[[int], None]) -> None:
    """Runs `work(rank)` in a process for each rank; each then names the libnccl that it used."""

    def run(rank: int) -> None:
        work(rank)
        maps = Path("/proc/self/maps").read_text().splitlines()
        for library in {line[line.index("/") :] for line in maps if "/libnccl.so" in line}:
            os.write(1, f"answered by {library}\n".encode())

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run, args=(rank,)) for rank in range(RANKS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
