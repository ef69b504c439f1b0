import contextlib
import gc
import importlib.util
import os
import sys
from pathlib import Path

import hypothesis
import jax
import pytest
from jax._src import compiler

from jaxpool._backends.cpu.loops import CPU
from jaxpool._backends.gpu import GPU
from jaxpool._backends.tpu import TPU
from jaxpool._primitive import operation

# Workers and subprocesses share one GPU. JAX reads this when it first uses a device.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# The threads of torch and NumPy spin while another test has their core.
os.environ["OMP_NUM_THREADS"] = "1"
jax.config.update("jax_num_cpu_devices", 4)
# So that convolutions and products on a GPU or TPU meet the same tolerances.
jax.config.update("jax_default_matmul_precision", "highest")

# Most of the time goes into compiling. Workers, subprocesses and later runs share what is compiled.
_CACHE = os.environ.setdefault(
    "JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache")
)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
jax.config.update("jax_compilation_cache_dir", _CACHE)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

# Tracing makes objects so fast that, by default, collecting them takes a good part of the run.
gc.set_threshold(100_000, 50, 100)

_SEEDED = {
    "derandomize": True,
    "deadline": None,
    "database": None,
    "suppress_health_check": list(hypothesis.HealthCheck),
}
for _name, _examples in {"quick": 3, "usual": 8, "thorough": 80}.items():
    hypothesis.settings.register_profile(_name, max_examples=_examples, **_SEEDED)


def pytest_collection_finish():
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="no slow tests, and few random cases")
    parser.addoption("--failures", metavar="FILE", help="add each failed test's name, at once")


def pytest_configure(config):
    tier = "quick" if config.getoption("quick") else "usual"
    hypothesis.settings.load_profile(config.getoption("hypothesis_profile") or tier)
    if config.getoption("failures") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(_FailureLog(config.getoption("failures")))


class _FailureLog:
    """A run that is cut short never prints its summary."""

    def __init__(self, path):
        self._path = path

    def pytest_runtest_logreport(self, report):
        if report.failed:
            with open(self._path, "a") as file:
                print(report.nodeid, file=file)

    pytest_collectreport = pytest_runtest_logreport


def _installed(name):
    """A GPU machine may lack a part of the test extra. CI may not."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


@pytest.fixture(scope="session")
def hatchling():
    return _installed("hatchling")


@pytest.fixture(scope="session")
def haiku():
    return _installed("haiku")


@pytest.fixture(scope="session")
def mlxtend():
    return _installed("mlxtend")


@pytest.fixture(scope="session")
def pandas():
    return _installed("pandas")


@pytest.fixture(scope="session")
def torch():
    return importlib.import_module("torch")


@pytest.fixture(scope="session")
def keras(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "jax")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        return _installed("keras")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    # The test extra holds torch on Python 3.11 only. There, its absence is a failure.
    may_skip = sys.version_info >= (3, 12) and importlib.util.find_spec("torch") is None
    for item in items:
        if "torch" in item.fixturenames:
            item.add_marker("torch")
            item.add_marker(pytest.mark.skipif(may_skip, reason="torch is not installed"))


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    """Thousands of live executables would use up the process's memory maps."""
    yield
    jax.clear_caches()
    # What is left will stay. Every check for a leak would otherwise walk through all of it.
    gc.collect()
    gc.freeze()


def _with_the_older_emitters(*args, usual=compiler.get_compile_options, **kwargs):
    """They write a fusion's loops straight to LLVM, and so compile much faster."""
    options = usual(*args, **kwargs)
    if jax.config.values["jax_disable_most_optimizations"]:
        options.env_option_overrides += [("xla_cpu_use_fusion_emitters", False)]
    return options


# Later versions no longer have them.
if jax.__version_info__ < (0, 11):
    compiler.get_compile_options = _with_the_older_emitters


@contextlib.contextmanager
def _llvms_optimiser(*, on):
    """On a CPU. XLA's own passes all still run."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", not on and jax.default_backend() == "cpu")
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(scope="module")
def quick_compiler():
    """For tests of what is traced, not of the machine code."""
    with _llvms_optimiser(on=False):
        yield


@pytest.fixture
def fast_code():
    """Undoes `quick_compiler`, for a test that spends longer running than compiling."""
    with _llvms_optimiser(on=True):
        yield


@pytest.fixture(params=["cpu", "gpu", "tpu"])
def backend(request, monkeypatch):
    """Compile every pool with one back end, whatever the device."""
    chosen = {"cpu": CPU, "gpu": GPU, "tpu": TPU}[request.param]
    monkeypatch.setattr(operation, "backend_for", lambda platform, devices: chosen)
    jax.clear_caches()
    # LLVM's x86 optimiser never sees the other back ends in use, and it miscompiles one of the
    # TPU's loops at a length of 5 with 2 channels.
    with contextlib.nullcontext() if request.param == "cpu" else _llvms_optimiser(on=False):
        yield request.param
    jax.clear_caches()
