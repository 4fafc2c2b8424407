"""CuPy's NCCL binding, on NumPy's memory."""

import numpy as np
from cupy.cuda import nccl
from numpy.testing import assert_array_equal
from ranks import RANKS, fork_ranks

COUNT = 100_003
STREAM = 0


def work(rank: int) -> None:
    comm = nccl.NcclCommunicator(RANKS, unique_id, rank)
    assert (comm.rank_id(), comm.size()) == (rank, RANKS)

    for dtype, code in [
        (np.float32, nccl.NCCL_FLOAT32),
        (np.float16, nccl.NCCL_FLOAT16),
        (np.int64, nccl.NCCL_INT64),
    ]:
        base = (np.arange(COUNT) % 251).astype(dtype)
        own, result = base * (rank + 1), np.empty_like(base)
        comm.allReduce(own.ctypes.data, result.ctypes.data, COUNT, code, nccl.NCCL_SUM, STREAM)
        assert_array_equal(result, base * 6)
        comm.allReduce(own.ctypes.data, own.ctypes.data, COUNT, code, nccl.NCCL_MAX, STREAM)
        assert_array_equal(own, base * 3)

    mine, gathered, left = np.array([rank], "i4"), np.empty(RANKS, "i4"), np.empty(1, "i4")
    comm.allGather(mine.ctypes.data, gathered.ctypes.data, 1, nccl.NCCL_INT32, STREAM)
    assert_array_equal(gathered, range(RANKS))
    nccl.groupStart()
    comm.send(mine.ctypes.data, 1, nccl.NCCL_INT32, (rank + 1) % RANKS, STREAM)
    comm.recv(left.ctypes.data, 1, nccl.NCCL_INT32, (rank - 1) % RANKS, STREAM)
    nccl.groupEnd()
    assert left[0] == (rank - 1) % RANKS

    with np.testing.assert_raises_regex(nccl.NcclError, "INVALID_ARGUMENT"):
        comm.bcast(mine.ctypes.data, 1, nccl.NCCL_INT32, RANKS, STREAM)
    comm.check_async_error()
    comm.destroy()


assert nccl.get_version() == 23207
unique_id = nccl.get_unique_id()
fork_ranks(work)
