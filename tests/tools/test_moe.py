"""weft-run moe on small model folders of each family, against NumPy in fp64; and weft-bench moe."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from launcher import Array, Launcher, Tensors

WIDTH, HIDDEN, EXPERTS, TOP_K = 64, 32, 6, 2
BLOCK = "model.layers.1."
COMMON = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_experts_per_tok": TOP_K}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": HIDDEN, "intermediate_size": 40}
CONFIGS: dict[str, dict[str, Any]] = {
    "mixtral": {"num_local_experts": EXPERTS, "intermediate_size": HIDDEN},
    "qwen2_moe": QWEN | {"shared_expert_intermediate_size": HIDDEN, "decoder_sparse_step": 2},
    "qwen3_moe": QWEN | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "olmoe": {"num_experts": EXPERTS, "intermediate_size": HIDDEN},
    "deepseek_v3": QWEN | {"n_group": 3, "topk_group": 2, "first_k_dense_replace": 1},
    "gpt_oss": {"num_local_experts": EXPERTS, "intermediate_size": HIDDEN, "swiglu_limit": 1.0},
}
MODULES = {"1": "up_proj", "g": "gate_proj", "2": "down_proj"}
MODEL = "moe --model model --layer 1"


def random(shape: tuple[int, ...], seed: int, scale: float = 1.0) -> Array:
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def parameters(family: str) -> Tensors:
    """Under weft-run's names."""
    shapes = {"1": (HIDDEN, WIDTH), "g": (HIDDEN, WIDTH), "2": (WIDTH, HIDDEN)}
    named: dict[str, tuple[int, ...]] = {"wr": (EXPERTS, WIDTH)}
    named |= {"w" + j: (EXPERTS, *shape) for j, shape in shapes.items()}
    if family == "gpt_oss":
        named |= {"b" + name[1:]: shape[:-1] for name, shape in named.items()}
    if family in ("qwen2_moe", "deepseek_v3"):
        named |= {"shared.w" + j: shape for j, shape in shapes.items()}
        named |= {"shared.wr": (1, WIDTH)} if family == "qwen2_moe" else {"choice": (EXPERTS,)}
    return {name: random(shape, seed, 0.15) for seed, (name, shape) in enumerate(named.items())}


def sigmoid(z: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-z)))


def routing_weights(family: str, t: Tensors) -> Array:
    """[tokens, experts], and 0 where an expert is not chosen."""
    logits = t["x"] @ t["wr"].T + t.get("br", 0)
    keys = scores = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    if family == "deepseek_v3":
        scores = sigmoid(logits)
        pairs = (scores + t["choice"]).reshape(-1, 3, 2)
        pairs[np.arange(len(pairs)), pairs.sum(2).argmin(1)] = -np.inf
        keys = pairs.reshape(scores.shape)
    weights: Array = scores * (keys >= np.sort(keys)[:, [-TOP_K]])
    if family not in ("qwen2_moe", "olmoe"):
        weights /= weights.sum(1, keepdims=True)
    return weights * (2.5 if family == "deepseek_v3" else 1)


def forward(family: str, t: Tensors) -> Array:
    def linear(x: Array, j: str) -> Array:
        return np.asarray(x @ t["w" + j].swapaxes(1, 2) + (t["b" + j][:, None] if "b" + j in t else 0))

    x = t["x"]
    up, gate = linear(x, "1"), linear(x, "g")
    hidden = up * gate * sigmoid(gate)
    if family == "gpt_oss":
        gate = np.minimum(gate, 1)
        hidden = (np.clip(up, -1, 1) + 1) * gate * sigmoid(1.702 * gate)
    y: Array = np.einsum("te,etd->td", routing_weights(family, t), linear(hidden, "2"))
    if "shared.w1" in t:
        gate = x @ t["shared.wg"].T
        shared = (x @ t["shared.w1"].T * gate * sigmoid(gate)) @ t["shared.w2"].T
        y += shared * (sigmoid(x @ t["shared.wr"].T) if "shared.wr" in t else 1)
    return y


def interleaved(t: Tensors, kind: str) -> Array:
    return np.stack([t[kind + "g"], t[kind + "1"]], 2).reshape(EXPERTS, 2 * HIDDEN, *t[kind + "g"].shape[2:])


def stored(family: str, t: Tensors, stacked: bool = False) -> Tensors:
    """Under the family's own names, within the block."""
    if family == "gpt_oss":
        return {
            "mlp.router.weight": t["wr"],
            "mlp.router.bias": t["br"],
            "mlp.experts.gate_up_proj": interleaved(t, "w").swapaxes(1, 2),
            "mlp.experts.gate_up_proj_bias": interleaved(t, "b"),
            "mlp.experts.down_proj": t["w2"].swapaxes(1, 2),
            "mlp.experts.down_proj_bias": t["b2"],
        }
    files = {"gate.weight": t["wr"]}
    if stacked:
        files |= {"experts.gate_up_proj": np.concatenate([t["wg"], t["w1"]], 1), "experts.down_proj": t["w2"]}
    else:
        modules = {"1": "w3", "g": "w1", "2": "w2"} if family == "mixtral" else MODULES
        files |= {
            f"experts.{e}.{name}.weight": t["w" + j][e] for j, name in modules.items() for e in range(EXPERTS)
        }
    if family == "qwen2_moe":
        files |= {f"shared_expert.{name}.weight": t["shared.w" + j] for j, name in MODULES.items()}
        files["shared_expert_gate.weight"] = t["shared.wr"]
    if family == "deepseek_v3":
        files |= {f"shared_experts.{name}.weight": t["shared.w" + j] for j, name in MODULES.items()}
        files["gate.e_score_correction_bias"] = t["choice"]
    module = "block_sparse_moe." if family == "mixtral" and not stacked else "mlp."
    return {module + name: value for name, value in files.items()}


def save_model(weft: Launcher, family: str, files: Tensors, block: str = BLOCK, **settings: Any) -> None:
    weft.save(
        {block + name: np.ascontiguousarray(value) for name, value in files.items()},
        "model/model.safetensors",
    )
    config = {"model_type": family} | COMMON | CONFIGS[family] | settings
    (weft.folder / "model/config.json").write_text(json.dumps(config))


def check_run(
    weft: Launcher, family: str, t: Tensors, options: str, ranks: int, frozen: Sequence[str] = ()
) -> None:
    """Each gradient is checked along a random direction, by central differences."""
    inputs = {"x": random((23, WIDTH), 100), "dy": random((23, WIDTH), 101)}
    results = weft.run(f"{MODEL} {options}", inputs, ranks)
    t = {name: value.astype(np.float64) for name, value in (t | {"x": inputs["x"]}).items()}
    y = forward(family, t)
    assert np.linalg.norm(results.pop("y") - y) < 2e-6 * np.linalg.norm(y)
    for name in sorted(t.keys() - {"choice", *frozen}):
        prefix, dot, own = name.rpartition(".")
        gradient = results.pop(f"{prefix}{dot}d{own}")
        assert gradient.shape == t[name].shape
        step = 1e-7 * random(gradient.shape, 102).astype(np.float64)
        change = forward(family, t | {name: t[name] + step}) - forward(family, t | {name: t[name] - step})
        error = np.sum(change * inputs["dy"]) / 2 - np.sum(gradient * step)
        assert abs(error) < 1e-7 * 1e-5 * np.linalg.norm(gradient), name
    assert not results


@pytest.mark.parametrize(
    ("family", "stacked", "options", "ranks"),
    [
        ("mixtral", False, "", 4),
        ("mixtral", True, "--split hidden --overlap ring", 3),
        ("qwen2_moe", False, "--split hidden --sequence-parallel off --multiple-of 16", 3),
        ("qwen3_moe", True, "--recompute 2", 1),
        ("olmoe", False, "--overlap peer", 2),
        ("deepseek_v3", False, "--partial-sums f32", 4),
        ("gpt_oss", True, "--split hidden", 2),
        ("qwen2_moe", False, "--invariant on", 3),
    ],
)
def test_family(weft: Launcher, family: str, stacked: bool, options: str, ranks: int) -> None:
    t = parameters(family)
    save_model(weft, family, stored(family, t, stacked))
    check_run(weft, family, t, options, ranks)


def codes(shape: tuple[int, ...], seed: int, count: int) -> Array:
    return np.random.default_rng(seed).integers(0, count, shape).astype(np.uint8)


def test_fp8_experts(weft: Launcher) -> None:
    t = parameters("deepseek_v3")
    files = stored("deepseek_v3", t)
    for seed, (name, weight) in enumerate(list(files.items())):
        if name.endswith("_proj.weight"):
            scales = (1 + codes((weight.shape[0] // 16, weight.shape[1] // 16), seed, 4)).astype(np.float32)
            files[name] = weight.astype(ml_dtypes.float8_e4m3fn)
            files[name + "_scale_inv"] = scales / 3
            weight[:] = files[name].astype(np.float32) * np.kron(
                scales / 3, np.ones((16, 16))
            )  # A view of t.
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    save_model(weft, "deepseek_v3", files, quantization_config=config)
    frozen = [prefix + "w" + j for prefix in ("", "shared.") for j in MODULES]
    check_run(weft, "deepseek_v3", t, "--weight-only on", 4, frozen)


def test_gptq_experts(weft: Launcher) -> None:
    t = parameters("qwen3_moe")
    files = stored("qwen3_moe", t)

    def words(nibbles: Array) -> Array:
        """Eight of the last axis in each."""
        return np.ascontiguousarray(nibbles[:, 0::2] | nibbles[:, 1::2] << 4).view(np.int32)

    for seed, name in enumerate([name for name in files if name.endswith("_proj.weight")]):
        weight, module = files.pop(name), name.removesuffix("weight")
        values, zeros = (
            codes(weight.shape, seed, 16),
            codes((len(weight), weight.shape[1] // 16), seed + 50, 15),
        )
        scales = random(zeros.shape, seed, 0.02).astype(np.float16)
        weight[:] = (values - (zeros + 1.0).repeat(16, 1)) * scales.repeat(16, 1)
        files |= {
            module + "qweight": words(values).T,
            module + "qzeros": words(zeros.T),
            module + "scales": scales.T,
        }
    config = {"quant_method": "gptq", "bits": 4, "group_size": 16, "sym": False, "desc_act": False}
    save_model(weft, "qwen3_moe", files, quantization_config=config)
    check_run(weft, "qwen3_moe", t, "--split hidden", 2, ["w1", "wg", "w2"])


@pytest.mark.parametrize("split", ["experts", "hidden"])
def test_mxfp4_experts(weft: Launcher, split: str) -> None:
    t = parameters("gpt_oss")
    files = stored("gpt_oss", t)
    table = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6] * 2) * np.repeat([1, -1], 8)
    weights = {}
    for name, (out, inputs) in {"gate_up_proj": (2 * HIDDEN, WIDTH), "down_proj": (WIDTH, HIDDEN)}.items():
        values, exponents = (
            codes((EXPERTS, out, inputs // 32, 32), 1, 16),
            121 + codes((EXPERTS, out, inputs // 32), 2, 3),
        )
        weights[name] = (table[values] * 2 ** (exponents[..., None] - 127.0)).reshape(EXPERTS, out, inputs)
        del files[f"mlp.experts.{name}"]
        files[f"mlp.experts.{name}_blocks"] = values[..., 0::2] | values[..., 1::2] << 4
        files[f"mlp.experts.{name}_scales"] = exponents
    t |= {
        "wg": weights["gate_up_proj"][:, 0::2],
        "w1": weights["gate_up_proj"][:, 1::2],
        "w2": weights["down_proj"],
    }
    save_model(weft, "gpt_oss", files, quantization_config={"quant_method": "mxfp4"})
    check_run(weft, "gpt_oss", t, f"--split {split}", 2, ["w1", "wg", "w2"])


def test_an_f32_router_is_not_rounded(weft: Launcher) -> None:
    """In bf16 the two best rows of the router are equal, and the first would win."""
    t = {name: value.astype(ml_dtypes.bfloat16) for name, value in parameters("olmoe").items()}
    t["wr"] = np.zeros((EXPERTS, WIDTH), np.float32)
    t["wr"][:2, 0] = 1, 1.001
    save_model(weft, "olmoe", stored("olmoe", t), num_experts_per_tok=1)
    ones = np.ones((1, WIDTH), ml_dtypes.bfloat16)
    results = weft.run(MODEL, {"x": ones, "dy": ones}, 1)
    assert [bool(gradient.any()) for gradient in results["dw2"]] == [e == 1 for e in range(EXPERTS)]
    assert results["dwr"].dtype == ones.dtype


def test_a_dense_layer_loads_as_an_mlp(weft: Launcher) -> None:
    t = {"1": random((40, WIDTH), 1), "g": random((40, WIDTH), 2), "2": random((WIDTH, 40), 3)}
    save_model(
        weft, "deepseek_v3", {f"mlp.{name}.weight": t[j] for j, name in MODULES.items()}, "model.layers.0."
    )
    x = random((5, WIDTH), 4, 0.1)
    gate = x @ t["g"].T
    y = (x @ t["1"].T * gate * sigmoid(gate)) @ t["2"].T
    np.testing.assert_allclose(weft.run("mlp --model model --layer 0", {"x": x}, 1)["y"], y, atol=1e-4)


@pytest.mark.parametrize(
    ("line", "changes", "settings", "cause"),
    [
        ("moe", {}, {}, "--model"),
        (f"{MODEL} --activation relu", {}, {}, "does not apply"),
        ("moe --model model --layer 0", {}, {}, "no experts"),
        ("mlp --model model --layer 1", {}, {}, "mixture of experts"),
        (MODEL, {"mlp.experts.4.up_proj.weight": None}, {}, "experts.4.up_proj"),
        (MODEL, {"mlp.gate.e_score_correction_bias": None}, {}, "e_score_correction_bias"),
        (MODEL, {"mlp.experts.6.up_proj.weight": np.ones((1, 1), np.float32)}, {}, "has no place"),
        (MODEL, {}, {"n_routed_experts": 3}, "another key"),
        (MODEL, {}, {"n_group": 4}, "groups"),
        (MODEL, {}, {"scoring_func": "softmax"}, "scoring_func"),
        (MODEL, {}, {"moe_intermediate_size": 8}, "config.json implies"),
    ],
)
def test_bad_input(
    weft: Launcher, line: str, changes: dict[str, Any], settings: dict[str, Any], cause: str
) -> None:
    files = stored("deepseek_v3", parameters("deepseek_v3")) | changes
    save_model(
        weft, "deepseek_v3", {name: value for name, value in files.items() if value is not None}, **settings
    )
    weft.save({"x": random((3, WIDTH), 1)})
    assert cause in weft.refusal(weft.command(line, 1))


@pytest.mark.parametrize(
    ("options", "ranks"),
    [("--experts 5 --top-k 3", 3), ("--split hidden --recompute 2", 2), ("--weights mxfp4", 1)],
)
def test_bench(weft: Launcher, options: str, ranks: int) -> None:
    bench = replace(weft, program=weft.program.with_name("weft-bench"))
    line = (
        f"moe --tokens 50 --width 64 --hidden 32 --rounds 1 --json out.json --device {weft.device} {options}"
    )
    command = bench.command("", ranks)
    job = bench.start([*command[: command.index(str(bench.program)) + 1], *line.split()])
    assert job.returncode == 0, job.stdout + job.stderr
    rows = json.loads((weft.folder / "out.json").read_text())["rows"]
    assert {row["variant"] for row in rows} == {"weft", "floor"} | ({"off", "ring"} if ranks > 1 else set())
    assert all(row["suite"] == "moe" and row["median_us"] > 0 for row in rows)
