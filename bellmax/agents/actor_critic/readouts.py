"""The layers that turn the actor's and the critic's features into logits and a value."""

import flax.linen as nn
from jax import Array


class Readout(nn.Module):
    """A dense layer with ELU, then a linear layer whose initial weights are scaled by `gain`."""

    size: int
    outputs: int
    gain: float = 1.0

    @nn.compact
    def __call__(self, features: Array) -> Array:
        init = nn.initializers.variance_scaling(self.gain**2, "fan_in", "uniform")
        return nn.Dense(self.outputs, kernel_init=init)(nn.elu(nn.Dense(self.size)(features)))


class PerActionReadout(Readout):
    """A readout for a torso that gives a row for each action, [..., A, F].

    Attributes:
      is_value: gives one output for the state, from the mean row. Otherwise each row gives a logit.
      is_identity: the rows already are the outputs, so there are no layers.
    """

    is_value: bool = False
    is_identity: bool = False

    def __call__(self, features: Array) -> Array:
        x = features.mean(axis=-2, keepdims=True) if self.is_value else features
        return (x if self.is_identity else super().__call__(x))[..., 0]


def make_readouts(gives: str, size: int, num_outputs: int) -> tuple[Readout, Readout]:
    """Makes the policy's and the value's readouts, for a torso that `gives` such an output."""
    if gives == "features":
        return Readout(size, num_outputs, gain=0.01), Readout(size, 1)
    is_identity = gives == "action_outputs"
    policy = PerActionReadout(size, 1, gain=0.01, is_identity=is_identity)
    return policy, PerActionReadout(size, 1, is_value=True, is_identity=is_identity)
