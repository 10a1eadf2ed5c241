"""If JAX cannot use an accelerator, Bellmax says why. These tests simulate the machines."""

import importlib.metadata

import jax
import pytest

from bellmax.hardware import accelerators

GPU = {"dev/nvidia3": ""}
WSL = {"usr/lib/wsl/lib/libcuda.so.1": ""}
TPU = {"sys/bus/pci/devices/4/vendor": "0x1ae0\n", "sys/bus/pci/devices/4/device": "0x0063\n"}
NETWORK_CARD = TPU | {"sys/bus/pci/devices/4/device": "0x0042\n"}
UNREADABLE = {"sys/bus/pci/devices/4/other": ""}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a machine's files, its packages and JAX's backend, which None keeps from starting."""

    def set_up(files, packages=(), backend="cpu", platforms=None):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        installed = {"jax": "0.7.2", "jaxlib": "0.7.2", **dict(packages)}

        def version(name):
            if name not in installed:
                raise importlib.metadata.PackageNotFoundError(name)
            return installed[name]

        def default_backend():
            if backend is None:
                raise RuntimeError("Unable to initialize backend")
            return backend

        monkeypatch.setattr(accelerators, "_ROOT", tmp_path)
        monkeypatch.setattr(importlib.metadata, "version", version)
        monkeypatch.setattr(jax, "default_backend", default_backend)
        jax.config.update("jax_platforms", platforms)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    chosen = jax.config.values["jax_platforms"]
    accelerators.warn_if_unused.cache_clear()
    yield set_up
    jax.config.update("jax_platforms", chosen)
    accelerators.warn_if_unused.cache_clear()


@pytest.mark.parametrize(
    ("files", "packages", "backend", "cause", "extra"),
    [
        (GPU, {}, "cpu", "plug-in is not installed", "cuda13"),
        (WSL, {}, "cpu", "plug-in is not installed", "cuda13"),
        (GPU, {"jax-cuda12-plugin": "0.6.2"}, "cpu", "is 0.6.2, and jaxlib is 0.7.2", "cuda12"),
        (GPU, {"jax-cuda13-plugin": "0.7.1"}, "gpu", "jax-cuda13-plugin is 0.7.1", "cuda13"),
        (GPU, {"jax-cuda13-plugin": "0.7.2"}, None, "nvidia-smi", "cuda13"),
        (TPU, {}, "cpu", "libtpu is not installed", "tpu"),
        (TPU, {"libtpu": "0.0.9"}, None, "libtpu 0.0.9 does not match jaxlib 0.7.2", "tpu"),
    ],
)
def test_diagnosis_names_the_cause_and_the_command(machine, files, packages, backend, cause, extra):
    machine(files, packages, backend)
    assert cause in accelerators.diagnose()
    assert f'pip install "jax[{extra}]==0.7.2"' in accelerators.diagnose()


@pytest.mark.parametrize(
    ("files", "packages", "backend"),
    [
        ({}, {}, "cpu"),
        ({"dev/nvidiactl": ""}, {"jax-cuda12-plugin": "0.6.2"}, "cpu"),
        (NETWORK_CARD, {}, "cpu"),
        (UNREADABLE, {}, "cpu"),
        (GPU, {"jax-cuda12-plugin": "0.7.2"}, "gpu"),
        (GPU, {"jax-cuda12-plugin": "0.6.2", "jax-cuda13-plugin": "0.7.2"}, "gpu"),
        (TPU, {"libtpu": "0.0.21.1"}, "tpu"),
    ],
)
def test_working_machine_gets_no_diagnosis(machine, files, packages, backend):
    machine(files, packages, backend)
    assert accelerators.diagnose() is None


@pytest.mark.parametrize(("platforms", "silent"), [("cpu", True), ("cuda,cpu", False), ("", False)])
@pytest.mark.parametrize("files", [GPU, TPU])
def test_choosing_the_cpu_gives_no_warning(machine, files, platforms, silent):
    machine(files, platforms=platforms)
    assert (accelerators.diagnose() is None) == silent


@pytest.mark.parametrize(("visible", "silent"), [("", True), ("-1", True), ("1", False)])
def test_hiding_the_gpu_gives_no_warning(machine, monkeypatch, visible, silent):
    machine(GPU)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert (accelerators.diagnose() is None) == silent


@pytest.mark.parametrize(("files", "warnings"), [(GPU, 1), ({}, 0)])
def test_a_process_is_warned_once(machine, monkeypatch, files, warnings):
    machine(files)
    said = []
    monkeypatch.setattr(accelerators._log, "warning", lambda form, text: said.append(form % text))
    accelerators.warn_if_unused()
    accelerators.warn_if_unused()
    assert said == [accelerators.diagnose()] * warnings
