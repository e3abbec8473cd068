"""weft-run's results, against fp64."""

import json

import numpy as np
import pytest
import reference
from launcher import Launcher, Tensors
from reference import as_loaded, assert_matches, random_tensors

quick = pytest.mark.quick


def mlp_inputs(tokens: tuple[int, ...], optional: str, dtype: str = "f32", out: int = 10) -> Tensors:
    """x, w1, w2, and the tensors that `optional` names."""
    shapes = {"x": (*tokens, 12), "w1": (24, 12), "w2": (out, 24)}
    others = {"wg": (24, 12), "b1": (24,), "bg": (24,), "b2": (out,), "dy": (*tokens, out)}
    return random_tensors(shapes | {name: others[name] for name in optional.split()}, dtype)


@pytest.mark.parametrize(
    ("ranks", "tokens", "dtype", "optional", "flags"),
    [
        (1, (5,), "f32", "b0 b1 b2 dy", ""),
        pytest.param(3, (7, 2), "bf16", "b1 dy", "--overlap ring", marks=quick),
        (4, (3,), "f32", "dy", "--multiple-of 8 --overlap off"),
        (2, (9,), "f16", "b0 b1 b2", "--sequence-parallel off"),
    ],
)
def test_column(
    weft: Launcher, ranks: int, tokens: tuple[int, ...], dtype: str, optional: str, flags: str
) -> None:
    shapes = {"x": (*tokens, 12)}
    for j, width in enumerate([32, 8, 16]):
        shapes[f"w{j}"] = (width, 12)
        if f"b{j}" in optional:
            shapes[f"b{j}"] = (width,)
        if "dy" in optional:
            shapes[f"dy{j}"] = (*tokens, width)
    inputs = random_tensors(shapes, dtype)
    expected = reference.column(as_loaded(inputs, dtype))
    assert_matches(weft.run(f"column {flags}", inputs, ranks), expected, dtype)


@pytest.mark.parametrize(
    ("ranks", "tokens", "flags"),
    [
        (1, (5,), ""),
        pytest.param(2, (5, 3), "--overlap ring", marks=quick),
        pytest.param(3, (5, 3), "--overlap peer", marks=quick),
        (3, (4, 2, 2), "--sequence-parallel off --multiple-of 8"),
        (4, (1,), "--overlap off"),
    ],
)
def test_row(weft: Launcher, ranks: int, tokens: tuple[int, ...], flags: str) -> None:
    inputs = random_tensors({"x": (*tokens, 16), "w": (9, 16), "b": (9,), "dy": (*tokens, 9)})
    assert_matches(weft.run(f"row {flags}", inputs, ranks), reference.row(as_loaded(inputs, "f32")), "f32")


@pytest.mark.parametrize(
    ("dtype", "x", "w", "right"),
    [("f16", [256, 256], [256, -255], 256), ("bf16", [256, 1, 256, 0], [1, 1, -1, 0], 1)],
)
def test_partial_sums_in_f32(weft: Launcher, dtype: str, x: list[int], w: list[int], right: int) -> None:
    flags = f"--dtype {dtype} --partial-sums f32"
    row, weight = np.array([x], np.float32), np.array([w], np.float32)
    assert weft.run(f"row {flags}", {"x": row, "w": weight}, 2)["y"].item() == right
    mlp = {"x": np.ones((1, 1), np.float32), "w1": row.T.copy(), "w2": weight}
    assert weft.run(f"mlp --activation relu {flags}", mlp, 2)["y"].item() == right


def test_invariant_mlp(weft: Launcher) -> None:
    inputs = random_tensors({"x": (9, 16), "w1": (1100, 16), "w2": (16, 1100)})
    flags = "mlp --dtype bf16 --invariant on"
    whole = weft.run(flags, inputs, 1)
    assert_matches(whole, reference.mlp(as_loaded(inputs, "bf16"), "gelu-tanh"), "bf16")
    part = {**inputs, "x": inputs["x"][4:]}
    assert np.array_equal(weft.run(f"{flags} --overlap ring", part, 3)["y"], whole["y"][4:])
    assert not np.array_equal(weft.run("mlp --dtype bf16 --overlap ring", part, 3)["y"], whole["y"][4:])


@pytest.mark.parametrize(
    ("ranks", "tokens", "dtype", "activation", "optional", "flags"),
    [
        (1, (5,), "f32", "gelu", "b1 b2 dy", "--recompute 1"),
        (2, (97,), "f32", "relu", "b2 dy", "--sequence-parallel off"),
        (3, (7, 2), "f32", "sqrelu", "b1 dy", "--overlap ring --recompute 2"),
        (3, (7, 2), "f32", "sqrelu", "b1 dy", "--overlap peer"),
        pytest.param(4, (33,), "bf16", "swiglu", "wg dy", "--multiple-of 8", marks=quick),
        (3, (2,), "f32", "geglu", "wg bg b2 dy", "--overlap off"),
        (2, (0,), "f32", "gelu-tanh", "b1 b2 dy", ""),
        (2, (6,), "f16", "gelu-tanh", "b1", ""),
    ],
)
def test_mlp(
    weft: Launcher,
    ranks: int,
    tokens: tuple[int, ...],
    dtype: str,
    activation: str,
    optional: str,
    flags: str,
) -> None:
    inputs = mlp_inputs(tokens, optional, dtype)
    expected = reference.mlp(as_loaded(inputs, dtype), activation)
    assert_matches(weft.run(f"mlp --activation {activation} {flags}", inputs, ranks), expected, dtype)


@pytest.mark.parametrize(
    ("ranks", "tokens", "dtype", "activation", "blocks", "flags"),
    [
        (1, (4, 3), "f32", "relu", ["b1 b2", "b1"], ""),
        pytest.param(2, (3, 5), "f32", "gelu-tanh", ["b1 b2", "b2", ""], "", marks=quick),
        (3, (1, 7), "bf16", "gelu-tanh", ["b1 b2", "b1 b2"], ""),
        (4, (7,), "f32", "swiglu", ["wg bg b2", "wg"], "--micro-batches 3 --multiple-of 8"),
        (2, (0, 2), "f16", "relu", ["b1 b2"], "--micro-batches 1"),
    ],
)
def test_domino(
    weft: Launcher,
    ranks: int,
    tokens: tuple[int, ...],
    dtype: str,
    activation: str,
    blocks: list[str],
    flags: str,
) -> None:
    shapes = {"x": (*tokens, 12), "dy": (*tokens, 12)}
    for index, optional in enumerate(blocks):
        block = mlp_inputs(tokens, optional, out=12)
        shapes |= {f"{index}.{name}": value.shape for name, value in block.items() if name != "x"}
    inputs = random_tensors(shapes, dtype)
    expected = reference.domino(as_loaded(inputs, dtype), activation)
    assert_matches(weft.run(f"domino --activation {activation} {flags}", inputs, ranks), expected, dtype)


def test_domino_without_dy_runs_forward(weft: Launcher) -> None:
    block = {"w1": (8, 6), "w2": (6, 8), "b2": (6,)}
    inputs = random_tensors({"x": (5, 6)} | {f"{i}.{name}": block[name] for i in range(4) for name in block})
    expected = reference.domino(as_loaded(inputs, "f32"), "gelu-tanh")
    assert_matches(weft.run("domino", inputs, 2), expected, "f32")


def test_weights_convert_to_the_type_of_x(weft: Launcher) -> None:
    inputs = mlp_inputs((6,), "b1 dy")
    inputs["x"] = inputs["x"].astype(np.float16)
    assert_matches(weft.run("mlp", inputs, 1), reference.mlp(as_loaded(inputs, "f16"), "gelu-tanh"), "f16")


def test_dtype_converts_on_load(weft: Launcher) -> None:
    inputs = mlp_inputs((6,), "b1 dy", "f64")
    expected = reference.mlp(as_loaded(inputs, "f32"), "gelu-tanh")
    assert_matches(weft.run("mlp --dtype f32", inputs, 1), expected, "f32")


def test_an_unrelated_tensor_gets_a_note(weft: Launcher) -> None:
    weft.save(mlp_inputs((6,), "") | {"mask": np.ones(3, bool)})
    job = weft.start(weft.command("mlp", 1))
    assert job.returncode == 0
    assert "does not use these tensors: mask" in job.stderr


@quick
def test_gpt2_model(weft: Launcher) -> None:
    t = mlp_inputs((5, 2), "b1 b2 dy", out=12)
    stored = {
        "c_fc.weight": t["w1"].T,
        "c_fc.bias": t["b1"],
        "c_proj.weight": t["w2"].T,
        "c_proj.bias": t["b2"],
    }
    weft.save({f"h.1.mlp.{name}": value.copy() for name, value in stored.items()}, "gpt2/model.safetensors")
    config = {"model_type": "gpt2", "n_embd": 12, "n_inner": 24, "n_layer": 2}
    (weft.folder / "gpt2/config.json").write_text(json.dumps(config))

    results = weft.run("mlp --model gpt2 --layer 1", {"x": t["x"], "dy": t["dy"]}, 4)
    assert_matches(results, reference.mlp(as_loaded(t, "f32"), "gelu-tanh"), "f32")


def test_llama_model_in_several_files(weft: Launcher) -> None:
    t = mlp_inputs((7,), "wg dy", "bf16", out=12)
    weight_map = {}
    for module, name in {"gate": "wg", "up": "w1", "down": "w2"}.items():
        key = f"model.layers.0.mlp.{module}_proj.weight"
        weight_map[key] = f"{module}.safetensors"
        weft.save({key: t[name]}, f"llama/{weight_map[key]}")
    (weft.folder / "llama/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    config = {"model_type": "llama", "hidden_size": 12, "intermediate_size": 24, "num_hidden_layers": 1}
    (weft.folder / "llama/config.json").write_text(json.dumps(config))

    results = weft.run("mlp --model llama --layer 0", {n: t[n].astype(np.float32) for n in ["x", "dy"]}, 3)
    assert_matches(results, reference.mlp(as_loaded(t, "f32"), "swiglu"), "f32")


@pytest.mark.parametrize(
    ("ranks", "dtype", "matrices"),
    [pytest.param(1, "bf16", "a b dc", marks=quick), (2, "f32", "a b dc"), (1, "f16", "a b")],
)
def test_tiled(weft: Launcher, ranks: int, dtype: str, matrices: str) -> None:
    heights, depths, widths = [40, 0, 7], [16, 5], [8, 24, 3, 1, 9]
    grids = {"a": (heights, depths), "b": (depths, widths), "dc": (heights, widths)}
    shapes: dict[str, tuple[int, ...]] = {
        f"{name}.{i}.{j}": (height, width)
        for name in matrices.split()
        for i, height in enumerate(grids[name][0])
        for j, width in enumerate(grids[name][1])
    }
    inputs = random_tensors(shapes, dtype)
    expected = reference.tiled(as_loaded(inputs, dtype), heights, depths, widths)
    assert_matches(weft.run("tiled", inputs, ranks), expected, dtype)
