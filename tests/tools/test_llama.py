"""The Llama example: decoding and gradients against fp64, and training across world sizes."""

from typing import Any

import numpy as np
import pytest
from launcher import Launcher
from llama_launcher import (
    LLAMA3_ROPE,
    PHI3,
    PROMPT,
    QWEN3,
    QWEN3_MOE,
    TEXT,
    decode,
    make_model,
    output,
    relative_error,
    train,
)
from safetensors.numpy import load_file

quick = pytest.mark.quick


@pytest.mark.parametrize(
    ("ranks", "dtype", "settings"),
    [
        (1, "f32", {"attention_bias": True, "mlp_bias": True}),
        pytest.param(2, "f32", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}, marks=quick),
        (3, "f32", {"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": False}),
        # Two ranks have no query head.
        (4, "f32", {"model_type": "mistral", "sliding_window": None, "num_attention_heads": 2}),
        (1, "f32", {"model_type": "mistral", "sliding_window": 3}),
        (4, "f32", QWEN3 | {"num_attention_heads": 2}),
        (2, "f32", QWEN3_MOE),
        (3, "f32", PHI3),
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
        (3, "", QWEN3),
        (3, "", QWEN3 | {"num_attention_heads": 2}),
        (2, "", QWEN3_MOE),
        (3, "", PHI3),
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


@pytest.mark.parametrize("settings", [QWEN3_MOE, PHI3])
def test_fused_tensors_resume_at_another_size(llama: Launcher, settings: dict[str, Any]) -> None:
    make_model(llama, **settings)
    alone = train(llama, "--dtype f32 --steps 4", 1)
    train(llama, "--dtype f32 --steps 2 --save state", 3)
    np.testing.assert_allclose(train(llama, "--dtype f32 --steps 4 --resume state", 2), alone[2:], atol=1e-4)


@pytest.mark.parametrize(
    ("heads", "key_heads", "size", "window"),
    [
        pytest.param(4, 2, 64, None, marks=quick),
        (2, 2, 96, 70),
        (18, 1, 64, 3),
        (3, 1, 128, 129),
        (2, 1, 8, 9),
    ],
)
def test_attention_over_several_tiles(
    llama: Launcher, heads: int, key_heads: int, size: int, window: int | None
) -> None:
    """On a GPU, all but the last run on tensor cores. Their gradients are compared with the f32 kernels'."""
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": size}
    model = make_model(llama, model_type="mistral", sliding_window=window, num_hidden_layers=1, **sizes)
    text = np.random.default_rng(2).integers(0, 101, 275).tolist()
    (llama.folder / "long").write_text(str(text))
    [added] = decode(llama, "long --tokens 20 --logits logits")
    logits, expected = load_file(llama.folder / "logits")["logits"], model.logits(text + added[:-1])
    assert max(map(relative_error, logits, expected)) < 3e-2

    for dtype in ("f32", "bf16"):
        output(
            llama, f"train model long --steps 1 --batch 2 --sequence 261 --dtype {dtype} --save {dtype}", 1
        )
    wide, narrow = load_file(llama.folder / "f32"), load_file(llama.folder / "bf16")
    for part in "qkv":
        name = f"model.layers.0.self_attn.{part}_proj.weight"
        assert relative_error(narrow[f"first_moment.{name}"], wide[f"first_moment.{name}"]) < 3e-2, name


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


def test_looking_up_the_padding_gives_no_gradient(llama: Launcher) -> None:
    padding = next(id_ for id_ in TEXT if id_ > 60)  # In the second rank's rows.
    name = "first_moment.model.embed_tokens.weight"
    make_model(llama)
    train(llama, "--dtype f32 --steps 1 --clip 1e9 --save state", 1)
    expected = load_file(llama.folder / "state")[name]
    assert np.all(expected[padding] != 0)

    expected[padding] = 0
    make_model(llama, pad_token_id=padding - 101)
    train(llama, "--dtype f32 --steps 1 --clip 1e9 --save state", 2)
    np.testing.assert_allclose(load_file(llama.folder / "state")[name], expected, rtol=0, atol=1e-6)
