"""--trace, as a viewer would read it."""

import json
from collections import Counter
from typing import Any

import pytest
import reference
from launcher import Launcher
from reference import random_tensors

INPUTS = random_tensors({"x": (9, 12), "w1": (24, 12), "w2": (12, 24), "dy": (9, 12)}, "f32")


def spans_by_stream(weft: Launcher) -> dict[tuple[int, int], list[Any]]:
    """Also checks that each stream has a name, and that its spans nest."""
    events = json.loads((weft.folder / "trace.json").read_text())["traceEvents"]
    streams: dict[tuple[int, int], list[Any]] = {
        (event["pid"], event["tid"]): [] for event in events if event["name"] == "thread_name"
    }
    for event in events:
        if event["ph"] == "X":
            streams[event["pid"], event["tid"]].append(event)
    for spans in streams.values():
        ends: list[int] = []
        for span in spans:
            begin = round(span["ts"] * 1000)
            end = begin + round(span["dur"] * 1000)
            ends = [outer for outer in ends if outer > begin]
            assert 0 <= begin <= end <= min(ends, default=end), span
            ends.append(end)
    return streams


@pytest.mark.quick
@pytest.mark.parametrize(("overlap", "transfer"), [("ring", "send_receive"), ("peer", "peer pull")])
def test_run_shows_transfers_beside_gemms(weft: Launcher, overlap: str, transfer: str) -> None:
    results = weft.run(f"mlp --overlap {overlap} --trace trace.json", INPUTS, 3)
    reference.assert_matches(results, reference.mlp(reference.as_loaded(INPUTS, "f32"), "gelu-tanh"), "f32")
    streams = spans_by_stream(weft)
    for rank in range(3):
        names = [Counter(span["name"] for span in spans) for key, spans in streams.items() if key[0] == rank]
        (compute,) = [counts for counts in names if counts["MLP forward"] == counts["MLP backward"] == 1]
        assert compute["gemm"] >= 6
        assert compute[transfer] == 0
        assert sum(counts[transfer] for counts in names) >= 2


def test_bench_names_its_variants(weft: Launcher) -> None:
    line = f"mlp --tokens 9 --width 8 --hidden 8 --rounds 1 --trace trace.json --device {weft.device}"
    job = weft.start([str(weft.program.with_name("weft-bench")), *line.split()])
    assert job.returncode == 0, job.stderr
    names = {span["name"] for spans in spans_by_stream(weft).values() for span in spans}
    assert {"weft", "floor", "MLP forward"} <= names


@pytest.mark.parametrize(
    ("path", "ranks", "cause"),
    [
        ("missing/trace.json", 2, "cannot write"),
        ("./in.safetensors", 1, "--in"),
        ("out.safetensors", 1, "--out"),
    ],
)
def test_bad_trace_file(weft: Launcher, path: str, ranks: int, cause: str) -> None:
    weft.save(INPUTS)
    assert cause in weft.refusal(weft.command(f"mlp --trace {path}", ranks))
