"""A sum tree for drawing indices in proportion to their priorities."""

import math

import numpy as np
from numpy.typing import ArrayLike

_FAN_OUT = 32
# These are arrays, because NumPy would convert a Python number on every call.
_BITS, _LAST, _TINY = np.array(5), np.array(_FAN_OUT - 1), np.array(1e-300)
# A product with this matrix sums the children before each one, much faster than `cumsum` does.
_BEFORE = np.triu(np.ones((_FAN_OUT, _FAN_OUT)), 1)
_ROOT_WIDTH = 1024
_CHUNK = 1 << 13  # The most indices to update at once, which limits the temporary memory.
_LARGEST = 1e290  # No sum of priorities this large can overflow.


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
        self._levels: list[np.ndarray] = []  # From the leaves up, a row of children for each node.
        width = capacity
        while width > _ROOT_WIDTH:
            width = math.ceil(width / _FAN_OUT)
            self._levels.append(np.zeros((width, _FAN_OUT)))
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
        leaves = self._levels[0] if self._levels else self._root
        return leaves.take(np.asarray(indices))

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
        if nodes.size > _CHUNK:
            values = np.broadcast_to(values, nodes.shape)
            for start in range(0, nodes.size, _CHUNK):
                self.update(nodes[start : start + _CHUNK], values[start : start + _CHUNK])
            return
        for level in self._levels:
            level.put(nodes, values)
            nodes = nodes >> _BITS
            values = np.add.reduce(level.take(nodes, 0), 1)
        self._root.put(nodes, values)
        np.add.accumulate(self._root, out=self._root_ends)

    def find(self, masses: ArrayLike) -> np.ndarray:
        """Finds the first index at which the cumulative sum of the priorities reaches each mass.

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
          rng: the random number generator.

        Returns:
          The indices in increasing order, [count].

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
        nodes, remaining = self._root_ends.searchsorted(mass), mass[:, None]
        mass -= self._root_sums.take(nodes)
        for level in reversed(self._levels):
            # The last child that has a priority and starts below the mass. The first starts at 0.
            children = level.take(nodes, 0)
            starts = children.dot(_BEFORE)
            is_reached = np.logical_and(starts < remaining, children)
            columns = _LAST - is_reached[:, ::-1].argmax(1)
            nodes = (nodes << _BITS) + columns
            if level is not self._levels[0]:
                mass -= starts.take(np.arange(0, starts.size, _FAN_OUT) + columns)
        return nodes

    def clear(self) -> None:
        """Sets every priority to zero."""
        for array in (*self._levels, self._root, self._root_sums):
            array.fill(0)
