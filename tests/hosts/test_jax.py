"""Each private name or habit of JAX that the tools rely on. A failure here names what changed."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import get_opaque_trace_state

from jaxpool._hosts import (
    control_flow,
    fingerprints,
    interpreter,
    jaxprs,
    names,
    tracebacks,
    traces,
)

pytestmark = pytest.mark.usefixtures("quick_compiler")

X = np.ones((2, 3), np.float32)


def equations(fn):
    return jax.make_jaxpr(fn)(X).eqns


class Recorder:
    def __init__(self):
        self.seen = []

    def on_operation(self, pending, operands):
        self.seen.append(pending)
        return pending.proceed(operands)

    def for_shard_map(self):
        return lambda: self


def watched(call, owns_state=True):
    recorder = Recorder()
    return traces.run_watched(recorder, call, owns_state=owns_state), recorder.seen


def test_a_trace_has_no_method_that_the_watching_trace_lacks():
    methods = {name for name in dir(jax.core.Trace) if name.startswith(("process_", "stage_"))}
    assert methods <= set(vars(traces._WatchingTrace))


def test_a_user_context_keeps_a_compiled_function_from_passing_the_trace():
    x, double = jnp.asarray(X), jax.jit(lambda x: 2 * x)
    for _ in range(2):
        double(x)
        assert [jaxprs.jit_name(each) for each in watched(lambda: double(x))[1]] == ["<lambda>"]


def test_a_traces_weakref_is_its_opaque_state():
    assert watched(get_opaque_trace_state)[0] == get_opaque_trace_state()
    assert watched(get_opaque_trace_state, owns_state=False)[0] != get_opaque_trace_state()


def test_relu_is_a_custom_rule_whose_debug_info_names_it():
    (pending,) = watched(lambda: jax.nn.relu(X))[1]
    assert jaxprs.name_if_jaxs_own(pending.custom_function) == "relu"
    assert [jaxprs.jax_function(eqn) for eqn in equations(jax.nn.relu)] == ["relu"]


@pytest.mark.parametrize("fn", [jax.nn.relu, jax.nn.relu6])
def test_vmap_leaves_the_axes_of_a_custom_rule_in_place(fn):
    """Such a rule can be called only once, so `swap_pools` cannot look inside it first."""
    (eqn,) = equations(jax.vmap(fn, 1, 1))
    assert not jaxprs.holds(eqn, "transpose")
    assert eqn.outvars[0].aval.shape == X.shape


def test_an_exports_caller_has_it_in_a_variable():
    exported = jax.export.export(jax.jit(lambda x: linen.max_pool(x, (2,))))(X)

    class Asking(Recorder):
        def on_operation(self, pending, operands):
            self.seen.append(traces.calls_an_export_that_pools(pending))
            return pending.proceed(operands)

    asking = Asking()
    jax.eval_shape(lambda: traces.run_watched(asking, lambda: exported.call(X), owns_state=True))
    assert asking.seen == [True]


@pytest.mark.parametrize("approximate", [True, False])
def test_a_gelu_starts_on_its_input_and_ends_with_a_product_after_its_core(approximate):
    program = jax.make_jaxpr(functools.partial(jax.nn.gelu, approximate=approximate))(X)
    eqns = [eqn for eqn in program.eqns if eqn.primitive.name != "copy"]
    progress = tracebacks.GeluProgress()
    ends = [progress.ends_with(eqn.primitive.name) for eqn in eqns]
    assert ends == [False] * (len(eqns) - 1) + [True]
    assert eqns[0].invars[-1] is program.jaxpr.invars[0]


@pytest.mark.parametrize("fn", [jax.nn.gelu, jnp.max, jnp.mean])
def test_a_function_shows_in_its_equations_tracebacks(fn):
    found = {tracebacks.jax_call(eqn.source_info.traceback) for eqn in equations(fn)}
    assert found == {fn.__name__}


def test_a_trace_starts_in_a_function_called_trace_to_jaxpr():
    inside, outside = (equations(fn)[0].source_info.traceback for fn in (lambda x: -x, jnp.sin))
    assert tracebacks.line_in_trace(inside) == f"{__file__}:{sys._getframe().f_lineno - 1}"
    assert tracebacks.line_in_trace(outside) is None


def test_the_name_stack_marks_derivatives_and_keeps_a_scopes_object():
    def marks(fn):
        stacks = [[eqn.source_info.name_stack] for eqn in equations(fn)]
        return {(names.is_differentiated(s), names.is_in_a_backward_pass(s)) for s in stacks}

    assert marks(jax.vmap(jnp.sin)) == {(False, False)}
    assert marks(jax.grad(lambda x: jnp.sin(x).sum())) >= {(True, False), (True, True)}
    with jax.named_scope("outer"), jax.named_scope(names.ModulePath("Net")):
        assert names.path([source_info_util.current_name_stack()]) == "Net/outer"


HOLDERS = {
    "jit": jax.jit(jnp.sin),
    "checkpoint": jax.checkpoint(jnp.sin),
    "scan": lambda x: lax.scan(lambda c, row: (c + row, c), x[0], x, reverse=True),
    "cond": lambda x: lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x),
    "while": lambda x: lax.while_loop(lambda y: y[0, 0] < 9, lambda y: y + x, x),
    "shard_map": jax.shard_map(
        jnp.sin,
        mesh=jax.make_mesh(
            (2,), ("d",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2]
        ),
        in_specs=jax.P("d"),
        out_specs=jax.P("d"),
    ),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_the_parameters_of_each_holder_rebuild_it(name):
    program, rebuilt = jax.make_jaxpr(HOLDERS[name])(X), []

    def apply(_, eqn, operands):
        if jaxprs.name_of(eqn) != name:
            return interpreter.bind(eqn, operands)
        rebuilt.append(hash(fingerprints.settings(eqn)))
        bodies = [
            lambda a, extras, b=b: (interpreter.run(b, a), extras) for b in jaxprs.bodies(eqn)
        ]
        return control_flow.REBUILDERS[name](eqn, bodies, operands, {})[0]

    got = interpreter.run(program, [X], apply)
    np.testing.assert_allclose(jax.tree.leaves(HOLDERS[name](X))[-1], got[-1])
    assert len(rebuilt) == 1


def test_jit_has_no_other_parameter_per_operand():
    (eqn,) = jax.make_jaxpr(jax.jit(lambda a, b, c: a + b + c))(X, X, X).eqns
    per_operand = {k for k, value in eqn.params.items() if type(value) is tuple and len(value) == 3}
    assert per_operand == set(control_flow._defaults_per_operand())


def test_a_ref_is_read_by_get_and_a_jit_keeps_those_it_closes_over():
    ref = jax.new_ref(jnp.zeros(()))
    read, call = watched(lambda: (ref[...], jax.jit(lambda: ref[...])()))[1]
    assert jaxprs.only_reads_refs(read) and jaxprs.bodies(call)[0].consts[0] is ref


def test_a_ref_can_be_made_that_carries_no_gradient():
    def loss(x):
        copy = traces.undifferentiated_copy(ref)
        copy[...] = 3.0
        return x * copy[...]

    ref = jax.new_ref(jnp.zeros(()))
    assert jax.grad(loss)(1.0) == 3 and ref[...] == 0


def test_a_value_in_an_eager_shard_map_has_each_devices_part():
    def note(x):
        seen.append(traces.on_host(x))
        return x

    seen, mesh = [], jax.sharding.Mesh(jax.devices("cpu")[:2], "d")
    jax.shard_map(note, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))(np.arange(2.0))
    np.testing.assert_array_equal(seen, [[[0], [1]]])


@pytest.mark.parametrize("name", ["jit", "checkpoint", "scan", "cond", "while"])
def test_each_holder_can_be_unrolled(name):
    class Unrolling(interpreter.Interpreter):
        def at(self, step, operands):
            holders.update(map(jaxprs.name_of, step.around))
            if interpreter.can_unroll(step.eqn):
                return self.unroll(step, operands)
            return interpreter.bind(step.eqn, operands)

    holders, x = set(), np.arange(6, dtype=np.float32).reshape(2, 3) + 1
    got = Unrolling().run(jax.make_jaxpr(HOLDERS[name])(x), [x])
    jax.tree.map(np.testing.assert_allclose, got, jax.tree.leaves(HOLDERS[name](x)))
    assert name in holders
