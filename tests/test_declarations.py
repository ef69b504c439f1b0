"""A pool is declared once, and has all of its parts."""

import ast
import re
from pathlib import Path

import jax
import pytest
from table import FIRST_ROWS, MODE

import jaxpool
import jaxpool.linen
import jaxpool.nnx
from jaxpool._pools.marks import DECLARED

ROOT = Path(__file__).parents[1]
# A public name with a declaration, or one that looks like a pool and should have one.
POOLS = [
    name
    for name in jaxpool.__all__
    if name in DECLARED or re.search(r"pool(_with_indices)?$", name)
]


def has_a_layer(api, name):
    classes = (getattr(api, each) for each in api.__all__)
    return any(getattr(cls, "_function", None) is getattr(jaxpool, name) for cls in classes)


@pytest.mark.parametrize("name", POOLS)
def test_a_pool_has_all_of_its_parts(name):
    pages = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    parts = {
        "a declaration, @site(...)": name in DECLARED,
        "a loop in jaxpool.reference": name in jaxpool.reference.__all__,
        "a layer in jaxpool.nnx": has_a_layer(jaxpool.nnx, name),
        "a layer in jaxpool.linen": has_a_layer(jaxpool.linen, name),
        "an entry on a page of docs/api/": f"::: jaxpool.{name}\n" in pages,
        "a row in tests/table.py": name in (*FIRST_ROWS, MODE.function),
    }
    if name == "segment_softmax":
        # It gives weights, and pools nothing.
        parts = {part: is_there for part, is_there in parts.items() if "a layer" not in part}
    missing = [part for part, is_there in parts.items() if not is_there]
    assert not missing, f"{name} lacks {'; '.join(missing)}."


@pytest.mark.parametrize("name", FIRST_ROWS)
def test_a_declaration_says_what_the_pool_gives(name):
    row, declared = FIRST_ROWS[name], DECLARED[name]
    results = jax.tree.leaves(jax.eval_shape(row, **row.draw(row.arrays, (1, 7, 7, 1))))
    kinds = "".join(result.dtype.kind for result in results)
    assert kinds.rstrip("i") == "f" * declared.values
    assert declared.picks == next((word for word in ("max", "min") if f"{word}_pool" in name), None)
    assert declared.picks == "max" or not declared.relu_may_move


def test_no_tool_tests_a_pools_name():
    files = [*ROOT.glob("jaxpool/_tools/**/*.py"), *ROOT.glob("jaxpool/_sites/*.py")]
    # Its advice goes by the names of torch's functions.
    files.remove(ROOT / "jaxpool/_tools/ports/advice.py")
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            where = f"{file}:{getattr(node, 'lineno', '')}"
            assert not (isinstance(node, ast.Constant) and node.value in POOLS), where
            if isinstance(node, ast.Compare):
                assert not re.fullmatch(r"'\w+' in [\w.]*kind", ast.unparse(node)), where
