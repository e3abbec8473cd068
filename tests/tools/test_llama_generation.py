"""weft-llama decode: batches of prompts, sampling, and the end of a text."""

import json
import re

import numpy as np
import pytest
from launcher import Launcher
from llama_launcher import PROMPT, TEXT, command, decode, make_model, relative_error
from safetensors.numpy import load_file

PROMPTS = [PROMPT, TEXT[7:40], TEXT[40:41]]


@pytest.mark.quick
def test_each_prompt_of_a_batch_goes_on_as_alone(llama: Launcher) -> None:
    model = make_model(llama, model_type="mistral", sliding_window=10)
    (llama.folder / "batch").write_text(json.dumps(PROMPTS))
    continuations = decode(llama, "batch --dtype f32 --tokens 9 --logits logits", 2)
    logits = load_file(llama.folder / "logits")
    for index, (prompt, added) in enumerate(zip(PROMPTS, continuations, strict=True)):
        expected = model.logits(prompt + added[:-1])
        assert added == list(expected[-9:].argmax(axis=1))
        assert relative_error(logits[f"logits.{index}"], expected) < 1e-5


def test_samples_follow_the_distribution(llama: Launcher) -> None:
    draws = 1000
    model = make_model(llama)
    (llama.folder / "batch").write_text(json.dumps([[5]] * draws))
    tokens = decode(llama, "batch --dtype f32 --tokens 1 --temperature 0.6 --top-k 12 --top-p 0.7")
    logits = model.logits([5])[0]
    likeliest = np.argsort(-logits)[:12]
    weights = np.exp(logits[likeliest] / 0.6)
    weights = weights[np.cumsum(weights) - weights < 0.7 * weights.sum()]
    expected = draws * weights / weights.sum()
    counts = np.bincount(np.ravel(tokens), minlength=101)[likeliest[: len(expected)]]
    assert 2 < len(expected) < 12
    assert counts.sum() == draws
    assert np.all(np.abs(counts - expected) < 4 * np.sqrt(expected))


@pytest.mark.quick
def test_a_seed_gives_the_same_tokens_at_any_size(llama: Launcher) -> None:
    make_model(llama)
    (llama.folder / "batch").write_text(json.dumps([PROMPT, PROMPT]))
    flags = "--dtype f32 --tokens 40 --temperature 1000"  # All ids are about as likely.
    first, second = decode(llama, f"batch {flags} --seed 7", 3)
    assert first != second
    assert len(set(first)) > 25  # Each step draws anew.
    assert decode(llama, f"prompt {flags} --seed 8") == [second]


def test_each_prompt_stops_at_its_own_end(llama: Launcher) -> None:
    make_model(llama)
    (llama.folder / "batch").write_text(json.dumps(PROMPTS))
    flags = "batch --dtype f32 --seed 1 --tokens"
    whole = decode(llama, f"{flags} 30")
    ends = [whole[0][0], whole[1][20], whole[2][5]]
    expected = [added[: 1 + next(i for i, id_ in enumerate(added) if id_ in ends)] for added in whole]
    assert len(set(map(len, expected))) == 3

    (llama.folder / "model/generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    assert decode(llama, f"{flags} 30") == whole
    # So many steps would outlast the test.
    assert decode(llama, f"{flags} 300000 --stop-at-end", 2) == expected

    make_model(llama, eos_token_id=ends[0])
    (llama.folder / "model/generation_config.json").unlink()
    assert decode(llama, f"{flags} 30 --stop-at-end --logits logits")[0] == ends[:1]
    assert len(load_file(llama.folder / "logits")["logits.0"]) == len(PROMPT)


@pytest.mark.parametrize(("line", "tokens"), [("decode model batch", 3), ("train model text --steps 3", 512)])
def test_prints_its_speed(llama: Launcher, line: str, tokens: int) -> None:
    make_model(llama)
    (llama.folder / "batch").write_text(json.dumps(PROMPTS))
    notes = llama.start(command(llama, line)).stderr
    [(rate, milliseconds)] = re.findall(r"Speed: (\S+) tokens a second, (\S+) ms a step", notes)
    assert float(rate) * float(milliseconds) / 1e3 == pytest.approx(tokens, rel=0.05)
