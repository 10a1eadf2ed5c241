"""Choosing a device, and compiling for it."""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax

from bellmax.errors import UserError
from bellmax.hardware import accelerators, memory, sharding
from bellmax.hardware.cores import count_cores

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # One sequence of operations: spreading small ones over threads costs more than it saves.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # YNNPACK's matrix products are quicker than XLA's own; its fused reductions are slower.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_OPTIONAL_SHARE = 0.9  # Of the free memory. The rest is for evaluation and for fragments.

_sharers: contextvars.ContextVar[int] = contextvars.ContextVar("sharers", default=1)


class Numerics(NamedTuple):
    """How an accelerator computes. A CPU is always deterministic, and multiplies in float32.

    Attributes:
      deterministic: whether a GPU keeps to kernels that give the same bits every time.
      matmul_precision: of float32 products and convolutions, by JAX's name for it.
    """

    deterministic: bool
    matmul_precision: str


EXACT = Numerics(deterministic=True, matmul_precision="float32")


def prepare() -> None:
    # Handing each call to another thread takes longer than a small network does. JAX reads this
    # once, when it starts, and it affects only the CPU.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def keep_to_the_cpu() -> None:
    """Keeps this process, though not those that it starts, from ever opening an accelerator."""
    jax.config.update("jax_platforms", "cpu")


@contextlib.contextmanager
def without_preallocation() -> Iterator[None]:
    """If JAX starts in this block, it takes a GPU's memory only as it needs it."""
    is_ours = _PREALLOCATE not in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_PREALLOCATE]


def claim_process(name: str | None) -> None:
    """For a process that is Bellmax's alone: if `name` is the CPU, no accelerator is opened."""
    if _is_cpu(name):
        keep_to_the_cpu()


def start(name: str | None) -> None:
    """Readies JAX for work on the device `name`, in a process that may also do other work.

    JAX opens all its platforms together and only once. So for the CPU, an accelerator stays
    available to the rest of the program, but none of its memory is taken, and it may fail to start.
    """
    prepare()
    if not _is_cpu(name):
        return
    try:
        with without_preallocation():
            jax.local_devices(backend="cpu")
    except RuntimeError:
        keep_to_the_cpu()


def _is_cpu(name: str | None) -> bool:
    return str(name).lower().partition(":")[0] == "cpu"


def select(name: str | None) -> Any:
    """The device `cpu`, `gpu`, `gpu:1` or `tpu`; by default, JAX's first."""
    start(name)
    if name in (None, "auto"):
        return jax.default_device.value or jax.local_devices()[0]
    kind, _, index = str(name).lower().partition(":")
    try:
        return jax.local_devices(backend=kind)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        found = sorted({"cpu:0", *(f"{d.platform}:{d.id}" for d in jax.local_devices())})
        cure = accelerators.cure() or "For an accelerator, install the cuda or tpu extra."
        raise UserError(
            f"There is no device {name!r}; JAX sees {', '.join(found)}. {cure}"
        ) from None


def using(name: str | None) -> contextlib.AbstractContextManager:
    """Runs on the device `name`. Without an index, seeds may spread over the default kind."""
    if name in (None, "auto"):
        prepare()
        accelerators.warn_if_unused()
    device = select(name)
    is_default = ":" not in (name or "") and device == current()
    return contextlib.nullcontext() if is_default else jax.default_device(device)


def current() -> Any:
    return select(None)


def platform() -> str:
    """The current device's: cpu, gpu or tpu."""
    return current().platform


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


def jit(
    function: Callable[..., Any],
    *,
    numerics: Numerics = EXACT,
    tuned: bool = True,
    threads: bool = True,
    small: bool = False,
    **options: Any,
) -> Any:
    """`jax.jit` for the current device.

    Args:
      function: what to compile.
      numerics: how an accelerator computes it.
      tuned: whether a CPU takes the compiler options that measured best.
      threads: whether a CPU splits operations over its cores, which for small ones is slower.
      small: whether its arrays are so small that a CPU is quicker to sum each in one pass.
      **options: those of `jax.jit`.
    """
    if platform() == "cpu":
        wanted = _cpu_options(threads=threads, small=small) if tuned else {}
        known = {name: value for name, value in wanted.items() if _is_known(name, value)}
        return jax.jit(function, compiler_options=known, **options)

    @functools.wraps(function)
    def at_precision(*arguments: Any) -> Any:
        with jax.default_matmul_precision(numerics.matmul_precision):
            return function(*arguments)

    is_exact = numerics.deterministic and platform() == "gpu"
    flags = {"xla_gpu_deterministic_ops": True} if is_exact else {}
    return jax.jit(at_precision, compiler_options=flags, **options)


def _cpu_options(*, threads: bool, small: bool) -> dict[str, Any]:
    options = dict(_CPU_OPTIONS)
    skipped_passes = ["cse_barrier_expander"]  # It drops barriers before operations are fused.
    if not threads:
        options["xla_cpu_multi_thread_eigen"] = False
        skipped_passes.append("cpu-parallel-task-assigner")
    if small:
        skipped_passes.append("tree_reduction_rewriter")
    return options | {"xla_disable_hlo_passes": ",".join(skipped_passes)}


def prepare_scratch(compiled: Any) -> int:
    """Gives the bytes that a call allocates: temporaries, and outputs that replace no input.

    A CPU reuses the temporaries' memory from now on.
    """
    if not (usage := compiled.memory_analysis()):
        return 0
    if platform() == "cpu":
        memory.reuse_blocks(usage.temp_size_in_bytes)
    return usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes


def free_bytes() -> float:
    """What JAX can still allocate on the current accelerator. One that does not say has room."""
    usage = current().memory_stats() or {}
    return usage.get("bytes_limit", float("inf")) - usage.get("bytes_in_use", 0)


@contextlib.contextmanager
def shared_by(runs: int) -> Iterator[None]:
    """Says that this many runs share the accelerator, which JAX cannot see for itself."""
    token = _sharers.set(runs)
    try:
        yield
    finally:
        _sharers.reset(token)


def require_memory(
    needs: Mapping[str, float], host_needs: Mapping[str, float], *, optional: bool = False
) -> None:
    """Raises unless `needs` fit on the current device, and `host_needs` on the host.

    Both are bytes by the flags that set them. What is `optional` must leave room for others.
    """
    if platform() == "cpu":
        return memory.require(memory.add(host_needs, needs))
    memory.require(host_needs)
    room = free_bytes() * (_OPTIONAL_SHARE / _sharers.get() if optional else 1)
    if problem := memory.shortage(needs, room, "the accelerator's memory"):
        raise memory.AcceleratorShortageError(problem)


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """XLA's options come and go between versions, and not every one can keep a barrier."""
    try:
        jax.jit(jax.lax.optimization_barrier, compiler_options={name: value}).lower(0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
