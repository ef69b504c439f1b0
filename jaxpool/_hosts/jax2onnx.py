"""All that jaxpool knows about the internals of jax2onnx 0.20.

The converter traces a model with many of JAX's functions swapped for its own. Then it hands each
equation to the *plugin* that is registered under the name of its primitive.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxpool._hosts import interpreter, jaxprs
from jaxpool._hosts.jaxprs import Equation, Program

VERSION = "0.20"

# One of the converter's `onnx_ir.Value`s.
Value = Any
# `lowering(graph, eqn, *operands)` adds nodes to the graph, and returns the equation's results.
Lowering = Callable[..., Value | Sequence[Value]]

# These plugins replace a library's pool by one that refuses positional arguments, among others.
# Without them, it calls `lax.reduce_window`.
_PATCHED_POOLS = """linen.avg_pool linen.max_pool linen.min_pool linen.pool nnx.avg_pool
nnx.max_pool eqx.nn.avg_pool eqx.nn.max_pool eqx.nn.pool""".split()  # noqa: SIM905
_JAXS_JNP, _JAXS_LAX = dict(vars(jnp)), dict(vars(lax))


@contextlib.contextmanager
def _changed(names: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    before = {name: names[name] for name in values if name in names}
    names.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del names[name]
        names.update(before)


@contextlib.contextmanager
def unpatched() -> Iterator[None]:
    """Inside, `jnp` and `lax` are JAX's own again. The converter's differ, in dtypes for one."""
    with _changed(vars(jnp), _JAXS_JNP), _changed(vars(lax), _JAXS_LAX):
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

        return onnx_ir.DataType.from_numpy(np.dtype(dtype))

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

    def with_indices(self, operator: str, *inputs: Value, **attributes: Any) -> tuple[Value, Value]:
        """As `node`, for an operator whose second result holds indices."""
        names = [self._context.fresh_name(operator) for _ in range(2)]
        y, indices = getattr(self._context.builder, operator)(*inputs, _outputs=names, **attributes)
        y.dtype, indices.dtype = inputs[0].dtype, self._dtype(np.int64)
        return y, indices

    def cast(self, value: Value, dtype: Any) -> Value:
        return self.node("Cast", value, dtype=dtype, to=int(self._dtype(dtype)))

    def shape(self, value: Value, start: int = 0, end: int = np.iinfo(np.int64).max) -> Value:
        """Some of its lengths. `Shape` itself can choose them only from opset 15 on."""
        whole = self.node("Shape", value, dtype=np.int64)
        return self.node("Slice", whole, self.constant([start]), self.constant([end]))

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
        context.bind_captured_arrays(jaxpr.constvars, fresh.consts)
        for var, operand in zip(jaxpr.invars, operands, strict=True):
            context.bind_value_for_var(var, operand)
        with _changed(PLUGIN_REGISTRY, {name: _Plugin(each) for name, each in lowerings.items()}):
            lower_jaxpr_with_plugins(
                ctx=context, jaxpr=jaxpr, registry=PLUGIN_REGISTRY, source="jaxpool"
            )
        return [context.require_value_for_var(var) for var in jaxpr.outvars]


class _Plugin:
    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering

    def lower(self, context: Any, eqn: Equation) -> None:
        graph = Graph(context)
        operands = [
            graph.described(context.require_value_for_var(var), var.aval) for var in eqn.invars
        ]
        results = self._lowering(graph, eqn, *operands)
        results = results if isinstance(results, Sequence) else [results]
        for var, value in zip(eqn.outvars, results, strict=True):
            context.bind_value_for_var(var, graph.described(value, var.aval))


@functools.cache
def register(name: str, lowering: Lowering) -> None:
    """Have every conversion use `lowering` for our primitive `name`."""
    from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY

    PLUGIN_REGISTRY[name] = _Plugin(lowering)


def _cancel_divisors(graph: Any) -> None:
    """A sum is an `AveragePool` and a `Mul`. In another library's average, a `Div` undoes that."""
    from onnx_ir import convenience

    def made_by(operator: str, value: Value) -> bool:
        return getattr(value.producer(), "op_type", None) == operator

    for division in [node for node in graph if node.op_type == "Div"]:
        total, divisor = division.inputs
        if not made_by("Mul", total) or len(total.uses()) > 1 or total.is_graph_output():
            continue
        mean, taps = total.producer().inputs
        source = mean.producer().inputs[0] if made_by("Transpose", mean) else mean
        a, b = map(convenience.get_const_tensor, (taps, divisor))
        if made_by("AveragePool", source) and a and b and np.array_equal(a.numpy(), b.numpy()):
            convenience.replace_nodes_and_values(
                graph, division, [division, total.producer()], [], division.outputs, [mean]
            )


def convert(
    fn: Callable[..., Any], inputs: Any, lowerings: Mapping[str, Lowering], **options: Any
) -> Any:
    """`jax2onnx.to_onnx`, with `lowerings` in place of its plugins for those primitives."""
    from jax2onnx import user_interface
    from jax2onnx.plugins.plugin_system import PLUGIN_REGISTRY, import_all_plugins

    postprocess = user_interface.postprocess_ir_model

    def tidied(model: Any) -> None:
        postprocess(model)
        _cancel_divisors(model.graph)
        # When it cancels the transposes after a batch normalisation, it leaves the shapes between
        # them as they were, and onnxruntime refuses a ResNet. A runtime infers them anyway.
        for value in (value for node in model.graph for value in node.outputs):
            if not value.is_graph_output():
                value.shape = None

    # Importing its plugins replaces `jnp.cumsum` for good, by one that refuses `jnp.cumsum(x, 0)`.
    with _changed(vars(jnp), {"cumsum": jnp.cumsum}):
        import_all_plugins()
        plugins = {name: _Plugin(each) for name, each in lowerings.items()}
        with (
            _changed(PLUGIN_REGISTRY, dict.fromkeys(_PATCHED_POOLS) | plugins),
            _changed(vars(user_interface), {"postprocess_ir_model": tidied}),
        ):
            return user_interface.to_onnx(fn, inputs, **options)
