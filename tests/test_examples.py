import importlib
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from helpers import assert_close, normal

from jaxpool import gradient_report

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def start(name, *arguments, **environment):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=os.environ | environment, **pipes)


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output


def numbers(pattern, output):
    return np.array(re.findall(pattern.replace("#", r" *(-?[\d.]+(?:e[-+]\d+)?)"), output), float)


def test_the_demo_reaches_95_percent(mlxtend):
    assert numbers("accuracy:#%", finish(start("train_mnist"))).item() >= 95


@pytest.mark.parametrize("flags", [("--ties", "first"), ("--pool", "lp")])
def test_the_demos_flags_train_too(mlxtend, flags):
    assert numbers("accuracy:#%", finish(start("train_mnist", "--epochs", 1, *flags))).item() > 80


def test_a_graph_attention_network_reaches_95_percent():
    output = finish(start("graph_attention"))
    assert numbers("before training:#%", output).item() < 50
    assert numbers("held-out accuracy:#%", output).item() >= 95


def test_rolling_bands_hold_what_they_should_of_normal_noise(tmp_path):
    output = finish(start("rolling", "--output", tmp_path / "rolling.png"))
    assert_close(numbers(":#%", output), [68, 90], atol=3)
    assert (tmp_path / "rolling.png").read_bytes().startswith(b"\x89PNG")


def test_the_exported_network_predicts_as_jax_does(mlxtend, tmp_path):
    output = finish(start("export_onnx", "--output", tmp_path / "digits.onnx"))
    assert numbers("batch of#:# predictions", output).tolist() == [[1, 1], [1000, 1000]]
    assert output.count("MaxPool") == 2
    assert numbers("onnxruntime:#%", output).item() > 80


def test_tie_rules(tmp_path):
    output = finish(start("tie_rules", "--output", tmp_path / "ties.png"))
    assert "[[0.33 0.33 0.   1.  ]" in output and "[[1. 0. 0. 1.]" in output
    assert (tmp_path / "ties.png").read_bytes().startswith(b"\x89PNG")


def test_the_demos_cnn_has_no_findings_after_training(mlxtend, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    digits, demo = (importlib.import_module(name) for name in ("digits", "train_mnist"))
    model, (training, (images, labels)) = demo.network("max", "split"), digits.load()
    digits.train(model, training, epochs=3)

    def loss(model):
        return -nnx.log_softmax(model(images[:64]))[np.arange(64), labels[:64]].mean()

    report = gradient_report(loss, model, kinds="all")
    assert len(report.rows) == 4 and report.findings() == []


def test_inspect_gradients(tmp_path):
    output = finish(start("inspect_gradients", "--output", tmp_path / "gradients.png"))
    stuck, learning = numbers("and# after", output)
    assert stuck > 0.68 and learning < 0.2
    assert output.index("vanishing: ") < output.index("No findings.")
    assert (tmp_path / "gradients.png").read_bytes().startswith(b"\x89PNG")
    assert "0.0928  5.9412  7.2183" in output
    assert "grad_input (40, 1, 13), grad_output (40, 1, 6)" in output


def test_deeplift_attributions_sum_to_the_change_in_output(mlxtend, tmp_path):
    output = finish(start("deeplift", "--output", tmp_path / "deeplift.png"))
    sums, changes = numbers(r"sum to#; f\(x\) - f\(baseline\) =#", output).T
    assert len(sums) == 8
    np.testing.assert_allclose(sums, changes, rtol=1e-4)
    assert (tmp_path / "deeplift.png").read_bytes().startswith(b"\x89PNG")


def test_swap_pools():
    output = finish(start("swap_pools"))
    before, after = numbers("loss#, step# ms, saved# MB", output)
    assert before[0] == after[0] and after[2] < before[2]


def test_attribution_draws_its_maps(mlxtend, tmp_path):
    finish(start("attribution", "--output", tmp_path / "maps.png"))
    assert (tmp_path / "maps.png").read_bytes().startswith(b"\x89PNG")


def test_attributions_equal_those_of_torch_hooks(torch, mlxtend, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    example = runpy.run_path(ROOT / "examples" / "attribution.py")
    model, images, labels = example["Net"](nnx.Rngs(0)), normal((3, 28, 28, 1)), np.arange(3)

    def tensor(variable, *order):
        return torch.tensor(np.asarray(variable[...])).permute(*order)

    def by_torch(relu):
        leaf = x = tensor(images, 0, 3, 1, 2).requires_grad_()
        for conv in (model.first, model.second):
            weights = tensor(conv.kernel, 3, 2, 0, 1), tensor(conv.bias, 0)
            features = relu(torch.conv2d(x, *weights, padding="same"))
            x = torch.max_pool2d(features, 2)
        logits = x.permute(0, 2, 3, 1).flatten(1) @ tensor(model.head.kernel, 0, 1)
        return features, *torch.autograd.grad(logits[range(3), labels].sum(), [leaf, features])

    guided = torch.nn.ReLU()
    guided.register_full_backward_hook(lambda _, grads, __: (grads[0].clamp(min=0),))
    wanted = by_torch(guided)[1].permute(0, 2, 3, 1)
    assert wanted.abs().max() > 1e-3
    assert_close(example["guided_backpropagation"](model, images, labels), wanted)

    features, _, grad = by_torch(torch.nn.ReLU())
    wanted = (features * grad.mean((2, 3), keepdim=True)).sum(1).relu().detach()
    assert wanted.max() > 1e-4
    assert_close(example["grad_cam"](model, images, labels), wanted, atol=1e-7)


def test_custom_pool(mlxtend):
    output = finish(start("custom_pool"))
    assert "broken: The gradient is zero everywhere" in output
    assert "right: the gradient is right" in output
    (still, _), (moved, accuracy) = numbers("moved by#; accuracy#%", output)
    assert still == 0 < moved and accuracy > 85


def test_saved_memory(torch):
    by_torch, by_flax, ours = numbers("two pools# MB", finish(start("saved_memory")))
    assert round(by_torch) == 465 and ours <= 19.4 < by_flax


def test_compare_with_torch_passes_and_can_fail(torch):
    output = finish(start("compare_with_torch"))
    assert output.count(" agrees\n") == 20 and "shape: " in output
    assert "MISMATCH" in finish(start("compare_with_torch", "--tolerance", 1e-12), status=1)


def download_or_skip(model):
    hub = importlib.import_module("huggingface_hub")
    try:
        hub.hf_hub_download(model, "model.safetensors")
    except (OSError, hub.errors.HfHubHTTPError) as error:
        pytest.skip(f"{model} cannot be downloaded: {error}")


def test_a_pretrained_resnet_matches_torch(torch):
    download_or_skip("timm/resnet18.a1_in1k")
    output = finish(start("port_resnet"))
    ours, theirs = numbers("class# in Flax,# in torch", output).T
    assert len(ours) == 2 and (ours == theirs).all()
    assert numbers("relative error#", output)[2:].max() < 1e-10


def test_a_pretrained_text_model_matches_torch_and_each_mistake_is_named(torch):
    download_or_skip("sentence-transformers/all-MiniLM-L6-v2")
    output = finish(start("port_minilm"))
    assert "The right port:\n  agree: " in output
    same, related, unrelated = numbers("similarity#:", output)
    assert same == 1 and related > 0.6 and unrelated < 0.2
    errors = numbers("padded on the (?:left|right): differs by#", output)
    assert len(errors) == 6 and errors.max() < 1e-4
    found = re.findall(r"in layer '(.*?)', and port_minilm.py:(\d+)", output)
    assert [layer for layer, _ in found] == ["blocks.0.gelu", "embedding_norm", "pool"]
    lines = (ROOT / "examples" / "port_minilm.py").read_text().splitlines()
    for (_, number), call in zip(found, ["nnx.gelu", "embedding_norm", "avg_pool"], strict=True):
        assert call in lines[int(number) - 1]


def test_two_processes_train_as_one_does(mlxtend):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    cpus = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    flags = ["--coordinator", address, "--processes", 2, "--process-id"]
    pair = [start("data_parallel", *flags, i, **cpus) for i in range(2)]
    try:
        outputs = [finish(process) for process in pair]
    finally:
        pair[1].kill()
    alone = numbers("loss#", finish(start("data_parallel", **cpus | {"JAX_NUM_CPU_DEVICES": "1"})))
    assert alone[-1] < alone[0] / 3
    for output in outputs:
        assert "2 processes, 4 devices" in output
        np.testing.assert_allclose(numbers("loss#", output), alone, rtol=0.02)


def test_the_benchmark_prints_a_table_of_ratios(torch):
    command = [sys.executable, "-m", "benchmarks", "--only", "blur", "--rounds", "1"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert len(re.findall(r"\d/\d \| [\d.]+ \| ([\d.]+|n/a) \|", output)) == 7
