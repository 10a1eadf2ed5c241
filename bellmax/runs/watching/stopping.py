"""Decides when a run is over: its budget is spent, or a rule stops it early."""

from collections.abc import Mapping
from typing import Any

from bellmax.config import Config


def early_stop(config: Config, header: Mapping[str, Any]) -> str | None:
    """Returns the setting that stops a run, given its checkpoint's header or its summary."""
    last = header.get("evaluation")
    if last and last["steps"] == header["steps"]:
        if config.stop_at_return is not None and last["mean_return"] >= config.stop_at_return:
            return "stop_at_return"
        if config.patience and header.get("stale_evaluations", 0) >= config.patience:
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


def name_limit(config: Config, header: Mapping[str, Any]) -> str:
    """Returns the flags that a finished run must raise to train further."""
    if setting := early_stop(config, header):
        return f"--{setting}"
    budgets = ["updates"] if config.data else ["steps", "episodes"]
    return " or ".join(f"--{name}" for name in budgets if vars(config)[name])
