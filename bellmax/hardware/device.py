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
from bellmax.hardware.precision import in_32_bits

_CPU_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # Run operations in sequence: spreading small ones over threads costs more than it saves.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # YNNPACK's matrix products are quicker than XLA's own; its fused reductions are slower.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_OPTIONAL_SHARE = 0.9  # The rest of the free memory is left for evaluation and fragmentation.

_sharers: contextvars.ContextVar[int] = contextvars.ContextVar("sharers", default=1)


class Numerics(NamedTuple):
    """How an accelerator computes. A CPU is always deterministic, and multiplies in float32.

    Attributes:
      deterministic: whether a GPU uses only kernels that give the same bits every time.
      matmul_precision: JAX's name for the precision of float32 products and convolutions.
    """

    deterministic: bool
    matmul_precision: str


EXACT = Numerics(deterministic=True, matmul_precision="float32")


def prepare() -> None:
    """Turns off asynchronous dispatch on a CPU, which costs more than a small network does.

    JAX reads the option only once, when it starts.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def keep_to_the_cpu() -> None:
    """Prevents this process from opening an accelerator. Its child processes still can."""
    jax.config.update("jax_platforms", "cpu")


@contextlib.contextmanager
def without_preallocation() -> Iterator[None]:
    """Makes JAX allocate GPU memory on demand, if it starts inside this block."""
    is_ours = _PREALLOCATE not in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        yield
    finally:
        if is_ours:
            del os.environ[_PREALLOCATE]


def claim_process(name: str | None) -> None:
    """Keeps accelerators closed if `name` is the CPU. Use it only in Bellmax's own processes."""
    if _is_cpu(name):
        keep_to_the_cpu()


def start(name: str | None) -> None:
    """Starts JAX for work on the device `name`, in a process that may also do other work.

    JAX opens all its platforms together, and only once. If `name` is the CPU, an accelerator stays
    available to the rest of the program, but its memory is not reserved and its failure is ignored.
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


def _find(name: str) -> Any:
    """Returns the device called `cpu`, `gpu`, `gpu:1` or `tpu`."""
    kind, _, index = name.lower().partition(":")
    try:
        return jax.local_devices(backend=kind)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError):
        found = sorted({"cpu:0", *(f"{d.platform}:{d.id}" for d in jax.local_devices())})
        advice = accelerators.diagnose() or "For an accelerator, install the cuda or tpu extra."
        raise UserError(
            f"There is no device {name!r}; JAX sees {', '.join(found)}. {advice}"
        ) from None


def using(name: str | None) -> contextlib.AbstractContextManager:
    """Runs a block on the device `name`. Without an index, seeds may use several devices."""
    start(name)
    if name is None or name == "auto":
        accelerators.warn_if_unused()
        return contextlib.nullcontext()
    device = _find(name)
    is_default = ":" not in name and device == current()
    return contextlib.nullcontext() if is_default else jax.default_device(device)


def current() -> Any:
    """Returns the current device, and starts JAX if necessary."""
    prepare()
    return jax.default_device.value or jax.local_devices()[0]


def platform() -> str:
    """Returns the current device's platform: cpu, gpu or tpu."""
    return current().platform


def describe(device: Any) -> str:
    """Names a device for a run's record, as in "4 x gpu (Tesla T4)"."""
    kind = "cpu" if device.platform == "cpu" else f"{device.platform} ({device.device_kind})"
    return f"{sharding.count()} x {kind}" if sharding.count() > 1 else kind


def spread() -> list[Any]:
    """Lists a device for each independent job that can run at once. A CPU counts once per core."""
    device = current()
    if whole := sharding.sharding():  # The devices share each job instead.
        return [whole]
    found = jax.local_devices(backend=device.platform)
    if len(found) > 1 and not jax.default_device.value:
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
    """Calls `jax.jit` with the compiler options that suit the current device.

    Args:
      function: what to compile.
      numerics: how an accelerator computes it.
      tuned: whether a CPU uses the compiler options that were fastest in benchmarks.
      threads: whether a CPU splits operations over its cores, which for small ones is slower.
      small: whether a CPU sums each array in a single pass, which for small arrays is quicker.
      **options: further arguments for `jax.jit`.
    """
    function = in_32_bits(function)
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
    """Returns the bytes that a call allocates: temporaries, and outputs that reuse no input.

    On a CPU, it also makes the allocator keep the temporaries' memory between calls.
    """
    if not (usage := compiled.memory_analysis()):
        return 0
    if platform() == "cpu":
        memory.reuse_blocks(usage.temp_size_in_bytes)
    return usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes


def free_bytes() -> float:
    """Returns the bytes that JAX can still allocate on the accelerator, or infinity if unknown."""
    usage = current().memory_stats() or {}
    return usage.get("bytes_limit", float("inf")) - usage.get("bytes_in_use", 0)


@contextlib.contextmanager
def shared_by(runs: int) -> Iterator[None]:
    """Declares that this many runs share the accelerator, which JAX cannot see for itself."""
    token = _sharers.set(runs)
    try:
        yield
    finally:
        _sharers.reset(token)


def require_memory(
    needs: Mapping[str, float], host_needs: Mapping[str, float], *, optional: bool = False
) -> None:
    """Raises UserError unless `needs` fit on the current device and `host_needs` on the host.

    Both map flags to the bytes that they account for. `optional` needs may use only this run's
    share of the free memory.
    """
    if platform() == "cpu":
        return memory.require(memory.add(host_needs, needs))
    memory.require(host_needs)
    room = free_bytes() * (_OPTIONAL_SHARE / _sharers.get() if optional else 1)
    if problem := memory.shortage(needs, room, "the accelerator's memory"):
        raise memory.AcceleratorShortageError(problem)


@functools.cache
def _is_known(name: str, value: Any) -> bool:
    """Checks that this version of XLA has a compiler option, and can compile a barrier with it."""
    try:
        jax.jit(jax.lax.optimization_barrier, compiler_options={name: value}).lower(0).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
