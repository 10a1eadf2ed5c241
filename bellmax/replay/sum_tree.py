"""A sum tree for drawing indices in proportion to their priorities."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_FAN_OUT = 32
# As arrays, which NumPy takes without a conversion on each call.
_BITS, _ONE, _TINY = np.array(5), np.array(1), np.array(1e-300)
_ROW = np.dtype((np.void, 8 * (_FAN_OUT + 1)))  # Whole rows are quickest to write as one item.
_ROOT_WIDTH = 1024
_AT_ONCE = 1 << 13  # An update takes nearly a kilobyte of temporaries for each index.
_LARGEST = 1e290  # No sum of priorities this large can overflow.


class _Level(NamedTuple):
    children: np.ndarray
    cells: np.ndarray  # `children`, flat. Child i of the whole level is at i + i // _FAN_OUT.
    sums: np.ndarray
    sum_rows: np.ndarray


class SumTree:
    """A sum tree: draws index i with probability `priority[i] / total`.

    This is the data structure behind prioritized replay (Schaul et al., 2016,
    https://arxiv.org/abs/1511.05952). Updates and draws are batched, and take O(log capacity) for
    each index. All priorities start at 0.

    The tree is wide and shallow, because NumPy's cost is mostly per call. Each node's sums are
    recomputed from its children on every update, so rounding errors never accumulate.

    Args:
      capacity: the number of priorities.

    Attributes:
      capacity: the number of priorities. Indices run from 0 to `capacity - 1`.

    Raises:
      ValueError: if `capacity` is below 1.
    """

    def __init__(self, capacity: int) -> None:
        if capacity < 1:
            raise ValueError(f"A sum tree needs a capacity of at least 1, not {capacity}.")
        self.capacity = capacity
        # From the leaves up: each node's children after a leading zero, and their running sums.
        self._levels: list[_Level] = []
        width = capacity
        while width > _ROOT_WIDTH:
            width = -(-width // _FAN_OUT)
            children, sums = np.zeros((2, width, _FAN_OUT + 1))
            self._levels.append(_Level(children, children.ravel()[1:], sums, sums.view(_ROW)))
        self._root = np.zeros(width)
        self._root_sums = np.zeros(width + 1)
        self._root_ends = self._root_sums[1:]

    @property
    def total(self) -> float:
        """The sum of all priorities."""
        return float(self._root_sums[-1])

    def get(self, indices: ArrayLike) -> np.ndarray:
        """Reads priorities.

        Args:
          indices: integers from 0 to `capacity - 1`, [...].

        Returns:
          Their priorities, as float64, [...].
        """
        leaves = np.asarray(indices)
        if not self._levels:
            return self._root.take(leaves)
        return self._levels[0].cells.take(leaves + (leaves >> _BITS))

    def update(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """Sets priorities. If the input is invalid, the tree is left unchanged.

        Args:
          indices: integers from 0 to `capacity - 1`, [...]. If one repeats, its last priority wins.
          priorities: one for each index, or a single one for all.

        Raises:
          ValueError: if the sizes differ, or a priority is negative, NaN or above 1e290.
          IndexError: if an index is out of range.
        """
        nodes = np.asarray(indices).ravel()
        values = np.asarray(priorities, np.float64).ravel()
        if values.size not in (1, nodes.size):
            raise ValueError(f"Got {nodes.size} indices and {values.size} priorities.")
        if not nodes.size:
            return
        if not (values[values.argmin()] >= 0 and values[values.argmax()] <= _LARGEST):
            raise ValueError("Priorities must be finite and not negative.")
        if nodes[nodes.argmin()] < 0 or nodes[nodes.argmax()] >= self.capacity:
            raise IndexError(f"Indices must be from 0 to {self.capacity - 1}.")
        if nodes.size > _AT_ONCE:
            values = np.broadcast_to(values, nodes.shape)
            for start in range(0, nodes.size, _AT_ONCE):
                self.update(nodes[start : start + _AT_ONCE], values[start : start + _AT_ONCE])
            return
        for children, cells, _, sum_rows in self._levels:
            parents = nodes >> _BITS
            cells.put(nodes + parents, values)
            running = np.add.accumulate(children.take(parents, 0), 1)
            sum_rows.put(parents, running.view(_ROW))
            nodes, values = parents, running[:, -1]
        self._root.put(nodes, values)
        np.add.accumulate(self._root, out=self._root_ends)

    def find(self, masses: ArrayLike) -> np.ndarray:
        """Inverts the cumulative sum: the first index at which it reaches each mass.

        An index with priority 0 is never returned, whatever the rounding.

        Args:
          masses: numbers from 0 to `total`, [...]. Others are clipped to that range.

        Returns:
          The indices, [...].

        Raises:
          ValueError: if every priority is 0.
        """
        masses = np.array(masses, np.float64)
        return self._descend(masses.ravel()).reshape(masses.shape)

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws indices in proportion to their priorities, with replacement.

        The draws are stratified: one comes from each of `count` equal slices of the total.

        Args:
          count: the number of draws, at least 1.
          rng: the source of randomness.

        Returns:
          The indices in rising order, [count].

        Raises:
          ValueError: if every priority is 0.
        """
        masses = rng.random(count)
        masses += np.arange(float(count))
        masses *= self.total / count
        return self._descend(masses)

    def _descend(self, mass: np.ndarray) -> np.ndarray:
        total = self._root_sums[-1:]
        if not total.item() > 0:
            raise ValueError("Every priority is zero, so nothing can be drawn.")
        # A mass in (0, sum] can only land on a child that adds to the sum.
        np.minimum(np.maximum(mass, _TINY), total, out=mass)
        nodes, column = self._root_ends.searchsorted(mass), mass[:, None]
        sums, before = self._root_sums, None
        for level in reversed(self._levels):
            mass -= sums.take(nodes if before is None else nodes + before)
            sums, before = level.sums, nodes
            running = sums.take(nodes, 0)
            np.minimum(mass, running[:, -1], out=mass)
            nodes = (nodes << _BITS) + (running >= column).argmax(1) - _ONE
        return nodes

    def clear(self) -> None:
        """Sets every priority to zero."""
        for array in (self._root, self._root_sums):
            array.fill(0)
        for level in self._levels:
            level.children.fill(0)
            level.sums.fill(0)
