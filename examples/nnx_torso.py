"""A plain NNX module as the torso: --agent.torso=examples.nnx_torso:Net"""

from flax import nnx


class Net(nnx.Module):
    """Bellmax gives it `rngs`, and for sizes a batch of one `obs`. Other arguments are flags."""

    def __init__(self, obs, width: int = 64, *, rngs: nnx.Rngs):
        self.first = nnx.Linear(obs.size, width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.second = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, obs):
        """Observations [B, ...], as the environment gives them, to features [B, F]."""
        x = self.first(obs.reshape(len(obs), -1))
        x = nnx.relu(self.norm(x))
        return nnx.relu(self.second(x))
