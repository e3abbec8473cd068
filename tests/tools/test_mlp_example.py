"""The MLP example prints the same figures on any number of ranks."""

import re

import pytest
from launcher import ENVIRONMENT, MPIRUN, Launcher
from llama_reference import Llama


def norms(weft: Launcher, ranks: int, arguments: list[str]) -> list[float]:
    program = weft.program.with_name("weft-mlp")
    job = weft.start([*MPIRUN, "-np", str(ranks), str(program), *arguments])
    assert job.returncode == 0, job.stderr
    return [float(value) for value in re.findall(r"\| = ([^,\s]+)", job.stdout)]


@pytest.mark.parametrize("arguments", [[], ["model"]], ids=["seeded", "checkpoint"])
def test_three_ranks_agree_with_one(
    weft: Launcher, monkeypatch: pytest.MonkeyPatch, arguments: list[str]
) -> None:
    monkeypatch.setitem(ENVIRONMENT, "CUDA_VISIBLE_DEVICES", "")  # The example wants a GPU for each rank.
    Llama.random().save(weft.folder / "model")
    alone = norms(weft, 1, arguments)
    assert len(alone) == 3
    assert min(alone) > 0
    assert norms(weft, 3, arguments) == pytest.approx(alone, rel=1e-4)
