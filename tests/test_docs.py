"""Every code block in the README, the manual and the docstrings runs."""

import ast
import doctest
import importlib
import pkgutil
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal
from tiers import quick_first, slow

import jaxpool
import jaxpool.linen
import jaxpool.nnx

pytestmark = pytest.mark.usefixtures("quick_compiler")

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), ROOT / "CONTRIBUTING.md"]
MODULES = [info.name for info in pkgutil.walk_packages(jaxpool.__path__, "jaxpool.")]
# Its example runs in `onnx_cases.py`, in a process of its own.
MODULES.remove("jaxpool.onnx")
NEEDS_TORCH = "jaxpool._tools.ports.compare"


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def _default_dtypes():
    """The examples show what JAX prints by default."""
    with jax.enable_x64(False):
        yield


class ToSixDigits(doctest.OutputChecker):
    """A GPU divides by a reciprocal, so its last digit can differ, and with it NumPy's spacing."""

    def check_output(self, want, got, optionflags):
        def shortened(text):
            number = r" *(-?\d+\.(?!\.)\d*(?:e[-+]\d+)?) *"
            return re.sub(number, lambda found: f"<{float(found[1]):.6g}>", text)

        pairs = [(want, got), (shortened(want), shortened(got))]
        return any(doctest.OutputChecker.check_output(self, *p, optionflags) for p in pairs)


def test_an_example_may_differ_in_its_last_digit_only():
    def passes(got):
        return ToSixDigits().check_output("Array([4. , 0.6], dtype=float32)", got, 0)

    assert passes("Array([3.9999998 , 0.60000004], dtype=float32)")
    assert not passes("Array([3.9999, 0.6   ], dtype=float32)")
    assert not passes("Array([4. , 0.6], dtype=float16)")


def run_doctests(tests):
    runner = doctest.DocTestRunner(ToSixDigits(), optionflags=doctest.ELLIPSIS)
    for test in tests:
        runner.run(test)
    assert runner.failures == 0
    return runner.tries


def docstrings(module):
    """A public function's `__module__` is `jaxpool`, so doctest would not find it where it is."""
    names = {name: getattr(jaxpool, name) for name in jaxpool.__all__}
    names |= {"jax": jax, "jnp": jax.numpy, "jaxpool": jaxpool, "nnx": nnx}
    file = importlib.import_module(module).__file__
    source = Path(file).read_text()
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef
    texts = (ast.get_docstring(n) for n in ast.walk(ast.parse(source)) if isinstance(n, kinds))
    parser = doctest.DocTestParser()
    tests = [parser.get_doctest(text, names, module, file, 0) for text in texts if text]
    assert sum(len(test.examples) for test in tests) == source.count(">>> ")
    return tests


@slow
def test_docstrings():
    assert run_doctests(
        t for module in MODULES if module != NEEDS_TORCH for t in docstrings(module)
    )


@slow
def test_docstrings_that_need_torch(torch):
    assert run_doctests(docstrings(NEEDS_TORCH))


@pytest.mark.parametrize("page", quick_first(PAGES), ids=lambda page: str(page.relative_to(ROOT)))
def test_sessions_in_a_page(page, request):
    if "import keras" in page.read_text():
        request.getfixturevalue("keras")
    # The README's other blocks have their own tests below.
    others = [kind for kind, _ in blocks(page) if kind != "pycon"]
    assert others == (["sh", "python"] if page.name == "README.md" else [])
    sessions = [code for kind, code in blocks(page) if kind == "pycon"]
    assert "".join(sessions).count(">>> ") == page.read_text().count(">>> ")
    run_sessions(page, [code for code in sessions if page != PAGES[0] or "torch" not in code])


def test_the_readmes_sessions_with_torch(torch):
    run_sessions(PAGES[0], [code for kind, code in blocks(PAGES[0]) if kind == "pycon"])


def run_sessions(page, sessions):
    text = "\n".join(sessions)
    # A report names the file that a model is in, and these examples are in none.
    text = re.sub(r"(?<=source) +| +model\.py:\d+ +", "...", text)
    test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    assert run_doctests([test]) == text.count(">>> ")


def test_the_readmes_grid_names_real_pools():
    names = re.findall(r"`(\w+_pool)`", PAGES[0].read_text())
    assert len(names) >= 28 and set(names) <= set(jaxpool.__all__)


def test_the_readme_example_prints_what_it_says():
    printed = []
    exec(dict(blocks(PAGES[0]))["python"], {"print": printed.append})
    assert_close(printed[0], [1 / 3, 1 / 3, 1 / 3, 0])
    assert [(e.shape, e.dtype) for e in printed[1].entries] == [((1, 1, 1, 1), np.uint8)]
    assert_close(printed[2], printed[0] + 0.1)


@slow
def test_the_readme_commands_pass_a_dry_run(hatchling):
    for line in dict(blocks(PAGES[0]))["sh"].splitlines():
        program, *arguments = shlex.split(line, comments=True)
        command = {
            "make": ["make", "--dry-run", *arguments],
            "pip": [
                sys.executable,
                "-m",
                "pip",
                *arguments,
                "--dry-run",
                "--no-deps",
                "--no-build-isolation",
            ],
        }[program]
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


@slow
@pytest.mark.parametrize(
    ("window", "keeps_mask", "is_independent"),
    [
        ({"window_shape": 3, "ceil_mode": True}, False, True),
        ({"window_shape": 3, "strides": 2, "padding": [(1, 2)]}, False, True),
        ({"window_shape": 4, "strides": 1, "padding": "SAME"}, True, True),
        ({"window_shape": 3, "strides": 1, "padding": "CAUSAL"}, True, True),
        ({"window_shape": 3}, False, False),
        ({"window_shape": 3, "strides": 2, "padding": "SAME"}, False, False),
    ],
)
def test_the_table_of_what_batch_padding_changes(window, keeps_mask, is_independent):
    def summary(length):
        x, mask = np.pad(normal(7), (0, length - 7)), np.arange(length) < 7
        y = jaxpool.avg_pool(x, **window, mask=mask, axes=0, count_include_pad=False)
        mask = mask if keeps_mask else jaxpool.pool_mask(mask, **window, axes=0)
        return jaxpool.global_avg_pool(y, 0, mask=mask)

    assert np.allclose(summary(7), summary(12)) == is_independent
