"""A model's folder gives weft-llama the results that it gives transformers, or is refused by name."""

import json
import math
from typing import Any

import numpy as np
import pytest
from launcher import Launcher
from llama_launcher import (
    LLAMA3_ROPE,
    PHI3,
    PROMPT,
    QWEN3_MOE,
    TEXT,
    command,
    make_model,
    output,
    relative_error,
    train,
)
from llama_reference import CONFIG, Llama
from safetensors.numpy import load_file

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CONTEXT = "original_max_position_embeddings"
LONG_ROPE = {"type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}
ROPE_WITHOUT_CONTEXT = {key: value for key, value in LLAMA3_ROPE.items() if key != CONTEXT}


def assert_decodes_as(llama: Launcher, model: Llama, ranks: int = 1) -> None:
    output(llama, "decode model prompt --dtype f32 --tokens 1 --logits logits", ranks)
    assert relative_error(load_file(llama.folder / "logits")["logits"], model.logits(PROMPT)) < 1e-5


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"rope_scaling": {}, "rope_parameters": LLAMA3_ROPE}, LLAMA3_ROPE),
        ({"rope_scaling": LLAMA3_ROPE, "rope_parameters": {"rope_theta": 7}}, LLAMA3_ROPE),
        ({"rope_parameters": {"rope_theta": 7}}, {"rope_theta": 7}),
        ({"rope_parameters": LLAMA3_ROPE | {CONTEXT: 4000}, CONTEXT: 40}, LLAMA3_ROPE),
        ({"rope_scaling": ROPE_WITHOUT_CONTEXT, "max_position_embeddings": 40}, LLAMA3_ROPE),
        ({"limits": [math.inf, -math.inf, math.nan], "is_causal": True, "pretraining_tp": 2}, {}),
        ({"is_causal": 1}, {}),
        ({"model_type": "qwen2", "mlp_bias": True}, {}),
        ({"compression_config": {"sparsity_config": {"format": "dense"}}}, {}),
        ({"attention_chunk_size": len(PROMPT)}, {}),
    ],
)
def test_follows_a_setting(llama: Launcher, written: dict[str, Any], meant: dict[str, Any]) -> None:
    model = Llama.random(rope_parameters=meant, model_type=written.get("model_type", "llama"))
    config = {key: value for key, value in model.config.items() if key != "rope_parameters"}
    Llama(config | written, model.weights).save(llama.folder / "model")
    assert_decodes_as(llama, model)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'rope_scaling' dynamic"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "'rope_parameters' yarn"),
        ({"partial_rotary_factor": 0.5}, "'partial_rotary_factor' 0.5"),
        ({"sliding_window": 4}, "'sliding_window' 4"),
        ({"model_type": "mistral", "sliding_window": 0}, "'sliding_window' 0"),
        (PHI3 | {"resid_pdrop": 0.1}, "'resid_pdrop'"),
        (PHI3 | {"rope_scaling": LONG_ROPE | {"short_factor": [1]}}, "'short_factor' 4 numbers"),
        (PHI3 | {"rope_scaling": LONG_ROPE, CONTEXT: 63}, "longrope 63 64"),
        (QWEN3_MOE | {"output_router_logits": True}, "'output_router_logits'"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "'layer_types' sliding_attention"),
        ({"model_type": "granite"}, "'model_type' granite"),
        ({"model_type": "olmo3"}, "'model_type' olmo3"),
        ({"attention_dropout": 0.1}, "'attention_dropout'"),
        ({"model_type": "qwen2", "is_causal": False}, "'is_causal' false"),
        ({"is_causal": None}, "'is_causal' null"),
        ({"attention_chunk_size": 4}, "'attention_chunk_size' 4"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9}}}, "'full_attention' 'rope_parameters'"),
        ({"rope_scaling": {}, "rope_parameters": {"rope_type": "yarn"}}, "'rope_parameters' yarn"),
        ({"rope_theta": math.inf}, "'rope_theta' inf"),
        ({"rms_norm_eps": "small"}, "'rms_norm_eps' positive"),
    ],
)
def test_refuses_a_setting(llama: Launcher, settings: dict[str, Any], words: str) -> None:
    make_model(llama, **settings)
    message = llama.refusal(command(llama, "train model text --save state"))
    assert all(word in message for word in ["config.json", *words.split()]), message


@pytest.mark.parametrize("name", ["self_attn.q_norm.weight", "mlp.experts.0.up_proj.weight"])
def test_refuses_a_tensor_it_has_no_place_for(llama: Launcher, name: str) -> None:
    model = Llama.random()
    model.weights[f"model.layers.1.{name}"] = np.ones(8, np.float32)
    model.save(llama.folder / "model")
    assert f"{name}' has no place" in llama.refusal(command(llama, "decode model prompt", 2))


def test_a_tensor_that_the_index_leaves_out_needs_no_place(llama: Launcher) -> None:
    model = Llama.random()
    folder = llama.folder / "model"
    Llama(model.config, model.weights | {"value_head.weight": np.ones(8, np.float32)}).save(folder)
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    index = {"weight_map": dict.fromkeys(model.weights, "shard.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert_decodes_as(llama, model)


@pytest.mark.parametrize(
    ("old", "new"), [("model.", ""), ("", "_orig_mod."), (EMBEDDING, HEAD)], ids=["bare", "compiled", "head"]
)
def test_other_names_for_a_tied_model(llama: Launcher, old: str, new: str) -> None:
    model = Llama.random(tie_word_embeddings=True)
    renamed = {name.replace(old, new, 1): value for name, value in model.weights.items()}
    Llama(model.config, renamed).save(llama.folder / "model")
    assert_decodes_as(llama, model, 2)
    train(llama, "--steps 1 --save state", 1)
    assert {name for name in load_file(llama.folder / "state") if "moment" not in name} == set(model.weights)


def test_a_stored_head_is_its_own_unless_it_equals_the_embedding(llama: Launcher) -> None:
    model = Llama.random()
    model.config["tie_word_embeddings"] = True
    model.save(llama.folder / "model")
    assert_decodes_as(llama, model, 2)
    [[_, loss, _]] = train(llama, "--dtype f32 --steps 1 --save untied", 1)
    assert loss == pytest.approx(model.loss(TEXT, 5, 9), abs=1e-5)
    assert np.abs(load_file(llama.folder / "untied")[HEAD] - model.weights[HEAD]).max() < 0.011

    model.weights[HEAD] = model.weights[EMBEDDING].copy()
    model.save(llama.folder / "model")
    train(llama, "--steps 1 --save tied", 1)
    assert HEAD not in load_file(llama.folder / "tied")
    assert "lm_head.weight' has no place" in llama.refusal(command(llama, "train model text --resume untied"))


def test_a_tied_model_ignores_a_stored_head_of_another_shape(llama: Launcher) -> None:
    model = Llama.random(tie_word_embeddings=True)
    Llama(model.config, model.weights | {HEAD: model.weights[EMBEDDING][:-1]}).save(llama.folder / "model")
    assert_decodes_as(llama, model)


def test_a_tied_state_resumes_tied_beside_a_stored_head(llama: Launcher) -> None:
    """Release 0.1.0 ignored such a head, so the states that it saved have none."""
    model = make_model(llama, tie_word_embeddings=True)
    train(llama, "--dtype f32 --steps 2 --save state", 1)
    expected = train(llama, "--dtype f32 --steps 4 --resume state", 1)
    model.weights[HEAD] = -model.weights[EMBEDDING]
    model.save(llama.folder / "model")
    resumed = train(llama, "--dtype f32 --steps 4 --resume state --save later", 2)
    assert resumed == pytest.approx(expected, abs=1e-4)
    assert set(load_file(llama.folder / "later")) == set(load_file(llama.folder / "state"))


def test_a_model_without_grouped_queries_need_not_count_its_kv_heads(llama: Launcher) -> None:
    model = Llama.random(model_type="qwen2", num_key_value_heads=CONFIG["num_attention_heads"])
    config = {key: value for key, value in model.config.items() if key != "num_key_value_heads"}
    Llama(config, model.weights).save(llama.folder / "model")
    assert_decodes_as(llama, model)


def test_a_missing_tensor_comes_with_the_nearest_names(llama: Launcher) -> None:
    model = Llama.random()
    model.weights["model.final_norm.weight"] = model.weights.pop("model.norm.weight")
    model.save(llama.folder / "model")
    message = llama.refusal(command(llama, "decode model prompt"))
    assert "no tensor 'model.norm.weight': the nearest are 'model.final_norm.weight'" in message


def test_refuses_an_adapter_beside_the_weights(llama: Launcher) -> None:
    make_model(llama)
    (llama.folder / "model/adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "adapter_config.json" in llama.refusal(command(llama, "decode model prompt", 2))


def test_names_the_generation_settings_that_it_does_not_use(llama: Launcher) -> None:
    make_model(llama)
    plain = llama.start(command(llama, "decode model prompt"))
    settings = {"repetition_penalty": 1.1, "num_beams": 1, "suppress_tokens": [3], "eos_token_id": 2}
    (llama.folder / "model/generation_config.json").write_text(json.dumps(settings))
    job = llama.start(command(llama, "decode model prompt"))
    assert (job.returncode, job.stdout) == (0, plain.stdout)
    assert "settings: repetition_penalty, suppress_tokens\n" in job.stderr
    assert "generation settings" not in plain.stderr
