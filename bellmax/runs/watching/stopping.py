"""Tracks a run's best evaluation, and decides when the run is over."""

from collections.abc import Mapping
from typing import Any

from bellmax.config import Config


def with_evaluation(
    scores: Mapping[str, Any], result: Mapping[str, Any], counts: Mapping[str, int]
) -> dict[str, Any]:
    """Updates three entries of a checkpoint's header with an evaluation at the loop's `counts`.

    `evaluation` is the latest result, and `best` the best one, where a tie goes to the latest.
    `stale_evaluations` counts those since the best return last rose, once learning has begun.
    """
    score, best = result["mean_return"], scores["best"]
    is_stale = best and score <= best["mean_return"] and counts["updates"]
    if not best or score >= best["mean_return"]:
        best = {"steps": counts["steps"], "updates": counts["updates"], "mean_return": score}
        if result.get("stochastic"):
            best["stochastic"] = True
    return {
        "evaluation": {"steps": counts["steps"], **result},
        "best": best,
        "stale_evaluations": scores["stale_evaluations"] + 1 if is_stale else 0,
    }


def early_stop(config: Config, header: Mapping[str, Any]) -> str | None:
    """Returns the setting that stops a run, given its checkpoint's header or its summary."""
    last = header.get("evaluation")
    if last and last["steps"] == header["steps"]:
        if config.stop_at_return is not None and last["mean_return"] >= config.stop_at_return:
            return "stop_at_return"
        if config.patience and header["stale_evaluations"] >= config.patience:
            return "patience"
    if config.max_seconds and header["steps"] and header["seconds"] >= config.max_seconds:
        return "max_seconds"
    return None


def is_finished(config: Config, header: Mapping[str, Any]) -> bool:
    """Whether the run of `header` has finished, and `config` asks for no more."""
    if header.get("status") != "finished":
        return False
    is_spent = header["steps"] >= config.step_limit
    is_spent = is_spent or header["episodes"] >= (config.episodes or float("inf"))
    return is_spent or early_stop(config, header) is not None


def flags_to_raise(config: Config, header: Mapping[str, Any]) -> str:
    """Returns the flags that a finished run must raise to train further."""
    if setting := early_stop(config, header):
        return f"--{setting}"
    budgets = ["updates"] if config.data else ["steps", "episodes"]
    return " or ".join(f"--{name}" for name in budgets if vars(config)[name])
