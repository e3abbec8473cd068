#!/usr/bin/env python3
"""Times weft-llama, and transformers under torch.compile, on a random model in the shape of Llama 3.2 1B.

Needs torch, transformers and a GPU with 80 GB, but no network.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from check_against_transformers import ROOT
from check_llama_against_transformers import LlamaJob, read_curve
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.utils import logging

CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    tie_word_embeddings=True,
)
BATCH, SEQUENCE, STEPS = 4, 2048, 16
NEW_TOKENS = 256
FORMATS = ["same", "fp8-channel", "fp8-block", "int4"]
PARTS = ["train", "decode", "transformers"]


def generate_model(folder: Path) -> None:
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()


def read_milliseconds(printed: str) -> float:
    return float(re.findall(r"([\d.]+) ms a step", printed)[-1])


def compile_in_parts(model: Any) -> None:
    """All layers share one compilation, so this takes seconds. The loss is most of what is left."""
    for module in [*model.model.layers, model.model.norm]:
        module.compile()
    model.loss_function = torch.compile(model.loss_function)


def time_transformers(folder: Path, text: torch.Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """The milliseconds of a step in bf16, and the first loss. `dtype` is that of all that AdamW reads."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda().train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    compile_in_parts(model)
    times, losses = [], []
    for step in range(STEPS):
        start = time.perf_counter()
        window = text[step * BATCH * SEQUENCE :][: BATCH * SEQUENCE + 1].cuda()
        ids, targets = window[:-1].view(BATCH, SEQUENCE), window[1:].view(BATCH, SEQUENCE)
        with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.float32):
            loss = model(ids, labels=targets, shift_labels=targets, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:]), losses[0]


def measure(job: LlamaJob, scratch: Path, parts: list[str]) -> dict[str, float]:
    """Milliseconds a step, by name. It prints each as it comes."""
    times: dict[str, float] = {}

    def note(name: str, milliseconds: float, remark: str = "") -> None:
        times[name] = milliseconds
        print(f"{name:52} {milliseconds:8.3f} ms  {remark}", flush=True)

    torch.manual_seed(0)
    text = torch.randint(CONFIG.vocab_size, (STEPS * BATCH * SEQUENCE + 1,))
    ids = scratch / "ids"
    if "train" in parts:
        ids.write_text(json.dumps(text.tolist()))
        flags = f"--steps {STEPS} --batch {BATCH} --micro-batch {BATCH} --sequence {SEQUENCE}"
        printed = job.run("train", ids, *flags.split())
        note("train", read_milliseconds(printed), f"first loss {read_curve(printed)[0, 0]:.4f}")
    if "decode" in parts:
        for prompts, weights in [*((1, weights) for weights in FORMATS), (16, "same")]:
            ids.write_text(json.dumps(text[: prompts * SEQUENCE].view(prompts, SEQUENCE).tolist()))
            printed = job.run("decode", ids, "--tokens", NEW_TOKENS, "--weights", weights)
            note(f"decode {prompts} x {SEQUENCE} tokens, --weights {weights}", read_milliseconds(printed))
    if "transformers" in parts:
        for name, dtype in {"f32 master weights": torch.float32, "all in bf16": torch.bfloat16}.items():
            milliseconds, loss = time_transformers(job.model, text, dtype)
            ratio = f", Weft takes {times['train'] / milliseconds:.3f} of it" if "train" in times else ""
            note(f"train by transformers, {name}", milliseconds, f"first loss {loss:.4f}{ratio}")
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--build-dir", type=Path, default=ROOT / "build")
    parser.add_argument("--json", type=Path, help="also write the times to this file")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    logging.disable_progress_bar()

    with tempfile.TemporaryDirectory() as scratch:
        job = LlamaJob(Path(scratch, "model"), 1, "cuda", arguments.build_dir)
        generate_model(job.model)
        times = measure(job, Path(scratch), arguments.parts)
    if arguments.json:
        report = {"device": torch.cuda.get_device_name(), "step_ms": times}
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
