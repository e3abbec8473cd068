#!/usr/bin/env python3
"""Answers or continues text prompts with weft-llama, through the model's own tokenizer.

Needs transformers and jinja2, but not torch. Other flags, such as --device and --temperature, go to
`weft-llama decode`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

DEFAULT_PROGRAM = Path(__file__).resolve().parent / "../../../build/bin/weft-llama"


def open_model(model: str) -> tuple[Path, Any]:
    """Its folder and its tokenizer."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That torch is missing.
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    wanted = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors"]
    try:
        folder = Path(model if Path(model).is_dir() else snapshot_download(model, allow_patterns=wanted))
        return folder, AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # Their errors share no other class.
        sys.exit(f"cannot load {model}, as a folder with a tokenizer or as a name on the Hub: {error}")


def encode(tokenizer: Any, prompt: str, is_chat: bool) -> list[int]:
    if is_chat:
        message = {"role": "user", "content": prompt}
        prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(prompt, add_special_tokens=not is_chat))


def continue_prompts(
    command: list[str], prompts: list[list[int]], flags: list[str]
) -> tuple[list[list[int]], str]:
    """The new ids of each prompt, and what weft-llama had to say. If it fails, so does this script."""
    with tempfile.NamedTemporaryFile("w") as file:
        print(json.dumps(prompts), file=file, flush=True)
        job = subprocess.run([*command, file.name, *flags], capture_output=True, text=True, check=False)
    if job.returncode != 0:
        print(job.stderr, end="", file=sys.stderr)
        sys.exit(job.returncode)
    lines = re.findall(r"^\d[\d ]*$", job.stdout, re.MULTILINE)  # NCCL may print lines of its own.
    return [list(map(int, line.split())) for line in lines], job.stderr


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("prompts", nargs="+", help="decoded as one batch")
    parser.add_argument("--raw", action="store_true", help="continue the text, even with a chat model")
    parser.add_argument("--tokens", type=int, default=200, help="the most to add (default: 200)")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--program", type=Path, default=DEFAULT_PROGRAM, help="the path of weft-llama")
    arguments, other_flags = parser.parse_known_args()
    program = arguments.program.resolve()
    if not program.is_file():
        parser.error(f"there is no {program}: build it, or give its path with --program")

    folder, tokenizer = open_model(arguments.model)
    is_chat = tokenizer.chat_template is not None and not arguments.raw
    prompts = [encode(tokenizer, prompt, is_chat) for prompt in arguments.prompts]
    if not all(prompts):
        parser.error("a prompt has no tokens")
    command = ["mpirun", "--oversubscribe", "-np", arguments.ranks] if arguments.ranks != 1 else []
    command += [program, "decode", folder]
    flags = ["--tokens", str(arguments.tokens), "--stop-at-end", *other_flags]
    continuations, notes = continue_prompts(list(map(str, command)), prompts, flags)

    texts = [
        tokenizer.decode(added if is_chat else prompt + added, skip_special_tokens=True)
        for prompt, added in zip(prompts, continuations, strict=True)
    ]
    print(*texts, sep="\n\n", flush=True)
    print(notes, end="", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
