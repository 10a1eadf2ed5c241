"""A scalar head that separates the reward from the future: `--agent.head=split`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bellmax import losses
from bellmax.agents.hooks import ExtraLoss, TrainingPass
from bellmax.agents.parts.heads import Scalar, Target
from bellmax.agents.value_hooks import NetworkFn, UpdateInputs, ValueHooks
from bellmax.errors import UserError
from bellmax.networks.network import Forward, Weights
from bellmax.settings import setting
from bellmax.spaces.steps import Batch

_HELD_OUT = "is_held_out"  # Among a step's extras.
_RATE = 0.003  # The step size of the running moments.
_LEAST_WEIGHT = 0.02


class Split(ValueHooks, Scalar, name="split"):
    """Predicts the reward and the future value separately, and shrinks the future's advantages.

    With many actions, a network fits the noise in the future value, such as when an episode ends,
    and that can drown a small effect on the reward. So with V the mean of F over the actions,

        Q(s, a) = R(s, a) + V(s) + b + w * (F(s, a) - V(s))

    The intercept b and the slope w come from a linear regression on steps that the network is not
    trained on. w is near 1 if the advantages of F are real, and near 0 if they are noise.
    """

    owner = "split"

    held_out: float = setting(
        0.1, "The fraction of steps that only fit the shrinkage.", above=0, below=1
    )

    @property
    def outputs(self) -> int:
        return 2

    def wrap_network(self, learner: Any, apply: NetworkFn) -> NetworkFn:
        """Appends a third output: the change to F, which gets no gradient."""

        def with_change(weights: Weights, *args: Any, **options: Any) -> Forward:
            forward = apply(weights, *args, **options)
            reward, live = jnp.split(forward.outputs, 2, axis=-1)
            future = jax.lax.stop_gradient(live)
            intercept, slope = self._line(weights)
            change = intercept + (slope - 1) * (future - future.mean(axis=1, keepdims=True))
            # The gradient of F shrinks to the size of R's, so that it spoils no shared features.
            errors = self.own_state(weights)["moments"][-2:] + 1e-12
            future += jnp.sqrt(errors[0] / errors[1]).clip(_LEAST_WEIGHT, 1) * (live - future)
            return forward._replace(outputs=jnp.concatenate([reward, future, change], axis=-1))

        return with_change

    def mean(self, outputs: Array) -> Array:
        return outputs.sum(axis=-1)

    def shifted(self, outputs: Array, amount: Array) -> Array:
        return outputs + amount * (jnp.arange(outputs.shape[-1]) == 1)

    def loss(self, prediction: Array, target: Target, levels: Array | None) -> tuple[Array, Array]:
        parts = jnp.stack([target.offset, _future(target)], axis=1)
        loss = losses.td_loss(prediction[:, :2], parts, kappa=self.kappa).sum(axis=1)
        return loss, parts.sum(axis=1) - prediction.sum(axis=1)

    def init_variables(self, learner: Any, weights: Weights, key: Array) -> tuple[Any, Any]:
        if learner.agent.loss or learner.agent.rescale_values:
            raise UserError(
                "--agent.loss and --agent.rescale_values need one value for each action, and the "
                "split head has two. Use --agent.head=scalar."
            )
        return None, {"moments": jnp.zeros(7)}

    def initial_extras(self, num_envs: int) -> dict[str, Array]:
        return {_HELD_OUT: jnp.zeros(num_envs, jnp.float32)}

    def step_extras(self, previous: dict[str, Array], memory: Any, key: Array) -> dict[str, Array]:
        drawn = jax.random.bernoulli(self.own_key(key), self.held_out, previous[_HELD_OUT].shape)
        return {_HELD_OUT: drawn.astype(jnp.float32)}

    def prepare_batch(self, learner: Any, inputs: UpdateInputs, key: Array) -> Batch:
        batch, kept = inputs.batch, 1 - inputs.batch.extras[_HELD_OUT]
        return batch._replace(weight=kept if batch.weight is None else kept * batch.weight)

    def extra_loss(self, learner: Any, current: TrainingPass, key: Array) -> ExtraLoss:
        """Adds no loss, but tracks the moments for the regression, and both parts' errors."""
        assert current.target
        outputs = learner.evaluate(current.weights, current.inputs)(None)
        reward, future, _ = learner.layout.select(outputs, current.batch.action).T
        value = outputs[..., 1].mean(axis=1)
        x, y = future - value, _future(current.target) - value
        errors = (current.target.offset - reward) ** 2, (y - x) ** 2
        terms = jnp.stack([jnp.ones_like(x), x, y, x * x, x * y, *errors])
        terms *= current.batch.extras[_HELD_OUT]
        moments = self.own_state(current.weights)["moments"]
        moments += _RATE * (terms.mean(axis=1) - moments)
        slope = self._line(current.weights)[1]
        return ExtraLoss(metrics={"split/slope": slope}, state={"moments": moments})

    def _line(self, weights: Weights) -> tuple[Array, Array]:
        """Returns the regression's intercept and its slope, which lies between 0 and 1."""
        moments = self.own_state(weights)["moments"]
        _, x, y, xx, xy = moments[:5] / jnp.maximum(moments[0], 1e-12)
        slope = jnp.clip((xy - x * y) / jnp.maximum(xx - x * x, 1e-12), 0, 1)
        return y - slope * x, slope


def _future(target: Target) -> Array:
    """Computes the discounted value of the next state, [B]."""
    return target.discount * (target.policy * target.outputs.sum(axis=-1)).sum(axis=1)
