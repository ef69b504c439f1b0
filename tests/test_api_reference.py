"""Every public name has its signature, arguments, result and an example in the API reference."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import textwrap
from pathlib import Path

import pytest
from test_package import HAS_ONNX, PUBLIC, public_fields

ROOT = Path(__file__).parents[1]
PAGES = "\n".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
ENTRIES = re.findall(r"^::: (\S+)", PAGES, re.MULTILINE)
NAMES = [
    f"jaxpool{suffix}.{name}"
    for suffix in PUBLIC
    for name in importlib.import_module(f"jaxpool{suffix}").__all__
    if name != "reference"
]


def documentation(path, seen=()):
    """The docstring of `path`, then those that it links to."""
    text = pkgutil.resolve_name(path).__doc__ or ""
    links = re.findall(r"\[`([\w.]+)`\]\[\]|\]\[([\w.]+)\]", text)
    targets = {"".join(link) for link in links} - {*seen, path}
    return "\n".join([text, *(documentation(target, (*seen, path)) for target in targets)])


def calls(value):
    """What a user calls: a function, or a layer's constructor and the layer; none for a result."""
    if not inspect.isclass(value):
        return [value]
    return [value.__init__, value.__call__] if "__call__" in dir(value) else []


@pytest.mark.parametrize("path", NAMES)
def test_a_public_name_has_a_whole_entry(path):
    value, (module, name) = pkgutil.resolve_name(path), path.rsplit(".", 1)
    assert path in ENTRIES or module in ENTRIES

    own = value.__doc__
    assert re.search(r"Examples:\n +>>> ", own)
    if not calls(value):
        assert all(f" {name}: " in own for name in public_fields(value))
        return
    assert name in own.split("Examples:")[1]
    if inspect.isclass(value):
        assert value.__call__.__doc__.startswith("Returns ")
    else:
        assert "Returns:\n" in own

    # Here, behind the links, or at the top of the page: as code, or as an entry under "Args".
    text = documentation(path) + pkgutil.resolve_name(module).__doc__
    described = re.findall(r"\w+", " ".join(re.findall(r"`[^`]*`|\n +\w+: ", text)))
    for call in calls(value):
        for parameter in inspect.signature(call).parameters.values():
            # The options of `to_onnx` are another library's.
            assert parameter.kind != parameter.VAR_KEYWORD or name == "to_onnx"
            # `parent` and `name` are Linen's own.
            if parameter.name not in ("self", "parent", "name"):
                assert parameter.name in described


def test_each_of_our_types_in_a_public_signature_has_an_entry():
    sources = "\n".join(file.read_text() for file in ROOT.glob("jaxpool/**/*.py"))
    ours = {"".join(name) for name in re.findall(r"(?m)^(?:class (\w+)|([A-Z]\w+) = )", sources)}

    used = set()
    entries = [entry for entry in ENTRIES if HAS_ONNX or ".onnx." not in entry]
    for value in map(pkgutil.resolve_name, {*NAMES, *entries}):
        if not inspect.isfunction(value) and not dataclasses.is_dataclass(value):
            continue
        (node,) = ast.parse(textwrap.dedent(inspect.getsource(value))).body
        for part in node.body if inspect.isclass(value) else [node]:
            name = getattr(part, "name", getattr(getattr(part, "target", None), "id", ""))
            if re.match("_[a-z]", name):
                continue
            own = ast.walk(part.args) if isinstance(part, ast.FunctionDef) else [part]
            annotations = [getattr(n, "annotation", None) for n in own]
            for annotation in filter(None, [*annotations, getattr(part, "returns", None)]):
                used |= {n.id for n in ast.walk(annotation) if isinstance(n, ast.Name)}
    assert {"Ints", "Padding", "SavedReport", "SummaryRow"} <= used & ours
    assert used & ours <= {entry.rsplit(".", 1)[1] for entry in ENTRIES}
