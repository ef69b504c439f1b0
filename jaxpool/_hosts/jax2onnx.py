"""All that jaxpool knows about the internals of jax2onnx 0.17.

The converter traces a model with many of JAX's functions swapped for its own. Then it hands each
equation to the *plugin* that is registered under the name of its primitive.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpool._hosts import interpreter, jaxprs
from jaxpool._hosts.jaxprs import Equation, Program

# One of the converter's `onnx_ir.Value`s.
Value = Any
# `lowering(graph, eqn, *operands)` adds nodes to the graph, and returns the equation's results.
Lowering = Callable[..., Value | Sequence[Value]]

_JAXS_JNP, _JAXS_LAX = dict(vars(jnp)), dict(vars(lax))


@contextlib.contextmanager
def _changed(names: dict[str, Any], /, **values: Any) -> Iterator[None]:
    before = {name: names[name] for name in values}
    names.update(values)
    try:
        yield
    finally:
        names.update(before)


@contextlib.contextmanager
def unpatched() -> Iterator[None]:
    """Inside, `jnp` and `lax` are JAX's own again. The converter's differ, in dtypes for one."""
    with _changed(vars(jnp), **_JAXS_JNP), _changed(vars(lax), **_JAXS_LAX):
        yield


class Graph:
    """The ONNX graph that is being built."""

    def __init__(self, context: Any) -> None:
        self._context = context

    @property
    def opset(self) -> int:
        return self._context.opset

    def _dtype(self, dtype: Any) -> Any:
        import onnx_ir

        # In double precision, the converter widens every float32.
        is_widened = dtype == np.float32 and self._context.enable_double_precision
        return onnx_ir.DataType.from_numpy(np.dtype(np.float64 if is_widened else dtype))

    def described(self, value: Value, aval: Any) -> Value:
        """`value`, with the dtype and the shape of `aval` where it has none."""
        import onnx_ir

        if value.dtype is None:
            value.dtype = self._dtype(aval.dtype)
        if value.shape is None:
            value.shape = onnx_ir.Shape([n if isinstance(n, int) else str(n) for n in aval.shape])
        return value

    def node(self, operator: str, *inputs: Value, dtype: Any = None, **attributes: Any) -> Value:
        """Add a node, and return its result, which has `dtype` or that of the first input."""
        name = self._context.fresh_name(operator)
        result = getattr(self._context.builder, operator)(*inputs, _outputs=[name], **attributes)
        result.dtype = inputs[0].dtype if dtype is None else self._dtype(dtype)
        return result

    def max_pool_with_indices(self, x: Value, **attributes: Any) -> tuple[Value, Value]:
        names = [self._context.fresh_name("MaxPool") for _ in range(2)]
        y, indices = self._context.builder.MaxPool(x, _outputs=names, **attributes)
        y.dtype, indices.dtype = x.dtype, self._dtype(np.int64)
        return y, indices

    def cast(self, value: Value, dtype: Any) -> Value:
        return self.node("Cast", value, dtype=dtype, to=int(self._dtype(dtype)))

    def shape(self, value: Value, **start_or_end: int) -> Value:
        return self.node("Shape", value, dtype=np.int64, **start_or_end)

    def constant(self, value: Any, dtype: Any = np.int64) -> Value:
        return self._context.bind_const_for_var(object(), np.asarray(value, dtype))

    def lengths(self, lengths: Sequence[Any]) -> Value:
        """A vector of int64, whose entries may be symbolic."""
        if not any(map(jax.export.is_symbolic_dim, lengths)):
            return self.constant(lengths)
        return self._context.dim_expr_lowerer(list(lengths))

    def made_by(self, operator: str, value: Value) -> tuple[Value, dict[str, Any]] | None:
        """If a node of that kind made `value`, the node's first input and its attributes."""
        node = value.producer()
        if node is None or node.op_type != operator:
            return None
        return node.inputs[0], {name: each.value for name, each in node.attributes.items()}

    def inline(
        self, program: Program, operands: Sequence[Value], lowerings: Mapping[str, Lowering]
    ) -> list[Value]:
        """The results of `program`. For the primitives that `lowerings` lacks, plugins serve."""
        from jax2onnx.converter.lowering_dispatch import lower_jaxpr_with_plugins
        from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY

        # The converter gives a variable one value, so each use of a program needs its own.
        types = [var.aval for var in jaxprs.as_part(program).invars]
        fresh = jax.make_jaxpr(lambda *arrays: interpreter.run(program, arrays))(*types)
        context, jaxpr = self._context, fresh.jaxpr
        for var, constant in zip(jaxpr.constvars, fresh.consts, strict=True):
            context.bind_const_for_var(var, np.asarray(constant))
        for var, operand in zip(jaxpr.invars, operands, strict=True):
            context.bind_value_for_var(var, operand)
        plugins = PLUGIN_REGISTRY | {name: _Plugin(each) for name, each in lowerings.items()}
        lower_jaxpr_with_plugins(ctx=context, jaxpr=jaxpr, registry=plugins, source="jaxpool")
        return [context.get_value_for_var(var) for var in jaxpr.outvars]


class _Plugin:
    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering

    def lower(self, context: Any, eqn: Equation) -> None:
        graph = Graph(context)
        operands = [graph.described(context.get_value_for_var(var), var.aval) for var in eqn.invars]
        results = self._lowering(graph, eqn, *operands)
        results = results if isinstance(results, Sequence) else [results]
        for var, value in zip(eqn.outvars, results, strict=True):
            context.bind_value_for_var(var, graph.described(value, var.aval))


@functools.cache
def register(name: str, lowering: Lowering) -> None:
    """Have every conversion use `lowering` for our primitive `name`."""
    from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY

    PLUGIN_REGISTRY[name] = _Plugin(lowering)


def _inlined_jit(graph: Graph, eqn: Equation, *operands: Value) -> list[Value]:
    return graph.inline(jaxprs.bodies(eqn)[0], operands, {})


def convert(fn: Callable[..., Any], inputs: Any, **options: Any) -> Any:
    """`jax2onnx.to_onnx`, with three of its faults mended while it runs."""
    from jax2onnx import user_interface
    from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY, import_all_plugins

    postprocess = user_interface.postprocess_ir_model

    def without_inner_shapes(model: Any, **options: Any) -> None:
        # When it cancels the transposes after a batch normalisation, it leaves the shapes between
        # them as they were, and onnxruntime refuses a ResNet. A runtime infers them anyway.
        postprocess(model, **options)
        for value in (value for node in model.graph for value in node.outputs):
            if not value.is_graph_output():
                value.shape = None

    # Importing its plugins replaces `jnp.cumsum` for good, by one that refuses `jnp.cumsum(x, 0)`.
    with _changed(vars(jnp), cumsum=jnp.cumsum):
        import_all_plugins()
        with (
            # Its plugin for `jit` fails under JAX 0.12. With `jit` off, a `scan` would be unrolled.
            _changed(PLUGIN_REGISTRY, jit=_Plugin(_inlined_jit)),
            _changed(vars(user_interface), postprocess_ir_model=without_inner_shapes),
        ):
            return user_interface.to_onnx(fn, inputs, **options)
