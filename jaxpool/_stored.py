"""The names that pickles hold, and what it takes to load those of earlier versions.

A pickle names a class or a function by its module. So that private code can move, whatever is
pickled goes by a public path, or by a name that this module looks up.
"""

import copyreg
import functools
import importlib
import sys
import types
from typing import Any, TypeVar

Function = TypeVar("Function")

# What pickles call `jaxpool._stored.<name>`, and the module where that is defined today.
_HOMES = {
    "call_plainly": "_tools.as_plain",
    "equinox_twin_class": "_hosts.equinox",
    "Finding": "_tools.report.findings",
    "FirstDifference": "_tools.ports.matching",
    "GradientChecks": "_tools.report.arguments",
    "GradientSummary": "_tools.report.summary",
    "hookable_class": "_tools.layers.nnx",
    "LayerGradients": "_tools.layers.gradients",
    "LayerHook": "_tools.layers.nnx",
    "nnx_twin_class": "_hosts.nnx",
    "Origin": "_tools.report.origin",
    "Rewriter": "_tools.rewrite",
    "Row": "_tools.report.rows",
    "SavedArray": "_tools.saved",
    "SavedReport": "_tools.saved",
    "SummaryRow": "_tools.report.summary",
    "Swapper": "_tools.swap.swap",
    "Visit": "_tools.report.visits",
    "wrapped": "_sites.wrapping",
}


def _slopes_in_gradients(row: dict[str, Any]) -> Any:
    """An activation's slopes show wherever a gradient arrives. Elsewhere it is given one."""
    arriving, leaving = row["grad_output"], row["grad_input"]
    is_elementwise = getattr(arriving, "shape", None) == leaving.shape
    return ~(1000 * abs(leaving) < abs(arriving)) if is_elementwise else None


# The fields that a class has gained since it was first pickled. Each has its value for an older
# pickle, or a function that gives that from the other fields.
_ADDED_FIELDS: dict[str, dict[str, Any]] = {
    "Finding": {"source": None, "operation": None, "path": None},
    "GradientReport": {
        "unreached": (),
        "skipped": (),
        "_checks": None,
        "_grads": None,
        "_refusal": "This report was pickled before 0.6, and holds no grads. Make it again.",
    },
    "GradientSummary": {"_evidence": None},
    "Origin": {"path": None},
    "Row": {
        "loops": (),
        "has_slope": _slopes_in_gradients,
        "feature_axis": -1,
        "follows_a_product": False,
        "ends": (),
    },
    "SavedArray": {"line": "", "is_offloaded": False},
    "SummaryRow": {
        "dead_share": None,
        "non_finite_values": None,
        "largest": None,
        "feature_axis": -1,
    },
}


def stored(function: Function, module: str = __name__) -> Function:
    """Make pickles name a function as one of `module`. `_HOMES` lists this one's."""
    function.__module__ = module
    return function


class Stored(type):
    """The metaclass of a class that is public or in `_HOMES`, and that pickles know by its name.

    It keeps its own `__module__`, by which `inspect` finds its source.
    """

    def __init__(cls, name: str, *args: Any, **kwargs: Any) -> None:
        super().__init__(name, *args, **kwargs)
        if added := _ADDED_FIELDS.get(name):
            cls.__setstate__ = lambda self, state: self.__dict__.update(_completed(state, added))


def _completed(state: dict[str, Any], added: dict[str, Any]) -> dict[str, Any]:
    missing = {name: value for name, value in added.items() if name not in state}
    return state | {name: v(state) if callable(v) else v for name, v in missing.items()}


def _pickled_class(cls: type) -> Any:
    """A user's subclass is pickled as any class is."""
    return (named, (cls.__name__,)) if cls.__module__.startswith("jaxpool.") else cls.__qualname__


copyreg.pickle(Stored, _pickled_class)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxpool.{_HOMES[name]}"), name)


def named(name: str) -> Any:
    """What has that name today. Pickles call this."""
    return __getattr__(name) if name in _HOMES else getattr(sys.modules["jaxpool"], name)


def _kinds_before_0_4() -> frozenset[str]:
    """The default kinds, among which the sites of a stored wrapper are numbered."""
    default = importlib.import_module("jaxpool._sites.kinds").parse_kinds(None)
    return default - {"gelu", "sigmoid", "tanh"}


def _swapper_of_0_3(ties: Any, select: Any, allow_empty: bool) -> Any:
    return named("Swapper")(ties, select, allow_empty, _kinds_before_0_4(), activations=False)


def _call_with_hooks_of_0_2(hook_for: Any, /, *args: Any, **kwargs: Any) -> Any:
    return named("Rewriter")(hook_for, _kinds_before_0_4(), False)(*args, **kwargs)


# By module and name in versions 0.2 and 0.3: today's name, or what stands in for it.
_OLDER_NAMES: dict[str, dict[str, Any]] = {
    "check": {"check_gradient": "check_gradient"},
    "compare": {"Comparison": "Comparison", "compare_with_torch": "compare_with_torch"},
    "gradcheck": {},
    "gradcheck.check": {"check_gradient": "check_gradient"},
    "hooks": {"backward_hook": "backward_hook"},
    "models": {"LayerGradients": "LayerGradients"},
    "nnx_models": {"_Hooked": "LayerHook", "_wrappable": "hookable_class"},
    "plain": {"_call_plainly": "call_plainly", "as_plain_jax": "as_plain_jax"},
    "ports": {},
    "ports.compare": {"Comparison": "Comparison", "compare_with_torch": "compare_with_torch"},
    "ports.matching": {"FirstDifference": "FirstDifference"},
    "program": {},
    "program.findings": {"Finding": "Finding"},
    "program.nnx_twin": {"_twin_class": "nnx_twin_class"},
    "program.report": {
        "GradientReport": "GradientReport",
        "gradient_report": "gradient_report",
    },
    "program.rewrite": {
        "_call_with_hooks": _call_with_hooks_of_0_2,
        "_Rewriter": "Rewriter",
        "rewrite_gradients": "rewrite_gradients",
    },
    "program.sites": {"Site": "Site", "find_sites": "find_sites"},
    "program.summary": {
        "GradientSummary": "GradientSummary",
        "Row": "Row",
        "SummaryRow": "SummaryRow",
    },
    "program.swap": {"_Swapper": _swapper_of_0_3, "swap_pools": "swap_pools"},
    "program.wrapping": {"_linen_module": "wrapped", "wrapped": "wrapped"},
    "saved": {
        "SavedArray": "SavedArray",
        "SavedReport": "SavedReport",
        "saved_for_backward": "saved_for_backward",
    },
}


def _older_attribute(names: dict[str, Any], name: str) -> Any:
    if name not in names:
        raise AttributeError(name)
    return named(names[name]) if isinstance(names[name], str) else names[name]


# Pickle imports a module before it looks for a name there, and so first `jaxpool`, and this file.
for _suffix, _names in {"": {}, **_OLDER_NAMES}.items():
    _module = types.ModuleType(f"jaxpool._inspect.{_suffix}".rstrip("."))
    vars(_module).update(__getattr__=functools.partial(_older_attribute, _names), __path__=[])
    sys.modules[_module.__name__] = _module
