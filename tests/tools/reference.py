"""The operators in unsharded fp64, from weft-run's input tensors to its output tensors."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np
from launcher import Array, Tensors

DTYPES = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, "f64": np.float64}

# Relative L2 errors. The half types get four of their unit roundoffs.
TOLERANCES = {"f32": 2e-6, "f16": 4 * 2**-11, "bf16": 4 * 2**-8}


def gelu_tanh(z: Array) -> Array:
    return np.asarray(z / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu-tanh": gelu_tanh,
    "gelu": lambda z: z / 2 * (1 + np.vectorize(math.erf, otypes=[float])(z / math.sqrt(2))),
    "relu": lambda z: np.maximum(z, 0),
    "sqrelu": lambda z: np.maximum(z, 0) ** 2,
    "swiglu": lambda z: z / (1 + np.exp(-z)),
    "geglu": gelu_tanh,
}


def random_tensors(shapes: dict[str, tuple[int, ...]], dtype: str = "f32") -> Tensors:
    """Normal values, with weights scaled to keep their outputs near 1."""
    generator = np.random.default_rng(7)
    tensors = {}
    for name, shape in shapes.items():
        scale = 1 / math.sqrt(shape[-1]) if name.split(".")[-1].startswith("w") else 1
        tensors[name] = (generator.standard_normal(shape) * scale).astype(DTYPES[dtype])
    return tensors


def as_loaded(tensors: Tensors, dtype: str) -> Tensors:
    return {name: value.astype(DTYPES[dtype]).astype(np.float64) for name, value in tensors.items()}


def linear(t: Tensors, suffix: str, x: Array) -> Array:
    return np.asarray(x @ t["w" + suffix].T + t.get("b" + suffix, 0))


def linear_backward(t: Tensors, suffix: str, x: Array, dy: Array, results: Tensors) -> Array:
    """Puts the parameters' gradients in `results`, and returns that of x."""
    tokens = tuple(range(x.ndim - 1))
    results["dw" + suffix] = np.tensordot(dy, x, (tokens, tokens))
    if "b" + suffix in t:
        results["db" + suffix] = dy.sum(tokens)
    return np.asarray(dy @ t["w" + suffix])


def column(t: Tensors) -> Tensors:
    suffixes = [name[1:] for name in t if name.startswith("w")]
    results = {"y" + j: linear(t, j, t["x"]) for j in suffixes}
    if "dy0" in t:
        results["dx"] = np.sum([linear_backward(t, j, t["x"], t["dy" + j], results) for j in suffixes], 0)
    return results


def row(t: Tensors) -> Tensors:
    results = {"y": linear(t, "", t["x"])}
    if "dy" in t:
        results["dx"] = linear_backward(t, "", t["x"], t["dy"], results)
    return results


def mlp(t: Tensors, activation: str) -> Tensors:
    f = ACTIVATIONS[activation]
    x, gated = t["x"], "wg" in t
    up = linear(t, "1", x)
    z = linear(t, "g", x) if gated else up
    hidden = f(z) * up if gated else f(z)
    results = {"y": linear(t, "2", hidden)}
    if "dy" not in t:
        return results

    step = 1e-6  # A central difference shares no formula with the library's derivatives.
    dhidden = linear_backward(t, "2", hidden, t["dy"], results)
    dz = dhidden * (f(z + step) - f(z - step)) / (2 * step)
    results["dx"] = linear_backward(t, "1", x, dhidden * f(z) if gated else dz, results)
    if gated:
        results["dx"] += linear_backward(t, "g", x, dz * up, results)
    return results


def domino(t: Tensors, activation: str) -> Tensors:
    prefixes = [f"{index}." for index in range(sum(name.endswith(".w1") for name in t))]
    blocks, x = {}, t["x"]
    for prefix in prefixes:
        blocks[prefix] = {name.removeprefix(prefix): t[name] for name in t if name.startswith(prefix)}
        blocks[prefix]["x"] = x
        x = x + mlp(blocks[prefix], activation)["y"]
    if "dy" not in t:
        return {"y": x}

    results = {"y": x, "dx": t["dy"]}
    for prefix in reversed(prefixes):
        step = mlp(blocks[prefix] | {"dy": results["dx"]}, activation)
        results["dx"] = results["dx"] + step["dx"]
        results |= {prefix + name: value for name, value in step.items() if name not in ("y", "dx")}
    return results


def tiled(t: Tensors, heights: list[int], depths: list[int], widths: list[int]) -> Tensors:
    def join(name: str, rows: list[int], columns: list[int]) -> Array:
        return np.block([[t[f"{name}.{i}.{j}"] for j in range(len(columns))] for i in range(len(rows))])

    def cut(name: str, matrix: Array, rows: list[int], columns: list[int]) -> Tensors:
        return {
            f"{name}.{i}.{j}": tile
            for i, band in enumerate(np.vsplit(matrix, np.cumsum(rows)[:-1]))
            for j, tile in enumerate(np.hsplit(band, np.cumsum(columns)[:-1]))
        }

    a, b = join("a", heights, depths), join("b", depths, widths)
    results = cut("c", a @ b, heights, widths)
    if "dc.0.0" in t:
        dc = join("dc", heights, widths)
        results |= cut("da", dc @ b.T, heights, depths) | cut("db", a.T @ dc, depths, widths)
    return results


def assert_matches(actual: Tensors, expected: Tensors, dtype: str) -> None:
    assert sorted(actual) == sorted(expected)
    for name, value in expected.items():
        assert (actual[name].shape, actual[name].dtype) == (value.shape, DTYPES[dtype]), name
        error = np.linalg.norm(actual[name].astype(np.float64) - value)
        assert error <= TOLERANCES[dtype] * np.linalg.norm(value), name
