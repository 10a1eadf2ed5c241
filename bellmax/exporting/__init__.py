"""Exports a policy so that it runs without Bellmax."""

import os
from pathlib import Path
from typing import Any, Literal

import jax

from bellmax.errors import UserError
from bellmax.exporting import jax_format, onnx_format
from bellmax.policies.policy import Policy
from bellmax.runs.reading import Trained

_WRITERS = {"jax": jax_format.write, "onnx": onnx_format.write}


def export(
    run: str | os.PathLike[str] | Policy,
    *,
    out: str | os.PathLike[str],
    format: Literal["jax", "onnx"] = "jax",
    risk: Any = None,
    checkpoint: str = "last",
    stochastic: bool | None = None,
) -> Path:
    """Writes a policy, with its preprocessing and labels, as a folder that needs no Bellmax.

    The export is first run on random observations. The folder appears only if the results agree
    with those of the policy itself.

    Args:
      run: a run folder, an earlier export in the format `"jax"`, or a `Policy`.
      out: a new folder.
      format: `"jax"` gives a `policy.py` that offers `act` and `predict` as `Policy` does, in a
        folder that `load` opens too. `"onnx"` gives a `model.onnx` from a batch of raw observations
        to actions and values, and a `model.json` that describes it. It needs the extra `onnx`.
      risk: a risk measure that replaces the one used in training, as in `load`.
      checkpoint: as in `load`.
      stochastic: whether the policy samples its actions; by default as the run's evaluation did.

    Returns:
      `out`.

    Raises:
      UserError: if `out` is in use, the agent cannot use `risk`, or the policy cannot be exported.
        No folder is left behind.
    """
    if format not in _WRITERS:
        raise UserError(f"--format must be jax or onnx, not {format!r}.")
    trained = Trained.open(run, checkpoint)
    policy = trained.policy(trained.config({} if risk is None else {"agent.risk": risk}))
    if stochastic is not None:
        policy.stochastic = stochastic
    with jax.enable_x64(False):
        _WRITERS[format](policy, Trained.open(policy), out)  # Its header has both choices.
    return Path(out)
