"""Writing a policy that runs without Bellmax."""

import os
from pathlib import Path

import jax

from bellmax.errors import UserError, describe
from bellmax.exporting import programs, source, trial
from bellmax.runs.reading import Trained
from bellmax.storage import exports
from bellmax.storage.drafts import drafting

_SHOWN_CHARACTERS = 300


def export(run: str | os.PathLike[str], *, out: str | os.PathLike[str]) -> Path:
    """Writes a run's policy, with its preprocessing and labels, as a folder that needs no Bellmax.

    The `policy.py` there offers `act` and `predict` as `Policy` does, and `load` opens the folder
    too. Before the folder appears, that file is run on made-up observations, and must agree with
    the run's own policy.

    Args:
      run: a run folder, or an earlier export.
      out: a new folder.

    Returns:
      `out`.

    Raises:
      UserError: if `out` is taken, or the policy cannot be exported. No folder is left behind.
    """
    trained = Trained.open(run)
    policy = trained.policy(trained.config())
    record = {name: trained.header[name] for name in ("steps", "updates", "config")}
    record["jax"] = jax.__version__
    record["memory_shapes"] = programs.memory_shapes(policy.learner)
    record["reads_rewards"] = policy.learner.reads_rewards
    with drafting(out, exports.MANIFEST) as folder:
        try:
            contents = programs.serialize(policy.learner, trained.weights)
        except Exception as error:  # A network of the user's own may raise anything.
            raise _refusal(run, "its network cannot be written as a program", error) from error
        exports.write(folder, record, trained.weights, contents | {source.NAME: source.assemble()})
        try:
            trial.compare(folder, policy)
        except Exception as error:
            raise _refusal(run, "what was written failed its trial", error) from error
    return Path(out)


def _refusal(run: str | os.PathLike[str], problem: str, error: Exception) -> UserError:
    return UserError(
        f"{os.fspath(run)} was not exported: {problem} ({describe(error)[:_SHOWN_CHARACTERS]}). "
        "A network must be pure JAX, without callbacks. Use `bellmax.load` to run it as it is."
    )
