"""weft-bench's checks, output and refusals. Nothing here asserts a speed."""

import json
import math
import os
import pty
import subprocess
from dataclasses import replace
from typing import Any

import pytest
from launcher import ENVIRONMENT, MPIRUN, TIME_LIMIT, Launcher

SHAPE = "--tokens 97 --width 80 --hidden 72"


@pytest.fixture
def bench(weft: Launcher) -> Launcher:
    return replace(weft, program=weft.program.with_name("weft-bench"))


def command(bench: Launcher, line: str, ranks: int = 1) -> list[str]:
    launcher = [*MPIRUN, "-np", str(ranks)] if ranks > 1 else []
    json_flag = [] if "--json" in line else ["--json", "out.json"]
    return [*launcher, str(bench.program), *line.split(), "--device", bench.device, *json_flag]


def report(bench: Launcher, line: str, ranks: int = 1) -> Any:
    job = bench.start(command(bench, line, ranks))
    assert job.returncode == 0, job.stdout + job.stderr
    return json.loads((bench.folder / "out.json").read_text())


@pytest.mark.parametrize(
    ("line", "ranks", "baseline"),
    [
        (f"mlp {SHAPE}", 1, "floor"),
        (f"mlp {SHAPE} --activation swiglu --bias on --dtype f32 --recompute 1 --overlap ring", 3, "floor"),
        ("mlp --tokens 1 --width 64 --hidden 8 --activation relu --dtype f16 --forward-only", 2, "floor"),
        (f"mlp {SHAPE} --activation swiglu --weights fp8-block", 3, "floor"),
        (f"mlp {SHAPE} --weights int4", 2, "floor"),
        (f"mlp {SHAPE} --activation geglu --weights mxfp4", 1, "floor"),
        (f"domino {SHAPE} --blocks 3 --micro-batches 3 --dtype f32", 1, "unsplit"),
        (f"gemm {SHAPE} --epilogue plain,bias,residual,accumulate,row-sums,activation,gradient", 1, "blas"),
        (f"gemm {SHAPE} --epilogue activation-saved,gradient --activation geglu --bias on", 1, "blas"),
        (f"loss {SHAPE}", 1, "floor"),
        ("loss --tokens 2 --width 40 --hidden 53 --dtype f16", 3, "floor"),
        ("tiled --tokens 40,7 --width 16,33 --hidden 70,1 --layout dw", 1, "merged"),
    ],
)
def test_rows_are_checked_and_timed(bench: Launcher, line: str, ranks: int, baseline: str) -> None:
    document = report(bench, f"{line} --rounds 2", ranks)
    assert document["world_size"] == ranks
    assert document["rows"][0]["variant"] == "weft"
    assert document["rows"][0]["peak_bytes"] > 0
    for row in document["rows"]:
        assert row["suite"] == line.split()[0]
        assert row["correct"]
        assert 0 < row["min_us"] <= row["median_us"] <= row["max_us"]
        assert any(name.endswith(baseline) for name in row["ratios"])


@pytest.mark.parametrize(("suite", "ranks"), [("mlp", 1), ("moe", 3), ("gemm", 1)])
def test_invariance_is_timed_against_the_default_path(bench: Launcher, suite: str, ranks: int) -> None:
    line = f"{suite} {SHAPE} --invariant --variants weft,invariant --rounds 2"
    usual, invariant = report(bench, line, ranks)["rows"]
    assert invariant["correct"]
    assert invariant["over_default"] == pytest.approx(invariant["median_us"] / usual["median_us"], rel=1e-3)


def test_a_list_of_tokens_ends_with_a_summary(bench: Launcher) -> None:
    line = "mlp --tokens 1,5,40 --width 80 --hidden 72 --activation swiglu --forward-only --rounds 2"
    job = bench.start(command(bench, f"{line} --variants weft,floor,untuned"))
    assert job.returncode == 0, job.stdout + job.stderr
    rows = json.loads((bench.folder / "out.json").read_text())["rows"]
    for variant, summary in zip(["weft", "untuned"], job.stdout.splitlines()[-2:], strict=True):
        ratios = {row["shape"]["tokens"]: row["ratios"]["floor"] for row in rows if row["variant"] == variant}
        assert list(ratios) == [1, 5, 40]
        *label, worst, worst_tokens, mean = summary.split()
        assert label == ["custom", "80", "x", "72", variant, "3"]
        assert ratios[int(worst_tokens)] == max(ratios.values())
        assert float(worst) == pytest.approx(max(ratios.values()), abs=1e-3)
        assert float(mean) == pytest.approx(math.prod(ratios.values()) ** (1 / 3), abs=1e-3)


@pytest.mark.parametrize("options", ["", "--forward-only", "--local-link --overlap peer"])
def test_the_library_reports_its_host_time(bench: Launcher, options: str) -> None:
    line = f"mlp --tokens 16 --width 80 --hidden 72 --rounds 2 --variants weft,floor {options}"
    weft, floor = report(bench, line)["rows"]
    assert weft["shape"].get("link") == ("local" if "--local-link" in options else None)
    assert weft["host_us"] > 0
    assert "host_us" not in floor
    if "--forward-only" in options:
        assert "host_step_us" not in weft
    else:
        assert weft["host_step_us"] > weft["host_us"]


@pytest.mark.parametrize("suite", ["mlp", "gemm"])
def test_busy_sms_are_timed_on_a_gpu_and_refused_on_the_cpu(bench: Launcher, suite: str) -> None:
    line = f"{suite} {SHAPE} --rounds 2 --busy-sms"
    if "multiprocessors" not in report(bench, f"{suite} {SHAPE} --rounds 1 --variants weft")["machine"]:
        assert "--busy-sms needs a GPU" in bench.refusal(command(bench, f"{line} 4"))
        return
    assert "must be less than" in bench.refusal(command(bench, f"{line} 10000"))
    rows = report(bench, f"{line} 4 --variants weft,floor,cublas")["rows"]
    assert [row["variant"] for row in rows] == ["weft", "floor", "cublas"]
    for row in rows:
        assert row["shape"]["busy_sms"] == 4
        assert row["slowdown"] == pytest.approx(row["busy_us"] / row["median_us"])


def test_norm_alone_is_timed_against_a_copy(bench: Launcher) -> None:
    rows = report(bench, "norm --tokens 97 --width 80 --rounds 1")["rows"]
    assert all(row["correct"] for row in rows)
    own = [row for row in rows if row["variant"] == "weft"]
    assert [row["name"] for row in own] == ["rms", "layer", "rms-backward", "layer-backward"]
    assert all(row["share_of_copy"] == pytest.approx(1 / row["ratios"]["copy"]) for row in own)


def test_fused_norm_is_timed_against_the_bare_all_reduce(bench: Launcher) -> None:
    rows = report(bench, "norm --tokens 3 --width 80 --rounds 1", 3)["rows"]
    assert [row["variant"] for row in rows] == ["weft", "unfused", "bare"]
    assert all(row["correct"] and row["shape"]["peer_memory"] and row["ratios"]["bare"] > 0 for row in rows)


@pytest.mark.parametrize("ranks", [1, 3])
def test_clustering_is_checked_and_timed(bench: Launcher, ranks: int) -> None:
    rows = report(bench, f"clustering {SHAPE} --rounds 1", ranks)["rows"]
    assert [(row["name"], row["dtype"]) for row in rows] == [("kmeans", "bf16"), ("sinkhorn", "f32")]
    assert all(row["correct"] and row["median_us"] > 0 for row in rows)


def test_peak_memory_counts_the_saved_state(bench: Launcher) -> None:
    line = "mlp --tokens 512 --width 64 --hidden 256 --rounds 1 --variants weft"
    (row,) = report(bench, line)["rows"]
    activations, weights, saved = 4 * 512 * 64, 4 * 64 * 256, 2 * 512 * 256
    assert row["peak_bytes"] >= 2 * (activations + weights + saved)


@pytest.mark.parametrize(("ranks", "options"), [(1, "-o prod"), (3, "-r 2"), (2, "-o avg --dtype f32")])
def test_collectives_sweep_sizes(bench: Launcher, ranks: int, options: str) -> None:
    rows = report(bench, f"collectives -b 96 -e 96K -f 1024 -n 2 -w 0 --rounds 1 {options}", ranks)["rows"]
    others = (ranks - 1) / ranks
    factors = dict.fromkeys(["all_gather", "reduce_scatter", "all_to_all", "gather", "scatter"], others)
    factors |= {"all_reduce": 2 * others, "broadcast": 1, "reduce": 1, "send_receive": 1}
    assert {(row["name"], row["shape"]["size"]) for row in rows} == {
        (name, size) for name in factors for size in (96, 96 * 1024)
    }
    for row in rows:
        assert row["correct"]
        assert row["wrong"] == 0
        assert row["algbw"] == pytest.approx(row["shape"]["size"] / row["median_us"] / 1000)
        assert row["busbw"] == pytest.approx(row["algbw"] * factors[row["name"]])


def test_gemm_times_fp8_beside_the_wider_type(bench: Launcher) -> None:
    rows = report(bench, "gemm --tokens 97 --width 80 --hidden 64 --rounds 1 --variants weft,fp8")["rows"]
    assert [(row["variant"], row["correct"]) for row in rows] == [("weft", True), ("fp8", True)]


def test_a_contest_without_the_wanted_variant_is_passed_over(bench: Launcher) -> None:
    line = "gemm --tokens 97 --width 80 --hidden 64 --rounds 1 --epilogue bias,plain --variants fp8"
    assert [row["shape"]["epilogue"] for row in report(bench, line)["rows"]] == ["plain"]


def test_domino_reports_the_share_that_it_hides(bench: Launcher) -> None:
    rows = {row["variant"]: row for row in report(bench, f"domino {SHAPE} --rounds 2", 2)["rows"]}
    assert list(rows) == ["weft", "unsplit", "compute", "communication"]
    exposed = rows["weft"]["median_us"] - rows["compute"]["median_us"]
    assert rows["weft"]["hidden_share"] == pytest.approx(1 - exposed / rows["communication"]["median_us"])


def test_info_lists_the_presets(bench: Launcher) -> None:
    assert report(bench, "info")["mlp_presets"]["gpt2"]["hidden"] == 3072


@pytest.mark.quick
def test_info_describes_the_job(bench: Launcher) -> None:
    info = report(bench, "info", 2)
    assert len(info["ranks"]) == 2
    assert info["peer_memory"] == "available"
    assert info["strategies"]["gpt2"]["overlap"] == ("ring" if info["shares_gpus"] else "peer")
    assert "too few rows" in info["strategies"]["llama-8b-tp8-decode"]["reason"]


def test_progress_goes_to_a_terminal_and_is_erased(bench: Launcher) -> None:
    screen, terminal = pty.openpty()
    job = subprocess.run(
        command(bench, f"mlp {SHAPE} --rounds 100"),
        cwd=bench.folder,
        env=ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=terminal,
        timeout=TIME_LIMIT,
        check=True,
    )
    os.set_blocking(screen, False)
    shown = os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    assert b"mlp: 1 of 1" in shown
    assert shown.endswith(b"\r\033[K")
    assert b"\r" not in job.stdout


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("mlp --preset gpt3", "gpt2-medium"),
        ("mlp --preset swep", "sweep"),
        ("mlp --tokens 8", "--width"),
        (f"mlp {SHAPE} --local-link", "--local-link is for one process"),
        ("collectives -b 8Q", "--minbytes"),
        ("collectives -b 8 -e 8 -r 2", "--root"),
        ("collectives --tokens 8", "--tokens does not apply"),
        ("gemm --tokens 8 --width 0 --hidden 8", "--width"),
        (f"tiled {SHAPE} --recompute 1", "--recompute does not apply"),
        (f"mlp {SHAPE} --json missing/out.json", "missing/out.json"),
    ],
)
def test_bad_input_names_its_cause(bench: Launcher, line: str, cause: str) -> None:
    job = bench.start(command(bench, line, ranks=2))
    assert job.returncode == 2
    (message,) = (text for text in job.stderr.splitlines() if text.startswith("weft-bench:"))
    assert cause in message
    assert not bench.contents()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("ag-gemm --tokens 8,9 --width 8 --hidden 8", "a multiple of 8"),
        ("mlp --preset sweep --local-link", "--tokens is 1, but"),
        ("norm --preset rms,16K", "16K needs at least 2 ranks"),
        (f"gemm {SHAPE} --epilogue bias --variants fp8", "names none"),
    ],
)
def test_bad_input_late_in_a_list_leaves_no_file(bench: Launcher, line: str, cause: str) -> None:
    assert cause in bench.refusal(command(bench, f"{line} --rounds 1"))


def test_an_empty_value_is_not_an_absent_flag(bench: Launcher) -> None:
    assert "--json has an empty value" in bench.refusal([str(bench.program), "info", "--json", ""])


def test_json_does_not_replace_a_special_file(bench: Launcher) -> None:
    os.mkfifo(bench.folder / "pipe")
    assert "not a regular file" in bench.refusal(command(bench, "info --json pipe"))
    assert (bench.folder / "pipe").is_fifo()


def test_the_version_is_that_of_the_library(bench: Launcher) -> None:
    name, version = bench.start([str(bench.program), "--version"]).stdout.split()
    assert name == "weft-bench"
    assert ["weft", version] in map(str.split, bench.start(command(bench, "info")).stdout.splitlines())
