"""torch as a contender: in this process, or in a second one under another Python."""

import functools
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.timing import Turn, activations, segment_ids, turn


class Torch:
    """torch in this process, on `device`."""

    def __init__(self, device: str) -> None:
        import torch

        if device == "cuda" and not torch.cuda.is_available():
            raise ImportError("this torch has no CUDA")
        self._torch, self._device, self.version = torch, device, torch.__version__
        self._functional = torch.nn.functional

    def turn(
        self, name: str, shape: Any, dtype: str, channels_first: bool, args: Any, options: Any
    ) -> Turn:
        """`torch.nn.functional.<name>`, or the method `_<name>`, forward plus backward."""
        torch, on_cpu = self._torch, self._device == "cpu"
        leaf = torch.tensor(activations(shape), device=self._device).to(getattr(torch, dtype))
        leaf = (leaf if channels_first else leaf.movedim(-1, 1)).requires_grad_()

        self._leaves = [leaf]
        if hasattr(self, f"_{name}"):
            call = getattr(self, f"_{name}")(leaf, *args)
        else:
            call = functools.partial(getattr(self._functional, name), leaf, *args, **options)

        def pool() -> Any:
            y = call()
            return y[0] if isinstance(y, tuple) else y

        cotangent, leaves = torch.ones_like(pool()), self._leaves
        return turn(
            lambda: torch.autograd.grad(pool(), leaves, cotangent),
            lambda _: on_cpu or torch.cuda.synchronize(),
            on_cpu=on_cpu,
        )

    def _segments(self, x: Any, kind: str, count: int, is_sorted: bool) -> Any:
        """As PyTorch Geometric writes them: sums by `scatter_add`, and rows by `index_select`."""
        torch = self._torch
        ids = torch.tensor(segment_ids(len(x), count, is_sorted), device=self._device).long()

        def scatter(x: Any, how: str = "sum") -> Any:
            index, start = ids[:, None].expand_as(x), x.new_zeros(count, x.shape[1])
            if how == "sum":
                return start.scatter_add_(0, index, x)
            return start.scatter_reduce_(0, index, x, how, include_self=False)

        def mean(x: Any) -> Any:
            return scatter(x) / scatter(x.new_ones(len(x), 1)).clamp(min=1)

        def statistics(x: Any) -> Any:
            centre = mean(x)
            variance = mean((x - centre.index_select(0, ids)) ** 2)
            return torch.stack([centre, (variance + 1e-5).sqrt()])

        def attention(x: Any) -> Any:
            weights = (scores - scatter(scores.detach(), "amax").index_select(0, ids)).exp()
            return scatter(x * (weights / scatter(weights).index_select(0, ids)))

        if kind == "attention":
            scores = x.new_tensor(activations((len(x), 1))).requires_grad_()
            self._leaves.append(scores)
        if kind in ("max", "min"):
            return functools.partial(scatter, x, f"a{kind}")
        pools = {"sum": scatter, "mean": mean, "statistics": statistics, "attention": attention}
        return functools.partial(pools[kind], x)

    def _median(self, x: Any, size: int) -> Any:
        def median() -> Any:
            padded = self._functional.pad(x, [size // 2] * 4, "reflect")
            return padded.unfold(2, size, 1).unfold(3, size, 1).flatten(-2).median(-1).values

        return median

    def _blur(self, x: Any, size: int, stride: int) -> Any:
        row = x.new_tensor([math.comb(size - 1, tap) / 2 ** (size - 1) for tap in range(size)])
        kernel, widths = row.outer(row).repeat(x.shape[1], 1, 1, 1), [(size + stride - 2) // 2] * 4
        pad, convolve = self._functional.pad, self._functional.conv2d
        return lambda: convolve(pad(x, widths, "reflect"), kernel, stride=stride, groups=x.shape[1])

    def _pool_and_unpool(self, x: Any, *window: int) -> Any:
        pool, unpool = self._functional.max_pool2d, self._functional.max_unpool2d
        return lambda: unpool(*pool(x, *window, return_indices=True), *window, x.shape[2:])


class TorchElsewhere:
    """torch under the interpreter `python`, which sleeps between turns."""

    def __init__(self, python: str, device: str) -> None:
        command = [python, "-m", "benchmarks.torch_peer", device]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes)
        self.version = self._answer()

    def turn(self, *contest: Any) -> Turn:
        self._ask(contest)
        return functools.partial(self._ask, None)

    def _ask(self, question: Any) -> Any:
        print(json.dumps(question), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        line = self._process.stdout.readline()
        if not line:
            sys.exit(f"--torch-python {self._process.args[0]} stopped. Does it have torch?")
        return json.loads(line)


def _serve(device: str) -> None:
    """Each line is a contest to prepare, or null to take a turn at the last one."""
    peer = Torch(device)
    print(json.dumps(peer.version), flush=True)
    for contest in map(json.loads, sys.stdin):
        if contest is not None:
            take = peer.turn(*contest)
        print(json.dumps(take() if contest is None else None), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
