"""Detecting an accelerator that JAX cannot use, and saying how to fix that."""

import contextlib
import functools
import logging
import os
from pathlib import Path

import jax

from bellmax.settings.dependencies import version_of

_ROOT = Path("/")
_NVIDIA_FILES = ("dev/nvidia[0-9]*", "usr/lib/wsl/lib/libcuda.so*")  # On Linux, and in WSL.
_CUDA_EXTRAS = ("cuda13", "cuda12")
_OLD_DRIVERS = "With a driver before 580, or a GPU older than a T4, use cuda12 and not cuda13."
# Google's network cards and disks have the same PCI vendor as its TPUs.
_GOOGLE = "0x1ae0"
_TPU_DEVICES = ("0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")

_log = logging.getLogger("bellmax")


@functools.cache
def warn_if_unused() -> None:
    """Logs the result of `diagnose`, if there is one, once per process."""
    if message := diagnose():
        _log.warning("%s", message)


def diagnose() -> str | None:
    """Explains why JAX cannot use this machine's accelerator, and gives the command that fixes it.

    On a machine that has an accelerator, this starts JAX's backends.

    Returns:
      None if there is no accelerator, if JAX uses it, or if the user has chosen the CPU through
      `JAX_PLATFORMS` or `CUDA_VISIBLE_DEVICES`.
    """
    platforms = jax.config.values["jax_platforms"] or ""
    if platforms.split(",")[0] == "cpu":
        return None
    if _has_nvidia_gpu():
        return _diagnose_gpu()
    return _diagnose_tpu() if _has_tpu() and not _is_accelerated() else None


def _diagnose_gpu() -> str | None:
    jaxlib = version_of("jaxlib")
    plugins = {
        extra: found for extra in _CUDA_EXTRAS if (found := version_of(f"jax-{extra}-plugin"))
    }
    # A plug-in of another version may still list the GPU, and fail only once it computes.
    if plugins and jaxlib not in plugins.values():
        extra, version = next(iter(plugins.items()))
        return (
            f"JAX cannot use this machine's NVIDIA GPU: jax-{extra}-plugin is {version}, and "
            f"jaxlib is {jaxlib}. {_install(extra)}"
        )
    if _is_accelerated():
        return None
    if not plugins:
        return (
            "JAX cannot use this machine's NVIDIA GPU: its CUDA plug-in is not installed. "
            f"{_install(_CUDA_EXTRAS[0])} {_OLD_DRIVERS}"
        )
    return (
        "JAX cannot use this machine's NVIDIA GPU: its CUDA plug-in did not start. Check with "
        "nvidia-smi that the driver works and memory is free. CUDA's libraries may be missing, or "
        f"hidden by others in LD_LIBRARY_PATH. {_install(next(iter(plugins)))} {_OLD_DRIVERS}"
    )


def _diagnose_tpu() -> str:
    cause = "libtpu is not installed"
    if libtpu := version_of("libtpu"):
        cause = (
            f"another process holds it, or libtpu {libtpu} does not match jaxlib "
            f"{version_of('jaxlib')}"
        )
    return f"JAX cannot use this machine's TPU: {cause}. {_install('tpu')}"


def _install(extra: str) -> str:
    """Returns the installation advice. It pins JAX's version, so that pip does not replace it."""
    return f'Run pip install "jax[{extra}]=={version_of("jax")}", then restart Python.'


def _has_nvidia_gpu() -> bool:
    """Checks for an NVIDIA GPU that the user has not hidden."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    if visible.strip().lower() in ("", "-1", "none"):
        return False
    return any(any(_ROOT.glob(pattern)) for pattern in _NVIDIA_FILES)


def _has_tpu() -> bool:
    for folder in _ROOT.glob("sys/bus/pci/devices/*"):
        with contextlib.suppress(OSError):  # A sandbox may list a device and hide its files.
            vendor, device = ((folder / name).read_text().strip() for name in ("vendor", "device"))
            if vendor == _GOOGLE and device in _TPU_DEVICES:
                return True
    return False


def _is_accelerated() -> bool:
    try:
        return jax.default_backend() != "cpu"
    except RuntimeError:  # A plug-in is installed, but failed to start.
        return False
