"""Export the demo's network to ONNX, and check onnxruntime's predictions against JAX's."""

import argparse
import sys
from pathlib import Path

import digits
import numpy as np
import onnxruntime
from train_mnist import POOLS, network

from jaxpool.onnx import to_onnx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pool", choices=POOLS, default="max")
    parser.add_argument("--output", type=Path, default=Path("mnist.onnx"))
    args = parser.parse_args()

    model = network(args.pool, "split")
    training, (images, labels) = digits.load()
    digits.train(model, training, epochs=1)

    # "B" is a batch axis of any length.
    exported = to_onnx(model, [("B", 28, 28, 1)])
    args.output.write_bytes(exported.SerializeToString())
    print(f"wrote {args.output}:", ", ".join(node.op_type for node in exported.graph.node))

    session = onnxruntime.InferenceSession(args.output, providers=["CPUExecutionProvider"])
    for size in (1, len(images)):
        wanted = np.asarray(model(images[:size]))
        (logits,) = session.run(None, {session.get_inputs()[0].name: images[:size]})
        same = np.sum(logits.argmax(-1) == wanted.argmax(-1))
        error = np.abs(logits - wanted).max() / np.abs(wanted).max()
        print(f"batch of {size}: {same} predictions agree, relative error {error:.0e}")
        # A GPU's convolutions keep about three digits by default.
        if not error < 1e-2:
            sys.exit("onnxruntime and JAX disagree.")
    print(f"held-out accuracy in onnxruntime: {np.mean(logits.argmax(-1) == labels):.1%}")


if __name__ == "__main__":
    main()
