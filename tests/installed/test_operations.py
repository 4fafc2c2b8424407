"""Each operation gives what a sequential model does."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import on_ranks
from torch import Tensor
from torch.distributed import ReduceOp


def of(rank: int, rows: int = 6, dtype: torch.dtype = torch.float32) -> Tensor:
    """Small whole numbers, different on each rank, so that results are exact in any type."""
    values = torch.randint(4, (rows, 5), generator=torch.Generator().manual_seed(rank))
    return (values * (1 + 2j) if dtype.is_complex else values).to(dtype)


def added(tensors: Iterable[Tensor]) -> Tensor:
    return functools.reduce(torch.add, tensors)


def same(got: Tensor | list[Tensor], wanted: Tensor | list[Tensor]) -> None:
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def strided(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, tensor], dim=-1)[..., 0]


def ways() -> Iterator[tuple[Callable[..., None], Callable[[Tensor], Tensor]]]:
    """Each way to make a call, with each way to lay its tensors out."""

    def blocking(operation: Callable[..., Any], *arguments: object) -> None:
        assert operation(*arguments) is None

    def waited(operation: Callable[..., Any], *arguments: object) -> None:
        assert operation(*arguments, async_op=True).wait()

    def by_future(operation: Callable[..., Any], *arguments: object) -> None:
        operation(*arguments, async_op=True).get_future().wait()

    return itertools.product([blocking, waited, by_future], [torch.clone, strided])


@on_ranks(3)
def test_reductions_with_each_type_and_operator(rank: int, size: int) -> None:
    operators = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
    }
    names = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64"
    for name, (op, model) in itertools.product(names.split(), operators.items()):
        dtype = getattr(torch, name)
        data = of(rank, dtype=dtype)
        dist.all_reduce(data, op)
        same(data, functools.reduce(model, [of(each, dtype=dtype) for each in range(size)]))

    data = of(rank) * size
    dist.all_reduce(data, ReduceOp.AVG)
    torch.testing.assert_close(data, added(map(of, range(size))))
    data = of(rank, dtype=torch.bfloat16)
    dist.all_reduce(data, dist._make_nccl_premul_sum(rank + 0.5))
    same(data, added(of(each) * (each + 0.5) for each in range(size)).bfloat16())
    part = torch.empty(2, 5, dtype=torch.complex64)
    dist.reduce_scatter_single(part, of(rank, dtype=part.dtype).conj())
    same(part, added(of(each, dtype=part.dtype).conj() for each in range(size)).chunk(size)[rank])


@on_ranks(3)
def test_each_collective_in_each_way(rank: int, size: int) -> None:
    every = [of(each) for each in range(size)]
    total, own = added(every), every[rank]
    dealt = [tensor.chunk(size)[rank] for tensor in every]
    for call, lay in ways():
        call(dist.all_reduce, data := lay(own))
        same(data, total)
        call(dist.broadcast, data := lay(own), 1)
        same(data, every[1])
        call(dist.reduce, data := lay(own), 2)
        same(data, total if rank == 2 else own)
        call(dist.all_gather, parts := [lay(own * 0) for _ in every], lay(own))
        same(parts, every)
        call(dist.all_gather_single, data := lay(torch.zeros(18, 5)), lay(own))
        same(data, torch.cat(every))
        call(dist.reduce_scatter, data := lay(torch.zeros(2, 5)), list(lay(own).chunk(size)))
        same(data, total.chunk(size)[rank])
        call(dist.reduce_scatter_single, data := lay(torch.zeros(2, 5)), lay(own))
        same(data, total.chunk(size)[rank])
        call(dist.all_to_all, parts := list(lay(own * 0).chunk(size)), list(lay(own).chunk(size)))
        same(parts, dealt)
        call(dist.all_to_all_single, data := lay(own * 0), lay(own))
        same(data, torch.cat(dealt))
        parts = [lay(own * 0) for _ in every] if rank == 1 else []
        call(dist.gather, lay(own), parts or None, 1)
        same(parts, every if rank == 1 else [])
        call(dist.scatter, data := lay(own * 0), list(map(lay, every)) if rank == 2 else None, 2)
        same(data, own)
        call(dist.barrier)


@on_ranks(3)
def test_uneven_and_empty_parts(rank: int, size: int) -> None:
    ranks = range(size)
    for call, lay in ways():
        call(dist.all_gather, parts := [lay(of(9, n)) for n in ranks], lay(of(rank, rank)))
        same(parts, [of(n, n) for n in ranks])
        call(dist.reduce_scatter, data := lay(of(9, rank)), [lay(of(rank, n)) for n in ranks])
        same(data, added(of(each, rank) for each in ranks))
        # Rank a sends a + b rows to rank b.
        rows = [rank + peer for peer in ranks]
        sent, wanted = [of(rank, n) for n in rows], [of(peer, rank + peer) for peer in ranks]
        call(dist.all_to_all, parts := [lay(of(9, n)) for n in rows], list(map(lay, sent)))
        same(parts, wanted)
        data = lay(torch.cat(sent))
        call(dist.all_to_all_single, data, data, rows, rows)
        same(data, torch.cat(wanted))


@on_ranks(2)
def test_splits_may_be_arrays_or_tensors(rank: int, size: int) -> None:
    """As in mixtures of experts, whose routers count tokens into them."""
    sent, received = torch.tensor([1, 2]), torch.tensor([rank + 1] * size)
    wanted = torch.cat([of(peer, 3).split([1, 2])[rank] for peer in range(size)])
    for splits in (received, sent), (received.numpy(), sent.numpy()):
        dist.all_to_all_single(data := torch.zeros_like(wanted), of(rank, 3), *splits)
        same(data, wanted)


@on_ranks(2)
def test_in_place_forms_scalars_and_large_tensors(rank: int, size: int) -> None:
    whole = torch.full((2, 1 << 20), float(rank + 1))
    dist.reduce_scatter_single(whole[rank], whole.view(-1))
    dist.all_gather_single(whole.view(-1), whole[rank])
    same(whole, torch.full_like(whole, 3))
    scalar = torch.tensor(rank, dtype=torch.int16)
    dist.all_gather(parts := [scalar.clone(), scalar.clone()], scalar)
    assert [part.item() for part in parts] == [0, 1]
    weight = torch.nn.Parameter(strided(of(rank)))
    dist.broadcast(weight, 1, async_op=True).get_future().wait()
    same(weight.data, of(1))


@on_ranks(1)
def test_a_single_rank(rank: int, size: int) -> None:
    dist.all_to_all_single(data := of(1), of(0), [6], [6])
    dist.all_reduce(data)
    same(data, of(0))


@on_ranks(2)
def test_coalesced_forms(rank: int, size: int) -> None:
    warnings.simplefilter("ignore", FutureWarning)
    ranks, lengths = range(size), (2, 4)
    tensors = [of(rank, n) for n in lengths]
    totals = [of(0, n) + of(1, n) for n in lengths]

    dist.all_reduce_coalesced(data := list(map(strided, tensors)))
    same(data, totals)
    dist.all_gather_coalesced(lists := [[of(9, n) for n in lengths] for _ in ranks], tensors)
    same(lists, [[of(each, n) for n in lengths] for each in ranks])

    for device in None, torch.device("cpu"):
        gathered, scattered = [of(9, n * 2) for n in lengths], [of(9, n // 2) for n in lengths]
        with dist._coalescing_manager(device=device, async_ops=True) as manager:
            for output, tensor in zip(gathered, tensors, strict=True):
                dist.all_gather_single(output, tensor)
        with dist._coalescing_manager(device=device):
            for output, tensor in zip(scattered, tensors, strict=True):
                dist.reduce_scatter_single(output, tensor)
        manager.wait()
        same(gathered, [torch.cat([of(0, n), of(1, n)]) for n in lengths])
        same(scattered, [total.chunk(2)[rank] for total in totals])


@on_ranks(2)
def test_objects_and_functional_collectives(rank: int, size: int) -> None:
    dist.all_gather_object(got := [None, None], {"rank": "x" * rank})
    assert got == [{"rank": ""}, {"rank": "x"}]
    world = dist.group.WORLD
    same(functional.all_reduce(of(rank), "sum", world).wait(), of(0) + of(1))
    same(functional.all_gather_single(of(rank), 0, world).wait(), torch.cat([of(0), of(1)]))


@on_ranks(3)
def test_receives_that_wait_hold_nothing_else_up(rank: int, size: int) -> None:
    left, right, rows = (rank - 1) % size, (rank + 1) % size, 300_000
    receives = [dist.irecv(data := strided(of(9, rows)), left, tag=7)]
    receives.append(dist.irecv(flags := of(9, dtype=torch.bool), right))
    dist.barrier()
    dist.send(of(rank, rows), right, tag=7)
    dist.send(strided(of(rank, dtype=torch.bool)), left)
    assert all(work.wait() for work in receives)
    same([data, flags], [of(left, rows), of(right, dtype=torch.bool)])

    batch = [dist.P2POp(dist.irecv, data, right), dist.P2POp(dist.isend, of(rank, rows), left)]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    same(data, of(right, rows))


@on_ranks(3)
def test_sub_groups_have_their_own_ranks_and_lives(rank: int, size: int) -> None:
    for members in [0, 2], [1, 2], [0, 2]:
        group = dist.new_group(members)
        if rank in members:
            dist.broadcast(data := of(rank), 2, group)
            same(data, of(2))
            if rank == 2:
                dist.recv(data, members[0], group)
                same(data, of(7))
            else:
                dist.send(of(7), 2, group)
            dist.destroy_process_group(group)
    dist.all_reduce(data := torch.ones(1))
    assert data.item() == size


@on_ranks(2)
def test_what_is_unsupported_or_wrong_raises_and_harms_nothing(rank: int, size: int) -> None:
    data, whole = of(rank), of(rank, dtype=torch.int32)
    cases: list[tuple[str, Callable[[], object]]] = [
        ("int32 with ReduceOp.BXOR", lambda: dist.all_reduce(whole, ReduceOp.BXOR)),
        ("bool with ReduceOp.AVG", lambda: dist.all_reduce(data.bool(), ReduceOp.AVG)),
        ("cannot reduce torch.int16", lambda: dist.all_reduce(data.short())),
        ("no sparse", lambda: dist.all_reduce(data.to_sparse())),
        ("this one is on meta", lambda: dist.all_reduce(data.to("meta"))),
        ("from any rank", lambda: dist.recv(data)),
        ("cannot send to or receive from rank", lambda: dist.isend(data, rank)),
        ("must have 60 elements, not 30", lambda: dist.all_gather_single(of(9), data)),
        ("must be torch.float32", lambda: dist.all_gather_single(whole.repeat(2, 1), data)),
        ("2 ranks need one output each", lambda: dist.all_gather([of(9)], data)),
        (r"split as \[1, 2\]", lambda: dist.all_to_all_single(of(9), data, [1, 2], [3, 3])),
        ("5 rows cannot be split", lambda: dist.all_to_all_single(of(9, 5), of(9, 5))),
        ("overlap", lambda: dist.reduce_scatter_single(data[1:4], data)),
    ]
    for message, case in cases:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            case()
    dist.all_reduce(data)
    same(data, of(0) + of(1))
