"""The checks of an agent, or of one part inside an agent."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bellmax import agents, losses, presets
from bellmax.agents import states
from bellmax.agents.rollout import RolloutLearner
from bellmax.checking import chain
from bellmax.config import Config, names_with_role
from bellmax.datasets import Dataset
from bellmax.errors import PluginError, UserError
from bellmax.hardware import device, keys
from bellmax.hardware.packing import is_key
from bellmax.networks import Torso, flat_features
from bellmax.networks.torsos import ModuleTorso
from bellmax.policies.policy import Policy
from bellmax.replay.device import DeviceSteps, Ring
from bellmax.replay.windows import Window
from bellmax.settings import flatten, override
from bellmax.spaces.steps import Rollout
from bellmax.training import HostLoop

_SIZE, _TIME = 6, 5  # These differ from each other and from 2 actions, to expose a wrong axis.
_TOLERANCE = 0.05
_NOISY_TOLERANCE = 0.2  # Dropout, batch statistics and a second loss all blur the values.
_VECTOR = 4  # The size of the observations that a Flax module gets by default, as in CartPole.
_TORSO = jax.tree_util.DictKey("torso")
_TASK = ("data", *names_with_role("task"))
# These make the check quick. Each applies unless the plug-in or the user has set it.
_SMALL = {
    "agent.torso.sizes": (32,),
    "agent.torso.layer_norm": False,
    "agent.normalize": False,
    "agent.dueling": False,
    "agent.optimizer.learning_rate": 5e-3,
    "agent.target.period_steps": 50,
    "agent.explore.floor": 0.5,
    "agent.memory.size": 16,
    "agent.memory.sequence_steps": 4,
    "agent.segment_steps": 8,
    "agent.head.num_atoms": 51,
    "agent.head.low": -2,
    "agent.head.high": 2,
    "batch_size": 32,
    "warmup_steps": 200,
    "updates_per_cycle": 20,
    "steps_per_update": 4,
    "num_envs": 8,
}
# The task's exact values hold only with these.
_FIXED = {"agent.gamma": chain.GAMMA, "agent.n_step": 1, "agent.optimizer.decay_steps": "100%"}


def trials(
    given: Mapping[str, Any], family: type | None
) -> Iterator[tuple[str, Callable[[], str]]]:
    """Yields each check with its name. `family` is the plug-in's kind of part, if it is a part."""
    device.current()
    config = _configure(given, family)
    probe = _Probe(config, knows_observations="env" in given or "data" in given)
    agent, chosen = config.agent, flatten(config.agent)
    if family is agents.Bonus:
        yield "bonus", probe.bonus
    yield "shapes", probe.shapes
    yield "jit", probe.jit
    yield "finite gradients", probe.gradients
    yield "vmap", probe.vmap
    if ":" in agent.torso.choice_name:
        yield "acting", probe.acting
    if chosen.get("auxiliary"):
        yield "auxiliary gradient", probe.auxiliary
    if not agent.needs_data and chain.Chain(**config.env_args).tells_states_apart:
        yield "known answer", functools.partial(_learn, config)
    if isinstance(agent, agents.ValueAgent) and agent.loss:
        is_implicit = isinstance(agent.head, agents.Implicit)
        if is_implicit or isinstance(agent.head, agents.Quantile):
            yield "spread", functools.partial(_fit_quantiles, agent.loss, is_implicit)


def _configure(given: Mapping[str, Any], family: type | None) -> Config:
    """Configures a short run on the chain, with observations that suit the plug-in."""
    fields = _observation_fields(given)
    given = {name: value for name, value in given.items() if name.split(".")[0] not in _TASK}
    config = presets.configure({"env": chain.Chain, "steps": 6_000, "eval_episodes": 0, **given})
    torso = config.agent.torso
    convolves = family is Torso and type(torso).convolve is not Torso.convolve
    if fields:
        config = override(config, {"env_args": {"fields": fields}})
    elif convolves or torso.needs_images or flatten(config).get("agent.augment"):
        config = override(config, {"env_args": {"pictures": True}})
    elif isinstance(torso, ModuleTorso):
        config = override(config, {"env_args": {"fields": [{"shape": [_VECTOR]}]}})
    flat = flatten(config)
    own = tuple(f"{name}." for name in given if name != "agent")
    small = {k: v for k, v in (_SMALL | _FIXED).items() if not f"{k}.".startswith(own)}
    if isinstance(torso, ModuleTorso) and config.task().spec.has_images:
        small["updates_per_cycle"] = 1  # Flax's convolutions are slow inside a loop on a CPU.
    return override(config, {name: value for name, value in small.items() if name in flat})


def _observation_fields(given: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the observation fields of the user's `data` or `env`, if one is given."""
    if given.get("data"):
        spec = Dataset(given["data"]).spec
    elif given.get("env"):
        task = {name: value for name, value in given.items() if name.split(".")[0] in _TASK}
        spec = presets.configure({"agent": "dqn", **task}).task().spec
    else:
        return []
    if spec.columns:  # A network gets a table as one vector.
        blank = np.zeros((1, *spec.obs_shape), spec.obs_dtype)
        return [{"shape": flat_features(spec, jnp.asarray(blank)).shape[1:]}]
    return [dataclasses.asdict(field) for field in spec.fields]


class _Probe:
    """Calls the agent on synthetic batches, with masks, episode ends and extreme rewards."""

    def __init__(self, config: Config, *, knows_observations: bool) -> None:
        self._knows_observations = knows_observations
        self._config, self._key = config, keys.key(jnp.uint32(0))

    @functools.cached_property
    def _learner(self) -> agents.Learner:
        return self._config.agent.build(self._config.task().spec, run_steps=self._config.run_steps)

    def _step(self, key: jax.Array, batch: Any, gain: jax.Array) -> tuple[Any, ...]:
        """Updates and acts once, from fresh parameters that are multiplied by `gain`."""
        learner = self._learner
        state = jax.tree.map(
            lambda x: x if is_key(x) else x * gain.astype(x.dtype), learner.init(key)
        )
        result = learner.update(state, batch, key, 1)
        seen = jax.tree.map(lambda x: x[0], batch.steps) if isinstance(batch, Rollout) else batch
        memory = learner.observe(state.weights, seen.obs, learner.initial_memory(_SIZE))
        actions = learner.act(state.weights, seen.obs, key, mask=seen.mask, memory=memory)
        return state, result, actions, seen.mask

    def _observations(self, which: np.ndarray) -> np.ndarray:
        task, spec = chain.Chain(**self._config.env_args), self._learner.spec
        return np.stack([spec.pack(task.observe(state)) for state in range(4)])[which]

    def _batch(self, reward: float) -> Any:
        learner, rng, shape = self._learner, np.random.default_rng(0), (_TIME, _SIZE)
        step, extras = jax.tree.map(
            lambda x: rng.integers(2, size=x.shape).astype(x.dtype),
            Ring.shapes(learner.spec, shape, learner.initial_extras(1)),
        )
        obs, next_obs = self._observations(rng.integers(4, size=(2, *shape)))
        mask = np.eye(2, dtype=bool)[step.action] | (np.arange(_SIZE) % 2 == 0)[:, None]
        step = step._replace(obs=obs, next_obs=next_obs, mask=mask, next_mask=mask)
        step = step._replace(reward=(2 * step.reward - 1) * reward)
        step = step._replace(done=step.terminated | step.truncated)
        if isinstance(learner, RolloutLearner):
            memory, carry = learner.initial_memory(_SIZE), learner.initial_carry(_SIZE)
            return Rollout(step, memory, carry, extras=extras)
        window = Window.of(learner.window_options() | {"shape_reward": None})
        return window.gather(DeviceSteps(Ring(step, extras), _TIME), jnp.arange(_SIZE))

    def bonus(self) -> str:
        learner, obs = self._learner, jnp.asarray(self._observations(np.arange(4)))
        assert isinstance(learner, agents.ComposedLearner)
        part = next(part for part in learner.hooks if isinstance(part, agents.Bonus))
        bonus = jax.jit(lambda: part.reward_bonus(learner, learner.init(self._key).weights, obs))()
        _require(bonus.shape == (4,), f"The bonus has shape {bonus.shape}, not (4,).")
        _require(np.isfinite(bonus).all(), "The bonus is NaN or infinite before the first update.")
        return f"one for each observation, at first from {bonus.min():.3g} to {bonus.max():.3g}"

    def shapes(self) -> str:
        config = self._config
        arguments = self._key, self._batch(1), jnp.float32(1)
        try:
            self._traced = jax.jit(self._step).trace(*arguments)
        except PluginError as error:
            if self._knows_observations or not isinstance(config.agent.torso, ModuleTorso):
                raise
            hint = "If it expects other observations, name their environment with --env."
            raise UserError(f"{error} {hint}") from error
        state, result, actions, _ = self._traced.out_info
        before, after = (
            jax.tree.map(lambda x: (x.shape, x.dtype), s) for s in (state, result.state)
        )
        _require(before == after, "An update changes the shapes or types of the state.")
        _require("loss" in result.metrics, "An update's metrics must hold `loss`.")
        _require(not any(x.shape for x in result.metrics.values()), "Metrics must be scalars.")
        _require(actions.shape == (_SIZE,), f"Actions have shape {actions.shape}, not ({_SIZE},).")
        count = sum(leaf.size for leaf in jax.tree.leaves(state.weights.params))
        return f"in {config.agent.choice_name}, with {count:,} parameters"

    def jit(self) -> str:
        self._compiled = self._traced.lower().compile()
        *_, actions, mask = self._compiled(self._key, self._batch(1), jnp.float32(1))
        _require(mask[np.arange(_SIZE), actions].all(), "It chose an action that the mask forbids.")
        return "it compiles, and acts within the mask"

    def gradients(self) -> str:
        cases = [("an ordinary batch", 1, 1), ("rewards of 1,000 (exp and cosh overflow)", 1000, 1)]
        # Errors of 0 come from parameters of 0, which a normalising network never has.
        if tries_zero := not isinstance(self._config.agent.torso, ModuleTorso):
            zero = "errors of exactly 0 (a square root or a norm has no gradient there)"
            cases.insert(1, (zero, 0, 0))
        for case, reward, gain in cases:
            state, result, *_ = self._compiled(self._key, self._batch(reward), jnp.float32(gain))
            finite = states.is_finite(states.to_plain(result))
            _require(finite, f"The loss or its gradient is NaN or infinite for {case}.")
            moved = jax.tree.map(np.not_equal, state.weights.params, result.state.weights.params)
            moves = gain == 0 or any(leaf.any() for leaf in jax.tree.leaves(moved))
            _require(moves, f"The gradient is zero for {case}, so nothing would be learned.")
            # Only a plain Flax module has its parameters under this key.
            of_torso = [x for path, x in jax.tree.leaves_with_path(moved) if _TORSO in path]
            _require(
                not of_torso or any(leaf.any() for leaf in of_torso),
                "No gradient reaches the torso's parameters, so they would never train.",
            )
        at_zero = "errors of 0, " if tries_zero else ""
        return f"also at {at_zero}rewards of 1,000, and masked actions"

    def vmap(self) -> str:
        seeds, arguments = jax.random.split(self._key), (self._batch(1), jnp.float32(1))
        together = jax.jit(jax.vmap(lambda key: self._step(key, *arguments)[1].metrics["loss"]))
        alone = [self._compiled(key, *arguments)[1].metrics["loss"] for key in seeds]
        same = np.allclose(together(seeds), alone, 0.02, 1e-4)
        _require(
            same,
            "Two seeds give other losses under vmap than alone. Look for random numbers that do "
            "not come from a JAX key, such as NumPy's.",
        )
        return "two seeds give the same losses together as alone"

    def acting(self) -> str:
        learner, obs = self._learner, jnp.asarray(self._observations(np.arange(4)))

        def scores(obs: jax.Array) -> jax.Array:
            weights = learner.init(self._key).weights
            memory = learner.observe(weights, obs, learner.initial_memory(len(obs)))
            return learner.scores(weights, obs, memory=memory)

        together, alone = jax.jit(lambda: (scores(obs), jax.vmap(scores)(obs[:, None])[:, 0]))()
        _require(
            np.allclose(together, alone, atol=0.02 * np.abs(alone).max()),
            "An observation's scores depend on the others in its batch. Outside training, the "
            "torso must treat each row by itself.",
        )
        return "an observation scores the same alone as in a batch"

    def auxiliary(self) -> str:
        def step(weight: float) -> Any:
            descent = {"agent.optimizer": optax.sgd(1.0), "agent.optimizer.clip_norm": None}
            config = override(self._config, descent | {"agent.auxiliary.weight": weight})
            learner = config.agent.build(self._learner.spec, run_steps=config.run_steps)
            result = learner.update(learner.init(self._key), self._batch(1), self._key, 1)
            return result.state.weights.params | {"auxiliary": None}

        without, with_it = jax.jit(lambda: (step(0), step(1)))()
        same = jax.tree.map(lambda a, b: np.allclose(a, b, 1e-5, 1e-7), without, with_it)
        _require(
            not all(jax.tree.leaves(same)),
            "Its gradient does not reach the torso, so the agent would learn as it does without "
            "it. Compute the loss from `features` or `encoder.online`.",
        )
        return "it reaches the torso"


def _learn(config: Config) -> str:
    """Trains on the chain, and compares the policy and the values with the exact ones."""
    with HostLoop(config) as loop:
        loop.advance(config.step_limit)
        policy = Policy(loop.learner, loop.state.weights)
    exact, task, agent = chain.exact_values(), chain.Chain(**config.env_args), config.agent
    seen = [task.observe(state) for state in range(len(exact))]
    chosen = []
    for obs in seen:
        policy.reset()
        chosen.append(policy.act(obs, "all"))
    best = exact.argmax(axis=1).tolist()
    problem = f"On a chain of 4 states it takes the actions {chosen}, but the best are {best}."
    if flatten(agent).get("novelty"):
        problem += " Its rewards are at most 1, so a large bonus may outweigh them."
    _require(chosen == best, problem)
    if not isinstance(agent, agents.ValueAgent) or _changes_values(agent):
        return "the best action in each state of a chain"
    error = np.abs([policy.q_values(obs) for obs in seen] - exact).max()
    is_noisy = isinstance(agent.torso, ModuleTorso) or agent.auxiliary
    tolerance = _NOISY_TOLERANCE if is_noisy else _TOLERANCE
    _require(error < tolerance, f"On a chain of 4 states its values are off by {error:.2f}.")
    return f"a chain's values to within {error:.3f}"


def _changes_values(agent: agents.ValueAgent) -> bool:
    """Returns whether a part may rightly lead the agent to other values than the task's own."""
    return bool(agent.backup.soft or agent.regularizer or agent.novelty or agent.extension)


def _fit_quantiles(loss: agents.Loss, is_implicit: bool) -> str:
    """Fits quantiles to a skewed sample, since the chain would not expose reversed levels."""
    levels = losses.quantile_levels(15)[None]
    # An implicit head may have more targets than predictions.
    outcomes = -5 * jnp.log1p(-losses.quantile_levels(45 if is_implicit else 15))[None]
    optimizer = optax.adam(optax.linear_schedule(0.2, 0, 1000))

    def step(_: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        gradient = jax.grad(lambda z: loss(z, outcomes, levels).sum())(carry[0])
        change, state = optimizer.update(gradient, carry[1])
        return carry[0] + change, state

    found = np.asarray(jax.lax.fori_loop(0, 1000, step, (levels, optimizer.init(levels)))[0])[0]
    exact = -5 * np.log1p(-np.asarray(levels[0]))
    ours, theirs = (", ".join(f"{x:.1f}" for x in z[1::6]) for z in (found, exact))
    text = f"it learns {ours} where a skewed sample's 10%, 50% and 90% quantiles are {theirs}"
    _require(
        found[13] - found[1] > 1,
        f"The predictions must rise with their levels, but {text}. Check the error's sign and the "
        "levels' axis.",
    )
    return text


def _require(holds: Any, problem: str) -> None:
    if not holds:
        raise UserError(problem)
