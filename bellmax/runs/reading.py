"""Reads runs and trained policies from disk."""

import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from bellmax.agents import Learner, states
from bellmax.config import UNKNOWN_SOURCE, Config
from bellmax.envs.base import Snapshot
from bellmax.envs.lookup import takes_protocol, usual_protocol
from bellmax.errors import UserError
from bellmax.hardware import device
from bellmax.policies.policy import Policy
from bellmax.runs import curve, resume
from bellmax.settings import flatten, override
from bellmax.settings.tree import walk, with_former_values
from bellmax.spaces.spec import Spec
from bellmax.storage import weights
from bellmax.storage.folder import RunFolder, summary_of, versions

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_log = logging.getLogger("bellmax")

_TASK = ("env", "wrappers", "max_episode_steps", "frame_stack", "masks")
# The settings that can differ from training when a finished policy is evaluated.
EVAL_SETTINGS = tuple(
    entry.name
    for entry in walk(Config.from_flat({"agent": "dqn", "env": UNKNOWN_SOURCE}))
    if entry.field.metadata.get("after_training")
)


class Run:
    """A run folder. Each property reads from disk, so it also follows a run that is still training.

    A `Run` can be given wherever a run's path can.

    Args:
      path: the folder that training wrote to.

    Attributes:
      path: the folder.

    Raises:
      UserError: if the folder holds no run, or several seeds.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = RunFolder(Path(path))
        folder.require_run()
        self.path = folder.path

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, by its dotted name, such as `agent.gamma`."""
        return (RunFolder(self.path).read_config() or self._header()["config"])["settings"]

    @property
    def summary(self) -> dict[str, Any]:
        """The status, the steps and updates done, and the last and the best evaluation."""
        return RunFolder(self.path).read_summary() or summary_of(self._header())

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The logged records, oldest first. Each has `steps`, and means since the one before."""
        return RunFolder(self.path).read_records()

    def plot(self) -> "Figure":
        """Draws the learning curve.

        Returns:
          A Matplotlib figure. A notebook shows it; elsewhere, call its `savefig`.
        """
        return curve.draw(self.metrics, self.settings)

    def _header(self) -> dict[str, Any]:
        return RunFolder(self.path).require_with("weights").header


class Trained(NamedTuple):
    """A policy's weights, as plain arrays, with the header of their checkpoint.

    Attributes:
      learner: the policy's learner, if the weights came from a `Policy` object.
    """

    header: dict[str, Any]
    weights: dict[str, Any]
    learner: Learner | None = None

    @classmethod
    def open(cls, run: str | os.PathLike[str] | Policy, checkpoint: str = "last") -> "Trained":
        """Opens a run's `last` or `best` checkpoint, an exported policy, or a `Policy`."""
        if isinstance(run, str | os.PathLike):
            trained = cls(*weights.read(run, checkpoint))
            weights.check_for_use(run, trained.header, checkpoint)
            return trained
        if not isinstance(run, Policy):
            raise UserError(f"Give a run's folder or a bellmax.Policy, not a {type(run).__name__}.")
        if checkpoint != "last":
            raise UserError("A Policy has one set of weights. Give checkpoint= to bellmax.load.")
        header = run._header or _header_of(run.learner)
        settings = header["config"]["settings"] | {"eval_stochastic": run.stochastic}
        header = header | {"config": header["config"] | {"settings": settings}, "evaluation": None}
        return cls(header, states.to_plain(run.weights), run.learner)

    @property
    def spec(self) -> Spec:
        """The observations and actions that it was trained on."""
        return Spec.from_json(self.header["config"]["spec"])

    def config(self, changes: Mapping[str, Any] | None = None) -> Config:
        """Rebuilds the run's config, with `changes` by dotted name."""
        flat = with_former_values(Config, self.header["config"]["settings"])
        if "agent.risk_in_target" in flat:  # Evaluation computes no targets, so any risk is fine.
            flat = flat | {"agent.risk_in_target": False}
        if (self.header.get("evaluation") or {}).get("stochastic"):
            flat = flat | {"eval_stochastic": True}
        changes = changes or {}
        env, has_atari_frames = str(changes.get("env")), self.spec.fields[0].channels_first
        if not flat["env"] and takes_protocol(env, {}, own_rules=not has_atari_frames):
            # It learned offline, so the protocol comes from its data set.
            flat = flat | {"env": env, "protocol": usual_protocol(env)}
            flat |= self.data_origin.get("protocol", {})
        if not flat["env"] and not flat.get("data"):
            flat = flat | {"env": UNKNOWN_SOURCE}
        trained = Config.from_flat(flat)
        risk = next((e.value for e in walk(trained, changes) if e.name == "agent.risk"), None)
        if (risk == "static_cvar") != (flat.get("agent.risk") == "static_cvar"):
            raise UserError(
                "static_cvar has a network of its own, so it cannot be chosen or dropped after "
                "training. Only its --agent.risk.level can change. Train another run."
            )
        return override(trained, changes)

    @property
    def data_origin(self) -> dict[str, Any]:
        """The environment and the protocol that its data was collected with, if they are known."""
        return self.header["config"].get("data_origin", {})

    def policy(self, config: Config) -> Policy:
        """Builds a policy of `config`'s agent from the weights."""
        device.current()
        record = self.header["config"]
        for name in resume.edited(record.get("code", {}), resume.own_code(config, with_env=False)):
            _log.warning(
                "%s has been edited since training, so the policy may act differently.", name
            )
        learner = self.learner
        if not learner or flatten(learner.agent) != flatten(config.in_steps().agent):
            learner = config.agent.build(self.spec, run_steps=config.run_steps)
        policy = Policy(learner, states.weights_from_plain(self.weights))
        policy.stochastic = config.eval_stochastic
        settings = {k: v for k, v in record["settings"].items() if not k.startswith("agent.")}
        settings |= {k: v for k, v in flatten(config).items() if k.startswith("agent.")}
        policy._header = self.header | {"config": record | {"settings": settings}}
        return policy


def first_env_of(run: object, changes: Iterable[str]) -> Snapshot | None:
    """Returns the saved state of a run's first environment, unless `changes` name another task."""
    if not isinstance(run, str | os.PathLike) or any(n.startswith(_TASK) for n in changes):
        return None
    try:
        envs = RunFolder(os.fspath(run)).checkpoints.require("loop").load("loop").get("envs")
    except UserError:  # An export, or a run of which only the weights were saved.
        return None
    return envs[0] if envs else None


def stored_config(run: str, changes: Mapping[str, Any] | None = None) -> Config:
    """Returns the config of a run or an export, whatever the state of its weights."""
    return Trained(*weights.read(run)).config(changes)


def _header_of(learner: Learner) -> dict[str, Any]:
    """Makes a header for a policy from a user's own loop, whose task and training are unknown."""
    settings = {f"agent.{name}": value for name, value in flatten(learner.agent).items()}
    settings |= {"agent": learner.agent.choice_name, "env": None}
    settings["data"] = UNKNOWN_SOURCE if learner.agent.needs_data else None
    record = {"versions": versions(), "settings": settings, "spec": learner.spec.to_json()}
    return {"steps": None, "updates": None, "config": record}


def is_eval_setting(name: str) -> bool:
    """Whether a setting may differ from training when a trained policy is evaluated."""
    return any(name == root or name.startswith(f"{root}.") for root in EVAL_SETTINGS)


def check_changes(changes: Iterable[str]) -> None:
    """Raises UserError for a setting that cannot change after training."""
    for name in changes:
        if not is_eval_setting(name):
            allowed = ", --".join(EVAL_SETTINGS)
            raise UserError(f"--{name} cannot be changed after training. These can: --{allowed}.")
