"""Work in the background, and how its failures reach Python."""

import ctypes
import gc
import os
import signal
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import DEADLINE, meet, on_ranks, python
from torch.nn.parallel import DistributedDataParallel

KILLED = -signal.SIGKILL
# Far more than it takes, and far less than the group's time-out.
SOON = 30


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


@on_ranks(2)
def test_a_call_returns_before_the_peer_has_made_it(rank: int, size: int) -> None:
    data = torch.ones(4)
    if rank == 1:
        meet("started")
        dist.all_reduce(data)
        return
    work = dist.all_reduce(data, async_op=True)
    doubled = work.get_future().then(lambda future: future.value()[0] * 2)
    assert not work.is_completed() and not doubled.done()
    with pytest.raises(dist.DistBackendError, match="timed out after 0.05 s"):
        work.wait(timedelta(milliseconds=50))
    meet("started")
    assert doubled.wait().tolist() == [4] * 4
    assert work.wait() and work.is_completed() and work.result()[0] is data


@on_ranks(2)
def test_calls_run_while_the_caller_keeps_the_gil(rank: int, size: int) -> None:
    """Rank 0 holds the GIL inside `read`, until rank 1 has finished all their calls."""
    dist.all_gather_object(pids := [0, 0], os.getpid())
    reader, writer = os.pipe()
    dist.broadcast_object_list(pipe := [writer], 0)
    tensors = [torch.ones(1 << 20) for _ in range(4)]
    if rank == 1:
        meet("started")
    works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
    if rank == 0:
        meet("started")
        # Unlike CDLL, PyDLL keeps the GIL.
        assert ctypes.PyDLL(None).read(reader, ctypes.create_string_buffer(1), 1) == 1
    assert all(work.wait() for work in works)
    if rank == 1:
        with open(f"/proc/{pids[0]}/fd/{pipe[0]}", "w") as file:
            file.write("!")
    assert all(tensor.eq(2).all() for tensor in tensors)


@on_ranks(2)
def test_tensors_live_as_long_as_their_call_and_no_longer(rank: int, size: int) -> None:
    data = torch.ones(1 << 20)
    if rank == 0:
        alive = weakref.ref(data)
        dist.all_reduce(data, async_op=True)
        del data
        gc.collect()
        assert alive() is not None
        meet("dropped")
        dist.barrier()
        assert alive() is None
    else:
        meet("dropped")
        dist.all_reduce(data)
        assert data.eq(2).all()
        dist.barrier()


@on_ranks(2)
def test_a_callback_may_wait_for_another_future(rank: int, size: int) -> None:
    """As PowerSGD's hook does."""

    def again(future: torch.futures.Future) -> torch.Tensor:
        time.sleep(0.05 * rank)
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    if rank == 1:
        meet("chained")
    chained = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
    if rank == 0:
        meet("chained")
    assert chained.wait().item() == 4


@on_ranks(3, statuses=[0, KILLED, 0])
def test_a_killed_rank_raises_on_the_others_within_seconds(rank: int, size: int) -> None:
    dist.barrier()
    meet("joined")
    if rank == 1:
        die()
    start = time.monotonic()
    work = dist.all_reduce(torch.ones(1 << 16), async_op=True)
    for wait in work.get_future().wait, work.wait, dist.barrier:
        with pytest.raises(RuntimeError, match=r"rank 1 .*pid \d+"):
            wait()
    assert time.monotonic() - start < SOON
    assert isinstance(work.exception(), dist.DistBackendError)


@on_ranks(3, statuses=[0, KILLED, 0])
def test_a_first_receive_from_a_killed_rank_raises(rank: int, size: int) -> None:
    if rank == 1:
        meet("waiting")
        die()
    work, start = dist.irecv(torch.ones(1), 1), time.monotonic()
    meet("waiting")
    with pytest.raises(dist.DistBackendError, match=f"from rank 1 to rank {rank}"):
        work.wait()
    assert time.monotonic() - start < SOON


@on_ranks(2, statuses=[0, KILLED])
def test_backward_raises_the_whole_message(rank: int, size: int) -> None:
    model = DistributedDataParallel(torch.nn.Linear(4, 4))
    # DDP rebuilds its buckets, with calls of its own, in the second step.
    for _ in range(2):
        model(torch.ones(4)).sum().backward()
    meet("trained")
    if rank == 1:
        die()
    loss = model(torch.ones(4)).sum()
    with pytest.raises(RuntimeError, match=r"rank 1 .*pid \d+"):
        loss.backward()


@on_ranks(2)
def test_ranks_that_disagree_are_shown_both_calls(rank: int, size: int) -> None:
    with pytest.raises(dist.DistBackendError) as raised:
        dist.all_reduce(torch.ones(100), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])
    assert "sum" in str(raised.value) and "max" in str(raised.value)
    meet("raised")


@on_ranks(2)
def test_a_message_with_another_tag_is_an_error(rank: int, size: int) -> None:
    if rank == 0:
        dist.send(torch.ones(1), 1, tag=3)
        return
    with pytest.raises(dist.DistBackendError, match="sent tag 3 where tag 4 was wanted"):
        dist.recv(torch.ones(1), 0, tag=4)


@on_ranks(2)
def test_a_groups_time_out_names_the_late_rank(rank: int, size: int) -> None:
    meet("ready")
    group = dist.new_group(timeout=timedelta(seconds=3))
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match=r"(?s)timed out.*rank 1"):
            dist.all_reduce(torch.ones(1), group=group)
    dist.barrier()


@on_ranks(2)
def test_a_barriers_own_time_out(rank: int, size: int) -> None:
    dist.barrier(timeout=timedelta(seconds=DEADLINE))
    meet("passed")
    if rank == 0:
        # An earlier operation that is waiting too must not hold the limit up.
        dist.all_reduce(torch.ones(1), async_op=True).get_future()
        with pytest.raises(dist.DistBackendError, match="timed out after 0.1 s"):
            dist.barrier(timeout=timedelta(seconds=0.1))
    meet("raised")


@on_ranks(2)
def test_destroying_finishes_sends_and_ends_receives(rank: int, size: int) -> None:
    group, data = dist.new_group(), torch.full((1 << 20,), float(rank))
    unmatched = dist.irecv(torch.ones(1), 1, group) if rank == 0 else None
    if unmatched:
        dist.isend(data, 1, group)
        dist.destroy_process_group(group)
        with pytest.raises(dist.DistBackendError, match="aborted"):
            unmatched.wait()
    else:
        dist.recv(data, 0, group)
        assert data.eq(0).all()
    dist.barrier()


@on_ranks(3)
def test_receives_that_nobody_answers_do_not_delay_leaving(rank: int, size: int) -> None:
    group = dist.new_group(timeout=timedelta(seconds=2 * DEADLINE))
    dist.irecv(torch.ones(1), (rank + 1) % size, group)
    dist.destroy_process_group(group)
    with pytest.raises(RuntimeError, match="aborted"):
        group.barrier().get_future().wait()


def test_a_program_may_fork_and_exit_with_calls_in_flight() -> None:
    """Also shows that the ranks are host ranks whatever the machine's default device is."""
    program = """
import os, sys, threading, torch, torch.distributed as dist, ferrule.torch
store, make = dist.HashStore(), ferrule.torch.ProcessGroupFerrule
groups = []
peer = threading.Thread(target=lambda: groups.append(make(store, 1, 2)))
peer.start()
group = make(store, 0, 2)
peer.join()
future = group.allreduce([torch.ones(1)]).get_future()
if os.fork() == 0:
    try:
        group.barrier().wait()
    except dist.DistBackendError as error:
        print(error)
    sys.exit()
print("child", os.wait()[1], "done", future.done())
"""
    printed = python(program, FERRULE_DEVICE="cuda")
    assert "belongs to the parent process" in printed and "child 0 done False" in printed
