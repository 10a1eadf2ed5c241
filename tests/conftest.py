import functools
import gc
import os
from pathlib import Path

import flax
import hypothesis
import jax
import jax.experimental.compilation_cache.compilation_cache
import pytest

from bellmax.hardware import device, memory
from bellmax.launch import main
from bellmax.settings import flatten
from bellmax.training.host import updater
from bellmax.training.host.programs import Programs

# Most of the tests' time is compilation, which these halve. Later versions lack the second.
QUICK = ["--xla_backend_optimization_level=0"]
QUICK += ["--xla_cpu_use_fusion_emitters=false"] * (jax.__version_info__ < (0, 11))
MAPS = Path("/proc/self/maps")
MOST_MAPS = 30_000  # Linux allows 65,530 by default, and one module may add thousands.
# Names and source lines, which only a profiler reads, take a tenth of the tracing.
os.environ |= {"JAX_TRACEBACK_IN_LOCATIONS_LIMIT": "0", "FLAX_PROFILE": "false"}
jax.config.update("jax_traceback_in_locations_limit", 0)
flax.linen.disable_named_call()
gc.set_threshold(100_000)  # Tracing makes many objects, and few of them are garbage.
jax.config.update("jax_cpu_enable_async_dispatch", False)
hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        action="store_true",
        help="run only the tests marked `accelerator`, on JAX's default device",
    )


def pytest_configure(config):
    """Chooses the device, for this process and for those that it starts."""
    if config.getoption("accelerator"):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        if "PYTEST_XDIST_WORKER" not in os.environ:
            config.pluginmanager.register(ResultLines())
    else:
        os.environ.setdefault("XLA_FLAGS", " ".join(QUICK))
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")


def pytest_ignore_collect(collection_path, config):
    """The other files need packages that a machine with an accelerator should not have to get."""
    if config.getoption("accelerator") and collection_path.match("test_*.py"):
        return "mark.accelerator" not in collection_path.read_text(encoding="utf-8")
    return None


def pytest_collection_modifyitems(config, items):
    marks = {item: item.get_closest_marker("accelerator") for item in items}
    if config.getoption("accelerator"):
        items[:] = sorted(filter(marks.get, items), key=lambda item: marks[item].args)
    else:
        items[:] = [item for item in items if not (marks[item] and marks[item].kwargs.get("only"))]


class ResultLines:
    """Prints each result at once, so that a run that is cut off still names every failure."""

    def pytest_runtest_logstart(self, nodeid):
        print(f"\nresult: started\t{nodeid}", flush=True)

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = " ".join(str(crash.message if crash else report.longrepr or "").split())
            outcome = "FAILED" if report.failed else report.outcome
            detail = f"({report.duration:.0f} s) {reason[:300]}"
            print(f"\nresult: {outcome}\t{report.nodeid}\t{detail}", flush=True)


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory, pytestconfig):
    """Most tests compile the same few programs, in this process and in those that they start."""
    base = tmp_path_factory.getbasetemp()
    folder = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled")
    folder = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", folder)
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    if pytestconfig.getoption("accelerator"):
        return  # An exact resume must hold although two processes have each compiled the run.
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.experimental.compilation_cache.compilation_cache.reset_cache()


class SharedPrograms(Programs):
    """Compiles once for each shape of batch."""

    @functools.cached_property
    def _known(self):
        return {}

    def compile(self, batches):
        shapes = repr(jax.tree.map(lambda x: (x.shape, x.dtype), batches))
        if shapes not in self._known:
            self._known[shapes] = super().compile(batches)
        return self._known[shapes]


@pytest.fixture(scope="session", autouse=True)
def shared_programs():
    """Many tests train one agent again and again, and tracing it takes longer than their runs."""
    known = {}

    def programs(learner, **options):
        agent, hardware = learner.agent, (device.platform(), device._CPU_OPTIONS)
        key = repr((agent.choice_name, flatten(agent), learner.spec, options, hardware))
        if ":<" in key or "<locals>" in key:  # Such a name may stand for several things.
            return Programs(learner, **options)
        if key not in known:
            known[key] = SharedPrograms(learner, **options)
        return known[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(updater, "Programs", programs)
        patch.setattr(memory, "give_back", lambda: None)  # It would walk all that is shared.
        yield known


@pytest.fixture(scope="module", autouse=True)
def bounded_programs(shared_programs):
    """Frees all compiled programs before the process runs out of memory mappings.

    Each XLA kernel on a CPU takes three mappings, and at Linux's limit the compiler crashes.
    """
    yield
    if MAPS.exists() and MAPS.read_bytes().count(b"\n") > MOST_MAPS:
        shared_programs.clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def own_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capsys):
    """Runs a command line, and gives its status, standard output and standard error."""

    def run(*arguments):
        return main.run(arguments), *capsys.readouterr()

    return run


@pytest.fixture
def optimised(monkeypatch):
    """For a test that computes for longer than it compiles."""
    monkeypatch.setitem(device._CPU_OPTIONS, "xla_backend_optimization_level", 3)
