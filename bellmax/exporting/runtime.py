"""The class that an exported `policy.py` offers."""

import hashlib
import io
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from bellmax.spec import Spec


class Policy:
    """The policy in `folder`, by default the one that holds this file.

    A recurrent policy remembers the observations given to `act`, until `reset`.

    Attributes:
      actions: what `act` returns for each position in `mask`, `scores` and `q_values`.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, seed: int = 0) -> None:
        path = Path(folder or Path(__file__).parent)
        record = json.loads((path / "policy.json").read_bytes())

        def read(name: str) -> bytes:
            data = (path / name).read_bytes()
            if hashlib.sha256(data).hexdigest() != record["sha256"][name]:
                raise ValueError(f"{path / name} is damaged. Copy or export it again.")
            return data

        with np.load(io.BytesIO(read("weights.npz")), allow_pickle=False) as arrays:
            self._weights = jax.device_put(dict(arrays))
        self._program = jax.jit(jax.export.deserialize(bytearray(read("program.jax"))).call)
        self._spec = Spec.from_json(record["config"]["spec"])
        self._blank = [np.zeros((1, *shape), np.float32) for shape in record["memory_shapes"]]
        self._rng = np.random.default_rng(seed)
        self.actions = [self._spec.action(index) for index in range(self._spec.num_actions)]
        self.reset()

    def reset(self) -> None:
        """Forgets all earlier observations. Call it when an episode starts."""
        self._memory = self._blank

    def act(self, obs: Any, mask: Any = None) -> Any:
        """The best action among the legal ones in `mask`. Ties break at random."""
        legal = True if mask is None else self._spec.mask_checked(mask)
        outputs, self._memory = self._run(obs)
        scores = np.where(legal, outputs["scores"][0], -np.inf)
        return self.actions[self._rng.choice(np.flatnonzero(scores == scores.max()))]

    def scores(self, obs: Any) -> np.ndarray:
        """What `act` maximises. The memory stays as it is."""
        return np.array(self._run(obs)[0]["scores"])[0]

    def q_values(self, obs: Any) -> np.ndarray:
        """Each action's expected return."""
        outputs, _ = self._run(obs)
        if "q_values" not in outputs:
            raise ValueError("This policy has no action values. Use `scores`.")
        return np.array(outputs["q_values"])[0]

    def _run(self, obs: Any) -> tuple[dict[str, Any], list[Any]]:
        return self._program(self._weights, self._spec.pack_checked(obs)[None], self._memory)
