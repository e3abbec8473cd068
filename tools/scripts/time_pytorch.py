#!/usr/bin/env python3
"""Times PyTorch eager and torch.compile on weft-bench's MLP presets, against bare torch.mm calls.

The method is weft-bench's (docs/benchmarks.md), so compare each tool's ratio to its own floor.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pytorch.quantized_mlp import FORMATS
from torch.nn import functional
from torch_timing import DEFAULT_BENCH, DTYPE, Replay, Tensors, random, time_interleaved

Mlp = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Shape:
    tokens: int
    width: int
    hidden: int
    activation: str
    bias: bool
    forward_only: bool
    weights: str

    @property
    def gated(self) -> bool:
        return self.activation == "swiglu"

    @property
    def merged_hidden(self) -> int:
        return 2 * self.hidden if self.gated else self.hidden

    @property
    def weight_count(self) -> int:
        return self.width * (self.merged_hidden + self.hidden)


def gelu_mlp(
    x: torch.Tensor, up: torch.Tensor, down: torch.Tensor, up_bias: torch.Tensor, down_bias: torch.Tensor
) -> torch.Tensor:
    hidden = functional.gelu(functional.linear(x, up, up_bias), approximate="tanh")
    return functional.linear(hidden, down, down_bias)


def swiglu_mlp(x: torch.Tensor, gate_and_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    gate, up = functional.linear(x, gate_and_up).chunk(2, dim=-1)
    return functional.linear(functional.silu(gate) * up, down)


def split_swiglu_mlp(
    x: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor
) -> torch.Tensor:
    return functional.linear(functional.silu(functional.linear(x, gate)) * functional.linear(x, up), down)


def eager_mlps(shape: Shape) -> dict[str, Mlp]:
    """A gated MLP comes in both common forms: gate and up in one weight, and in two."""
    return {"eager": swiglu_mlp, "eager-split": split_swiglu_mlp} if shape.gated else {"eager": gelu_mlp}


def read_presets(bench: Path) -> dict[str, Shape]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "info.json"
        command = [str(bench.resolve()), "info", "--device", "cpu", "--json", str(path)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return {name: Shape(**fields) for name, fields in json.loads(path.read_text())["mlp_presets"].items()}


def random_parameters(shape: Shape, split: bool = False) -> Tensors:
    if (shape.activation, shape.bias) not in (("gelu-tanh", True), ("swiglu", False)):
        raise ValueError(f"no PyTorch model for {shape}")
    heights = [shape.hidden, shape.hidden] if split else [shape.merged_hidden]
    parameters = [random(height, shape.width, deviation=shape.width**-0.5) for height in heights]
    parameters.append(random(shape.width, shape.hidden, deviation=shape.hidden**-0.5))
    if shape.bias:
        parameters += [random(shape.hidden, deviation=0.25), random(shape.width, deviation=0.25)]
    return parameters


def weight_rotation(shape: Shape) -> tuple[int, int]:
    """Copies of the weights, and steps per replay. Decode must not find its weights in L2."""
    if not shape.forward_only:
        return 1, 1
    cache_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
    copies = 5 * cache_bytes // (shape.weight_count * DTYPE.itemsize) + 2
    return copies, math.ceil(32 / copies) * copies


def run_step(mlp: Mlp, inputs: Tensors, dy: torch.Tensor | None) -> Tensors:
    """y, and given dy the gradients of x and of each parameter."""
    if dy is None:
        with torch.no_grad():
            return [mlp(*inputs)]
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    y = mlp(*leaves)
    return [y.detach(), *torch.autograd.grad(y, leaves, dy)]


def make_floor(shape: Shape, x: torch.Tensor, dy: torch.Tensor | None) -> Callable[[Tensors], Tensors]:
    """The bare GEMMs of a step, each reading what an earlier one has just written."""
    z = random(shape.tokens, shape.merged_hidden)
    dz = random(*z.shape)
    h, dh = (tensor.view(-1)[: shape.tokens * shape.hidden].view(shape.tokens, -1) for tensor in (z, dz))

    def step(parameters: Tensors) -> Tensors:
        up, down = parameters[:2]
        torch.mm(x, up.t(), out=z)
        y = torch.mm(h, down.t())
        if dy is None:
            return [y]
        down_gradient = torch.mm(dy.t(), h)
        torch.mm(dy, down, out=dh)
        return [y, down_gradient, torch.mm(dz, up), torch.mm(dz.t(), x)]

    return step


def peak_bytes(mlp: Mlp, shape: Shape) -> int:
    """All that one warmed-up step holds at once. Call it while no other tensor exists."""
    inputs = [random(shape.tokens, shape.width), *random_parameters(shape, mlp is split_swiglu_mlp)]
    dy = None if shape.forward_only else random(shape.tokens, shape.width)
    run_step(mlp, inputs, dy)
    torch.cuda.reset_peak_memory_stats()
    run_step(mlp, inputs, dy)
    return int(torch.cuda.max_memory_allocated())


def time_preset(
    name: str, shape: Shape, peaks: dict[str, int], seconds: float, with_compile: bool
) -> list[dict[str, Any]]:
    mlps = eager_mlps(shape)
    merged_mlp = mlps["eager"]
    if with_compile:
        torch.compiler.reset()
        mlps["compile"] = torch.compile(merged_mlp, dynamic=False, fullgraph=True)

    copy_count, steps = weight_rotation(shape)
    x = random(shape.tokens, shape.width)
    dy = None if shape.forward_only else random(shape.tokens, shape.width)
    merged = [random_parameters(shape) for _ in range(copy_count)]
    replays = {"floor": Replay(make_floor(shape, x, dy), merged, steps)}
    correct: dict[str, bool] = {}
    for variant, mlp in mlps.items():
        split = mlp is split_swiglu_mlp
        copies = [random_parameters(shape, split) for _ in merged] if split else merged

        def step(parameters: Tensors, mlp: Mlp = mlp) -> Tensors:
            return run_step(mlp, [x, *parameters], dy)

        replays[variant] = Replay(step, copies, steps)
        wide = [tensor.float() for tensor in (x, *copies[-1])]
        expected = run_step(mlp if split else merged_mlp, wide, None if dy is None else dy.float())
        correct[variant] = replays[variant].matches(expected)

    return time_replays(name, shape, replays, correct, peaks, seconds)


def time_quantized(name: str, shape: Shape, seconds: float) -> list[dict[str, Any]]:
    """A compiled SwiGLU forward on quantised weights, over the floor in bf16."""
    form = FORMATS[shape.weights]
    copy_count, steps = weight_rotation(shape)
    x = random(shape.tokens, shape.width)
    plain = [random_parameters(shape) for _ in range(copy_count)]
    # They are smaller, so more of them are needed to stay out of L2.
    copies = [
        [part for weight in random_parameters(shape) for part in form.quantize(weight)] for _ in range(steps)
    ]
    torch.compiler.reset()
    mlp = torch.compile(form.mlp, dynamic=False, fullgraph=True)
    replays = {
        "floor": Replay(make_floor(shape, x, None), plain, steps),
        "compile": Replay(lambda parameters: run_step(mlp, [x, *parameters], None), copies, steps),
    }
    last = random_parameters(shape)
    for part, value in zip(
        copies[-1], (part for weight in last for part in form.quantize(weight)), strict=True
    ):
        part.copy_(value)
    expected = swiglu_mlp(*(tensor.float() for tensor in (x, *last)))
    return time_replays(
        name, shape, replays, {"compile": replays["compile"].matches([expected], form.tolerance)}, {}, seconds
    )


def time_replays(
    name: str,
    shape: Shape,
    replays: dict[str, Replay],
    correct: dict[str, bool],
    peaks: dict[str, int],
    seconds: float,
) -> list[dict[str, Any]]:
    _, steps = weight_rotation(shape)
    times = dict(zip(replays, time_interleaved(list(replays.values()), seconds), strict=True))
    to_us = 1e3 / steps
    flops = (2 if shape.forward_only else 6) * shape.tokens * shape.weight_count
    return [
        {
            "suite": "mlp",
            "name": name,
            "shape": asdict(shape),
            "variant": variant,
            "correct": correct.get(variant),
            "median_us": statistics.median(samples) * to_us,
            "min_us": min(samples) * to_us,
            "max_us": max(samples) * to_us,
            "tflops": flops / (statistics.median(samples) * to_us) * 1e-6,
            "peak_bytes": peaks.get(variant),
            "ratios": {"floor": statistics.median(samples) / statistics.median(times["floor"])},
        }
        for variant, samples in times.items()
    ]


def print_row(row: dict[str, Any]) -> None:
    peak = "-" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 2**20:.1f}"
    print(
        f"{row['name']:<22}{row['shape']['tokens']:>7}  {row['variant']:<12}"
        f"{row['median_us']:>10.1f}{row['tflops']:>9.1f}{peak:>10}"
        f"{row['ratios']['floor']:>8.3f}{'  FAILED its check' if row['correct'] is False else ''}",
        flush=True,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--bench", type=Path, default=DEFAULT_BENCH, help="weft-bench, which lists the presets"
    )
    parser.add_argument("--preset", help="names separated by commas (default: all)")
    parser.add_argument("--weights", choices=FORMATS, help="time the SwiGLU presets' forward on such weights")
    parser.add_argument("--tokens", type=int, nargs="+", help="token counts in place of each preset's")
    parser.add_argument("--seconds", type=float, default=1.0, help="time to spend on each preset")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    arguments = parser.parse_args()
    if not arguments.bench.is_file():
        parser.error(f"{arguments.bench} does not exist: build Weft, or pass --bench")
    presets = read_presets(arguments.bench)
    names = arguments.preset.split(",") if arguments.preset else list(presets)
    for name in names:
        if name not in presets:
            parser.error(f"--preset must be among {', '.join(presets)}, not '{name}'")
    shapes = [
        (name, replace(presets[name], tokens=tokens))
        for name in names
        for tokens in arguments.tokens or [presets[name].tokens]
    ]
    if any(shape.tokens < 1 for _, shape in shapes):
        parser.error("--tokens must be positive")
    if arguments.weights:
        shapes = [
            (name, replace(shape, forward_only=True, weights=arguments.weights))
            for name, shape in shapes
            if shape.gated
        ]
        if not shapes:
            parser.error("--weights needs a SwiGLU preset")
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    torch.manual_seed(0)
    # Graphs need a stream other than the default one. With only one, cuBLAS's workspaces are counted once.
    torch.cuda.set_stream(torch.cuda.Stream())
    rows: list[dict[str, Any]] = []
    report = {
        "device": torch.cuda.get_device_name(),
        "world_size": 1,
        "torch": torch.__version__,
        "rows": rows,
    }
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    print(
        f"{'preset':<22}{'tokens':>7}  {'variant':<12}"
        f"{'median us':>10}{'TFLOP/s':>9}{'peak MiB':>10}{'/floor':>8}"
    )
    # Before any graph exists. Inference goes first, since autograd's thread gets a workspace of its own.
    peaks = {
        shape: {variant: peak_bytes(mlp, shape) for variant, mlp in eager_mlps(shape).items()}
        for _, shape in sorted(shapes, key=lambda case: not case[1].forward_only)
    }
    for name, shape in shapes:
        if arguments.weights:
            timed = time_quantized(name, shape, arguments.seconds)
        else:
            timed = time_preset(name, shape, peaks[shape], arguments.seconds, not arguments.no_compile)
        for row in timed:
            print_row(row)
            rows.append(row)
        if arguments.json:
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    return 1 if any(row["correct"] is False for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
