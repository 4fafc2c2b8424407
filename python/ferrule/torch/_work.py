"""Operations in flight, and the futures of their results."""

import contextlib
import queue
import threading
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future, collect_all

from ferrule.lib._native import Communicator, Error, Task
from ferrule.torch._plan import Plan


class Lane:
    """A communicator, whose operations end in order, and the thread that completes their works."""

    def __init__(self, communicator: Communicator, context: str = "") -> None:
        self.communicator = communicator
        self.completer = Completer()
        self._context = context
        self._last: Task | None = None

    def start(self, plan: Plan) -> Task:
        try:
            task = self._last = self.communicator.start(plan.calls, plan)
        except Error as error:
            raise self.failure(error) from None
        return task

    def drain(self) -> None:
        """Waits for all that has been started. Its failures are for its works to report."""
        if self._last is not None:
            with contextlib.suppress(Error):
                self._last.wait()

    def give_up(self, reason: str) -> None:
        """Fails all operations, present and to come."""
        self._context += f"{reason}, so "
        self.communicator.abort()

    def failure(self, error: Error) -> Exception:
        """The communicator's `error`, as torch's users expect it."""
        failure: Exception = dist.DistBackendError(f"{self._context}{error}")
        return failure


class Completer:
    """A thread, started on demand, that runs what it is given in order."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._next: Completer | None = None

    def add(self, job: Callable[[], None]) -> None:
        if threading.current_thread() is self._thread:
            # A future's callback has asked for another future, and may well wait for it.
            self._next = self._next or Completer()
            return self._next.add(job)
        with self._lock:
            if self._thread is None:
                self._jobs = queue.SimpleQueue()
                self._thread = threading.Thread(target=_serve, args=[self._jobs], daemon=True)
                self._thread.start()
            self._jobs.put(job)

    def close(self) -> None:
        """Ends the thread after its jobs. A process that exits while it is in torch would abort."""
        with self._lock:
            thread, self._thread = self._thread, None
            self._jobs.put(None)
        if thread is not None and thread is not threading.current_thread():
            thread.join()
        if self._next is not None:
            self._next.close()


def _serve(jobs: "queue.SimpleQueue[Callable[[], None] | None]") -> None:
    while job := jobs.get():
        job()
        # Or its tensors would live until the next one comes.
        del job


class Finished(dist.Work):
    """An operation that has ended well."""

    def __init__(self, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def exception(self) -> Exception | None:
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> "Future[list[Tensor]]":
        future: Future[list[Tensor]] = Future()
        future.set_result(self._outputs)
        return future


class Started(Finished):
    """An operation that runs in the background, without the GIL.

    If it outlasts a positive `limit`, it fails, and its lane with it.
    """

    def __init__(self, lane: Lane, plan: Plan, outputs: list[Tensor], limit: timedelta) -> None:
        super().__init__(outputs)
        self._lane = lane
        self._task = lane.start(plan)
        self._lock = threading.Lock()
        # Both are given up when the operation is settled.
        self._plan: Plan | None = plan
        self._trigger: Future[None] | None = None
        self._future: Future[list[Tensor]] | None = None
        self._error: Exception | None = None
        if (seconds := limit.total_seconds()) > 0:
            # Not the completer, which may be waiting for an earlier operation.
            threading.Thread(target=self._enforce, args=[seconds], daemon=True).start()
        if plan.copies:
            # The outputs must be written even if nobody waits.
            lane.completer.add(self._settle)

    def wait(self, timeout: timedelta | None = None) -> bool:
        # torch means "no limit" by a time of zero or less.
        seconds = timeout.total_seconds() if timeout else 0.0
        if seconds > 0 and not self._ends_within(seconds):
            raise dist.DistBackendError(
                f"wait() timed out after {seconds:g} s; the operation is still running"
            )
        self._settle()
        if self._error is not None:
            raise self._error
        return True

    def _ends_within(self, seconds: float) -> bool:
        """Waits at most that long for the operation to end, well or not."""
        try:
            return self._task.wait(seconds)
        except Error:
            return True

    def _enforce(self, seconds: float) -> None:
        if not self._ends_within(seconds):
            self._lane.give_up(f"an operation timed out after {seconds:g} s")

    def is_completed(self) -> bool:
        if is_done := self._task.is_done():
            self._settle()
        return is_done

    def exception(self) -> Exception | None:
        return self._error if self.is_completed() else None

    def get_future(self) -> "Future[list[Tensor]]":
        with self._lock:
            if self._future is not None:
                return self._future
            # DDP crashes on a future that was given `set_exception`, but not on one whose callback
            # has raised.
            self._trigger = Future()
            self._future = self._trigger.then(lambda _: self.result())
        if not self.is_completed():
            self._lane.completer.add(self._settle)
        return self._future

    def _settle(self) -> None:
        """Waits for the calls, completes the operation if no other thread has, and never raises."""
        failure = None
        try:
            self._task.wait()
        except Error as error:
            failure = self._lane.failure(error)
        with self._lock:
            plan, self._plan = self._plan, None
            trigger, self._trigger = self._trigger, None
            if plan is not None:
                self._error = failure or _attempt(plan.finish)
        if trigger is not None:
            trigger.set_result(None)


def _attempt(action: Callable[[], None]) -> Exception | None:
    try:
        action()
    except RuntimeError as error:
        return error
    return None


class Several(Finished):
    """Operations that count as one."""

    def __init__(self, works: list[Finished]) -> None:
        super().__init__([output for work in works for output in work._outputs])
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> Exception | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def get_future(self) -> "Future[list[Tensor]]":
        futures = [work.get_future() for work in self._works]
        return collect_all(futures).then(lambda _: self.result())
