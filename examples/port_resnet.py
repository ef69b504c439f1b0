"""Run a pretrained ResNet-18 in Flax with jaxpool's layers, and compare it with torch.

It downloads timm/resnet18.a1_in1k (47 MB) from huggingface.co, and needs the `resnet` extra.
"""

import argparse
import sys

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from huggingface_hub import hf_hub_download
from jax.nn.initializers import constant
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from torch.nn import functional

import jaxpool.nnx

Weights = dict[str, np.ndarray]
BLOCKS = [(f"layer{n}.{i}", 2 if n > 1 and i == 0 else 1) for n in (1, 2, 3, 4) for i in (0, 1)]
NORM = ("running_mean", "running_var", "weight", "bias")


def conv_norm(weights: Weights, conv_name: str, norm_name: str, stride: int) -> nnx.Module:
    kernel, rngs = weights[f"{conv_name}.weight"].transpose(2, 3, 1, 0), nnx.Rngs(0)
    size, _, inputs, outputs = kernel.shape
    # Drawing random weights, only to replace them, would compile a program for each shape.
    options = {"padding": size // 2, "use_bias": False, "kernel_init": constant(kernel)}
    conv = nnx.Conv(inputs, outputs, (size, size), stride, **options, rngs=rngs)
    norm = nnx.BatchNorm(outputs, use_running_average=True, rngs=rngs)
    for variable, part in zip((norm.mean, norm.var, norm.scale, norm.bias), NORM, strict=True):
        variable.set_value(jnp.asarray(weights[f"{norm_name}.{part}"]))
    return nnx.Sequential(conv, norm)


class Block(nnx.Module):
    def __init__(self, weights: Weights, name: str, stride: int) -> None:
        self.first = conv_norm(weights, f"{name}.conv1", f"{name}.bn1", stride)
        self.second = conv_norm(weights, f"{name}.conv2", f"{name}.bn2", 1)
        parts = (f"{name}.downsample.0", f"{name}.downsample.1")
        self.skip = conv_norm(weights, *parts, stride) if stride > 1 else nnx.identity

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.second(nnx.relu(self.first(x))) + self.skip(x))


def flax_resnet(weights: Weights) -> nnx.Module:
    kernel, bias = constant(weights["fc.weight"].T), constant(weights["fc.bias"])
    head = nnx.Linear(512, 1000, kernel_init=kernel, bias_init=bias, rngs=nnx.Rngs(0))
    return nnx.Sequential(
        conv_norm(weights, "conv1", "bn1", 2),
        nnx.relu,
        jaxpool.nnx.MaxPool((3, 3), 2, 1, ties="first"),
        *(Block(weights, name, stride) for name, stride in BLOCKS),
        jaxpool.nnx.GlobalAvgPool((1, 2)),
        head,
    )


def torch_resnet(weights: Weights, x: torch.Tensor) -> torch.Tensor:
    tensors = {name: torch.tensor(value) for name, value in weights.items()}

    def layer(x: torch.Tensor, conv: str, norm: str, stride: int) -> torch.Tensor:
        kernel = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        return functional.batch_norm(x, *(tensors[f"{norm}.{part}"] for part in NORM))

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for name, stride in BLOCKS:
        skip = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride) if stride > 1 else x
        x = layer(x, f"{name}.conv1", f"{name}.bn1", stride).relu()
        x = (layer(x, f"{name}.conv2", f"{name}.bn2", 1) + skip).relu()
    features = functional.adaptive_avg_pool2d(x, 1).flatten(1)
    return functional.linear(features, tensors["fc.weight"], tensors["fc.bias"])


def compare(weights: Weights, x: np.ndarray, dtype: str) -> list[float]:
    """The relative errors of the logits, and of the top logit's gradient in the image."""
    weights, x = {name: value.astype(dtype) for name, value in weights.items()}, x.astype(dtype)
    leaf = torch.tensor(x, requires_grad=True)
    wanted = torch_resnet(weights, leaf.permute(0, 3, 1, 2))
    wanted.max().backward()

    logits, pullback = jax.vjp(jax.jit(flax_resnet(weights).__call__), x)
    (grad,) = pullback(jax.nn.one_hot(logits.argmax(-1), 1000, dtype=dtype))

    print(f"{dtype}: ImageNet class {logits.argmax()} in Flax, {wanted.argmax()} in torch")
    errors = []
    for name, ours, theirs in [("logits", logits, wanted), ("input gradient", grad, leaf.grad)]:
        difference, theirs = np.asarray(ours) - theirs.detach().numpy(), theirs.detach().numpy()
        errors.append(np.linalg.norm(difference) / np.linalg.norm(theirs))
        largest = np.abs(difference).max()
        print(f"  {name}: largest difference {largest:.1e}, relative error {errors[-1]:.1e}")
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image", help="default: Matplotlib's photograph of Grace Hopper")
    path = parser.parse_args().image or get_sample_data("grace_hopper.jpg", asfileobj=False)
    pixels = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224))) / 255
    x = ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225])[None]
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    jax.config.update("jax_default_matmul_precision", "highest")
    # In float32, a ReLU input within rounding of zero may switch on one side only, and move the
    # gradient. So the gradient is judged in float64.
    logits_error, _ = compare(weights, x, "float32")
    with jax.enable_x64(True):
        errors = compare(weights, x, "float64")
    sys.exit(0 if logits_error < 1e-5 and np.max(errors) < 1e-10 else 1)


if __name__ == "__main__":
    main()
