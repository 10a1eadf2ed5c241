"""Keeps a run's last evaluation, its best one, and the best weights."""

from collections.abc import Mapping
from typing import Any

from bellmax.agents import Weights, states
from bellmax.storage.checkpoints import Checkpoint


class Evaluations:
    """A run's evaluations so far. They are saved in each checkpoint.

    Attributes:
      last: the latest result, with its `steps`; or None.
      best: the `steps`, `updates` and `mean_return` of the best one. A tie goes to the latest.
      stale: the number of evaluations since the best return rose, once learning has begun.
    """

    def __init__(self) -> None:
        self.last: dict[str, Any] | None = None
        self.best: dict[str, Any] | None = None
        self.stale = 0
        self._best_weights: Any = None

    def add(self, result: Mapping[str, Any], counts: Mapping[str, int], weights: Weights) -> None:
        """Records the evaluation of `weights`, which were taken at the loop's `counts`."""
        score = result["mean_return"]
        record = self.best["mean_return"] if self.best else -float("inf")
        self.last = {"steps": counts["steps"], **result}
        self.stale = self.stale + 1 if score <= record and counts["updates"] else 0
        if score >= record:
            self.best = {name: counts[name] for name in ("steps", "updates")}
            self.best["mean_return"] = score
            self._best_weights = states.to_plain(weights)

    def header(self) -> dict[str, Any]:
        """Returns the entries for a checkpoint's header and the summary."""
        return {"evaluation": self.last, "best": self.best, "stale_evaluations": self.stale}

    def parts(self) -> dict[str, Any]:
        """Returns the checkpoint part that holds the best weights, if there are any."""
        return {"best": self._best_weights} if self.best else {}

    def restore(self, checkpoint: Checkpoint) -> None:
        """Undoes `header` and `parts`."""
        header = checkpoint.header
        self.last, self.best = header["evaluation"], header["best"]
        self.stale = header["stale_evaluations"]
        self._best_weights = checkpoint.load("best") if self.best else None
