"""A sum tree for drawing indices in proportion to their priorities."""

import numpy as np
from numpy.typing import ArrayLike

_BITS = 4
_FAN_OUT = 1 << _BITS
_ROOT_WIDTH = 1024
_LARGEST = 1e290  # No sum of priorities this large can overflow.


class SumTree:
    """Priorities with batched updates and proportional draws, both in O(log capacity).

    NumPy's cost is per call, so the tree is wide and shallow. Each node keeps the running sum of
    its children, recomputed from them on every update: rounding errors never accumulate, and the
    whole tree is a function of its leaves alone.
    """

    def __init__(self, capacity: int) -> None:
        if capacity < 1:
            raise ValueError(f"A sum tree needs a capacity of at least 1, not {capacity}.")
        self.capacity = capacity
        # From the leaves up: each node's children, and their running sums after a leading zero.
        self._levels: list[tuple[np.ndarray, np.ndarray]] = []
        width = capacity
        while width > _ROOT_WIDTH:
            width = -(-width // _FAN_OUT)
            self._levels.append((np.zeros((width, _FAN_OUT)), np.zeros((width, _FAN_OUT + 1))))
        self._root = np.zeros(width)
        self._root_sums = np.zeros(width + 1)
        self._leaves = (self._levels[0][0].ravel() if self._levels else self._root)[:capacity]

    @property
    def total(self) -> float:
        """The sum of all priorities."""
        return float(self._root_sums[-1])

    def get(self, indices: ArrayLike) -> np.ndarray:
        """The priorities at `indices`."""
        return self._leaves.take(np.asarray(indices))

    def update(self, indices: ArrayLike, priorities: ArrayLike) -> None:
        """Sets priorities; of repeated indices the last wins. Bad input changes nothing."""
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
        for children, sums in self._levels:
            children.put(nodes, values)
            nodes = nodes >> _BITS
            running = np.add.accumulate(children.take(nodes, axis=0), axis=1)
            sums[nodes, 1:] = running
            values = running[:, -1]
        self._root.put(nodes, values)
        np.add.accumulate(self._root, out=self._root_sums[1:])

    def find(self, masses: ArrayLike) -> np.ndarray:
        """For each mass from 0 to `total`, the first leaf at which the running sum reaches it.

        The leaf never has priority zero, whatever the rounding.
        """
        total = self._root_sums[-1]
        if not total > 0:
            raise ValueError("Every priority is zero, so nothing can be drawn.")
        # A mass in (0, sum] can only land on a child that adds to the sum.
        mass = np.minimum(np.maximum(np.asarray(masses).ravel(), 1e-300, dtype=np.float64), total)
        nodes = self._root_sums[1:].searchsorted(mass)
        mass -= self._root_sums.take(nodes)
        for _, sums in reversed(self._levels):
            running = sums.take(nodes, axis=0)
            np.minimum(mass, running[:, -1], out=mass)
            child = (running >= mass[:, None]).argmax(axis=1)
            child -= 1
            child += nodes << _BITS
            mass -= sums.take(child + nodes)
            nodes = child
        return nodes.reshape(np.shape(masses))

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Stratified draws: one from each of `count` equal slices of the total."""
        masses = rng.random(count)
        masses += np.arange(count)
        masses *= self._root_sums[-1] / count
        return self.find(masses)

    def clear(self) -> None:
        """Sets every priority to zero."""
        for array in (self._root, self._root_sums, *(a for level in self._levels for a in level)):
            array.fill(0)
