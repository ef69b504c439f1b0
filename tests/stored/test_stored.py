"""What an earlier release stored still loads, and gives the outputs that it gave then."""

import functools
import io
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx, serialization
from helpers import assert_close, assert_pairs_close, grad_of_sum
from stored import write_wrapped
from stored.write import ARGUMENTS, LEARNED, LinenModel, X, nnx_model, output
from stored.write_tools import IDS
from stored.write_twins import ROWS
from tiers import slow

import jaxpool
from jaxpool import reference

pytestmark = pytest.mark.usefixtures("quick_compiler")

STORED = Path(__file__).parent / "format_1"
OUTPUTS = dict(np.load(STORED / "outputs.npz"))


@pytest.fixture(autouse=True)
def _default_dtypes():
    with jax.enable_x64(False):
        yield


def restored(name, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(STORED.with_name(folder) / name, target)


@pytest.mark.parametrize("folder", ["format_1", "format_2"])
def test_an_nnx_checkpoint_restores_every_exponent_and_the_random_stream(folder):
    model = nnx_model(seed=0)
    assert not any(np.allclose(output(n, model[n]), OUTPUTS[f"nnx/{n}"]) for n in model)
    nnx.update(model, restored("nnx", nnx.state(model), folder))
    for name in [*LEARNED, "FractionalMaxPool"]:
        assert_pairs_close([output(name, model[name])], [OUTPUTS[f"nnx/{name}"]])


@pytest.mark.parametrize("form", ["format_1", "format_2", "msgpack"])
def test_a_linen_checkpoint_restores_every_exponent(form):
    fresh = LinenModel().init(jax.random.key(0), X)
    if form != "msgpack":
        variables = restored("linen", fresh, form)
    else:
        variables = serialization.from_bytes(fresh, (STORED / "linen.msgpack").read_bytes())
    got = LinenModel().apply(variables, X)
    assert_pairs_close([got[n] for n in LEARNED], [OUTPUTS[f"linen model/{n}"] for n in LEARNED])


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_a_pickle_of_every_layer_loads(api):
    layers = pickle.loads((STORED / f"{api}.pickle").read_bytes())
    for name in ARGUMENTS:
        # Flax copies a layer like this inside each of its transforms.
        layer = nnx.clone(layers[name]) if api == "nnx" else layers[name].clone()
        assert_pairs_close([output(name, layer)], [OUTPUTS[f"{api}/{name}"]])


@pytest.fixture(scope="module")
def tools():
    return pickle.loads((STORED.with_name("format_2") / "tools.pickle").read_bytes())


def test_pickled_hooks_still_run(tools):
    wanted = 2 * reference.max_pool.grad(1, X, (2, 2))
    assert_close(grad_of_sum(nnx.clone(tools["hooked model"]), X), wanted)
    wanted = 4 * reference.max_pool.grad(1, np.maximum(X, 0), (2, 2)) * (X > 0)
    assert_close(grad_of_sum(tools["hooked function"], X), wanted)


def test_pickled_results_keep_their_values_and_print(tools):
    site = jaxpool.Site(1, "max_pool", True, "Net", "model.py:4", (8, 5, 3), (4, 2, 3))
    assert tools["site"] == site
    assert tools["comparison"] == jaxpool.Comparison("ties", "They part at a tie.")
    assert tools["saved"].nbytes == 24 and "uint8" in str(tools["saved"])
    assert_close(tools["report"].rows[0].input, X)
    for summary in (tools["summary"], tools["report"].summary()):
        assert_close(jax.tree.map(np.asarray, summary).rows[1].grad_output_norm, 24**0.5)
    assert all("max_pool" in str(tools[name]) for name in ("report", "summary"))


@pytest.mark.parametrize("api", ["nnx", "linen"])
def test_pickles_of_the_newer_layers_load(tools, api):
    wanted = {
        "GlobalStatsPool": reference.global_stats_pool(X, (1, 2)),
        "SegmentAvgPool": reference.segment_avg_pool(X, IDS, 3, axis=1),
        "SegmentMaxPool": reference.segment_max_pool(X, IDS, 3, axis=1),
        "MaxPool": reference.max_pool(X, (3, 3), 2, 1, pad_mode="wrap"),
    }
    for name, (layer, *args) in tools[api].items():
        assert_close(layer(*args) if api == "nnx" else layer.apply({}, *args), wanted[name])
    assert_close(tools["torch layer"](X), reference.avg_pool(X, 2, axes=(-2, -1)))


def loaded(folder, name):
    return pickle.loads((STORED.with_name(folder) / f"{name}.pickle").read_bytes())


def assert_is_wrapped_as_stored(way, model):
    """The chosen site is still the pool: it splits its ties, has its gradient tripled, or both."""
    call = functools.partial(model.apply, {}) if isinstance(model, linen.Module) else model
    x, y = write_wrapped.X.ravel(), np.tanh(write_wrapped.X.ravel() / 2)
    assert_close(call(write_wrapped.X).ravel(), y[::2])
    if way != "plain":
        shares = {"swap": [0.5] * 4, "rewrite": [3, 0, 3, 0], "both": [1.5] * 4}[way]
        assert_close(grad_of_sum(call, x.reshape(1, 4, 1)).ravel(), shares * (1 - y**2) / 2)


@pytest.mark.parametrize("folder", ["format_3", "format_4"])
@pytest.mark.parametrize("kind", [*write_wrapped.models(), pytest.param("keras", marks=slow)])
def test_pickles_of_wrapped_models_keep_their_sites(kind, folder, request):
    if kind == "keras":
        request.getfixturevalue("keras")
    for way, model in loaded(folder, kind).items():
        assert_is_wrapped_as_stored(way, model)
        assert_is_wrapped_as_stored(way, pickle.loads(pickle.dumps(model)))


def test_pickled_findings_and_other_results_keep_their_values():
    stored = loaded("format_3", "results")
    assert [finding.site for finding in stored["report"].findings()] == [stored["finding"].site]
    assert "1 of 2 features" in str(stored["finding"]) and stored["finding"].source is None
    assert (stored["finding"].kind, stored["finding"].site.kind) == ("dead", "relu")
    assert "1 of 2 features" in str(stored["report"])
    assert stored["summary"].rows[0].dead_share == 0.5
    assert stored["saved"].entries[0].line.startswith("write_wrapped.py:")
    assert stored["comparison"].first_difference.layer == "stem"
    assert_close(stored["layer gradients"][()][0].grad_input.ravel(), [0.5] * 4)
    assert_close(grad_of_sum(stored["hooked layer"], write_wrapped.X).ravel(), [1.5] * 4)
    assert_is_wrapped_as_stored("both", nnx.merge(*stored["nnx graph"]))
    assert all(value is getattr(jaxpool, name) for name, value in stored["functions"].items())


def test_pickled_reports_give_their_findings_again():
    stored = loaded("format_4", "results")
    dead, scanned, not_finite = stored["reports"].values()
    assert [(f.kind, f.site.kind) for f in dead.findings()] == [("dead", "relu")]
    assert not_finite.findings() == [stored["finding"]]
    assert (stored["finding"].operation, stored["finding"].source) == ("sqrt", "write_twins.py:52")
    # The minus infinity in front of the max pool is padding, and no fault.
    assert stored["finding"].site.kind == "relu"

    assert dead.rows[0].feature_axis == -1 and dead.summary().rows[0].dead_share == 0.5
    for read in (lambda: dead.grads, stored["summary"].findings):
        with pytest.raises(ValueError, match=r"pickled before 0\.6"):
            read()

    assert_close(scanned.rows[0].output, (ROWS.mean(-1), ROWS.std(-1)))
    for summary in (stored["summary"], scanned.summary()):
        assert_close(summary.rows[0].grad_output_norm, 20**0.5)
        assert summary.rows[1].tie_share == 0.25 and "global_stats_pool" in str(summary)


def test_pickled_comparisons_and_nnx_graphs_keep_their_values():
    stored = loaded("format_4", "results")
    for cause, comparison in stored["comparisons"].items():
        assert not comparison and str(comparison).startswith(f"{cause}: The ")
    first = stored["comparisons"]["values"].first_difference
    assert (first.layer, first.operation, first.source) == ("1", "max_pool1d", "write_twins.py:64")
    assert_is_wrapped_as_stored("both", nnx.merge(*stored["nnx graph"]))
    assert_is_wrapped_as_stored("both", stored["hooked twin"])


class _Names(pickle.Unpickler):
    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.modules = set()

    def find_class(self, module, name):
        self.modules.add(module)
        return super().find_class(module, name)


def test_a_new_pickle_names_no_private_module(tools):
    names, folders = [*write_wrapped.models(), "results"], ["format_3", "format_4"]
    everything = [tools, *(loaded(folder, name) for folder in folders for name in names)]
    everything.append(write_wrapped.wrapped_in_each_way(jaxpool.max_pool))
    report = jaxpool.gradient_report(lambda x: jax.lax.map(jax.numpy.tanh, x).sum(), ROWS + 99)
    loader = _Names(pickle.dumps([*everything, report, report.summary()]))
    *_, loaded_report, loaded_summary = loader.load()
    assert_close(loaded_report.grads, 0 * ROWS)
    assert loaded_summary.findings() == report.summary().findings()
    assert {name for name in loader.modules if name.startswith("jaxpool._")} == {"jaxpool._stored"}


class _NamedSite(jaxpool.Site):
    pass


def test_a_users_subclass_of_a_stored_class_pickles_as_itself():
    site = _NamedSite(1, "relu", False, "", "model.py:4", (2,), (2,))
    assert pickle.loads(pickle.dumps(site)) == site


@slow
def test_an_old_pickle_loads_before_jaxpool_is_imported():
    site = b"cjaxpool._inspect.program.sites\nSite\n."
    script = f"import pickle; print(pickle.loads({site!r}) is __import__('jaxpool').Site)"
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output == "True\n"


@slow
def test_the_changelogs_recipe_migrates_a_keras_weight_file(keras, tmp_path, monkeypatch):
    folder = STORED.with_name("format_3")
    changelog = (STORED.parents[2] / "CHANGELOG.md").read_text()
    (recipe,) = re.findall(r"```python\n(.*?)```", changelog, re.DOTALL)
    build = functools.partial(write_wrapped.keras_model, keras, seed=0)
    with pytest.raises(ValueError, match="could not be loaded"):
        build(jaxpool.swap_pools).load_weights(folder / "model.weights.h5")

    shutil.copy(folder / "model.weights.h5", tmp_path / "old.weights.h5")
    monkeypatch.chdir(tmp_path)
    exec(recipe, {"build": build})
    model = build(jaxpool.swap_pools)
    model.optimizer.build(model.trainable_variables)
    model.load_weights("new.weights.h5")
    wanted = dict(np.load(folder / "keras.npz"))
    assert_close(model(write_wrapped.KERAS_X), wanted.pop("output"))
    state = [*model.get_weights(), *(v.numpy() for v in model.optimizer.variables)]
    assert_pairs_close(state, wanted.values())
