"""What an earlier release stored still loads, and gives the outputs that it gave then."""

import pickle
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from helpers import assert_pairs_close
from stored.write import ARGUMENTS, LEARNED, LinenModel, X, nnx_model, output

pytestmark = pytest.mark.usefixtures("quick_compiler")

STORED = Path(__file__).parent / "format_1"
OUTPUTS = dict(np.load(STORED / "outputs.npz"))


@pytest.fixture(autouse=True)
def _default_dtypes():
    with jax.enable_x64(False):
        yield


def restored(name, target):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(STORED / name, target)


def test_an_nnx_checkpoint_restores_every_exponent_and_the_random_stream():
    model = nnx_model(seed=0)
    assert not any(np.allclose(output(n, model[n]), OUTPUTS[f"nnx/{n}"]) for n in model)
    nnx.update(model, restored("nnx", nnx.state(model)))
    for name in [*LEARNED, "FractionalMaxPool"]:
        assert_pairs_close([output(name, model[name])], [OUTPUTS[f"nnx/{name}"]])


@pytest.mark.parametrize("form", ["orbax", "msgpack"])
def test_a_linen_checkpoint_restores_every_exponent(form):
    fresh = LinenModel().init(jax.random.key(0), X)
    if form == "orbax":
        variables = restored("linen", fresh)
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
