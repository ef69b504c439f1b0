"""Tells the API reference what it cannot read off the source."""

from typing import Any

import griffe


class TrueSignatures(griffe.Extension):
    def on_class_instance(self, *, cls: griffe.Class, **_: Any) -> None:
        # Linen makes each of its modules a dataclass, with no decorator.
        if cls.module.path == "jaxpool.linen":
            cls.decorators.append(
                griffe.Decorator(griffe.ExprName("dataclass", _DATACLASSES), lineno=0, endlineno=0)
            )

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        # A reference pool is written as a recipe, and called for its result.
        if str(func.returns) == "Recipe":
            is_pair = func.name == "global_stats_pool"
            func.returns = "tuple[np.ndarray, np.ndarray]" if is_pair else "np.ndarray"


_DATACLASSES = griffe.Module("dataclasses")
_DATACLASSES.set_member("dataclass", griffe.Function("dataclass"))
