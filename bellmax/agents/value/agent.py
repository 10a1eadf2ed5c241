"""The settings of a value-based agent: which parts it is made of, and which go together."""

import logging
from collections.abc import Mapping
from typing import Any, Literal

from bellmax.agents.base import AdaptiveAgent
from bellmax.agents.parts.augmentation import Augmentation
from bellmax.agents.parts.auxiliary import Auxiliary
from bellmax.agents.parts.backups import Backup, Greedy
from bellmax.agents.parts.ensemble import Ensemble
from bellmax.agents.parts.exploration import ActionRule, EpsilonGreedy
from bellmax.agents.parts.heads import Categorical, Head, Implicit, Quantile, Scalar
from bellmax.agents.parts.imitation import Imitation
from bellmax.agents.parts.loss import Loss
from bellmax.agents.parts.memory import Memory
from bellmax.agents.parts.regularizers import Conservative, Regularizer
from bellmax.agents.parts.risk import Neutral, Risk, StaticCVaR
from bellmax.agents.parts.targets import Hard, TargetNetwork
from bellmax.agents.value.imitating import ImitatingLearner
from bellmax.agents.value.learner import ValueLearner
from bellmax.agents.value.static_risk import StaticRiskLearner
from bellmax.errors import UserError
from bellmax.replay import Sampling, Uniform
from bellmax.settings import Span, setting
from bellmax.settings.base import MOST_STEPS, fields
from bellmax.spaces.spec import Spec

_BLUNT_KAPPA = 0.1

_log = logging.getLogger("bellmax")


class ValueAgent(AdaptiveAgent):
    """Q-learning from a replay, put together from parts.

    The `backup` turns the next state's scores into a policy and a bonus, which give the target
    `reward + discount * (bonus + Z(s', policy))`. The `head` says what Z is, and fits the taken
    action's prediction to that target. `ValueLearner` holds the update.
    """

    head: Head = setting(Scalar(), "What the network predicts for each action.", role="network")
    loss: Loss | None = setting(
        None, "A loss of your own, in place of the head's.", role="objective"
    )
    loss_scale: float = setting(
        1.0, "Multiplies the loss; 2 gives the whole squared error.", above=0
    )
    backup: Backup = setting(
        Greedy(), "How the next state's actions become a target.", role="objective"
    )
    regularizer: Regularizer | None = setting(
        None, "A penalty on the action values.", role="objective"
    )
    auxiliary: Auxiliary | None = setting(
        None, "A second loss on the torso's features.", role="objective"
    )
    risk: Risk = setting(
        Neutral(), "How return distributions are scored.", role="objective", after_training=True
    )
    risk_in_target: bool = setting(
        True, "Risk also picks the target's action, not only acting's.", role="objective"
    )
    target: TargetNetwork | None = setting(Hard(), "The target network; none allocates none.")
    double: bool = setting(False, "The online network picks the target's action.", role="objective")
    dueling: bool = setting(
        False, "Separate streams for the value and the advantages.", role="network"
    )
    shared_streams: bool = setting(
        False, "They read one last hidden layer, not one each.", role="network"
    )
    output_bias: Literal["each", "shared", "zero"] = setting(
        "each",
        "Whether each output has a bias, all have one that is shared, or it is zero.",
        role="network",
    )
    noise: float | None = setting(
        None,
        "Makes the last layers noisy, with this first spread; none keeps them plain.",
        above=0,
        role="network",
    )
    shared_noise: bool = setting(
        False, "One draw of that noise serves all environments, or all steps of a batch."
    )
    noise_cut: float | None = setting(
        None, "Its normal draws are truncated at this size; none leaves them whole.", above=0
    )
    augment: Augmentation | None = setting(None, "Random changes to the images in updates.")
    n_step: int = setting(1, "Rewards summed before the bootstrap.", at_least=1, at_most=10_000)
    n_step_stop_steps: Span | None = setting(
        None,
        "After this span, a built-in replay's returns are of one step, which exploring does not "
        "bias; none keeps n_step.",
        at_least=1,
        at_most=MOST_STEPS,
    )
    replay: Sampling = setting(Uniform(), "How experience is kept and drawn.")
    explore: ActionRule = setting(EpsilonGreedy(), "How actions are chosen in training.")
    demo_margin: float | None = setting(
        None, "The lead that the actions of --demos are pushed to have; none adds no loss.", above=0
    )
    demo_weight: float = setting(1.0, "The weight of that margin loss.", above=0)
    imitation: Imitation | None = setting(
        None, "Keeps the policy near the data's actions.", role="objective"
    )
    memory: Memory | None = setting(
        None, "A recurrent layer. A batch then counts sequences.", role="network"
    )
    ensemble: Ensemble | None = setting(
        None, "Several networks; one acts in each episode.", role="network"
    )
    rescale_values: bool = setting(
        False,
        "Learn about the root of each return, which tames large ones but favours sure ones.",
        role="network",
    )

    @property
    def rescales(self) -> bool:
        """Whether the network's outputs are squashed returns. Logits never are."""
        return self.rescale_values and not isinstance(self.head, Categorical)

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
        if issubclass(chosen["head"], Categorical):
            reasons["rescale_values"] = "does not apply to a categorical head's logits. Remove it."
        if chosen["loss"]:
            reason = "belongs to the head's own loss, which --agent.loss replaces. Remove it."
            reasons |= dict.fromkeys(("head.kappa", "head.priority_from"), reason)
        if chosen["imitation"] and chosen["imitation"].has_own_target:
            reasons["double"] = "belongs to the backup, which iql does without. Remove it."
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
        if getattr(self.head, "with_mean", False) and (
            self.loss or isinstance(self.risk, StaticCVaR)
        ):
            raise UserError(
                "--agent.loss and static_cvar know only quantiles. "
                "Add --agent.head.with_mean=false."
            )
        if self.memory:
            self._check_memory(self.memory)
        if self.imitation:
            self._check_imitation(self.imitation)
        if risky and not self.head.distributional:
            raise UserError(
                "Risk needs a return distribution, and a scalar head has none. "
                "Use --agent=iqn, qrdqn or c51."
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

    def _check_memory(self, memory: Memory) -> None:
        if self.auxiliary and self.auxiliary.sequence_steps:
            raise UserError(
                f"{self.auxiliary.choice_name} needs sequences of its own, which cannot go with a "
                "memory's. Use --agent.memory=none."
            )
        if self.n_step > memory.sequence_steps:
            raise UserError(
                f"A window ends with its sequence, so --agent.n_step={self.n_step} cannot fit. "
                f"Lower it to {memory.sequence_steps}, or raise --agent.memory.sequence_steps."
            )
        has_own_target = self.imitation or isinstance(self.risk, StaticCVaR)
        if memory.correct_returns and (has_own_target or self.backup.has_reward_term):
            raise UserError(
                "Returns cannot be corrected with imitation, static_cvar or a Munchausen backup. "
                "Add --agent.memory.correct_returns=false."
            )

    def _check_imitation(self, part: Imitation) -> None:
        if isinstance(self.risk, StaticCVaR):
            raise UserError("static_cvar cannot go with --agent.imitation. Use --agent.risk=cvar.")
        is_plain = self.head.outputs == 1 and not self.head.distributional
        if part.has_own_target and not (is_plain and type(self.backup) is Greedy):
            raise UserError(
                f"{part.choice_name} fits action values to a state value of its own. Use "
                "--agent.head=scalar and --agent.backup=greedy."
            )

    def _check_static_risk(self) -> None:
        if not isinstance(self.head, Quantile | Implicit):
            raise UserError("static_cvar needs a quantile head. Use --agent=qrdqn or iqn.")
        if type(self.backup) is not Greedy or not self.risk_in_target:
            raise UserError(
                "static_cvar picks the target's action itself. Use --agent.backup=greedy, and "
                "leave --agent.risk_in_target out."
            )
        if self.n_step > 1:
            raise UserError(
                "Longer windows would teach static_cvar the risk of other actions than its own. "
                "Use --agent.n_step=1."
            )

    def bind(self, spec: Spec) -> ValueLearner:
        if self.augment and not spec.has_images:
            raise UserError(
                "Augmentation changes images, and these observations hold none. "
                "Use --agent.augment=none."
            )
        is_on_quantiles = not getattr(self.head, "with_mean", False)
        if (
            isinstance(self.regularizer, Conservative)
            and is_on_quantiles
            and not self.risk.is_neutral
        ):
            _log.warning(
                "A strong CQL penalty lands mostly on the lowest quantiles, which distorts what "
                "--agent.risk reads."
            )
        if not self.risk.is_neutral and type(self.head).scores is Head.scores:
            _log.warning(
                "--agent.risk has no effect: %s scores actions by their means. Give it `scores`.",
                self.head.choice_name,
            )
        reads_quantiles = isinstance(self.head, Quantile | Implicit) and not self.loss
        kappa = getattr(self.head, "kappa", 0) if reads_quantiles else 0
        if not self.risk.is_neutral and kappa >= _BLUNT_KAPPA:
            _log.warning(
                "At --agent.head.kappa=%g, outcomes that lie closer together than that are "
                "averaged, so the risk in them is not seen. Train with --agent.head.kappa=0.",
                kappa,
            )
        if self.imitation:
            return ImitatingLearner(self, spec)
        kind = StaticRiskLearner if isinstance(self.risk, StaticCVaR) else ValueLearner
        return kind(self, spec)
