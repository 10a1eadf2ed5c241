"""Hooks, through which a part owns variables and takes part in an agent's update.

Any part that inherits from `Hooks` is found among the agent's settings and called by its learner.
Auxiliary losses, novelty bonuses, imitation and static CVaR all work this way, so they combine with
each other and with a learner of your own.
"""

import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax
from jax import Array

from bellmax.networks.network import Weights
from bellmax.settings import Part
from bellmax.spaces.steps import Batch

if TYPE_CHECKING:
    from bellmax.agents.composed import ComposedLearner
    from bellmax.agents.parts.heads import Target


class TrainingPass(NamedTuple):
    """The network's forward pass on a batch during an update, as an extra loss sees it.

    Attributes:
      weights: the online weights, whose parameters get the gradient.
      target_weights: the target network's weights, or the online ones if there is none.
      batch: B steps, with packed observations.
      features: the torso's features at `batch.obs`, [B, F].
      inputs: for a value agent, `batch.obs` in the form that `learner.evaluate` takes. For an
        actor-critic, the input of the policy's last layers, [B, H].
      target: for a value agent, the Bellman target.
    """

    weights: Weights
    target_weights: Weights
    batch: Batch
    features: Array
    inputs: Any = None
    target: "Target | None" = None


class ExtraLoss(NamedTuple):
    """What a part adds to an update.

    Attributes:
      loss: a scalar that is added to the agent's loss.
      metrics: scalars to log, by name.
      state: the part's new state, or None to keep the old one.
    """

    loss: Array | float = 0.0
    metrics: Mapping[str, Array] = {}
    state: Any = None


class Hooks:
    """Methods that a built-in agent's learner calls on a part. Each does nothing by default.

    A part can own trainable parameters, and a state of other arrays. Both are stored in the agent's
    `Weights`, so they are checkpointed and work in every loop. All hooks run under `jit`.

    Attributes:
      gives_bonus: whether `reward_bonus` is called.
      needs_whole_batch: whether `extra_loss` may look across the batch, which rules out gradient
        accumulation over microbatches.
    """

    gives_bonus: ClassVar[bool] = False
    needs_whole_batch: ClassVar[bool] = True

    @property
    def owner(self) -> str:
        """The name under which the part's variables are stored; by default that of its class."""
        return type(self).__name__

    def own_key(self, key: Array) -> Array:
        """Derives the key that the part's hooks get from the learner's key."""
        return jax.random.fold_in(key, zlib.crc32(self.owner.encode()))

    def own_params(self, weights: Weights) -> Any:
        """Returns the part's trainable parameters."""
        return weights.params[self.owner]

    def own_state(self, weights: Weights) -> Any:
        """Returns the part's state, or None if it has none."""
        return weights.collection(self.owner)

    def with_own_state(self, weights: Weights, state: Any) -> Weights:
        """Returns `weights` with the part's state replaced."""
        return weights.with_collection(self.owner, state)

    def window_options(self) -> dict[str, Any]:
        """Returns what the part needs of each batch, such as `{"sequence_steps": 5}`."""
        return {}

    def init_variables(
        self, learner: "ComposedLearner", weights: Weights, key: Array
    ) -> tuple[Any, Any]:
        """Returns the part's initial parameters and state: nested dicts of arrays, or None.

        Args:
          learner: the agent's learner.
          weights: the network's initial weights.
          key: a random key.
        """
        return None, None

    def reward_bonus(self, learner: "ComposedLearner", weights: Weights, obs: Array) -> Array:
        """Returns the intrinsic reward, [B], for reaching the packed observations `obs`.

        It is added to the rewards after `normalize_returns` has scaled them.
        """
        raise NotImplementedError

    def extra_loss(self, learner: Any, current: TrainingPass, key: Array) -> ExtraLoss:
        """Returns a loss to add to the agent's. It has no effect on replay priorities."""
        return ExtraLoss()

    def after_update(self, learner: Any, state: Any, batch: Batch, key: Array, steps: Array) -> Any:
        """Returns the agent's state, with any changes that follow an update.

        Args:
          learner: the agent's learner.
          state: the state after the optimizer's step. It has `weights` and `optimizer`.
          batch: the steps that the update learned from.
          key: a random key.
          steps: the run's step count.
        """
        return state


class Extension(Hooks, Part):
    """An addition to any built-in agent, chosen by `--agent.extension`. It overrides `Hooks`."""
