"""Runs weft-llama in a folder that holds the ids `prompt` and `text`."""

from typing import Any

import numpy as np
from launcher import MPIRUN, Array, Launcher
from llama_reference import Llama

TEXT = [int(id_) for id_ in np.random.default_rng(5).integers(0, 101, 135)]  # Three batches.
PROMPT = TEXT[:7]
# Uneven everywhere: two copies get 3 and 2 sequences, in micro-batches of 18 or 9 tokens.
BATCHES = "--batch 5 --sequence 9 --micro-batch 2 --learning-rate 0.01"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100,
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 40,
}
QWEN3 = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}
QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
}
PHI3 = {"model_type": "phi3", "sliding_window": 5}


def make_model(llama: Launcher, **settings: Any) -> Llama:
    model = Llama.random(**settings)
    model.save(llama.folder / "model")
    return model


def command(llama: Launcher, line: str, ranks: int = 1) -> list[str]:
    launcher = [*MPIRUN, "-np", str(ranks)] if ranks > 1 else []
    return [*launcher, str(llama.program), *line.split(), "--device", llama.device]


def output(llama: Launcher, line: str, ranks: int) -> str:
    job = llama.start(command(llama, line, ranks))
    assert job.returncode == 0, job.stderr
    return job.stdout


def decode(llama: Launcher, flags: str, ranks: int = 1) -> list[list[int]]:
    """The new ids of each prompt."""
    lines = output(llama, f"decode model {flags}", ranks).splitlines()
    return [[int(word) for word in line.split()] for line in lines if line[:1].isdigit()]


def train(llama: Launcher, flags: str, ranks: int) -> Array:
    """A row for each step: its number, the loss and the gradient's norm."""
    lines = output(llama, f"train model text {BATCHES} {flags}", ranks).splitlines()
    return np.array([line.split()[1::2] for line in lines if line.startswith("step ")], dtype=float)


def relative_error(actual: Array, expected: Array) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
