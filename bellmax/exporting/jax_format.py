"""The default format: `jax.export` programs, their weights, and a `policy.py` that runs them."""

import functools
import os
import runpy

import jax

from bellmax.exporting import programs, source, trial
from bellmax.exporting.refusal import refusing
from bellmax.policies.policy import Policy
from bellmax.runs.reading import Trained
from bellmax.storage import exports
from bellmax.storage.drafts import drafting

_ADVICE = "A network must be pure JAX, without callbacks. Use `bellmax.load` to run it as it is."
_LEVELS = (0.13, 0.52, 0.91)
_TOLERANCE = 0.03  # Two programs round bfloat16 differently.


def write(policy: Policy, trained: Trained, out: str | os.PathLike[str]) -> None:
    """Writes `policy` to the new folder `out`. `trained` holds its header and plain weights."""
    record = {name: trained.header[name] for name in ("steps", "updates", "config")}
    record["jax"] = jax.__version__
    record["memory_shapes"] = programs.memory_shapes(policy.learner)
    record["reads_rewards"] = policy.learner.reads_rewards
    with drafting(out, exports.MANIFEST) as folder:
        with refusing("jax.export cannot serialize its network", _ADVICE):
            contents = programs.serialize(policy.learner, trained.weights, policy.stochastic)
        exports.write(folder, record, trained.weights, contents | {source.NAME: source.assemble()})
        with refusing("the export failed its check", _ADVICE):
            # An import would leave a `__pycache__`, and a module named `policy`, behind.
            exported = runpy.run_path(str(folder / source.NAME))["Policy"]()
            run = functools.partial(trial.predict_step, exported, _LEVELS)
            trial.compare(policy, run, _LEVELS, _TOLERANCE)
