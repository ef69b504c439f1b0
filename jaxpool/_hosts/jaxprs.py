"""All that jaxpool knows about the parameters of JAX's primitives, which are not a stable API.

A *program* is a jaxpr, with or without its constants. A *body* is a program inside an equation.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var

from jaxpool._pools.marks import MARK

Equation: TypeAlias = JaxprEqn
Atom: TypeAlias = Var | Literal

_JAX = os.path.dirname(jax.__file__) + os.sep
CALLS = ("jit", "closed_call", "eval_jaxpr")
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
_OTHER_NAMES = {"remat2": "checkpoint", "RematTraced": "checkpoint", "Scan3": "scan3"}
_POOLS = {"max": "max_pool", "min": "min_pool", "sum": "sum_pool", "add": "sum_pool"}
# While jax2onnx converts a model, the functions of `jax.numpy` are primitives of its own.
_POOLS |= {f"jax.numpy.{name}": _POOLS[name[:3]] for name in ("maximum", "minimum", "add")}
# The kinds of site that a `reduce_window` can be.
WINDOW_KINDS = frozenset(_POOLS.values())
_IDENTITIES = {"max_pool": -np.inf, "min_pool": np.inf, "sum_pool": 0}


# Primitives that keep a constant array constant.
KEEPING_CONSTANT = frozenset(
    """broadcast_in_dim convert_element_type copy pvary reshape reshard sharding_constraint squeeze
    stop_gradient transpose""".split()  # noqa: SIM905
)
_DTYPE_PARAMETERS = ("dtype", "new_dtype", "preferred_element_type")
_OUTLINED = Primitive("outlined equations")


class PrimitiveCall(Protocol):
    """An equation, or an operation that has yet to run and so has no variables."""

    @property
    def primitive(self) -> Primitive: ...

    @property
    def params(self) -> dict[str, Any]: ...


class Part(NamedTuple):
    """A program made of some of another's equations."""

    invars: Sequence[Var]
    outvars: Sequence[Atom]
    eqns: Sequence[Equation]
    constvars: Sequence[Var] = ()
    consts: Sequence[Any] = ()


Program: TypeAlias = Jaxpr | ClosedJaxpr | Part


def as_part(program: Program) -> Part:
    """The same program as a value whose constants can be exchanged, on every version of JAX."""
    jaxpr, consts = _jaxpr_of(program), getattr(program, "consts", ())
    return Part(jaxpr.invars, jaxpr.outvars, jaxpr.eqns, jaxpr.constvars, consts)


def _jaxpr_of(program: Program) -> Any:
    return getattr(program, "jaxpr", program)


def array_type(var: Atom) -> jax.core.ShapedArray:
    """The type of a variable that is known to hold an array."""
    return cast(jax.core.ShapedArray, var.aval)


def as_one_equation(name: str, part: Part) -> Equation:
    """An *outlined* equation, which stands for all of `part`. Only our interpreter can run it."""
    variables: Any = {"invars": part.invars, "outvars": part.outvars}
    params = {"name": name, "part": part}
    return part.eqns[-1].replace(primitive=_OUTLINED, params=params, **variables)


def outlined_name(eqn: PrimitiveCall) -> str | None:
    """The name that was given to `as_one_equation`, if `eqn` came from there."""
    return eqn.params["name"] if eqn.primitive is _OUTLINED else None


def name_of(eqn: PrimitiveCall) -> str:
    """The primitive's name; or, for a `checkpoint` or a `scan` in a newer form, one of our own."""
    name = type(class_based_operation(eqn)).__name__ if "_prim" in eqn.params else ""
    return _OTHER_NAMES.get(name or eqn.primitive.name, eqn.primitive.name)


def class_based_operation(eqn: PrimitiveCall) -> Any:
    """The object behind an operation that JAX defines by a class, under any number of `vmap`s."""
    operation: Any = eqn.params.get("_prim")
    while hasattr(operation, "prim"):
        operation = operation.prim
    return operation


def has_custom_rule(eqn: PrimitiveCall) -> bool:
    is_custom = type(class_based_operation(eqn)).__name__.startswith(("CustomJVP", "CustomVJP"))
    return is_custom or eqn.primitive.name in _CUSTOM_RULES


def only_calls(eqn: PrimitiveCall) -> bool:
    """Whether the values of `eqn` are those of its one body."""
    return name_of(eqn) in (*CALLS, "checkpoint") or has_custom_rule(eqn)


def bodies(eqn: PrimitiveCall) -> list[Program]:
    if outlined_name(eqn):
        return [eqn.params["part"]]
    if operation := eqn.params.get("_prim"):
        if is_program(body := getattr(operation, "jaxpr", None)):
            return [body]
        if not has_custom_rule(eqn) and name_of(eqn) != "checkpoint":
            # Another library's operation, such as the read of a Flax variable, is taken as a whole.
            return []

        def expand(*operands: Any) -> list[Any]:
            return jax.tree.leaves(operation.expand(*operation.in_tree.unflatten(operands)))

        return [jax.make_jaxpr(expand)(*operation.in_avals_flat)]
    if eqn.primitive.name == "while":
        return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]]
    return list(programs_in(list(eqn.params.values())))


def equations(
    program: Program, skip: Callable[[Equation], Any] = lambda eqn: False
) -> Iterator[Equation]:
    """Every equation at any depth, but for those to `skip` and what is inside them."""
    for eqn in as_part(program).eqns:
        if not skip(eqn):
            yield eqn
            for body in bodies(eqn):
                yield from equations(body, skip)


def is_program(value: Any) -> TypeGuard[Jaxpr | ClosedJaxpr]:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def programs_in(value: Any) -> Iterator[Program]:
    if is_program(value):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from programs_in(item)


def marked_kind(eqn: PrimitiveCall) -> str | None:
    """Which of jaxpool's pools `eqn` is, if any."""
    name = jit_name(eqn) or ""
    return name.removeprefix(MARK) if name.startswith(MARK) else None


def is_in_jax(file: str) -> bool:
    return file.startswith(_JAX)


def name_if_jaxs_own(debug_info: Any) -> str | None:
    """The name of the function that `debug_info` describes, if it is defined in JAX."""
    name, _, place = (debug_info.func_src_info or "").partition(" at ")
    return name if is_in_jax(place) else None


def jax_function(eqn: PrimitiveCall) -> str | None:
    """The function of JAX's that `eqn` is named for. A user's wrapper may have that name too."""
    if eqn.primitive.name != "jit" and not has_custom_rule(eqn):
        return None
    body = _jaxpr_of(bodies(eqn)[0])
    if name := name_if_jaxs_own(body.debug_info):
        return name
    # JAX's newer form of a custom rule hides the name, which the `jit` in it still has.
    while "_prim" in eqn.params and len(body.eqns) == 1:
        if body.eqns[0].primitive.name not in ("closed_call", "eval_jaxpr"):
            return jax_function(body.eqns[0])
        body = _jaxpr_of(bodies(body.eqns[0])[0])
    return None


def is_one_operation(eqn: PrimitiveCall) -> bool:
    """Whether `eqn` calls one of our pools, or one of JAX's functions."""
    return bool(marked_kind(eqn) or jax_function(eqn))


def operand_named(eqn: PrimitiveCall, name: str) -> int:
    """The index of the operand called `name`. JAX sorts keywords, so it need not be the first."""
    names = _jaxpr_of(bodies(eqn)[0]).debug_info.arg_names or ()
    return names.index(name) if name in names else 0


def jit_name(eqn: PrimitiveCall) -> str | None:
    return eqn.params["name"] if eqn.primitive.name == "jit" else None


def hides_a_pool(eqn: PrimitiveCall) -> bool:
    """Whether `eqn` calls an exported program, which has no body to read, and that pools."""
    exported = eqn.params.get("exported")
    return exported is not None and export_pools(exported)


def export_pools(exported: Any) -> bool:
    return "stablehlo.reduce_window" in exported.mlir_module()


def only_rearranges(eqn: PrimitiveCall) -> bool:
    """Whether each element of the result of `eqn`, which has one operand, is one of its operand."""
    if not jit_name(eqn):
        return eqn.primitive.name in ("broadcast_in_dim", "reshape", "squeeze", "transpose")
    body = as_part(bodies(eqn)[0])
    written = [body.invars, *(inner.outvars for inner in body.eqns)]
    read = [*(inner.invars for inner in body.eqns), body.outvars]
    is_chain = all(list(map(id, a)) == list(map(id, b)) for a, b in zip(written, read, strict=True))
    return is_chain and all(map(only_rearranges, body.eqns))


def only_reads_refs(eqn: PrimitiveCall) -> bool:
    return eqn.primitive.name == "get"


def holds(call: PrimitiveCall, *words: str) -> bool:
    """Whether `call`, or an equation inside it, has one of `words` in its primitive's name."""
    inner = (each for body in bodies(call) for each in equations(body))
    return any(word in each.primitive.name for each in (call, *inner) for word in words)


def writes_a_ref(call: PrimitiveCall) -> bool:
    return holds(call, "swap", "addupdate")


def uses_a_ref(eqn: Equation) -> bool:
    return any(isinstance(var.aval, jax.ref.AbstractRef) for var in (*eqn.invars, *eqn.outvars))


def is_safe_on_any_values(eqn: Equation) -> bool:
    """Whether `eqn` calls no Python, and is sure to end. The loops in our pools are bounded."""
    return not holds(eqn, "callback", "debug_print", *[] if marked_kind(eqn) else ["while"])


def convolution_feature_axis(eqn: Equation) -> int:
    return eqn.params["dimension_numbers"].out_spec[1]


def free_axes_of_product(eqn: Equation) -> tuple[range, range]:
    """The axes of the result that come from the left operand alone, and from the right alone."""
    (contracted, _), (batch, _) = eqn.params["dimension_numbers"]
    stop = array_type(eqn.invars[0]).ndim - len(contracted)
    return range(len(batch), stop), range(stop, array_type(eqn.outvars[0]).ndim)


def is_class_based(eqn: PrimitiveCall) -> bool:
    """Whether `eqn` is a custom rule or a checkpoint, in the form that JAX is moving to."""
    return "_prim" in eqn.params and only_calls(eqn)


def asks_for_fast_products(eqn: Equation) -> bool:
    """Whether `eqn` is a product or a convolution that names less than the full precision."""
    precision = eqn.params.get("precision")
    presets = lax.DotAlgorithmPreset
    full = (None, lax.Precision.HIGHEST, presets.F32_F32_F32, presets.F64_F64_F64)
    return any(p not in full for p in (precision if type(precision) is tuple else [precision]))


def compiler_options(eqn: PrimitiveCall) -> dict[str, Any]:
    """The parameter in which a `jit` has options, if it has any. No trace may then be around it."""
    options = eqn.params.get("compiler_options_kvs")
    return {"compiler_options_kvs": options} if options else {}


def scan_length(eqn: Equation) -> int | None:
    return eqn.params["length"] if eqn.primitive.name == "scan" else None


def depends_on_platform(eqn: Equation) -> bool:
    return bool(eqn.params.get("branches_platforms"))


def runs_backwards(scan: Equation) -> bool:
    return scan.params["reverse"]


def scopes(eqn: Equation) -> str:
    """The name stack, without the marks that differentiating adds."""
    return str(eqn.source_info.name_stack).replace("jvp(", "").replace(")", "").strip("/")


def retyped_parameters(
    eqn: Equation, dtype_for: Callable[[Any], Any], retraced: Callable[[Program], ClosedJaxpr]
) -> dict[str, Any]:
    """`eqn.params` with other float dtypes and bodies, and no `precision` for products."""

    def retyped(key: str, value: Any) -> Any:
        if key in _DTYPE_PARAMETERS and value is not None and jnp.issubdtype(value, np.inexact):
            return dtype_for(value)
        if is_program(value):
            return retraced(value) if isinstance(value, ClosedJaxpr) else retraced(value).jaxpr
        return None if key == "precision" else value

    return {key: retyped(key, value) for key, value in eqn.params.items()}


class WindowReduction(NamedTuple):
    # The kind of site that it is.
    kind: str
    # The arguments of `max_pool` for the same windows; `None` if it has none that say the same.
    arguments: dict[str, Any] | None


def is_window_reduction(eqn: PrimitiveCall) -> bool:
    return eqn.primitive.name.startswith("reduce_window")


def pooled_slides(eqn: Equation) -> dict[int, tuple[Any, ...]]:
    """For each axis that a `reduce_window` pools or pads: size, stride, padding and dilation."""
    keys = ("window_dimensions", "window_strides", "padding", "window_dilation")
    slides = dict(enumerate(zip(*(eqn.params[key] for key in keys), strict=True)))
    return {axis: slide for axis, slide in slides.items() if slide[:3] != (1, 1, (0, 0))}


def window_reduction(eqn: Equation) -> WindowReduction | None:
    """`eqn` as a pool, if it takes the maximum, minimum or sum of windows."""
    name, params = eqn.primitive.name, eqn.params
    if name == "reduce_window":
        kind, start = _POOLS.get(_merge(params["jaxpr"])), eqn.invars[-1]
        is_plain = kind and isinstance(start, Literal) and start.val == _IDENTITIES[kind]
    else:
        kind = _POOLS.get(name.removeprefix("reduce_window_")) if "window" in name else None
        is_plain = True
    if kind is None:
        return None
    if not (is_plain and set(params["base_dilation"]) == {1}):
        return WindowReduction(kind, None)
    slides = pooled_slides(eqn) or {0: (1, 1, (0, 0), params["window_dilation"][0])}
    names = ("window_shape", "strides", "padding", "dilation")
    columns = zip(*slides.values(), strict=True)
    return WindowReduction(kind, dict(zip(names, columns, strict=True), axes=list(slides)))


def _merge(program: Program) -> str:
    """The one primitive that a reduction applies to its two elements; empty if it does more."""
    jaxpr = as_part(program)
    if len(jaxpr.eqns) != 1 or len(jaxpr.invars) != 2:
        return ""
    (eqn,) = jaxpr.eqns
    if {*map(id, eqn.invars)} != {*map(id, jaxpr.invars)} or eqn.outvars[0] is not jaxpr.outvars[0]:
        return ""
    return _merge(bodies(eqn)[0]) if eqn.primitive.name == "jit" else eqn.primitive.name
