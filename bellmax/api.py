"""The Python functions that train, load and evaluate agents."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, overload

from bellmax import presets
from bellmax.agents import CVaR
from bellmax.config import Config
from bellmax.datasets.bridge import have_same_spaces, note_other_env
from bellmax.errors import UserError
from bellmax.hardware.device import start, using
from bellmax.hardware.hosts import Topology
from bellmax.offline import training
from bellmax.policies import evaluation
from bellmax.policies.policy import Policy
from bellmax.policies.video import VideoRecorder
from bellmax.presets.resolve import describe_given
from bellmax.runs.progress import Progress
from bellmax.runs.reading import Run, Trained, check_changes, first_env_of
from bellmax.runs.watching.callbacks import Callback
from bellmax.settings import Settings, flatten, override, setting
from bellmax.settings.values import parse_seeds
from bellmax.spaces import limits
from bellmax.storage.folder import RunFolder, fresh_path

__all__ = ["Policy", "Run", "configure", "evaluate", "load", "train"]


def configure(*, settings: Mapping[str, Any] | None = None, **named: Any) -> Config:
    """Builds the `Config` that `train` would use, without training.

    It applies the preset for the agent and the environment, and then the given settings. Use it to
    inspect a run's settings, or to drive a loop of your own.

    ```python
    config = bellmax.configure(agent="dqn", env="CartPole-v1", settings={"agent.gamma": 0.9})
    ```

    Args:
      settings: settings by dotted name. They take precedence over `named`.
      **named: settings whose names have no dot, such as `agent`, `env`, `steps` or `preset`.

    Returns:
      The complete, validated settings of the run.

    Raises:
      UserError: if a name is unknown, or a value or a combination is invalid.
    """
    return presets.configure({**named, **(settings or {})})


@overload
def train(
    agent: Any = None, env: Any = None, *, dry_run: Literal[True], **options: Any
) -> None: ...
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
    num_devices: int = 1,
    num_hosts: int = 1,
    host_index: int = 0,
    coordinator: str | None = None,
    progress: bool = True,
    callback: Callable[..., Any] | None = None,
    dry_run: bool = False,
    **named: Any,
) -> Run | list[Run] | None:
    """Trains an agent, or resumes the run that `out` holds.

    Settings start from the preset for the agent and the environment, and those given here override
    it. With `data`, the agent learns offline from that data set, and `env` is only for evaluation.

    ```python
    run = bellmax.train("dqn", "CartPole-v1", steps=50_000)
    ```

    Args:
      agent: a name, `module:Name`, or a settings object. An object keeps all its own values: the
        preset then gives only the settings outside the agent.
      env: a Gymnasium id, `module:Id`, or a function that builds an environment.
      out: the run folder; by default a new one under `runs/`.
      seeds: several seeds, such as `range(16)` or `"0-3,7"`. Each gets the run folder `out/seed-N`.
      settings: any flag of `bellmax train` by its dotted name, as in `{"agent.gamma": 0.9}`.
      device: the device to train on: `cpu`, `gpu`, `gpu:1` or `tpu`. The default is JAX's first.
      num_devices: how many of this host's devices share each update.
      num_hosts: how many processes share the updates and the environments. Each calls `train`.
      host_index: this process's number among them. Host 0 writes the run.
      coordinator: `ADDRESS:PORT`, where host 0 listens for the others.
      progress: whether to report on standard error.
      callback: a function that is called with each logged record (a dict), including evaluations.
        If it returns True, the run is saved and stops, and can be resumed. A parameter named
        `policy` receives the current `Policy`, and one named `seed` receives the run's seed.
      dry_run: whether to only check the run: everything is built and the loss is traced, but
        nothing is trained or written.
      **named: more flags, such as `steps=50_000`, `start_from="runs/old"` or `data="data/logs"`.

    Returns:
      The run or, with `seeds`, a list of runs sorted by seed. A dry run returns None.

    Raises:
      UserError: for bad input, before anything is written.
      RunError: if training cannot go on. The last healthy weights are saved first.
      Interrupted: after a signal, once the run is saved.
    """
    topology = Topology(
        num_devices=num_devices, num_hosts=num_hosts, host_index=host_index, coordinator=coordinator
    )
    if out is None and topology.num_hosts > 1:
        raise UserError("Several --num_hosts need an --out on a disk that they share.")
    chosen = {name: value for name, value in (("agent", agent), ("env", env)) if value is not None}
    topology.join()  # This must precede anything that starts JAX, as building an environment may.
    start(device)
    watcher = None if callback is None else Callback(callback)
    given = {**chosen, **named, **(settings or {})}
    config = presets.configure(given, out)
    if out is None:
        which = f"seed{config.seed}" if seeds is None else "seeds"
        source = Path(config.data).name if config.data else config.task().name
        out = fresh_path(config.agent.choice_name, source, which)
    elif not str(out).strip():
        raise UserError("--out is empty. Name a folder, or leave the flag out.")
    folders = {config.seed: RunFolder(Path(out))}
    if seeds is not None:
        if "seed" in given:
            raise UserError("--seeds takes the place of --seed. Remove one of them.")
        if folders[config.seed].read_config():
            raise UserError(f"{out} holds a single run. Use another --out for --seeds.")
        folders = {seed: RunFolder(Path(out, f"seed-{seed}")) for seed in parse_seeds(seeds)}
    with topology.at_work(device):
        config.check_copies()
        bar, decided = Progress(shown=progress), describe_given(given, out)
        training.train(config, folders, bar, decided, callback=watcher, dry_run=dry_run)
    if dry_run:
        return None
    runs = [Run(folder.path) for folder in folders.values()]
    return runs[0] if seeds is None else runs


def load(
    run: str | os.PathLike[str],
    *,
    risk: Any = None,
    checkpoint: str = "last",
    stochastic: bool | None = None,
) -> Policy:
    """Loads a trained policy.

    Args:
      run: a run folder, or the folder of an exported policy.
      risk: a risk measure that replaces the one used in training. Give a name such as `"cvar"`, or
        an object such as `CVaR(level=0.1)`. It needs a distributional agent.
      checkpoint: `"last"`, or `"best"` for the weights with the best evaluation in training.
      stochastic: whether the policy samples its actions; by default as the run's evaluation did.

    Returns:
      The policy, ready to act on raw observations.

    Raises:
      UserError: if the folder holds no policy, or the agent cannot use `risk`.
    """
    trained = Trained.open(run, checkpoint)
    changes = {"agent.risk": risk, "eval_stochastic": stochastic}
    return trained.policy(trained.config({n: x for n, x in changes.items() if x is not None}))


def evaluate(
    run: str | os.PathLike[str] | Policy,
    *,
    env: Any = None,
    checkpoint: str = "last",
    episodes: int = 10,
    epsilon: float | None = None,
    seed: int = 0,
    video: str | os.PathLike[str] | None = None,
    distributions: bool = False,
    settings: Mapping[str, Any] | None = None,
    device: str | None = None,
    cvar_level: float | None = None,
) -> dict[str, Any]:
    """Plays whole episodes with a trained policy, and reports their raw, undiscounted returns.

    The result holds `mean_return`, `std_return` and `mean_length`; the lists `returns` and
    `lengths`; the returns' `quantiles` by level, and their `cvar` at `cvar_level`; and
    `cut_episodes`, the number that reached `eval_episode_steps`. It records `episodes`, `epsilon`,
    `env`, `protocol`, `checkpoint`, and the `steps` that the policy was trained for. The 57 Atari
    games add `human_normalized`, unless a lowered `eval_episode_steps` truncated a game. A video
    adds its path as `video`, and its episode's return as `video_return`.

    Args:
      run: a run folder, the folder of an exported policy, or a `Policy`.
      env: the environment; by default the one that it was trained on.
      checkpoint: as in `load`.
      episodes: how many to play.
      epsilon: the probability of a random action; by default the run's `eval_epsilon`.
      seed: the seed of the episodes.
      video: a `.gif` or `.mp4` file for the first episode.
      distributions: whether the video shows each action's return distribution.
      settings: changes by dotted name to `agent.risk`, `env`, `env_args`, `max_episode_steps`,
        `wrappers`, `frame_stack`, `masks`, `protocol`, `num_envs`, `eval_stochastic` or
        `eval_episode_steps`.
      device: as in `train`.
      cvar_level: `cvar` is the mean return of this fraction of the episodes, taking the worst. The
        default is the policy's own CVaR level, or else 0.25.

    Returns:
      The results, by the names above.

    Raises:
      UserError: if the folder holds no policy, a setting cannot be changed after training, or the
        environment is missing or has other spaces than the policy was trained on.
      RunError: if the environment fails.
    """
    start(device)
    trained = Trained.open(run, checkpoint)
    changes = {**(settings or {}), **({} if env is None else {"env": env})}
    check_changes(changes)
    given = {"episodes": episodes, "epsilon": epsilon, "seed": seed, "cvar_level": cvar_level}
    options = override(EvalOptions(), given | {"video": video, "distributions": distributions})
    changes["eval_episodes"] = options.episodes
    if options.epsilon is not None:
        changes["eval_epsilon"] = options.epsilon
    config = trained.config(changes)
    task, spec = config.task(), trained.spec
    if not have_same_spaces(task.spec, spec) and not config.data:
        raise UserError(
            f"{task.name} has other observations or actions than this policy was trained on. "
            "Evaluate it on an environment with the same spaces."
        )
    note_other_env(trained.data_origin, task.name)
    trained_on = first_env_of(run, changes)
    with using(device):
        policy, recorder = trained.policy(config), None
        if options.video is not None:
            recorder = VideoRecorder(options.video, policy, distributions=options.distributions)
        result = evaluation.evaluate(
            policy, task, config, seed=options.seed, recorder=recorder, trained_on=trained_on
        )
    assert result
    evaluation.warn_of_hidden_state(task, config, trained_on)
    if recorder:
        recorder.save()
        result |= {"video": str(recorder.path), "video_return": recorder.score}
    level = options.cvar_level or flatten(config).get("agent.risk.level", CVaR.level)
    result |= evaluation.describe_risk(result["returns"], level)
    return result | {
        "episodes": options.episodes,
        "epsilon": config.eval_epsilon,
        "env": task.name,
        "protocol": config.protocol.choice_name if config.protocol else None,
        "checkpoint": checkpoint,
        "steps": trained.header["steps"],
    }


class EvalOptions(Settings):
    """The options of `evaluate`, which are also the flags of `bellmax eval`."""

    episodes: int = setting(
        10, "The number of episodes.", at_least=1, at_most=limits.MOST_EVALUATION_EPISODES
    )
    epsilon: float | None = setting(
        None, "The probability of a random action; none is the run's.", at_least=0, at_most=1
    )
    seed: int = setting(0, "The seed of the episodes.", at_least=0)
    video: str | None = setting(None, "A .gif or .mp4 file to record the first episode in.")
    distributions: bool = setting(False, "The video shows each action's return distribution.")
    cvar_level: float | None = setting(
        None,
        "The fraction of worst episodes in the CVaR; none is the policy's, or 0.25.",
        above=0,
        at_most=1,
    )

    def check(self) -> None:
        if self.distributions and self.video is None:
            raise UserError("--distributions are drawn in a video. Add --video=FILE.gif.")
