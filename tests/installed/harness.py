"""Running programs and ranks against a deadline."""

import functools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

import pytest
import torch._dynamo  # noqa: F401  (DDP imports it, which would take each rank seconds)
import torch.distributed as dist

import ferrule.torch  # noqa: F401

ROOT = Path(__file__).resolve().parents[2]
DEADLINE = 300


def attempt(
    *command: str | Path, cwd: Path | None = None, **variables: str | Path
) -> subprocess.CompletedProcess[str]:
    """Runs a program with these variables added. Its errors join its output."""
    return subprocess.run(
        ["timeout", "--kill-after=5", str(DEADLINE), *command],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )


def run(*command: str | Path, cwd: Path | None = None, **variables: str | Path) -> str:
    """What a program prints; it must succeed."""
    done = attempt(*command, cwd=cwd, **variables)
    assert done.returncode == 0, done.stdout
    return done.stdout


def python(source: str, **variables: str | Path) -> str:
    return run(sys.executable, "-c", source, cwd=None, **variables)


def missing(what: str) -> NoReturn:
    """Skips the test, or in CI fails it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    raise AssertionError


def need_own_network() -> None:
    """For launchers, which listen on every interface."""
    if not os.environ.get("FERRULE_TEST_ISOLATED"):
        missing("a network namespace")


def on_ranks(
    size: int, timeout: float = DEADLINE, statuses: list[int] | None = None
) -> Callable[[Callable[[int, int], None]], Callable[[], None]]:
    """Makes a test of a function of rank and size. Ranks are forked, so torch is imported once."""

    def decorate(body: Callable[[int, int], None]) -> Callable[[], None]:
        def main(rank: int, store: str) -> None:
            limit = timedelta(seconds=timeout)
            dist.init_process_group("ferrule", store, limit, world_size=size, rank=rank)
            body(rank, size)
            dist.destroy_process_group()

        @functools.wraps(body, updated=())
        def test() -> None:
            with tempfile.TemporaryDirectory() as folder:
                process = multiprocessing.get_context("fork").Process
                store = f"file://{folder}/store"
                ranks = [process(target=main, args=(rank, store)) for rank in range(size)]
                for each in ranks:
                    each.start()
                end = time.monotonic() + DEADLINE
                for each in ranks:
                    each.join(max(end - time.monotonic(), 0))
                ended = [each.exitcode for each in ranks]
                for each in ranks:
                    each.kill()
            assert ended == (statuses or [0] * size)

        # Or pytest would look for fixtures called `rank` and `size`.
        delattr(test, "__wrapped__")
        return test

    return decorate


def meet(name: str) -> None:
    """A barrier that does not go through the back end."""
    store = dist.distributed_c10d._get_default_store()
    store.set(f"{name}/{dist.get_rank()}", "")
    keys = [f"{name}/{rank}" for rank in range(dist.get_world_size())]
    store.wait(keys, timedelta(seconds=DEADLINE))
