"""The rules that adjust a preset to the task and to what the user has given.

A rule reads the `Draft` and proposes defaults. The user's settings always win, and so does an
earlier rule. Proposals are ignored for settings that do not exist, or whose part is an object.
"""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

from bellmax.agents import Agent, Categorical, Head, ValueAgent
from bellmax.agents.composed import RewardAgent
from bellmax.config import Config, read_setting
from bellmax.datasets import Dataset
from bellmax.envs import bsuite
from bellmax.networks.torsos import ModuleTorso, Torso
from bellmax.presets import inherited, offline
from bellmax.presets.choosing import Draft, is_object, tunable_fields
from bellmax.presets.names import Flat
from bellmax.presets.table import PRESETS
from bellmax.settings import override
from bellmax.settings.base import fields, known_part
from bellmax.settings.tree import walk

Rule: TypeAlias = Callable[[Draft], Flat]

_MOST_JOINT_ACTIONS, _MOST_INTERACTING_ACTIONS = 100, 4_096
_STEPS_PER_SEQUENCE = 4  # A sequence's steps are correlated, so it is worth only this many.
_SCHEDULE = "agent.explore.schedule"


def keep_reward_units(draft: Draft) -> Flat:
    """Turns return normalization off if the user has given a scale in the task's own units."""
    given = draft.given.keys() & {"agent.reward_scale", "agent.head.low", "agent.head.high"}
    if given or isinstance(draft.given.get("agent.head"), Categorical):
        return _undo_preset(draft, "normalize_returns")
    return {}


def cover_returns_with_atoms(draft: Draft) -> Flat:
    """Gives a categorical head the atoms of C51's preset, if its own preset has none."""
    name, c51 = draft.parts().get("agent.head"), PRESETS.get(f"c51/{draft.preset.kind}")
    is_chosen = "agent.head" in draft.given and "agent.head.low" not in draft.preset.settings
    if not (c51 and is_chosen and issubclass(known_part(Head, str(name)), Categorical)):
        return {}
    return {k: v for k, v in c51.settings.items() if k.startswith("agent.head.")}


def keep_plain_quantiles(draft: Draft) -> Flat:
    """Drops the head's output for the mean if static CVaR or a user's code would not train it."""
    is_static = "static" in str(draft.given.get("agent.risk")).lower()
    is_own = any(":" in str(draft.parts().get(name)) for name in ("agent.head", "agent.loss"))
    if not draft.preset.offline:
        is_own |= draft.base.agent.choice_name not in Agent.choices
    return {"agent.head.with_mean": False} if is_static or is_own else {}


def keep_n_step(draft: Draft) -> Flat:
    """Keeps a given or inherited `n_step` constant for the whole run."""
    return _undo_preset(draft, "n_step_stop_steps") if "agent.n_step" in draft.chosen else {}


def keep_raw_observations(draft: Draft) -> Flat:
    """Leaves observations unnormalized for a user's Flax torso, unless the data is a table."""
    agent, data = draft.base.agent, draft.base.data
    value = draft.chosen.get("agent.torso", agent.torso)
    torso = fields(type(agent))["torso"].select("agent.torso", Torso, value)
    if not issubclass(torso if isinstance(torso, type) else type(torso), ModuleTorso):
        return {}
    return {} if data and Dataset(data).spec.columns else _undo_preset(draft, "normalize")


def branch_many_actions(draft: Draft) -> Flat:
    """Turns on action branching for a large action space that no preset was tuned on."""
    if not draft.untuned_task or "agent.renormalize" not in draft.preset.settings:
        return {}
    spec = draft.untuned_task.declared_spec
    is_large = len(spec.action_sizes) > 1 and spec.num_actions > _MOST_JOINT_ACTIONS
    is_open = "branching" in tunable_fields(draft.base.agent, draft.preset)
    if not (is_large and is_open):
        return {}
    fits = spec.num_actions <= _MOST_INTERACTING_ACTIONS and "agent.branching" not in draft.given
    return {"agent.branching": True, "agent.interactions": fits}


def split_branched_values(draft: Draft) -> Flat:
    """Gives a branching agent the split head, unless anything else depends on its scalar head."""
    parts = draft.parts()
    is_scalar = parts.get("agent.head") == "scalar" and "agent.head" not in draft.chosen
    others = [parts.get(f"agent.{name}") for name in ("loss", "imitation", "memory", "ensemble")]
    is_plain = not (draft.source or any(others) or draft.value("agent.rescale_values"))
    is_plain = is_plain and draft.base.agent.choice_name in Agent.choices
    is_branched = draft.defaults.get("agent.branching") and "agent.branching" not in draft.given
    return {"agent.head": "split"} if is_scalar and is_plain and is_branched else {}


def use_bsuite_budget(draft: Draft) -> Flat:
    """Sets the budget to the number of episodes that a bsuite experiment prescribes."""
    env, has_budget = draft.base.env, draft.base.data or draft.given.keys() & {"steps", "episodes"}
    if env and env.name.startswith(bsuite.PREFIX) and not has_budget:
        return {"episodes": bsuite.episode_budget(env.name)}
    return {}


def count_only_episodes(draft: Draft) -> Flat:
    """Lifts the limit on steps for a budget in episodes. The preset's steps set the schedules."""
    if read_setting("episodes", draft.chosen) and "steps" not in draft.given:
        return {"steps": None, "schedule_steps": draft.base.steps}
    return {}


def prepare_for_risk(draft: Draft) -> Flat:
    """Uses the plain quantile loss with a risk measure, and one-step targets with static CVaR."""
    parts, needs = draft.parts(), Flat()
    risk = parts.get("agent.risk", "neutral")
    if risk == "neutral" or parts.get("agent.head") not in ("quantile", "implicit", "fractions"):
        return needs
    if not (draft.given.get("preset") and draft.preset.atari):  # Keep published values.
        needs["agent.head.kappa"] = 0
        if not draft.preset.offline:  # A penalty must fall on a mean, and not on the low quantiles.
            needs["agent.head.with_mean"] = bool(parts.get("agent.regularizer"))
    if risk == "static_cvar":
        needs |= {"agent.n_step": 1, "agent.head.score_samples": 32}
        needs["agent.memory.correct_returns"] = False
    return needs


def resize_batch_for_memory(draft: Draft) -> Flat:
    """Converts the batch size between steps and sequences if an RNN is added or removed."""
    agent, batch_size = draft.base.agent, draft.base.batch_size
    wants_memory = bool(draft.parts().get("agent.memory"))
    if not isinstance(agent, ValueAgent) or wants_memory == bool(agent.memory):
        return {}
    if not agent.memory:
        return {"batch_size": math.ceil(batch_size / _STEPS_PER_SEQUENCE)}
    shorter = {"agent.n_step": 1} if agent.memory.correct_returns else {}
    return {"batch_size": batch_size * _STEPS_PER_SEQUENCE} | shorter


def evaluate_often_to_stop_early(draft: Draft) -> Flat:
    """Evaluates more often if a rule for early stopping reads the evaluations."""
    stops = any(read_setting(n, draft.given) is not None for n in ("stop_at_return", "patience"))
    return {"eval_steps": "5%"} if stops and draft.base.eval_steps == Config.eval_steps else {}


def start_at_final_epsilon(draft: Draft) -> Flat:
    """Skips the epsilon decay when fine-tuning, unless the user has given a schedule."""
    has_schedule = any(name.startswith(_SCHEDULE) for name in draft.given)
    is_fine_tuned = read_setting("start_from", draft.given) is not None
    return {_SCHEDULE: "constant"} if is_fine_tuned and not has_schedule else {}


def keep_exploring(draft: Draft) -> Flat:
    """Turns to epsilon-greedy if the user removes the noise or the ensemble that explored."""
    parts, agent = draft.parts(), draft.base.agent
    if not isinstance(agent, ValueAgent) or parts.get("agent.explore") != "greedy":
        return {}
    noise = draft.value("agent.noise")
    is_removed = (agent.noise or agent.ensemble) and not (noise or parts["agent.ensemble"])
    return {"agent.explore": "epsilon_greedy"} if is_removed else {}


def fit_to_data(draft: Draft) -> Flat:
    """Derives an offline preset's budget, reward scale and penalty from the data set."""
    if not draft.preset.offline or draft.preset.published:
        return {}
    fitted = offline.fitted(override(draft.base, draft.changes()))
    if draft.source and not draft.has_begun and "agent.reward_scale" in fitted:
        draft.defaults.pop("agent.reward_scale", None)  # The inherited one does not suit this data.
    return fitted


def list_given_units(draft: Draft) -> Flat:
    """Lists the hyperparameters that the user gave in units of reward, if rewards are scaled."""
    if not isinstance(draft.base.agent, RewardAgent):
        return {}
    normalizes, scale = draft.value("agent.normalize_returns"), draft.value("agent.reward_scale")
    if "agent.reward_scale" in draft.given:  # The scaled rewards are then the user's own unit.
        return {"agent.in_reward_units": ()} if normalizes else {}
    if not normalizes and scale == 1:
        return {}
    objects = tuple(f"{name}." for name, value in draft.given.items() if is_object(value))
    listed = {f"agent.{name}" for name in draft.source.get("agent.in_reward_units", ())}
    given = draft.given.keys() | (listed & draft.defaults.keys())
    names = [
        name.removeprefix("agent.")
        for name, field, _ in walk(draft.base, draft.chosen)
        if "reward_power" in field.metadata and (name in given or name.startswith(objects))
    ]
    return {"agent.in_reward_units": tuple(names)}


RULES: tuple[Rule, ...] = (
    keep_reward_units,
    keep_plain_quantiles,
    inherited.network,
    inherited.from_logs,
    cover_returns_with_atoms,
    keep_n_step,
    keep_raw_observations,
    branch_many_actions,
    split_branched_values,
    use_bsuite_budget,
    count_only_episodes,
    prepare_for_risk,
    resize_batch_for_memory,
    evaluate_often_to_stop_early,
    keep_exploring,
    start_at_final_epsilon,
    fit_to_data,
    list_given_units,
)


def apply(draft: Draft, rules: Iterable[Rule] = RULES) -> None:
    """Adds each rule's proposals to the draft, in order."""
    objects = tuple(f"{name}." for name, value in draft.given.items() if is_object(value))
    for rule in rules:
        for name, value in rule(draft).items():
            if not name.startswith(objects):
                draft.defaults.setdefault(name, value)


def _undo_preset(draft: Draft, name: str) -> Flat:
    """Proposes the agent class's own default for one of its fields."""
    field = fields(type(draft.base.agent)).get(name)
    return {f"agent.{name}": field.default} if field else {}
