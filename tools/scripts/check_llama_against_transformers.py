#!/usr/bin/env python3
"""Checks weft-llama against transformers: logits and greedy tokens of a batch, and a few steps of training.

Needs torch, transformers and safetensors. Unless it is given a name on the Hub, it needs no network.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from check_against_transformers import ROOT, Tensors, find_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

# In f32, on each relative L2 error and on each step's loss. In bf16 the truth is still transformers' f32, and
# an error may be this many times that of transformers' own bf16.
TOLERANCE, BF16_FACTOR = 1e-4, 2
NEW_TOKENS = 32
BATCH, LEARNING_RATE = 4, 1e-5
# "The history of weaving begins with a simple" to SmolLM2. Ids wrap around in a smaller vocabulary.
PROMPT = [504, 1463, 282, 22144, 5634, 351, 253, 2232]

# The weights are large enough that the greedy tokens depend on the context.
SHARED: dict[str, Any] = {
    "vocab_size": 4099,
    "hidden_size": 288,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.06,
    "pad_token_id": None,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MIXED_WINDOWS = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
        "rope_parameters": LLAMA3_ROPE | {"rope_theta": 1e4, "original_max_position_embeddings": 64},
    },
    "mistral": {"sliding_window": 70, "head_dim": 128},
    "qwen2": MIXED_WINDOWS | {"head_dim": 48},
    "qwen3": MIXED_WINDOWS | {"head_dim": 128},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "norm_topk_prob": True,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "phi3": {
        "head_dim": 96,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "sliding_window": 33,
        "max_position_embeddings": 8192,
        "original_max_position_embeddings": 512,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "short_factor": [1 + pair / 16 for pair in range(48)],
            "long_factor": [4.0] * 48,
        },
    },
}


@dataclass
class LlamaJob:
    model: Path
    ranks: int
    device: str
    build_dir: Path

    def run(self, action: str, ids_file: Path, *flags: object) -> str:
        """All that weft-llama prints, perhaps among lines of NCCL's. If it fails, so does this script."""
        command: list[object] = ["mpirun", "--oversubscribe", "--bind-to", "none", "-np", self.ranks]
        command += [self.build_dir / "bin" / "weft-llama", action, self.model, ids_file, *flags]
        command += ["--device", self.device]
        as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        environment = {"OPENBLAS_NUM_THREADS": "1"} | dict(os.environ) | as_root
        job = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True)
        if job.returncode != 0:
            print(job.stderr, end="", file=sys.stderr)
            sys.exit(job.returncode)
        return job.stdout + job.stderr


def read_curve(printed: str) -> torch.Tensor:
    steps = re.findall(r"^step \d+ loss (\S+) gradient-norm (\S+)$", printed, re.MULTILINE)
    return torch.tensor([[float(loss), float(norm)] for loss, norm in steps])


@dataclass
class Training:
    curve: torch.Tensor  # Each step's loss and gradient norm.
    moments: Tensors  # AdamW's first: a mean of each parameter's gradients.


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        default=list(FAMILIES),
        help=f"folders, names on the Hub, or for a random model: {', '.join(FAMILIES)} (default: these)",
    )
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--dtype", default="f32", choices=["f32", "bf16"])
    parser.add_argument("--steps", type=int, default=3, help="of training; 0 only decodes")
    parser.add_argument(
        "--sequence", type=int, default=150, help="tokens to train on, and the longest prompt"
    )
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--build-dir", type=Path, default=ROOT / "build")
    return parser.parse_args()


def generate_model(family: str, folder: Path) -> Path:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHARED | FAMILIES[family]))
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms start at one and biases at zero, which would hide a mix-up.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def training_errors(actual: Training, expected: Training, is_random: bool) -> dict[str, float]:
    """A random model's worst gradient counts. A trained model's count together, since some of them cancel so
    far that f32 is no reference: for SmolLM2, transformers' own f32 and fp64 differ by 2e-4 in one."""
    if actual.moments.keys() != expected.moments.keys():
        sys.exit(f"only one side has {sorted(actual.moments.keys() ^ expected.moments.keys())}")
    errors = torch.stack(
        [(actual.moments[name] - each).double().norm() for name, each in expected.moments.items()]
    )
    sizes = torch.stack([each.double().norm() for each in expected.moments.values()])
    return {
        "gradients": float((errors / sizes).max() if is_random else errors.norm() / sizes.norm()),
        "loss": float((actual.curve[:, 0] - expected.curve[:, 0]).abs().max()),
        "gradient norm": float((actual.curve[:, 1] / expected.curve[:, 1] - 1).abs().max()),
    }


class Comparison:
    """One model: its inputs, in files of `scratch`, and what transformers makes of them."""

    def __init__(self, name: str, scratch: Path, arguments: argparse.Namespace) -> None:
        self.scratch, self.arguments = scratch, arguments
        self.is_random = name in FAMILIES and not Path(name).is_dir()
        self.folder = generate_model(name, scratch / "model") if self.is_random else find_model(name)
        self.model = self.load(torch.float32)
        vocabulary, length = self.model.config.vocab_size, arguments.sequence
        torch.manual_seed(1)
        self.text = torch.randint(vocabulary, (max(arguments.steps, 1) * BATCH * length + 1,))
        self.prompts = [[id_ % vocabulary for id_ in PROMPT], self.text[:length].tolist(), [5]]
        (scratch / "prompts").write_text(json.dumps(self.prompts))
        (scratch / "text").write_text(json.dumps(self.text.tolist()))
        self.narrow_model = self.load(torch.bfloat16) if arguments.dtype == "bf16" else None
        if arguments.steps > 0:
            self.training = self.train(torch.float32)
            self.narrow_training = self.train(torch.bfloat16) if self.narrow_model else None

    def load(self, dtype: torch.dtype) -> Any:
        return AutoModelForCausalLM.from_pretrained(self.folder, dtype=dtype).eval()

    def train(self, dtype: torch.dtype) -> Training:
        model, tokens = self.load(dtype), BATCH * self.arguments.sequence
        optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.1)
        curve = torch.zeros(self.arguments.steps, 2)
        for step in range(len(curve)):
            window = self.text[step * tokens :][: tokens + 1]
            logits = model(window[:-1].view(BATCH, -1)).logits.float()
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), window[1:])
            optimizer.zero_grad()
            loss.backward()
            # In fp64, since clip_grad_norm_ loses digits over millions of values.
            norm = sum(parameter.grad.double().square().sum() for parameter in model.parameters()) ** 0.5
            torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)
            optimizer.step()
            curve[step, 0], curve[step, 1] = loss.detach(), norm
        return Training(curve, {name: optimizer.state[p]["exp_avg"] for name, p in model.named_parameters()})

    def check_decoding(self, job: LlamaJob) -> tuple[bool, str]:
        """transformers reads each prompt alone, with the tokens that weft-llama added to it."""
        file = self.scratch / "logits"
        flags = ["--dtype", self.arguments.dtype, "--tokens", NEW_TOKENS, "--logits", file]
        lines = re.findall(r"^\d[\d ]*$", job.run("decode", self.scratch / "prompts", *flags), re.MULTILINE)
        added = [list(map(int, line.split())) for line in lines]
        texts = [
            torch.tensor([[*prompt, *new[:-1]]]) for prompt, new in zip(self.prompts, added, strict=True)
        ]
        with torch.no_grad():
            expected = [self.model(text).logits[0] for text in texts]
            narrow = [self.narrow_model(text).logits[0] for text in texts] if self.narrow_model else []
        actual = [load_file(file)[f"logits.{index}"] for index in range(len(texts))]
        error = relative_error(torch.cat(actual), torch.cat(expected))
        if narrow:  # Rounding changes some choices, so only the logits can be compared.
            theirs = relative_error(torch.cat(narrow), torch.cat(expected))
            return error <= BF16_FACTOR * theirs, f"logits {error:.1e} (transformers {theirs:.1e})"
        same = torch.stack([logits[-NEW_TOKENS:].argmax(1) for logits in expected]) == torch.tensor(added)
        passed = bool(same.all()) and error <= TOLERANCE
        return passed, f"{int(same.sum())} of {same.numel()} tokens identical, logits {error:.1e}"

    def check_training(self, job: LlamaJob) -> tuple[bool, str]:
        file, prefix = self.scratch / "state", "first_moment."
        flags = f"--steps {self.arguments.steps} --batch {BATCH} --sequence {self.arguments.sequence}"
        flags += f" --learning-rate {LEARNING_RATE} --data-parallel {2 if job.ranks % 4 == 0 else 1}"
        flags += f" --dtype {self.arguments.dtype}"
        curve = read_curve(job.run("train", self.scratch / "text", *flags.split(), "--save", file))
        state = load_file(file)
        moments = {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}
        errors = training_errors(Training(curve, moments), self.training, self.is_random)
        # In bf16, the error of a single number such as the loss is too much a matter of luck.
        if self.narrow_training:
            error = errors["gradients"]
            theirs = training_errors(self.narrow_training, self.training, self.is_random)["gradients"]
            return error <= BF16_FACTOR * theirs, f"gradients {error:.1e} (transformers {theirs:.1e})"
        listed = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
        return all(error <= TOLERANCE for error in errors.values()), listed


def main() -> int:
    arguments = parse_arguments()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    failures = 0
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            comparison = Comparison(name, Path(scratch), arguments)
            checks = [comparison.check_decoding, *[comparison.check_training] * (arguments.steps > 0)]
            for ranks in arguments.ranks:
                job = LlamaJob(comparison.folder, ranks, arguments.device, arguments.build_dir)
                verdicts, findings = zip(*(check(job) for check in checks), strict=True)
                failures += not all(verdicts)
                verdict = "" if all(verdicts) else ": FAILED"
                print(f"{name} on {ranks} rank(s): {', '.join(findings)}{verdict}", flush=True)
    limit = f"{TOLERANCE:.0e}" if arguments.dtype == "f32" else f"{BF16_FACTOR} times transformers' error"
    print(f"{'FAILED' if failures else 'passed'}: the limit is {limit}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
