"""One part of each main kind. Try any with: bellmax check examples.parts:NAME"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bellmax import agents, networks
from bellmax.settings import setting


class Gaussian(agents.Head):
    """A mean and a spread for each action: --agent.head=examples.parts:Gaussian"""

    floor: float = setting(0.1, "The smallest spread.", above=0)

    @property
    def outputs(self):
        return 2

    def mean(self, outputs):
        return outputs[..., 0]

    def spread(self, outputs):
        return self.floor + nn.softplus(outputs[..., 1])

    def loss(self, prediction, target, levels):
        """The squared Wasserstein distance between two Gaussians."""
        mean = target.offset + target.discount * (target.policy * self.mean(target.outputs)).sum(1)
        spread = target.discount * (target.policy * self.spread(target.outputs)).sum(1)
        loss = (self.mean(prediction) - mean) ** 2 + (self.spread(prediction) - spread) ** 2
        return loss, loss

    def scores(self, evaluate, levels, risk):
        even = jnp.linspace(0.01, 0.99, 50)[None]
        return self.quantiles(evaluate, risk.distort(even)).mean(axis=-1)

    def quantiles(self, evaluate, levels):
        outputs, normal = evaluate(None), jax.scipy.special.ndtri(levels)[:, None]
        return self.mean(outputs)[..., None] + self.spread(outputs)[..., None] * normal


class Softmax(agents.Backup):
    """The value of a softmax policy: --agent.backup=examples.parts:Softmax"""

    temperature: float = setting(0.1, "In units of reward.", above=0)

    def policy(self, scores, mask):
        return jax.nn.softmax(scores / self.temperature, where=mask), jnp.zeros(len(scores))


class Shrink(agents.Regularizer):
    """Pulls the taken action's value to 0: --agent.regularizer=examples.parts:Shrink"""

    alpha: float = 0.01

    def penalty(self, q, action, mask):
        return q[jnp.arange(len(q)), action] ** 2


class Fourier(networks.Torso):
    """Adds learned Fourier features to the input: --agent.torso=examples.parts:Fourier"""

    waves: int = setting(16, "How many.", at_least=1)

    def encode(self, images, vector):
        x = super().encode(images, vector)
        return jnp.concatenate([x, jnp.sin(nn.Dense(self.waves)(x))], axis=-1)


class TopTwo(agents.ActionRule):
    """At times takes the second-best action: --agent.explore=examples.parts:TopTwo"""

    chance: float = setting(0.2, "How often.", at_least=0, at_most=1)

    def choose(self, scores, key):
        values, actions = jax.lax.top_k(scores, 2)
        legal = jnp.isfinite(values[:, 1])  # Illegal actions score minus infinity.
        second = legal & (jax.random.uniform(key, legal.shape) < self.chance)
        return jnp.where(second, actions[:, 1], actions[:, 0])


class CarefulIQN(agents.IQN):
    """A choice of parts, with IQN's presets for the rest: --agent=examples.parts:CarefulIQN"""

    risk: agents.Risk = agents.CVaR(level=0.5)
    head: agents.Head = agents.Implicit(kappa=0.1, score_samples=8, cosines=16)


# A preset: --preset=examples.parts:QUICK
QUICK = {"preset": "dqn/cartpole", "steps": 20_000, "agent.n_step": 4}
