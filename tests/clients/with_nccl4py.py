"""NVIDIA's own Python binding, on NumPy's memory."""

import numpy as np
from nccl.bindings import nccl
from numpy.testing import assert_array_equal
from ranks import RANKS, fork_ranks

COUNT = 30_011
FLOAT = nccl.DataType.Float32
STREAM = 0


def work(rank: int) -> None:
    comm = nccl.comm_init_rank_config(RANKS, unique_id, rank, nccl.Config())
    properties = nccl.comm_query_properties(comm)
    assert (properties.rank, properties.n_ranks) == (rank, RANKS)

    table = np.arange(RANKS * RANKS * COUNT, dtype="f4").reshape(RANKS, RANKS, COUNT)
    own, result = table[rank].ctypes.data, np.empty_like(table[rank])
    out = result.ctypes.data
    nccl.all_reduce(own, out, RANKS * COUNT, FLOAT, nccl.RedOp.Sum, comm, STREAM)
    assert_array_equal(result, table.sum(axis=0))
    nccl.allto_all_config(own, out, COUNT, FLOAT, comm, STREAM, nccl.CollConfig())
    assert_array_equal(result, table[:, rank])

    scalar = np.array([rank], "f4")
    immediate = nccl.ScalarResidence.HostImmediate
    weighted = nccl.red_op_create_pre_mul_sum(scalar.ctypes.data, FLOAT, immediate, comm)
    nccl.reduce_scatter(own, out, COUNT, FLOAT, weighted, comm, STREAM)
    assert_array_equal(result[0], table[1, rank] + 2 * table[2, rank])
    nccl.red_op_destroy(weighted, comm)

    backwards = nccl.comm_split(comm, 0, -rank, nccl.Config())
    nccl.all_gather(own, out, COUNT, FLOAT, backwards, STREAM)
    assert_array_equal(result, table[::-1, 0])
    nccl.comm_destroy(backwards)

    with np.testing.assert_raises(nccl.NCCLError):
        nccl.send(own, 1, FLOAT, RANKS, comm, STREAM)
    assert "peer" in nccl.get_last_error(comm)
    nccl.comm_finalize(comm)
    nccl.comm_destroy(comm)


assert nccl.get_version() == 23207
assert "FERRULE_DEVICE" in nccl.param_get_all_keys()
unique_id = nccl.get_unique_id()
fork_ranks(work)
