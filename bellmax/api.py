"""Training, loading and evaluating from Python."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from bellmax import presets
from bellmax.errors import UserError
from bellmax.settings import Settings, override, setting
from bellmax.settings.values import parse_seeds
from bellmax.spec import Spec
from bellmax.storage.checkpoints import Checkpoint
from bellmax.storage.folder import RunFolder, fresh_path
from bellmax.training import Config, curve, driver, evaluation, states
from bellmax.training import device as devices
from bellmax.training.policy import Policy
from bellmax.training.progress import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = ["Policy", "Run", "configure", "evaluate", "load", "train"]

# The settings that can differ from training when a finished policy is evaluated.
EVAL_SETTINGS = (
    "agent.risk",
    "env",
    "env_args",
    "max_episode_steps",
    "protocol",
    "num_envs",
    "eval_episode_steps",
)


class Run:
    """A run folder, read from disk.

    Attributes:
      path: the folder.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        folder = RunFolder(Path(path))
        self.path = folder.path
        if not folder.read_config() and not folder.checkpoints.folder.is_dir():
            what = "is not a Bellmax run" if self.path.exists() else "does not exist"
            if inner := next(iter(sorted(self.path.glob("seed-*/config.json"))), None):
                raise UserError(
                    f"{self.path} holds several seeds. Name one, such as {inner.parent}."
                )
            raise UserError(f"{self.path} {what}. Give the folder that training wrote to (--out).")

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, by dotted name."""
        return (RunFolder(self.path).read_config() or _newest(self).header["config"])["settings"]

    @property
    def summary(self) -> dict[str, Any]:
        """The status, the steps and updates done, and the last evaluation."""
        return json.loads((self.path / "summary.json").read_bytes())

    @property
    def metrics(self) -> list[dict[str, float]]:
        """The logged records, oldest first."""
        *lines, _unfinished = (self.path / "metrics.jsonl").read_bytes().split(b"\n")
        return [json.loads(line) for line in lines]

    def plot(self) -> "Figure":
        """The learning curve. A notebook shows it; elsewhere, call its `savefig`."""
        settings = self.settings
        return curve.draw(self.metrics, f"{settings['agent']} on {settings['env']}")


def configure(*, settings: Mapping[str, Any] | None = None, **named: Any) -> Config:
    """The Config that `train` would use for the same arguments, for a loop of your own."""
    return presets.configure({**named, **(settings or {})})


@overload
def train(agent: Any = None, env: Any = None, *, seeds: None = None, **options: Any) -> Run: ...
@overload
def train(
    agent: Any = None, env: Any = None, *, seeds: str | Iterable[int], **options: Any
) -> list[Run]: ...
def train(
    agent: Any = None,
    env: Any = None,
    *,
    out: str | os.PathLike[str] | None = None,
    seeds: str | Iterable[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
    progress: bool = True,
    **named: Any,
) -> Run | list[Run]:
    """Trains an agent, or continues the run that `out` holds.

    Args:
      agent: a name, `module:Name`, or a settings object. An object is taken whole: the preset
        then gives only the settings outside the agent.
      env: a Gymnasium id, `module:Id`, or a function that builds an environment.
      out: the run folder; by default a new one under `runs/`.
      seeds: several seeds, such as `range(16)` or `"0-3,7"`. Each gets the run folder
        `out/seed-N`, and the result is a list.
      settings: any flag of `bellmax train` by its dotted name, as in `{"agent.gamma": 0.9}`.
      device: `cpu`, `gpu`, `gpu:1` or `tpu`; by default JAX's first.
      progress: whether to report on standard error.
      **named: more flags, such as `steps=50_000`, `seed=1` or `preset="dqn/atari"`.

    Raises:
      UserError: for bad input, before anything is written.
      RunError: if training cannot go on. The last checkpoint is intact.
      Interrupted: after a signal, once the run is saved.
    """
    chosen = {name: value for name, value in (("agent", agent), ("env", env)) if value is not None}
    config = configure(settings=settings, **chosen, **named)
    if out is None:
        which = f"seed{config.seed}" if seeds is None else "seeds"
        out = fresh_path(config.agent.choice_name, config.env.name, which)
    elif not str(out).strip():
        raise UserError("--out is empty. Name a folder, or leave the flag out.")
    folders = {config.seed: RunFolder(Path(out))}
    if seeds is not None:
        if "seed" in {**named, **(settings or {})}:
            raise UserError("--seeds takes the place of --seed. Remove one of them.")
        if folders[config.seed].read_config():
            raise UserError(f"{out} holds a single run. Use another --out for --seeds.")
        folders = {seed: RunFolder(Path(out, f"seed-{seed}")) for seed in parse_seeds(seeds)}
    with devices.using(device):
        driver.train(config, folders, Progress(shown=progress))
    runs = [Run(folder.path) for folder in folders.values()]
    return runs[0] if seeds is None else runs


def load(run: str | os.PathLike[str], *, risk: Any = None) -> Policy:
    """The policy in a run's newest checkpoint. `risk`, a name or an object, replaces its own."""
    checkpoint = _newest(run)
    return _policy(checkpoint, _config(checkpoint, {} if risk is None else {"agent.risk": risk}))


def evaluate(
    run: str | os.PathLike[str],
    *,
    episodes: int = 10,
    epsilon: float | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
) -> dict[str, Any]:
    """Plays whole episodes with a run's policy, and gives `mean_return`, `returns` and more.

    Args:
      run: the run folder.
      episodes: how many to play.
      epsilon: the chance of a random action; by default the run's `eval_epsilon`.
      seed: the seed of the episodes.
      settings: changes to the risk or the environment, by dotted name.
      device: as in `train`.
    """
    checkpoint, changes = _newest(run), dict(settings or {})
    for name in changes:
        if not is_eval_setting(name):
            allowed = ", --".join(EVAL_SETTINGS)
            raise UserError(f"--{name} cannot be changed after training. These can: --{allowed}.")
    options = override(EvalOptions(), {"episodes": episodes, "epsilon": epsilon, "seed": seed})
    changes["eval_episodes"] = options.episodes
    if options.epsilon is not None:
        changes["eval_epsilon"] = options.epsilon
    config = _config(checkpoint, changes)
    task, spec = config.task(), Spec.from_json(checkpoint.header["config"]["spec"])
    if dataclasses.replace(task.spec, masked=spec.masked, left_out=spec.left_out) != spec:
        raise UserError(
            f"{task.name} has other observations or actions than this policy was trained on. "
            "Evaluate it on an environment with the same spaces."
        )
    with devices.using(device):
        result = evaluation.evaluate(_policy(checkpoint, config), task, config, seed=options.seed)
    assert result
    return result | {
        "episodes": options.episodes,
        "epsilon": config.eval_epsilon,
        "env": task.name,
        "protocol": config.protocol.choice_name if config.protocol else None,
        "steps": checkpoint.header["steps"],
    }


class EvalOptions(Settings):
    """How a finished policy is evaluated."""

    episodes: int = setting(10, "Episodes to play.", at_least=1)
    epsilon: float | None = setting(
        None, "The chance of a random action; none takes the run's own.", at_least=0, at_most=1
    )
    seed: int = setting(0, "The seed of the episodes.", at_least=0)


def is_eval_setting(name: str) -> bool:
    return any(name == root or name.startswith(f"{root}.") for root in EVAL_SETTINGS)


def _newest(run: str | os.PathLike[str]) -> Checkpoint:
    checkpoint = RunFolder(Run(run).path).checkpoints.scan(required=True, parts=["weights"])
    assert checkpoint
    return checkpoint


def _config(checkpoint: Checkpoint, changes: Mapping[str, Any]) -> Config:
    flat = checkpoint.header["config"]["settings"]
    if "agent.risk_in_target" in flat:  # No more targets are made, so none can forbid a risk.
        flat = flat | {"agent.risk_in_target": False}
    return override(Config.from_flat(flat), changes)


def _policy(checkpoint: Checkpoint, config: Config) -> Policy:
    spec = Spec.from_json(checkpoint.header["config"]["spec"])
    devices.current()
    learner = config.agent.build(spec, run_steps=config.run_steps)
    return Policy(learner, states.weights_from_plain(checkpoint.load("weights")))
