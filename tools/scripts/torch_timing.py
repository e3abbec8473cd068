"""weft-bench's method for PyTorch: steps on random data, replayed from CUDA graphs and interleaved."""

import math
from collections.abc import Callable
from pathlib import Path

import torch

Tensors = list[torch.Tensor]

DEFAULT_BENCH = Path(__file__).resolve().parents[2] / "build/bin/weft-bench"
DTYPE = torch.bfloat16
SAMPLE_MS = 4.0
# The relative L2 error against fp32 that a few roundings to bf16 stay within.
TOLERANCE = 2e-2


def random(*size: int, deviation: float = 1.0) -> torch.Tensor:
    return torch.empty(size, dtype=DTYPE, device="cuda").normal_(0, deviation)


class Replay:
    """A CUDA graph of steps over rotating weights. It keeps alive all that the graph reads."""

    def __init__(self, step: Callable[[Tensors], Tensors], copies: list[Tensors], steps: int) -> None:
        self.step = step
        self.copies = copies
        for _ in range(3):
            step(copies[0])
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
            for index in range(steps):
                self.results = step(copies[index % len(copies)])

    def matches(self, expected: Tensors, tolerance: float = TOLERANCE) -> bool:
        for result in self.results:
            result.fill_(math.nan)
        self.graph.replay()
        return all(
            bool((result.float() - truth).norm() <= tolerance * truth.norm())
            for result, truth in zip(self.results, expected, strict=True)
        )


def sample(replays: list[Replay], rounds: int, calls: int) -> list[list[float]]:
    """Milliseconds per replay, as [variant][round]. The order rotates, and reverses every other round."""
    spans = []
    for turn in range(rounds):
        order = [(turn // 2 + place) % len(replays) for place in range(len(replays))]
        for index in order[:: -1 if turn % 2 else 1]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            for _ in range(calls):
                replays[index].graph.replay()
            end.record()
            spans.append((index, start, end))
    torch.cuda.synchronize()
    times: list[list[float]] = [[] for _ in replays]
    for index, start, end in spans:
        times[index].append(start.elapsed_time(end) / calls)
    return times


def time_interleaved(replays: list[Replay], seconds: float) -> list[list[float]]:
    trial = [min(times) for times in sample(replays, 2, 1)]
    calls = max(round(SAMPLE_MS / min(trial)), 1)
    rounds = max(int(seconds * 1e3 / (sum(trial) * calls)), 3)
    warm_up = rounds // 6
    return [times[warm_up:] for times in sample(replays, warm_up + rounds, calls)]
