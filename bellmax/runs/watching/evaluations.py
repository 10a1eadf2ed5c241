"""What a run keeps of its evaluations: the last, the best, and the weights that played that one."""

from collections.abc import Mapping
from typing import Any

from bellmax.agents import Weights, states
from bellmax.storage.checkpoints import Checkpoint


class Evaluations:
    """It is saved inside each checkpoint, so a resumed run agrees with it.

    Attributes:
      last: the latest result, with its `steps`; or None.
      best: the `steps`, `updates` and `mean_return` of the best, or of the latest among equals.
      stale: how many have followed since the best return last rose, once learning has begun.
    """

    def __init__(self) -> None:
        self.last: dict[str, Any] | None = None
        self.best: dict[str, Any] | None = None
        self.stale = 0
        self._best_weights: Any = None

    def add(self, result: Mapping[str, Any], counts: Mapping[str, int], weights: Weights) -> None:
        """Takes the result of `weights`, which have had the training that `counts` gives."""
        score = result["mean_return"]
        record = self.best["mean_return"] if self.best else -float("inf")
        self.last = {"steps": counts["steps"], **result}
        self.stale = self.stale + 1 if score <= record and counts["updates"] else 0
        if score >= record:
            self.best = {name: counts[name] for name in ("steps", "updates")}
            self.best["mean_return"] = score
            self._best_weights = states.to_plain(weights)

    def header(self) -> dict[str, Any]:
        """Its entries in a checkpoint's header and in the summary."""
        return {"evaluation": self.last, "best": self.best, "stale_evaluations": self.stale}

    def parts(self) -> dict[str, Any]:
        """Its parts of a checkpoint."""
        return {"best": self._best_weights} if self.best else {}

    def restore(self, checkpoint: Checkpoint) -> None:
        header = checkpoint.header
        self.last, self.best = header["evaluation"], header.get("best")
        self.stale = header.get("stale_evaluations", 0)
        self._best_weights = checkpoint.load("best") if self.best else None
