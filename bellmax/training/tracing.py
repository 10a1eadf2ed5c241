"""Finds a run's shape and type errors without compiling or computing anything."""

import jax
import jax.numpy as jnp

from bellmax.agents import ReplayLearner, RolloutLearner
from bellmax.config import Config
from bellmax.datasets import Dataset
from bellmax.errors import UserError, describe_in_place
from bellmax.hardware import keys
from bellmax.replay.device import batch_shapes
from bellmax.replay.windows import Window
from bellmax.training.host.sources.rollout import RolloutSource
from bellmax.training.learning import owner_of_replay


def trace(config: Config) -> None:
    """Traces the network and the loss. Raises UserError, with the line of any code that fails."""
    spec = Dataset(config.data).spec if config.data else config.task().spec
    learner = config.agent.build(spec, run_steps=config.run_steps)
    batch = None
    if isinstance(learner, RolloutLearner):
        draw = RolloutSource(learner, config).shapes(1)
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), draw)
    elif isinstance(learner, ReplayLearner) and not owner_of_replay(learner):
        window, size = Window.of(learner.window_options()), (config.batch_size,)
        batch = batch_shapes(spec, window, size, learner.initial_extras(1))

    def first_update(batch: object) -> object:
        key = keys.key(jnp.uint32(0))
        state = learner.init(key)
        return state if batch is None else learner.update(state, batch, key, jnp.int32(1))

    try:
        jax.eval_shape(first_update, batch)
    except UserError:
        raise
    except Exception as error:  # A user's plug-in may raise anything.
        raise UserError(f"The first update would fail: {describe_in_place(error)}") from error
