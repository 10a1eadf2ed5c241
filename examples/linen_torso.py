"""A plain Linen module as the torso: --agent.torso=examples.linen_torso:Net"""

import flax.linen as nn


class Net(nn.Module):
    """Its fields are flags, as in --agent.torso.dropout=0.1."""

    width: int = 64
    dropout: float = 0.02

    @nn.compact
    def __call__(self, obs, train: bool):
        """Observations [B, ...], as the environment gives them, to features [B, F]."""
        x = obs.reshape(len(obs), -1)
        x = nn.BatchNorm(use_running_average=not train)(x)
        x = nn.relu(nn.Dense(self.width)(x))
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.relu(nn.Dense(self.width)(x))
