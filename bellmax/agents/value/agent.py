"""The settings of a value-based agent: which parts it is made of, and which go together."""

import logging
from collections.abc import Mapping
from typing import Any, Literal

from bellmax.agents.composed import RewardAgent
from bellmax.agents.exploration import ActionRule, EpsilonGreedy
from bellmax.agents.parts.augmentation import Augmentation
from bellmax.agents.parts.backups import Backup, Greedy
from bellmax.agents.parts.ensemble import Ensemble
from bellmax.agents.parts.heads import Head, QuantileRegression, Scalar
from bellmax.agents.parts.imitation import Imitation
from bellmax.agents.parts.loss import Loss
from bellmax.agents.parts.memory import Memory
from bellmax.agents.parts.regularizers import Conservative, Regularizer
from bellmax.agents.parts.risk import Neutral, Risk
from bellmax.agents.parts.static_risk import StaticCVaR
from bellmax.agents.parts.targets import Hard, TargetNetwork
from bellmax.agents.value.learner import ValueLearner
from bellmax.agents.value_hooks import ValueHooks
from bellmax.errors import UserError
from bellmax.replay import Sampling, Uniform
from bellmax.replay.sampling import is_built_in
from bellmax.settings import Span, setting
from bellmax.settings.base import fields
from bellmax.spaces import limits
from bellmax.spaces.spec import Spec
from bellmax.spaces.steps import AnyArray

_BLUNT_KAPPA = 0.1

_log = logging.getLogger("bellmax")


class ValueAgent(RewardAgent):
    """Off-policy Q-learning from a replay buffer, put together from parts.

    The `backup` turns the next state's scores into a policy and a bonus, which give the target
    `reward + discount * (bonus + Z(s', policy))`. The `head` says what Z is, and fits the taken
    action's prediction to that target. `ValueLearner` holds the update.
    """

    head: Head = setting(
        Scalar(),
        "What the network predicts for each action: a value or a return distribution.",
        role="network",
    )
    loss: Loss | None = setting(
        None,
        "A loss function of your own, as module:name, in place of the head's.",
        role="objective",
    )
    loss_scale: float = setting(
        1.0, "Multiplies the TD loss. 2 turns half the squared error into the MSE.", above=0
    )
    backup: Backup = setting(
        Greedy(),
        "The Bellman backup: how the next state's action values become a target.",
        role="objective",
    )
    regularizer: Regularizer | None = setting(
        None, "A penalty on the action values, such as CQL's.", role="objective"
    )
    risk: Risk = setting(
        Neutral(),
        "The risk measure that turns a return distribution into an action's score.",
        role="objective",
        after_training=True,
    )
    risk_in_target: bool = setting(
        True,
        "Use the risk measure to choose the target's next action too, not only to act.",
        role="objective",
    )
    target: TargetNetwork | None = setting(
        Hard(), "How the target network is updated. none trains without one."
    )
    double: bool = setting(
        False,
        "Double Q-learning: the online network chooses the target's next action.",
        role="objective",
    )
    dueling: bool = setting(
        False,
        "Dueling network: separate streams for the state value and the advantages.",
        role="network",
    )
    shared_streams: bool = setting(
        False, "The dueling value and advantage streams share their hidden layer.", role="network"
    )
    output_bias: Literal["each", "shared", "zero"] = setting(
        "each",
        "The output layer's biases: one for each output, one shared by all, or zero.",
        role="network",
    )
    noise: float | None = setting(
        None,
        "Noisy networks: the initial noise scale (sigma) of the last layers. none has no noise.",
        above=0,
        role="network",
    )
    shared_noise: bool = setting(
        False, "Noisy layers draw one noise sample for a whole batch, not one for each row."
    )
    noise_cut: float | None = setting(
        None, "Truncate the noisy layers' Gaussian noise at this many standard deviations.", above=0
    )
    augment: Augmentation | None = setting(None, "Data augmentation of the images in each update.")
    n_step: int = setting(1, "The n of n-step returns.", at_least=1, at_most=limits.LONGEST_WINDOW)
    n_step_stop_steps: Span | None = setting(
        None,
        "Switch to one-step returns, which exploration does not bias, after this many steps. It "
        "needs a built-in replay buffer. none never switches.",
        at_least=1,
        at_most=limits.MOST_STEPS,
    )
    replay: Sampling = setting(Uniform(), "The replay buffer, and how it is sampled.")
    explore: ActionRule = setting(
        EpsilonGreedy(), "The exploration rule, which chooses actions in training."
    )
    demo_margin: float | None = setting(
        None,
        "The margin of DQfD's large-margin loss on the actions of --demos. none adds no such loss.",
        above=0,
        reward_power=1,
    )
    demo_weight: float = setting(
        1.0, "The weight of the large-margin loss on demonstrations.", above=0
    )
    imitation: Imitation | None = setting(
        None, "Keeps the policy close to the logged actions, as BCQ and IQL do.", role="objective"
    )
    memory: Memory | None = setting(
        None, "A recurrent layer (RNN). The batch size then counts sequences.", role="network"
    )
    ensemble: Ensemble | None = setting(
        None, "An ensemble of Q-networks, of which one acts in each episode.", role="network"
    )
    rescale_values: bool = setting(
        False,
        "Value rescaling (Pohlen et al., 2018): learn roughly the square root of the return. This "
        "copes with large returns, but is biased towards low-variance ones.",
        role="network",
    )

    @property
    def shortens_returns(self) -> bool:
        """Whether n-step returns give way to one-step returns at `n_step_stop_steps`."""
        return self.n_step > 1 and self.n_step_stop_steps is not None and is_built_in(self.replay)

    def is_past_n_step(self, steps: AnyArray) -> AnyArray:
        """Returns whether returns are of one step at this point of the run."""
        return self.shortens_returns and steps >= self.n_step_stop_steps

    @property
    def shares_torso(self) -> bool:
        """Whether the members of an ensemble share one torso."""
        return bool(self.ensemble and (self.ensemble.shared or self.memory))

    @property
    def needs_action_list(self) -> bool:
        """Whether a branching network's outputs must be summed for every combination."""
        parts = [part for part in self.parts_with_hooks() if isinstance(part, ValueHooks)]
        mixes_logits = self.head.gives_logits and self.backup.soft
        return mixes_logits or any(part.needs_action_list for part in parts)

    @classmethod
    def unused(cls, chosen: Mapping[str, Any]) -> Mapping[str, str]:
        reasons = {}
        if chosen["replay"] is Uniform:
            reasons["head.priority_from"] = "has no effect without --agent.replay=prioritized."
            reasons["memory.priority_from_max"] = reasons["head.priority_from"]
        if not fields(cls)["dueling"].convert("agent.dueling", chosen["dueling"]):
            reasons["shared_streams"] = "has no effect without --agent.dueling."
        if chosen["memory"]:
            reasons["ensemble.shared"] = "is always true with a memory. Remove it."
            reasons["shared_streams"] = reasons["ensemble.shared"]
        if chosen["head"].gives_logits:
            reasons["rescale_values"] = "does not apply to a categorical head's logits. Remove it."
        if chosen["loss"]:
            reason = "belongs to the head's own loss, which --agent.loss replaces. Remove it."
            reasons |= dict.fromkeys(("head.kappa", "head.priority_from"), reason)
        if chosen["imitation"] and chosen["imitation"].has_own_target:
            reasons["double"] = "has no effect with iql, whose target chooses no action. Remove it."
        if fields(cls)["noise"].convert("agent.noise", chosen["noise"]) is None:
            reasons["shared_noise"] = "has no effect without noise, such as --agent.noise=0.5."
            reasons["noise_cut"] = reasons["shared_noise"]
        if fields(cls)["demo_margin"].convert("agent.demo_margin", chosen["demo_margin"]) is None:
            reasons["demo_weight"] = (
                "has no effect without a margin, such as --agent.demo_margin=1."
            )
        if issubclass(chosen["risk"], StaticCVaR):
            reasons["risk_in_target"] = "is always true with static_cvar. Remove it."
        return reasons

    def check(self) -> None:
        risky, backup = not self.risk.is_neutral, self.backup.choice_name
        if isinstance(self.risk, StaticCVaR):
            self._check_static_risk()
        if self._has_mean_output and (self.loss or isinstance(self.risk, StaticCVaR)):
            raise UserError(
                "--agent.loss and static_cvar cannot train an output for the mean. "
                "Add --agent.head.with_mean=false."
            )
        if self.memory:
            self._check_memory(self.memory)
        if self.imitation:
            self._check_imitation(self.imitation)
        if risky and not self.head.distributional:
            raise UserError(
                f"Risk needs a return distribution, and a {self.head.choice_name} head has none. "
                "Use --agent=iqn, qrdqn or c51."
            )
        if risky and type(self.head).scores is Head.scores and not self.risk.has_own_scores:
            raise UserError(
                f"{self.head.choice_name} scores actions by their means, so --agent.risk would "
                "have no effect. Give that head a `scores` method, or remove --agent.risk."
            )
        if risky and self.risk_in_target and self.backup.soft:
            raise UserError(
                f"The {backup} backup's bonus holds for expected returns only, so risk cannot "
                "pick its target. Add --agent.risk_in_target=false, or use --agent.backup=greedy."
            )
        if self.double and self.backup.has_reward_term:
            raise UserError(
                f"The {backup} backup takes its policy from the target network, so double "
                "Q-learning cannot. Add --agent.double=false."
            )
        if self.target is None and self.double:
            raise UserError(
                "Double Q-learning needs a second network. "
                "Add --agent.double=false, or use --agent.target=hard."
            )
        if self.target is None and self.backup.has_reward_term:
            raise UserError(f"The {backup} backup needs a target network. Use --agent.target=hard.")

    @property
    def _has_mean_output(self) -> bool:
        return isinstance(self.head, QuantileRegression) and self.head.with_mean

    def _check_memory(self, memory: Memory) -> None:
        if self.n_step > memory.sequence_steps:
            raise UserError(
                f"--agent.n_step={self.n_step} is longer than the RNN's training sequences. "
                f"Lower it to {memory.sequence_steps}, or raise --agent.memory.sequence_steps."
            )
        has_own_target = self.imitation or isinstance(self.risk, StaticCVaR)
        if memory.correct_returns and (has_own_target or self.backup.has_reward_term):
            raise UserError(
                "Returns cannot be corrected with imitation, static_cvar or a Munchausen backup. "
                "Add --agent.memory.correct_returns=false."
            )

    def _check_imitation(self, part: Imitation) -> None:
        is_plain = self.head.outputs == 1 and not self.head.distributional
        if part.has_own_target and not (is_plain and type(self.backup) is Greedy):
            raise UserError(
                f"{part.choice_name} fits action values to a state value of its own. Use "
                "--agent.head=scalar and --agent.backup=greedy."
            )

    def _check_static_risk(self) -> None:
        if not isinstance(self.head, QuantileRegression):
            raise UserError("static_cvar needs a quantile head. Use --agent=qrdqn or iqn.")
        if type(self.backup) is not Greedy or not self.risk_in_target:
            raise UserError(
                "static_cvar picks the target's action itself. Use --agent.backup=greedy, and "
                "leave --agent.risk_in_target out."
            )
        if self.n_step > 1:
            raise UserError(
                "With n-step returns, static_cvar would learn the risk of the behaviour policy. "
                "Use --agent.n_step=1."
            )

    def bind(self, spec: Spec) -> ValueLearner:
        if self.augment and not spec.has_images:
            raise UserError(
                "Augmentation changes images, and these observations hold none. "
                "Use --agent.augment=none."
            )
        if not self.risk.is_neutral:
            self._warn_of_blunted_risk()
        return ValueLearner(self, spec, fast_paths=True)

    def _warn_of_blunted_risk(self) -> None:
        if isinstance(self.regularizer, Conservative) and not self._has_mean_output:
            _log.warning(
                "A strong CQL penalty lands mostly on the lowest quantiles, which distorts what "
                "--agent.risk reads. Train with --agent.head.with_mean."
            )
        head = self.head
        if isinstance(head, QuantileRegression) and not self.loss and head.kappa >= _BLUNT_KAPPA:
            _log.warning(
                "At --agent.head.kappa=%g, outcomes that lie closer together than that are "
                "averaged, so the risk in them is not seen. Train with --agent.head.kappa=0.",
                head.kappa,
            )
