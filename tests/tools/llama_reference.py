"""A tiny Llama: its folder, and its logits and loss in unsharded fp64."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from launcher import Array, Tensors
from reference import ACTIVATIONS
from safetensors.numpy import save_file

CONFIG = {
    "model_type": "llama",
    "vocab_size": 101,
    "hidden_size": 40,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-3,
    "rope_theta": 50.0,
}
FUSED = {
    "self_attn.qkv_proj": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
}


def tensor_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    width, hidden, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    qkv_bias = config.get("attention_bias") or config["model_type"] == "qwen2"
    linears = {
        "self_attn.q_proj": (queries, width, qkv_bias),
        "self_attn.k_proj": (keys, width, qkv_bias),
        "self_attn.v_proj": (keys, width, qkv_bias),
        "self_attn.o_proj": (width, queries, config.get("attention_bias")),
        "mlp.up_proj": (hidden, width, config.get("mlp_bias")),
        "mlp.gate_proj": (hidden, width, config.get("mlp_bias")),
        "mlp.down_proj": (width, hidden, config.get("mlp_bias")),
    }
    others: dict[str, tuple[int, ...]] = {}
    if config["model_type"].startswith("qwen3"):
        others = {"self_attn.q_norm.weight": (size,), "self_attn.k_norm.weight": (size,)}
    if config["model_type"] == "phi3":
        for fused, parts in FUSED.items():
            linears[fused] = (sum(linears.pop(part)[0] for part in parts), width, False)
    if experts := config.get("num_experts"):
        linears = {name: sizes for name, sizes in linears.items() if "mlp" not in name}
        others["mlp.gate.weight"] = (experts, width)
        others["mlp.experts.gate_up_proj"] = (experts, 2 * config["moe_intermediate_size"], width)
        others["mlp.experts.down_proj"] = (experts, width, config["moe_intermediate_size"])
    shapes: dict[str, tuple[int, ...]] = {"model.norm.weight": (width,)}
    for table in ["model.embed_tokens"] + ([] if config.get("tie_word_embeddings") else ["lm_head"]):
        shapes[f"{table}.weight"] = (config["vocab_size"], width)
    for layer in range(config["num_hidden_layers"]):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{norm}.weight"] = (width,)
        for name, (outputs, inputs, has_bias) in linears.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = (outputs, inputs)
            if has_bias:
                shapes[f"model.layers.{layer}.{name}.bias"] = (outputs,)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in others.items()}
    return shapes


@dataclass
class Llama:
    config: dict[str, Any]
    weights: Tensors

    @staticmethod
    def random(**settings: Any) -> "Llama":
        """Every part matters to the logits: activations stay near 1, and no norm's weight is 1."""
        config = CONFIG | settings
        generator = np.random.default_rng(3)
        weights = {}
        for name, shape in tensor_shapes(config).items():
            noise = generator.standard_normal(shape) / np.sqrt(shape[-1])
            weights[name] = (noise + name.endswith("norm.weight")).astype(np.float32)
        return Llama(config, weights)

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(self.weights, folder / "model.safetensors")

    def linear(self, name: str, x: Array) -> Array:
        return np.asarray(x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0))

    def norm(self, name: str, x: Array) -> Array:
        mean_square = np.mean(x**2, axis=-1, keepdims=True) + self.config["rms_norm_eps"]
        return np.asarray(x / np.sqrt(mean_square) * self.weights[f"{name}.weight"])

    def frequencies(self) -> Array:
        rope = self.config | self.config.get("rope_parameters", {})
        plain = rope["rope_theta"] ** -np.linspace(0, 1, rope["head_dim"] // 2, endpoint=False)
        if rope.get("rope_type") != "llama3":
            return np.asarray(plain)
        waves = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
        bounds = [rope["low_freq_factor"], rope["high_freq_factor"]]
        return np.asarray(plain * np.interp(waves, bounds, [1 / rope["factor"], 1]))

    def window(self, layer: int) -> int | None:
        is_qwen = self.config["model_type"].startswith("qwen")
        slides = self.config.get("use_sliding_window", not is_qwen)
        return (
            self.config.get("sliding_window")
            if slides and layer >= self.config.get("max_window_layers", 0)
            else None
        )

    def attention(self, name: str, x: Array, window: int | None) -> Array:
        length, size = len(x), self.config["head_dim"]
        parts = ["qkv"] if self.config["model_type"] == "phi3" else ["q", "k", "v"]
        projected = np.hstack([self.linear(f"{name}.{part}_proj", x) for part in parts])
        counts = [self.config["num_attention_heads"], self.config["num_key_value_heads"]]
        q, k, v = np.split(projected.reshape(length, -1, size), np.cumsum(counts), axis=1)
        if self.config["model_type"].startswith("qwen3"):
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        turns = np.exp(1j * np.arange(length)[:, None, None] * self.frequencies())
        q, k = ((heads[..., : size // 2] + 1j * heads[..., size // 2 :]) * turns for heads in (q, k))
        k, v = (np.repeat(heads, q.shape[1] // heads.shape[1], axis=1) for heads in (k, v))
        weights = np.tril(np.exp(np.einsum("ihf,jhf->hij", q, k.conj()).real / np.sqrt(size)))
        weights = np.triu(weights, 1 - (window or length))
        context = np.einsum("hij,jhf->ihf", weights / weights.sum(axis=-1, keepdims=True), v)
        return self.linear(f"{name}.o_proj", context.reshape(length, -1))

    def mlp(self, name: str, x: Array) -> Array:
        parts = ["gate_up"] if self.config["model_type"] == "phi3" else ["gate", "up"]
        gate, up = np.hsplit(np.hstack([self.linear(f"{name}.{part}_proj", x) for part in parts]), 2)
        return self.linear(f"{name}.down_proj", ACTIVATIONS["swiglu"](gate) * up)

    def experts(self, name: str, x: Array) -> Array:
        shares = np.exp(self.linear(f"{name}.gate", x))
        shares *= shares >= np.sort(shares)[:, [-self.config["num_experts_per_tok"]]]
        gate, up = np.split(x @ self.weights[f"{name}.experts.gate_up_proj"].swapaxes(1, 2), 2, axis=2)
        each = (ACTIVATIONS["swiglu"](gate) * up) @ self.weights[f"{name}.experts.down_proj"].swapaxes(1, 2)
        return np.asarray(np.einsum("te,etf->tf", shares / shares.sum(axis=1, keepdims=True), each))

    def logits(self, ids: list[int]) -> Array:
        x = self.weights["model.embed_tokens.weight"][ids].astype(np.float64)
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            x += self.attention(
                f"{layer}.self_attn", self.norm(f"{layer}.input_layernorm", x), self.window(index)
            )
            mlp = self.experts if "num_experts" in self.config else self.mlp
            x += mlp(f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", x))
        head = "lm_head" if "lm_head.weight" in self.weights else "model.embed_tokens"
        return self.linear(head, self.norm("model.norm", x))

    def loss(self, text: list[int], batch: int, length: int) -> float:
        """The mean over the first sequences of the text."""
        total = 0.0
        for start in range(0, batch * length, length):
            logits = self.logits(text[start : start + length])
            chosen = logits[range(length), text[start + 1 : start + length + 1]]
            total += np.sum(np.logaddexp.reduce(logits, axis=1) - chosen)
        return total / (batch * length)

    def moved(self, name: str, change: Array) -> "Llama":
        return Llama(self.config, self.weights | {name: self.weights[name] + change})
