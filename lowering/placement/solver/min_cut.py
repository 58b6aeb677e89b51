"""An exact minimum cut for capacities of any size."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

SOURCE, SINK = 0, 1
# SciPy silently wraps capacities to int32, and adds those of opposite edges.
_SOLVER_BITS = 30


def source_side(
    count: int, tails: NDArray[Any], heads: NDArray[Any], capacities: NDArray[Any]
) -> NDArray[np.bool_]:
    """Which of `count` nodes are on the source's side of every minimum cut.

    That set is unique, so it does not depend on the solver. At most one edge may join two nodes.
    The flow is found a few bits at a time, from the highest down, each time in what the last left over.
    """
    from scipy.sparse import csgraph, csr_array  # slow to import, and most programs leave no choice

    starts = np.concatenate([tails, heads]).astype(np.int32)
    ends = np.concatenate([heads, tails]).astype(np.int32)
    residual = np.concatenate([capacities, np.zeros_like(capacities)])

    def network(weights: NDArray[Any]) -> Any:
        kept = weights > 0
        return csr_array((weights[kept].astype(np.int32), (starts[kept], ends[kept])), shape=(count, count))

    def reached(edges: NDArray[np.bool_]) -> NDArray[np.bool_]:
        found = np.zeros(count, bool)
        found[csgraph.breadth_first_order(network(edges), SOURCE, return_predecessors=False)] = True
        return found

    outgoing = starts == SOURCE
    bound = int(residual[outgoing].sum())  # on the flow that is still to be found
    while (side := reached(residual > 0))[SINK]:
        clipped = np.minimum(residual, bound)
        shift = max(int(clipped.max()).bit_length() - _SOLVER_BITS, 0)
        coarse = clipped >> shift
        flow = csgraph.maximum_flow(network(coarse), SOURCE, SINK).flow[starts, ends].astype(residual.dtype)
        residual -= flow << shift
        side = reached(coarse > flow)
        bound -= int(flow[outgoing].sum()) << shift
        bound = min(bound, int(residual[side[starts] & ~side[ends]].sum()))
    return side
