#!/usr/bin/env python3
"""Runs weft-bench clustering, then times plain PyTorch on the same work and the same GPU."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch_timing import DEFAULT_BENCH, Replay, Tensors, random, time_interleaved

Steps = dict[str, Callable[[Tensors], Tensors]]

EPSILON = 0.5
BLOCK_ROWS = 32768


def kmeans(inputs: Tensors, iterations: int, block_rows: int) -> Tensors:
    """Products in the type of x and sums in fp32, as in Weft. Nothing waits on the host."""
    x, initial = inputs
    wide = x.float()
    ones = torch.ones(len(x), device=x.device)
    centers = functional.normalize(initial.float(), dim=1)

    def assign() -> Tensors:
        rounded = centers.to(x.dtype).t()
        best = [(block @ rounded).max(dim=1) for block in x.split(block_rows)]
        return [torch.cat(parts) for parts in zip(*best, strict=True)]

    for _ in range(iterations):
        _, assignments = assign()
        sums = torch.zeros_like(centers).index_add_(0, assignments, wide)
        counts = torch.zeros(len(centers), device=x.device).index_add_(0, assignments, ones)[:, None]
        centers = functional.normalize(torch.where(counts > 0, sums / counts, centers), dim=1)
    return [centers, *assign()]


def sinkhorn(inputs: Tensors, iterations: int) -> Tensors:
    """In place, and without the constant factors, which cancel."""
    y = (inputs[0] / EPSILON).exp_()
    for _ in range(iterations):
        y /= y.sum(dim=0, keepdim=True)
        y /= y.sum(dim=1, keepdim=True)
    return [y]


def pytorch_work(name: str, shape: dict[str, int]) -> tuple[Tensors, Steps]:
    iterations = shape["iterations"]
    if name == "sinkhorn":
        x = torch.randn(shape["rows"], shape["prototypes"], device="cuda")
        return [x], {"eager": partial(sinkhorn, iterations=iterations)}
    blocks = {"eager": shape["rows"], "eager-blocks": BLOCK_ROWS}
    return [random(shape["rows"], shape["width"]), random(shape["clusters"], shape["width"])], {
        variant: partial(kmeans, iterations=iterations, block_rows=rows) for variant, rows in blocks.items()
    }


def run_bench(bench: Path) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "clustering.json"
        subprocess.run(
            [str(bench.resolve()), "clustering", "--device", "cuda", "--json", str(path)], check=True
        )
        return json.loads(path.read_text())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bench", type=Path, default=DEFAULT_BENCH, help="weft-bench")
    parser.add_argument("--json", type=Path, help="also write Weft's rows and PyTorch's to this file")
    arguments = parser.parse_args()
    if not arguments.bench.is_file():
        parser.error(f"{arguments.bench} does not exist: build Weft, or pass --bench")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    report = run_bench(arguments.bench) | {"torch": torch.__version__}
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())  # Graphs need a stream other than the default one.
    print(f"\nPyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    print(f"{'preset':<10}{'variant':<14}{'median us':>10}{'/weft':>8}")
    for weft in list(report["rows"]):
        inputs, steps = pytorch_work(weft["name"], weft["shape"])
        replays = [Replay(step, [inputs], 1) for step in steps.values()]
        for variant, samples in zip(steps, time_interleaved(replays, 1.2), strict=True):
            median_us = statistics.median(samples) * 1e3
            ratio = median_us / weft["median_us"]
            print(f"{weft['name']:<10}{variant:<14}{median_us:>10.1f}{ratio:>8.2f}", flush=True)
            work = {key: weft[key] for key in ("suite", "name", "shape", "dtype")}
            report["rows"].append(
                work | {"variant": variant, "median_us": median_us, "ratios": {"weft": ratio}}
            )
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
