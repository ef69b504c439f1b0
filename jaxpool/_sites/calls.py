"""Tracing a call whose function and arguments may be anything, NNX modules included."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpool._arguments.checks import is_traced
from jaxpool._arguments.dtypes import is_float
from jaxpool._hosts.jaxprs import Program
from jaxpool._hosts.nnx_copies import Copies, has_state
from jaxpool._hosts.state import Change, Outside
from jaxpool._pools.marks import marking


def _opened(value: Any) -> Any:
    """Partial functions and methods of modules as pytrees, so that the modules in them show."""
    if type(value) is functools.partial:
        args = map(_opened, (value.func, *value.args))
        return jax.tree_util.Partial(_apply, *args, **value.keywords)
    if inspect.ismethod(value) and has_state(value.__self__):
        return jax.tree_util.Partial(value.__func__, value.__self__)
    return value


def _apply(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


class Call:
    """A call that changes no model. What is no array is passed as it is."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._parts = [_opened(fn), *args, *kwargs.values()]
        self._names = list(kwargs)
        leaves = jax.tree.leaves(self._parts, has_state)
        self.modules = list(filter(has_state, leaves))
        self._numpy = [a for a in leaves if isinstance(a, np.ndarray) and is_float(a.dtype)]
        self.shapes = [leaf for leaf in leaves if isinstance(leaf, jax.ShapeDtypeStruct)]
        self._outside = Outside()

    def run(self, *arrays: Any) -> tuple[Any, list[Change]]:
        """The result, and the changes that were held back. `arrays` stand in for `shapes`."""
        copies = Copies(self.modules)
        given = zip(self.modules + self.shapes, [*copies.modules, *arrays], strict=True)
        stand_ins = {id(old): new for old, new in given}
        # JAX fails on a NumPy array that a trace closes over and then maps with `vmap`.
        stand_ins |= {id(array): jnp.asarray(array) for array in self._numpy}

        def replaced(part: Any) -> Any:
            leaves, structure = jax.tree.flatten(part, has_state)
            if not any(id(leaf) in stand_ins for leaf in leaves):
                return part
            return jax.tree.unflatten(structure, [stand_ins.get(id(a), a) for a in leaves])

        fn, *args = map(replaced, self._parts)
        count = len(args) - len(self._names)
        with self._outside.held_back() as changes:
            result = fn(*args[:count], **dict(zip(self._names, args[count:], strict=True)))
            return result, [*changes(), *copies.changes()]


@dataclasses.dataclass(frozen=True)
class Traced:
    """A call as a program, which closes over the call's arrays."""

    call: Call
    program: Program
    # For each change to a model's state, what makes it.
    writes: list[Callable[[Any], None]]
    # Of the result and that state. A leaf of `None` stands for an output of the program.
    structure: Any
    leaves: list[Any]

    def unflatten(self, outputs: Sequence[Any]) -> tuple[Any, list[Any]]:
        """The result and the changed state, from the program's outputs."""
        pending = iter(outputs)
        return self.structure.unflatten(next(pending) if a is None else a for a in self.leaves)

    def finish(self, outputs: Sequence[Any]) -> Any:
        """The result. The models' state is updated."""
        result, changed = self.unflatten(outputs)
        for write, values in zip(self.writes, changed, strict=True):
            write(values)
        return result


def trace(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Traced:
    """Run the Python code of a call once, and compute and change nothing."""
    call, found = Call(fn, args, kwargs), []

    def flat(*arrays: Any) -> list[Any]:
        result, changes = call.run(*arrays)
        leaves, structure = jax.tree.flatten((result, [change.values for change in changes]))
        writes = [change.write for change in changes]
        found.append((writes, structure, [None if is_traced(a) else a for a in leaves]))
        return list(filter(is_traced, leaves))

    # Without `jit`, JAX's activations would leave no names in the program.
    with marking(True), jax.disable_jit(False):
        program = jax.make_jaxpr(flat)(*call.shapes)
    return Traced(call, program, *found[0])
