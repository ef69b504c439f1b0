"""The names that older pickles hold."""

import pkgutil
import sys
import types

_MOVED = {
    "": "_tools",
    ".compare": "_tools.ports.compare",
    ".gradcheck": "_tools.gradcheck",
    ".gradcheck.check": "_tools.gradcheck.check",
    ".hooks": "_tools.hook",
    ".models": "_tools.layers.gradients",
    ".nnx_models": "_tools.layers.nnx",
    ".plain": "_tools.plain",
    ".ports": "_tools.ports",
    ".ports.compare": "_tools.ports.compare",
    ".ports.matching": "_tools.ports.matching",
    ".program": "_tools",
    ".program.findings": "_tools.report.findings",
    ".program.nnx_twin": "_hosts.nnx",
    ".program.report": "_tools.report.report",
    ".program.rewrite": "_tools.rewrite",
    ".program.sites": "_tools.find",
    ".program.summary": "_tools.report.summary",
    ".program.swap": "_tools.swap",
    ".program.wrapping": "_sites.wrapping",
    ".saved": "_tools.saved",
}


def _forwarding(name: str, home: str) -> types.ModuleType:
    def find(attribute: str) -> object:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return pkgutil.resolve_name(f"jaxpool.{home}:{attribute}")

    module = types.ModuleType(name)
    vars(module).update(__getattr__=find, __path__=[])
    return module


for _old, _new in _MOVED.items():
    sys.modules[f"jaxpool._inspect{_old}"] = _forwarding(f"jaxpool._inspect{_old}", _new)
