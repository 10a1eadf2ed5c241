"""Writing a policy that runs without Bellmax."""

import os
from pathlib import Path
from typing import Any, Literal

from bellmax.errors import UserError
from bellmax.exporting import jax_format, onnx_format
from bellmax.exporting.refusal import Refusal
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
) -> Path:
    """Writes a policy, with its preprocessing and labels, as a folder that needs no Bellmax.

    Before the folder appears, what was written is run on made-up observations, and must agree with
    the policy itself.

    Args:
      run: a run folder, an earlier export in the format `"jax"`, or a `Policy`.
      out: a new folder.
      format: `"jax"` gives a `policy.py` that offers `act` and `predict` as `Policy` does, in a
        folder that `load` opens too. `"onnx"` gives a `model.onnx` from a batch of raw observations
        to actions and values, and a `model.json` that describes it. It needs the extra `onnx`.
      risk: a risk distortion to act by in place of the trained one, as in `load`.
      checkpoint: as in `load`.

    Returns:
      `out`.

    Raises:
      UserError: if `out` is taken, the agent cannot use `risk`, or the policy cannot be exported.
        No folder is left behind.
    """
    if format not in _WRITERS:
        raise UserError(f"--format must be jax or onnx, not {format!r}.")
    trained = Trained.open(run, checkpoint)
    policy = trained.policy(trained.config({} if risk is None else {"agent.risk": risk}))
    if risk is not None:
        trained = Trained.open(policy)  # Its header names the new risk.
    try:
        _WRITERS[format](policy, trained, out)
    except Refusal as refusal:
        name = "The policy" if isinstance(run, Policy) else os.fspath(run)
        raise UserError(f"{name} was not exported: {refusal}") from refusal.__cause__
    return Path(out)
