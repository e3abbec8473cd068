"""The Llama example: decoding and gradients against fp64, training across world sizes, and refusals."""

from dataclasses import replace
from typing import Any

import numpy as np
import pytest
from launcher import MPIRUN, Array, Launcher
from llama_reference import Llama
from safetensors.numpy import load_file

quick = pytest.mark.quick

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


@pytest.fixture
def llama(weft: Launcher) -> Launcher:
    for name, ids in {"prompt": PROMPT, "text": TEXT}.items():
        (weft.folder / name).write_text(" ".join(map(str, ids)))
    return replace(weft, program=weft.program.with_name("weft-llama"))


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


def train(llama: Launcher, flags: str, ranks: int) -> Array:
    """A row for each step: its number, the loss and the gradient's norm."""
    lines = output(llama, f"train model text {BATCHES} {flags}", ranks).splitlines()
    return np.array([line.split()[1::2] for line in lines if line.startswith("step ")], dtype=float)


def relative_error(actual: Array, expected: Array) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


@pytest.mark.parametrize(
    ("ranks", "dtype", "settings"),
    [
        (1, "f32", {"attention_bias": True, "mlp_bias": True}),
        pytest.param(2, "f32", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}, marks=quick),
        (3, "f32", {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False}),
        # Two ranks have no query head.
        (4, "f32", {"model_type": "mistral", "sliding_window": None, "num_attention_heads": 2}),
        (2, "bf16", {"vocab_size": 112}),
    ],
)
def test_decoding(llama: Launcher, ranks: int, dtype: str, settings: dict[str, Any]) -> None:
    model = make_model(llama, **settings)
    printed = output(llama, f"decode model prompt --dtype {dtype} --tokens 12 --logits logits", ranks)
    added = [int(word) for word in printed.splitlines()[-1].split()]
    logits = load_file(llama.folder / "logits")["logits"]
    assert added == list(logits[-12:].argmax(axis=1))
    assert relative_error(logits, model.logits(PROMPT + added[:-1])) < (1e-5 if dtype == "f32" else 3e-2)


@pytest.mark.parametrize(
    ("ranks", "flags", "settings"),
    [
        (3, "", {"attention_bias": True, "mlp_bias": True}),  # Two ranks hold one KV head.
        (4, "--data-parallel 2", {"tie_word_embeddings": True}),
    ],
)
def test_first_step(llama: Launcher, ranks: int, flags: str, settings: dict[str, Any]) -> None:
    """The first moments give the clipped gradient away, and differences of the loss check each tensor's."""
    model = make_model(llama, **settings)
    [[_, loss, norm]] = train(llama, f"--dtype f32 --steps 1 --clip 0.5 --save state {flags}", ranks)
    assert loss == pytest.approx(model.loss(TEXT, 5, 9), abs=1e-5)
    assert norm > 0.5

    state = load_file(llama.folder / "state")
    assert len(state) == 3 * len(model.weights)
    clipped = {name: state[f"first_moment.{name}"].astype(float) / (1 - 0.9) for name in model.weights}
    assert np.sqrt(sum(np.sum(part**2) for part in clipped.values())) == pytest.approx(0.5, rel=1e-5)
    generator = np.random.default_rng(1)
    for name, before in model.weights.items():
        gradient = clipped[name] * norm / 0.5
        nudge = 1e-5 * generator.standard_normal(before.shape)
        rise = (model.moved(name, nudge).loss(TEXT, 5, 9) - model.moved(name, -nudge).loss(TEXT, 5, 9)) / 2
        assert rise == pytest.approx(np.sum(gradient * nudge), abs=1e-9 * np.linalg.norm(gradient)), name

        assert relative_error(state[f"second_moment.{name}"], (1 - 0.95) * clipped[name] ** 2) < 1e-5
        direction = clipped[name] / (np.abs(clipped[name]) + 1e-8)
        assert relative_error(state[name] - before, -0.01 * (direction + 0.1 * before)) < 1e-4, name


@quick
def test_training_agrees_across_a_resume_at_another_size(llama: Launcher) -> None:
    make_model(llama, tie_word_embeddings=True)
    alone = train(llama, "--dtype f32 --steps 20", 1)
    first = train(llama, "--dtype f32 --steps 10 --data-parallel 2 --save state", 4)
    second = train(llama, "--dtype f32 --steps 20 --resume state", 3)
    assert list(alone[:, 0]) == list(range(1, 21))
    assert alone[-1, 1] < alone[0, 1] / 4
    np.testing.assert_allclose(np.vstack([first, second]), alone, rtol=0, atol=1e-4)


def test_training_in_bf16_keeps_f32_weights(llama: Launcher) -> None:
    make_model(llama)
    wide = train(llama, "--dtype f32 --steps 4", 1)  # Later steps amplify any rounding.
    narrow = train(llama, "--dtype bf16 --steps 12 --data-parallel 2 --save state", 4)
    assert narrow[-1, 1] < narrow[0, 1] / 2
    assert 1e-4 < np.abs(narrow[:4, 1] - wide[:, 1]).max() < 0.05

    weight = load_file(llama.folder / "state")["model.layers.0.mlp.up_proj.weight"]
    assert np.mean(weight.view(np.uint32) & 0xFFFF != 0) > 0.99
    train(llama, "--steps 12 --resume state --save again", 3)
    assert (llama.folder / "again").read_bytes() == (llama.folder / "state").read_bytes()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'rope_scaling' dynamic"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "'rope_parameters' yarn"),
        ({"partial_rotary_factor": 0.5}, "'partial_rotary_factor' 0.5"),
        ({"model_type": "mistral"}, "'sliding_window' 4096"),
        ({"model_type": "qwen2", "use_sliding_window": True}, "'use_sliding_window'"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "'layer_types' sliding_attention"),
        ({"model_type": "granite"}, "'model_type' granite"),
        ({"attention_dropout": 0.1}, "'attention_dropout'"),
        ({"rms_norm_eps": "small"}, "'rms_norm_eps' positive"),
    ],
)
def test_refuses_a_setting(llama: Launcher, settings: dict[str, Any], words: str) -> None:
    make_model(llama, **settings)
    message = llama.refusal(command(llama, "train model text --save state"))
    assert all(word in message for word in ["config.json", *words.split()]), message


def test_refuses_a_tensor_it_has_no_place_for(llama: Launcher) -> None:
    model = Llama.random()
    model.weights["model.layers.1.self_attn.q_norm.weight"] = np.ones(8, np.float32)
    model.save(llama.folder / "model")
    assert "q_norm.weight' has no place" in llama.refusal(command(llama, "decode model prompt", 2))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("decode model text", "the model's ids are 0 to 49"),
        ("decode model nowhere", "nowhere: cannot read"),
        ("decode model few --steps 3", "--steps does not apply"),
        ("train model few --data-parallel 2", "must divide the 1 ranks"),
        ("train model few --resume model/model.safetensors", "names no 'step'"),
        ("train model few --save nowhere/state", "there is no folder nowhere"),
        ("train model few --save model", "--save: cannot write model"),
    ],
)
def test_refuses_bad_input(llama: Launcher, line: str, words: str) -> None:
    make_model(llama, vocab_size=50)
    (llama.folder / "few").write_text("1 2 3\n")
    assert words in llama.refusal(command(llama, line))
