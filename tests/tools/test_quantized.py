"""The tools on quantised model folders. weft-tests has every format; these take two through the tools."""

import json
from typing import Any

import ml_dtypes
import numpy as np
import pytest
import reference
from launcher import Array, Launcher, Tensors
from llama_launcher import PHI3, PROMPT, QWEN3, QWEN3_MOE, command, decode, make_model, output, relative_error
from llama_reference import Llama
from reference import as_loaded, assert_matches, random_tensors
from safetensors.numpy import load_file

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16}
MODULES = {"1": "up_proj", "g": "gate_proj", "2": "down_proj"}
MLP = "model.layers.0.mlp."
RUN = "mlp --model m --layer 0"


def in_fp8_blocks(weight: Array) -> tuple[Tensors, Array]:
    """A module's tensors, and the weight that they stand for."""
    blocks = [-(-size // 128) for size in weight.shape]
    scales = (np.arange(1, np.prod(blocks) + 1).reshape(blocks) / 256).astype(np.float32)
    spread = np.kron(scales, np.ones((128, 128)))[: weight.shape[0], : weight.shape[1]]
    values = (weight / spread).astype(ml_dtypes.float8_e4m3fn)
    return {"weight": values, "weight_scale_inv": scales}, values.astype(np.float64) * spread


def in_gptq_groups(weight: Array) -> tuple[Tensors, Array]:
    groups = np.arange(weight.shape[1], dtype=np.int32) // 16
    scales = (np.maximum.reduceat(np.abs(weight.T), range(0, len(groups), 16)) / 7).astype(np.float16)
    values = np.rint(weight.T / scales[groups]).astype(np.int64)
    words = ((values + 8).reshape(-1, 8, len(weight)) << np.arange(0, 32, 4)[:, None]).sum(1)
    zeros = np.full((len(scales), len(weight) // 8), 0x77777777, np.int32)
    tensors = {"qweight": words.astype(np.int32), "qzeros": zeros, "scales": scales, "g_idx": groups}
    return {name: value.copy() for name, value in tensors.items()}, (values * scales[groups].astype(float)).T


def quantize(settings: dict[str, Any], module: str, weight: Array) -> tuple[Tensors, Array]:
    tensors, meant = (in_fp8_blocks if settings == FP8 else in_gptq_groups)(weight)
    return {f"{module}.{name}": value for name, value in tensors.items()}, meant


def make_mlp(settings: dict[str, Any], plain: str = "") -> tuple[Tensors, Tensors]:
    """The stored tensors, and the inputs of the reference."""
    shapes = {"x": (9, 136), "dy": (9, 136), "w1": (392, 136), "wg": (392, 136), "w2": (136, 392)}
    t = random_tensors(dict(shapes | {"b1": (392,), "bg": (392,), "b2": (136,)}))
    stored, meant = {}, as_loaded(t, "f32")
    for suffix, module in MODULES.items():
        stored[f"{MLP}{module}.bias"] = t["b" + suffix]
        if suffix == plain:
            stored[f"{MLP}{module}.weight"] = t["w" + suffix]
        else:
            tensors, meant["w" + suffix] = quantize(settings, MLP + module, t["w" + suffix])
            stored |= tensors
    return stored, meant


def save_mlp(weft: Launcher, settings: dict[str, Any], stored: Tensors, meant: Tensors) -> Tensors:
    """Returns weft-run's inputs."""
    weft.save(stored, "m/model.safetensors")
    config = {"model_type": "llama", "mlp_bias": True, "quantization_config": settings}
    (weft.folder / "m/config.json").write_text(json.dumps(config))
    return {name: meant[name].astype(np.float32) for name in ("x", "dy")}


@pytest.mark.parametrize(
    ("settings", "plain", "ranks", "flags"),
    [pytest.param(FP8, "", 3, "--weight-only on", marks=pytest.mark.quick), (GPTQ, "g", 4, "")],
)
def test_only_frozen_weights_get_no_gradient(
    weft: Launcher, settings: dict[str, Any], plain: str, ranks: int, flags: str
) -> None:
    stored, meant = make_mlp(settings, plain)
    results = weft.run(f"{RUN} {flags}", save_mlp(weft, settings, stored, meant), ranks)
    frozen = {"dw" + suffix for suffix in MODULES if suffix != plain}
    expected = {name: value for name, value in reference.mlp(meant, "swiglu").items() if name not in frozen}
    assert_matches(results, expected, "f32")


def test_fp8_quantises_the_activations_by_default(weft: Launcher) -> None:
    stored, meant = make_mlp(FP8)
    y = weft.run(RUN, save_mlp(weft, FP8, stored, meant), 2)["y"]
    assert 1e-3 < relative_error(y, reference.mlp(meant, "swiglu")["y"]) < 2**-4


def test_a_bad_scale_on_one_rank_ends_all_ranks(weft: Launcher) -> None:
    stored, meant = make_mlp(FP8)
    stored[MLP + "down_proj.weight_scale_inv"][-1, -1] = np.nan
    weft.save(save_mlp(weft, FP8, stored, meant))
    assert "down_proj.weight_scale_inv' holds nan" in weft.refusal(weft.command(RUN, 3))


def make_llama(llama: Launcher, settings: dict[str, Any], **config: Any) -> tuple[Llama, Llama]:
    """The model as it is stored, and as it is meant."""
    meant = Llama.random(quantization_config=settings, vocab_size=104, **config)
    stored = Llama(meant.config, dict(meant.weights))
    for name in meant.weights:
        if name.endswith(("_proj.weight", "lm_head.weight")):
            weight = stored.weights.pop(name)
            tensors, meant.weights[name] = quantize(settings, name.removesuffix(".weight"), weight)
            stored.weights |= tensors
    stored.save(llama.folder / "model")
    return stored, meant


@pytest.mark.parametrize(
    ("ranks", "config"),
    [(3, {"model_type": "qwen2"}), (2, {"tie_word_embeddings": True}), (2, QWEN3), (3, PHI3)],
)
def test_llama_decodes_with_a_quantised_model(llama: Launcher, ranks: int, config: dict[str, Any]) -> None:
    _, meant = make_llama(llama, GPTQ, **config)
    output(llama, "decode model prompt --dtype f32 --tokens 1 --logits logits", ranks)
    assert relative_error(load_file(llama.folder / "logits")["logits"], meant.logits(PROMPT)) < 1e-5


def test_llama_decodes_with_quantised_experts(llama: Launcher) -> None:
    stored, meant = make_llama(llama, GPTQ, **QWEN3_MOE)
    for name in [name for name in meant.weights if ".experts." in name]:
        experts, fused = name.rsplit(".", 1)
        modules = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        del stored.weights[name]
        for expert, weights in enumerate(meant.weights[name]):
            for module, weight in zip(modules, np.split(weights, len(modules)), strict=True):
                tensors, weight[:] = quantize(GPTQ, f"{experts}.{expert}.{module}", weight)
                stored.weights |= tensors
    stored.save(llama.folder / "model")
    output(llama, "decode model prompt --dtype f32 --tokens 1 --logits logits", 2)
    assert relative_error(load_file(llama.folder / "logits")["logits"], meant.logits(PROMPT)) < 1e-5


@pytest.mark.parametrize(("ranks", "config"), [(3, {}), (1, PHI3), (2, QWEN3_MOE)])
def test_llama_quantises_on_loading(llama: Launcher, ranks: int, config: dict[str, Any]) -> None:
    """Each stored weight is 3% off a value that MXFP4 holds exactly."""
    stored, meant = Llama.random(**config), Llama.random(**config)
    generator = np.random.default_rng(4)
    for name, weight in meant.weights.items():
        if "_proj" in name:
            weight[:] = generator.choice([-4, -2, -1, 1, 2, 4], weight.shape) / 16
            stored.weights[name][:] = 1.03 * weight
    stored.save(llama.folder / "model")
    output(llama, "decode model prompt --dtype f32 --tokens 1 --logits logits --weights mxfp4", ranks)
    assert relative_error(load_file(llama.folder / "logits")["logits"], meant.logits(PROMPT)) < 1e-5


@pytest.mark.parametrize(("weights", "ranks", "config"), [("fp8-channel", 3, {}), ("fp8-block", 1, PHI3)])
def test_llama_multiplies_in_fp8(llama: Launcher, weights: str, ranks: int, config: dict[str, Any]) -> None:
    """Each of eight products in a row is about 4% off, so the logits are several times bf16's 1% off."""
    model = make_model(llama, **config)
    [added] = decode(llama, f"prompt --tokens 5 --logits logits --weights {weights}", ranks)
    logits = load_file(llama.folder / "logits")["logits"]
    assert 0.03 < relative_error(logits, model.logits(PROMPT + added[:-1])) < 0.15


def test_llama_refuses_training_and_bad_scales(llama: Launcher) -> None:
    stored, _ = make_llama(llama, GPTQ)
    assert "training of quantised weights" in llama.refusal(command(llama, "train model text"))
    assert "quantised already" in llama.refusal(command(llama, "decode model prompt --weights int4"))
    stored.weights["model.layers.1.mlp.up_proj.scales"][0, -1] = np.inf
    stored.save(llama.folder / "model")
    assert "up_proj.scales' holds inf" in llama.refusal(command(llama, "decode model prompt", 2))
