"""The default format: `jax.export` programs, their weights, and a `policy.py` that runs them."""

import os

import jax

from bellmax.exporting import programs, source, trial
from bellmax.exporting.refusal import refusing
from bellmax.policies.policy import Policy
from bellmax.runs.reading import Trained
from bellmax.storage import exports
from bellmax.storage.drafts import drafting

_CURE = "A network must be pure JAX, without callbacks. Use `bellmax.load` to run it as it is."


def write(policy: Policy, trained: Trained, out: str | os.PathLike[str]) -> None:
    """Makes the folder `out` for `policy`, whose header and plain weights are `trained`."""
    record = {name: trained.header[name] for name in ("steps", "updates", "config")}
    record["jax"] = jax.__version__
    record["memory_shapes"] = programs.memory_shapes(policy.learner)
    record["reads_rewards"] = policy.learner.reads_rewards
    with drafting(out, exports.MANIFEST) as folder:
        with refusing("its network cannot be written as a program", _CURE):
            contents = programs.serialize(policy.learner, trained.weights)
        exports.write(folder, record, trained.weights, contents | {source.NAME: source.assemble()})
        with refusing("what was written failed its trial", _CURE):
            trial.compare(folder, policy)
