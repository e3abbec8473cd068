"""weft-run kmeans and sinkhorn: their results against fp64, and their refusals."""

import numpy as np
import pytest
from launcher import Array, Launcher
from reference import DTYPES, as_loaded, assert_matches, random_tensors

quick = pytest.mark.quick


def unit_rows(matrix: Array) -> Array:
    return np.asarray(matrix / np.linalg.norm(matrix, axis=1, keepdims=True))


def sinkhorn(x: Array, epsilon: float, iterations: int) -> Array:
    logs = x / epsilon
    for _ in range(iterations):
        logs -= np.logaddexp.reduce(logs, axis=0, keepdims=True)
        logs -= np.logaddexp.reduce(logs, axis=1, keepdims=True)
    return np.asarray(np.exp(logs))


@pytest.mark.parametrize(
    ("ranks", "rows", "dtype", "flags", "epsilon", "iterations"),
    [
        (1, 50, "f32", "", 0.5, 3),
        pytest.param(3, 50, "bf16", "--epsilon 0.001 --iterations 5", 0.001, 5, marks=quick),
        (4, 3, "f16", "--iterations 1", 0.5, 1),
    ],
)
def test_sinkhorn(
    weft: Launcher, ranks: int, rows: int, dtype: str, flags: str, epsilon: float, iterations: int
) -> None:
    inputs = random_tensors({"x": (rows, 11)}, dtype)
    expected = sinkhorn(as_loaded(inputs, dtype)["x"], epsilon, iterations)
    assert_matches(weft.run(f"sinkhorn {flags}", inputs, ranks), {"y": expected}, "f32")


@pytest.mark.parametrize(
    ("ranks", "rows", "dtype", "flags", "iterations"),
    [
        (1, 200, "f32", "", 10),
        pytest.param(3, 200, "bf16", "--iterations 2 --clusters 5", 2, marks=quick),
        (4, 3, "f16", "--iterations 1", 1),
    ],
)
def test_kmeans(weft: Launcher, ranks: int, rows: int, dtype: str, flags: str, iterations: int) -> None:
    inputs = random_tensors({"x": (rows, 16), "centers": (5, 16)}, dtype)
    x, centers = (as_loaded(inputs, dtype)[name] for name in ("x", "centers"))

    def products() -> Array:
        return np.asarray(x @ as_loaded({"centers": centers}, dtype)["centers"].T)

    centers = unit_rows(centers)
    for _ in range(iterations):
        members = np.eye(5)[products().argmax(1)].T
        centers = unit_rows(np.where(members.any(1, keepdims=True), members @ x, centers))

    results = weft.run(f"kmeans {flags}", inputs, ranks)
    assignments = results.pop("assignments")
    assert assignments.dtype == np.int64
    assert assignments.tolist() == products().argmax(1).tolist()
    assert_matches(results, {"centers": centers, "scores": products().max(1)}, dtype)


def test_a_seed_gives_the_same_clusters_at_any_world_size(weft: Launcher) -> None:
    inputs = {"x": np.random.default_rng(1).integers(-9, 9, (101, 8)).astype(DTYPES["bf16"])}
    alone, split, other = (
        weft.run(f"kmeans --clusters 6 --seed {seed}", inputs, ranks)
        for seed, ranks in [(5, 1), (5, 3), (6, 1)]
    )
    assert all(np.array_equal(alone[name], split[name]) for name in ("centers", "assignments", "scores"))
    assert not np.array_equal(alone["assignments"], other["assignments"])


@pytest.mark.parametrize(
    ("line", "others", "cause"),
    [
        ("kmeans", {}, "needs --clusters"),
        ("kmeans --clusters 5", {}, "only 4 rows"),
        ("kmeans --clusters 3", {"centers": (2, 6)}, "'centers' has 2 rows"),
        ("kmeans --seed 1", {"centers": (2, 6)}, "--seed does not apply"),
        ("kmeans", {"centers": (2, 5)}, "'centers' has shape [2, 5]"),
        ("kmeans --clusters 2", {"centres": (2, 6)}, "'centres' is ambiguous"),
        ("sinkhorn --clusters 2", {}, "--clusters does not apply to sinkhorn"),
        ("sinkhorn --epsilon 0", {}, "--epsilon"),
        ("sinkhorn", {"x": (4,)}, "a matrix is needed"),
    ],
)
def test_bad_input(weft: Launcher, line: str, others: dict[str, tuple[int, ...]], cause: str) -> None:
    weft.save(random_tensors({"x": (4, 6), **others}))
    assert cause in weft.refusal(weft.command(line, 2))
