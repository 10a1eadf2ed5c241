"""Choosing a device, and compiling for it."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import jax

from bellmax.errors import UserError
from bellmax.hardware import sharding

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # One sequence of operations: spreading small ones over threads costs more than it saves.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # YNNPACK's matrix products are quicker than XLA's own; its fused reductions are slower.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


def prepare() -> None:
    # Handing each call to another thread takes longer than a small network does. JAX reads this
    # once, when it starts, and it affects only the CPU.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def select(name: str | None) -> Any:
    """The device `cpu`, `gpu`, `gpu:1` or `tpu`; by default, JAX's first."""
    prepare()
    if name in (None, "auto"):
        return jax.default_device.value or jax.local_devices()[0]
    platform, _, index = str(name).lower().partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        found = sorted({"cpu:0", *(f"{d.platform}:{d.id}" for d in jax.local_devices())})
        raise UserError(
            f"There is no device {name!r}; JAX sees {', '.join(found)}. For an accelerator, "
            "install the cuda or tpu extra."
        ) from None


def using(name: str | None) -> contextlib.AbstractContextManager:
    """Runs on the device `name`. Without an index, seeds may spread over the default kind."""
    device = select(name)
    is_default = ":" not in (name or "") and device == current()
    return contextlib.nullcontext() if is_default else jax.default_device(device)


def current() -> Any:
    return select(None)


def describe(device: Any) -> str:
    kind = "cpu" if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"
    return f"{sharding.count()} x {kind}" if sharding.count() > 1 else kind


def spread() -> list[Any]:
    """A device for each share of independent work. A CPU appears once for each of its cores."""
    device = current()
    if whole := sharding.sharding():  # They share each piece of work instead.
        return [whole]
    if (
        len(found := jax.local_devices(backend=device.platform)) > 1
        and not jax.default_device.value
    ):
        return found
    if device.platform != "cpu":
        return [device]
    return [device] * count_cores()


def count_cores() -> int:
    """Those that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def jit(function: Callable[..., Any], *, threads: bool = True, **options: Any) -> Any:
    """`jax.jit` with the compiler options that measured best on the current device.

    Without `threads`, a CPU does not split matrix products, which for small ones is quicker.
    """
    tuned = {}
    if current().platform == "cpu":
        wanted = _CPU_OPTIONS | ({} if threads else {"xla_cpu_multi_thread_eigen": False})
        tuned = {name: value for name, value in wanted.items() if _is_known(name, value)}
    return jax.jit(function, compiler_options=tuned, **options)


def scratch_bytes(compiled: Any) -> int:
    """The host's memory that a call of a compiled function takes for its temporaries."""
    usage = compiled.memory_analysis()
    return usage.temp_size_in_bytes if usage and current().platform == "cpu" else 0


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """XLA's options come and go between versions."""
    try:
        jax.jit(lambda: 0, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
