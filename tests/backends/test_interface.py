"""The rules are the same on every platform: what differs is behind `_backends/interface.py`."""

import ast
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxpool
from jaxpool._rules.isolated_sums import with_isolated_gradient
from jaxpool._windows.window import Window

PACKAGE = Path(jaxpool.__file__).parent
# The modules of `_backends/` that hold the same code for every platform.
SHARED = {
    "interface",
    "barriers",
    "bits",
    "flags",
    "keys",
    "lookup",
    "ranks",
    "sparse",
    "taps",
}


def imported_back_ends(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
                if path[:2] == ["jaxpool", "_backends"]:
                    yield ".".join(path[2:3])


def test_no_rule_imports_a_platforms_back_end():
    rules = list(PACKAGE.glob("_rules/*.py"))
    assert "interface" in {name for file in rules for name in imported_back_ends(file)}
    for file in [*rules, *(PACKAGE / "_backends" / f"{name}.py" for name in SHARED)]:
        assert not set(imported_back_ends(file)) - SHARED, file


def test_no_rule_asks_which_tool_is_tracing_it():
    for file in [*PACKAGE.glob("_rules/*.py"), *PACKAGE.glob("_pools/*.py")]:
        nodes = ast.walk(ast.parse(file.read_text()))
        imports = (n for n in nodes if getattr(n, "module", None) == "jaxpool._arguments.mode")
        assert {alias.name for n in imports for alias in n.names} <= {"replaceable"}, file


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_only_a_cpu_isolates_a_sum_and_at_every_order(derivative, order):
    def fn(x):
        return with_isolated_gradient(Window.global_(x.shape, 0), x**4)

    for _ in range(order):
        fn = derivative(fn)
    x = np.ones(2, np.float32)
    for platform in ("cpu", "cuda", "tpu"):
        program = jax.export.export(jax.jit(fn), platforms=[platform])(x).mlir_module()
        assert ("optimization_barrier" in program) == (platform == "cpu")
    assert jax.jit(fn)(x).ravel()[0] == [4, 12, 24][order - 1]
