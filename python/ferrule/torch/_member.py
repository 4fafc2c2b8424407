"""A process group's life: joining, running plans on its lanes, and leaving."""

import atexit
import os
import threading
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ferrule.lib._native import Communicator, Error, unique_id
from ferrule.torch._plan import Plan
from ferrule.torch._work import Finished, Lane, Several, Started

_CPU = torch.device("cpu")
_NO_TIME = timedelta(0)
_OPEN: "set[Member]" = set()


@atexit.register
def _abort_all() -> None:
    for member in list(_OPEN):
        member.abort()


# A forked child has neither the threads nor the ranks.
os.register_at_fork(after_in_child=_OPEN.clear)


def _shared_id(store: dist.Store, rank: int, size: int) -> bytes:
    """Each rank takes its own copy away, since a later group may have the same name and store."""
    if rank == 0:
        made = unique_id()
        for peer in range(1, size):
            store.set(f"ferrule/id/{peer}", made)
        return made
    given = store.get(f"ferrule/id/{rank}")
    store.delete_key(f"ferrule/id/{rank}")
    return bytes(given)


class Member(dist.ProcessGroup):
    """All of a process group but its operations.

    Collectives share one lane. Each direction between two ranks has a lane of its own, so that a
    receive that is waiting holds nothing else up.
    """

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta = dist.default_pg_timeout
    ) -> None:
        super().__init__(rank, size)
        self._store, self._rank, self._size = store, rank, size
        self._name, self._description = "", ""
        seconds, is_default = timeout.total_seconds(), timeout == dist.default_pg_timeout
        try:
            joined = Communicator(_shared_id(store, rank, size), rank, size, seconds, is_default)
        except Error as error:
            raise dist.DistBackendError(str(error)) from None
        self._lane = Lane(joined)
        # For each peer, the lane to it and the lane from it.
        self._pairs: dict[int, tuple[Lane, Lane]] = {}
        self._pairs_lock = threading.Lock()
        self._coalesced: list[Finished] | None = None
        _OPEN.add(self)

    def _launch(self, plan: Plan, outputs: list[Tensor], opts: Any) -> Finished:
        """Runs a collective's plan, as `opts` say."""
        if opts is None:
            return self._start(self._lane, plan, outputs)
        if opts.asyncOp or opts.timeout > _NO_TIME:
            return self._start(self._lane, plan, outputs, opts.timeout)
        try:
            self._lane.communicator.run(plan.calls)
        except Error as error:
            raise self._lane.failure(error) from None
        plan.finish()
        return Finished(outputs)

    def _start(
        self, lane: Lane, plan: Plan, outputs: list[Tensor], limit: timedelta = _NO_TIME
    ) -> Started:
        work = Started(lane, plan, outputs, limit)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work

    def _lanes_with(self, peer: int) -> tuple[Lane, Lane]:
        """The lane to `peer` and the lane from it."""
        if peer == self._rank or not 0 <= peer < self._size:
            raise ValueError(
                f"rank {self._rank} of {self._size} cannot send to or receive from rank {peer}"
            )
        with self._pairs_lock:
            if peer not in self._pairs:
                try:
                    up, down = self._lane.communicator.pairs(peer)
                except Error as error:
                    raise self._lane.failure(error) from None
                outward, inward = (up, down) if self._rank < peer else (down, up)
                self._pairs[peer] = (
                    Lane(outward, self._in_sending(self._rank, peer)),
                    Lane(inward, self._in_sending(peer, self._rank)),
                )
            return self._pairs[peer]

    def _in_sending(self, sender: int, receiver: int) -> str:
        """What goes before a pair's error, which numbers the two 0 and 1."""
        aliases = (
            f" (which their pair numbers {int(sender > receiver)} and {int(sender < receiver)})"
        )
        is_renumbered = max(sender, receiver) > 1
        return f"in sending from rank {sender} to rank {receiver}{aliases * is_renumbered}: "

    def shutdown(self) -> None:
        """Finishes the collectives and sends that have been started, and leaves."""
        for lane in [self._lane, *(outward for outward, _ in self._pairs.values())]:
            lane.drain()
        self.abort()

    def abort(self) -> None:
        """Ends all operations with an error, and leaves."""
        lanes = [self._lane, *(lane for pair in self._pairs.values() for lane in pair)]
        for lane in lanes:
            lane.communicator.abort()
        for lane in lanes:
            lane.completer.close()
        _OPEN.discard(self)

    def set_timeout(self, timeout: timedelta) -> NoReturn:
        raise NotImplementedError("a ferrule group keeps the time-out that it was made with")

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Finished:
        works, self._coalesced = self._coalesced, None
        return Several(works or [])

    # What torch otherwise asks of a group's C++ back ends, of which this has none.

    supports_coalescing = False
    supports_splitting = False

    @property
    def _device_types(self) -> list[torch.device]:
        # Checkpointing asks whether CPUs are served. But while torch is making the group, it takes
        # any device to mean that there is a C++ back end to attach its flight recorder to.
        return [_CPU] if self in dist.distributed_c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> "Member":
        if device.type != "cpu":
            raise RuntimeError(f"the ferrule back end serves CPU tensors, not those on {device}")
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def getBackendName(self) -> str:
        return "ferrule"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
