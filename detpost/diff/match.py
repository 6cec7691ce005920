"""Optimal one-to-one matching."""

import numpy as np

from detpost.core.detections import Floats, Ints


def best_pairs(i: Ints, j: Ints, weights: Floats) -> Ints:
    """Return which of the edges (i, j) form the matching of the greatest total weight. Weights are positive."""
    if not len(i):
        return np.empty(0, np.intp)
    alone = (np.bincount(i)[i] == 1) & (np.bincount(j)[j] == 1)
    contested = np.flatnonzero(~alone)
    if not len(contested):
        return np.arange(len(i))
    from scipy.optimize import linear_sum_assignment
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    rows, columns = (np.unique(ends[contested], return_inverse=True)[1] for ends in (i, j))
    size = int(rows.max() + columns.max() + 2)
    graph = coo_array((np.ones(len(rows), bool), (rows, columns + rows.max() + 1)), (size, size))
    groups = connected_components(graph, directed=False)[1][rows]
    order = groups.argsort(kind="stable")
    edges, groups = contested[order], groups[order]
    places = [_numbered_within(groups, ends[order]) for ends in (rows, columns)]
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    shapes = zip(*((np.maximum.reduceat(ends, starts) + 1).tolist() for ends in places), strict=True)
    chosen = [np.flatnonzero(alone)]
    for start, stop, shape in zip(starts.tolist(), [*starts[1:].tolist(), len(edges)], shapes, strict=True):
        cells = places[0][start:stop], places[1][start:stop]
        gains, which = np.zeros(shape), np.full(shape, -1)
        gains[cells], which[cells] = weights[edges[start:stop]], edges[start:stop]
        chosen.append(which[linear_sum_assignment(gains, maximize=True)])
    picked = np.concatenate(chosen)
    return picked[picked >= 0]


def _numbered_within(groups: Ints, nodes: Ints) -> Ints:
    """Number each group's nodes from 0, in their own order."""
    span = int(nodes.max()) + 1
    keys, numbers = np.unique(groups.astype(np.int64) * span + nodes, return_inverse=True)
    local: Ints = numbers - np.searchsorted(keys, groups.astype(np.int64) * span)
    return local
