import ast
import collections
import dataclasses
import graphlib
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import pytest
from helpers import value_and_gradient
from packaging.requirements import Requirement
from table import EVERY
from tiers import slow

import jaxpool

ROOT = Path(__file__).parents[1]
PUBLIC = ["", ".nnx", ".linen", ".compat.torch", ".compat.flax", ".reference", ".compat.torch_nn"]
# A GPU machine may lack the onnx extra. CI may not.
HAS_ONNX = bool(os.environ.get("CI") or importlib.util.find_spec("jax2onnx"))
PUBLIC += [".onnx"] * HAS_ONNX
X = jax.ShapeDtypeStruct((2, 8, 8, 1), "float32")


def signature(fn):
    parameters = inspect.signature(fn).parameters.values()
    # `parent` and `name` are Linen's own.
    kept = [
        p.replace(annotation=p.empty)
        for p in parameters
        if p.name not in ("self", "parent", "name")
    ]
    return inspect.Signature(kept)


def public_fields(cls):
    return [field.name for field in dataclasses.fields(cls) if not field.name.startswith("_")]


def public_api():
    for module in (importlib.import_module(f"jaxpool{suffix}") for suffix in PUBLIC):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                # The other classes are results, which users read and do not build.
                is_layer = "__call__" in dir(value)
                methods = (value.__init__, value.__call__) if is_layer else ()
                fields = "" if is_layer else public_fields(value)
                yield f"{path}{''.join(str(signature(m)) for m in methods)}{fields}"
            elif callable(value):
                yield f"{path}{signature(value)}{'.grad' * hasattr(value, 'grad')}"


def test_public_names_and_signatures_are_as_released():
    released = (ROOT / "tests/public_api.txt").read_text().splitlines()
    assert list(public_api()) == [line for line in released if HAS_ONNX or ".onnx." not in line]


LAYOUT = [
    ["__init__.py", "nnx.py", "linen.py", "onnx.py", "compat"],
    *([part] for part in ["_layers", "_tools", "_sites", "_hosts", "_pools", "_rules"]),
    *([part] for part in ["_primitive", "_backends", "_windows", "_arguments", "_stored.py"]),
]


def test_the_source_of_every_public_name_can_be_read():
    for module in (importlib.import_module(f"jaxpool{suffix}") for suffix in PUBLIC):
        for name in set(module.__all__) - {"reference"}:
            assert re.search(rf"(def|class) {name}\b", inspect.getsource(getattr(module, name)))


def imported_parts(file, parent=("jaxpool",)):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file} has a relative import"
            for alias in node.names:
                path = [*getattr(node, "module", "").split("."), *alias.name.split("."), "__init__"]
                path = tuple(filter(None, path))
                if path[: len(parent)] == parent:
                    yield path[len(parent)]


def test_imports_point_down_and_the_reference_stands_alone():
    levels = {part.removesuffix(".py"): i for i, parts in enumerate(LAYOUT) for part in parts}
    for file in ROOT.glob("jaxpool/**/*.py"):
        own = file.relative_to(ROOT).parts[1].removesuffix(".py")
        for part in set(imported_parts(file)) - {own}:
            assert own != "reference", f"{file} imports {part}"
            is_below = levels.get(part, 0) > levels[own]
            assert is_below or (own, part) == ("__init__", "reference"), f"{file} imports {part}"


def test_no_two_tools_import_each_other():
    imports = collections.defaultdict(set)
    for file in ROOT.glob("jaxpool/_tools/**/*.py"):
        own = file.relative_to(ROOT).parts[2].removesuffix(".py")
        imports[own] |= set(imported_parts(file, ("jaxpool", "_tools"))) - {own}
    # This raises on a cycle of any length.
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("plain") < order.index("onnx") < order.index("as_plain")


def test_a_types_name_means_one_thing_among_the_tools():
    counts = collections.Counter(
        name.lstrip("_")
        for part in ("_tools", "_sites", "_hosts")
        for file in ROOT.glob(f"jaxpool/{part}/**/*.py")
        for name in re.findall(r"^(?:class )?(_?[A-Z][a-z]\w*)(?:[(:]| =)", file.read_text(), re.M)
    )
    assert "Origin" in counts and [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("name", ["max 2/2", "avg reflected", "lp", "global stats", "segment max"])
def test_a_profile_names_a_pool_forward_and_backward(name):
    kind = jaxpool.find_sites(EVERY[name], X)[-1].kind
    program = jax.jit(lambda x: value_and_gradient(EVERY[name], x)).lower(X)
    text = program.as_text(debug_info=True)
    assert f"/jvp(jaxpool.{kind})/" in text and f"/transpose(jvp(jaxpool.{kind}))/" in text


@pytest.fixture(scope="module")
def unpacked_wheel(hatchling, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(folder / f"jaxpool-{jaxpool.__version__}-py3-none-any.whl") as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


@pytest.mark.parametrize(
    ("python", "extras"),
    [
        ("3.11", {"minilm", "resnet", "test"}),
        ("3.12", {"minilm", "resnet"}),
        ("3.13", {"minilm", "resnet"}),
    ],
)
def test_which_extras_install_torch(unpacked_wheel, python, extras):
    (built,) = importlib.metadata.distributions(path=[str(unpacked_wheel)])
    markers = [r.marker for r in map(Requirement, built.requires) if r.name == "torch"]
    assert extras == {
        extra
        for extra in ["", *built.metadata.get_all("Provides-Extra")]
        if any(marker.evaluate({"python_version": python, "extra": extra}) for marker in markers)
    }


@slow
def test_the_wheel_works_outside_the_checkout_without_torch_or_flax_imported(
    unpacked_wheel, tmp_path
):
    assert (unpacked_wheel / "jaxpool/py.typed").exists()
    script = """
import sys, jax, jaxpool, jaxpool.compat.torch, jaxpool.compat.flax
print(jaxpool.__file__, "torch" in sys.modules, "flax" in sys.modules)
print(jax.grad(lambda x: jaxpool.max_pool(x, 2, axes=0).sum())(jax.numpy.ones(2)))
"""
    environment = os.environ | {"PYTHONPATH": str(unpacked_wheel)}
    output = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
    )
    assert output == f"{unpacked_wheel}/jaxpool/__init__.py False False\n[0.5 0.5]\n"
