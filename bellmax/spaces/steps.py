"""The records that environments, replay buffers and agents pass to each other."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

AnyArray: TypeAlias = Any  # A NumPy array on the host, a JAX array under `jit`.


class Transition(NamedTuple):
    """One step in each of E environments.

    Attributes:
      obs: what the agent saw, [E, ...].
      action: the index that it chose, [E].
      reward: raw rewards, [E].
      next_obs: the true successor, [E, ...]. At an episode's end this is its last observation,
        never the first of the next one.
      terminated: the episode reached a terminal state, so there is no bootstrapping, [E].
      truncated: the episode was cut off, as by a time limit, so bootstrapping continues, [E].
      done: the environment was reset, [E]; by default `terminated | truncated`. They differ
        where a lost life counts as terminal while the game goes on.
      mask: legal actions at `obs`, [E, A], if the environment has masks.
      next_mask: legal actions at `next_obs`.
      metrics: what the user's metrics function returned for each environment.
      stream: an integer id of the episode or player that each step belongs to, [E]. It is needed
        only if one environment's steps interleave several of those.
      discount: the factor that discounts what follows each step, [E], in place of gamma. It can be
        gamma to the power of the step's duration, or negative where an opponent moves next.
    """

    obs: AnyArray
    action: AnyArray
    reward: AnyArray
    next_obs: AnyArray
    terminated: AnyArray
    truncated: AnyArray
    done: AnyArray = None
    mask: AnyArray = None
    next_mask: AnyArray = None
    metrics: Sequence[Mapping[str, float]] = ()
    stream: AnyArray = None
    discount: AnyArray = None


class StepSequence(NamedTuple):
    """T consecutive steps of one episode, for each of a batch's B windows.

    The window's own first step comes after the burn-in, so by default at index 0. Where the episode
    or the stored steps run out, `valid` is false, the reward is 0, and the other arrays repeat
    their nearest real entry, so that a network never sees padding or another episode.

    Attributes:
      obs: the observation before each step and after the last, [B, T + 1, ...].
      action: the actions taken, [B, T].
      reward: each step's own reward, scaled and clipped as for learning, [B, T].
      terminated: the step reached a terminal state, so no observation follows it, [B, T].
      valid: the step is real, [B, T].
      mask: legal actions at each of `obs`, [B, T + 1, A], or None.
      extras: what the agent stored beside each step, by name, each [B, T, ...]; or None.
      discount: each step's own discount factor, [B, T], or None if all are gamma.
    """

    obs: AnyArray
    action: AnyArray
    reward: AnyArray
    terminated: AnyArray
    valid: AnyArray
    mask: AnyArray = None
    extras: Any = None
    discount: AnyArray = None

    @property
    def next_obs(self) -> AnyArray:
        """The observation after each step, [B, T, ...]."""
        return self.obs[:, 1:]

    @property
    def next_valid(self) -> AnyArray:
        """Whether each of `next_obs` is real, [B, T]."""
        return self.valid & ~self.terminated


class Batch(NamedTuple):
    """B windows of m <= n steps, each with the target `reward + discount * value(next_obs)`.

    Attributes:
      obs: the window's first observation, [B, ...].
      action: the action taken there, [B].
      reward: the discounted sum of the window's rewards, [B].
      discount: the product of the steps' discounts (gamma^m), or 0 after a termination, [B].
      next_obs: the observation after the window, [B, ...]; arbitrary where `discount` is 0.
      mask: legal actions at `obs`, [B, A], or None.
      next_mask: legal actions at `next_obs`, or None.
      weight: importance weights, [B], or None for equal ones.
      sequence: the steps from each window's start on, one by one, if the agent asks for them.
      extras: what the agent stored beside the first step, by name, each [B, ...]; or None.
      is_demo: whether each is from the run's demonstrations, [B]; None if it has none.
    """

    obs: AnyArray
    action: AnyArray
    reward: AnyArray
    discount: AnyArray
    next_obs: AnyArray
    mask: AnyArray = None
    next_mask: AnyArray = None
    weight: AnyArray = None
    sequence: Any = None
    extras: Any = None
    is_demo: AnyArray = None

    def mean(self, values: AnyArray) -> AnyArray:
        """Averages one value per step, [B], with the importance weights."""
        return (values if self.weight is None else self.weight * values).mean()


class Rollout(NamedTuple):
    """A segment of T steps from each of E environments. Segments may span episodes.

    Attributes:
      steps: the transitions, with the leading axes [T, E].
      memory: the actor's RNN state before it saw the first observation, [E, ...], or None.
      carry: the state that the update of these environments' previous rollout returned, or None.
      log_prob: each action's log-probability when it was chosen, [T, E]. None means that the
        weights have not changed since.
      extras: what the agent stored beside each step, by name, each [T, E, ...]; or None.
    """

    steps: Transition
    memory: Any = None
    carry: Any = None
    log_prob: AnyArray = None
    extras: Any = None


def step_discounts(steps: Transition | StepSequence, gamma: float, xp: Any) -> AnyArray:
    """Returns each step's discount factor, which is 0 at a termination. `xp` is NumPy or JAX's."""
    return xp.where(steps.terminated, 0, gamma if steps.discount is None else steps.discount)
