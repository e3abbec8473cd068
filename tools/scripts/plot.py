#!/usr/bin/env python3
"""Draws the JSON files of weft-bench and time_pytorch.py as a bar chart of ratios to a baseline.

Each bar is a ratio within its own file, since only times that were interleaved can be compared.
"""

import argparse
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

Row = dict[str, Any]


class BadInput(Exception):
    pass


@dataclass
class Results:
    machine: str = ""
    cases: dict[str, list[Row]] = field(default_factory=dict)

    def add_file(self, path: Path) -> None:
        try:
            report = json.loads(path.read_text())
            machine = report["device"] + (f", {report['world_size']} ranks" * (report["world_size"] > 1))
            for row in report["rows"]:
                self.cases.setdefault(row["name"], []).append(row | {"file": path})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{path} is not a benchmark's JSON file: {error!r}") from error
        if self.machine not in ("", machine):
            raise BadInput(f"{path} is from {machine}, but the files before it are from {self.machine}")
        self.machine = machine

    def rows(self) -> list[Row]:
        return [row for rows in self.cases.values() for row in rows]

    def common_baseline(self) -> str:
        """The first to which every timed row has a ratio."""
        timed = [row["ratios"] for row in self.rows() if "ratios" in row]
        for baseline in timed[0] if timed else []:
            if all(baseline in ratios for ratios in timed):
                return str(baseline)
        raise BadInput("the rows have no baseline in common")

    def ratio(self, case: str, variant: str, baseline: str) -> float | None:
        """None if the case has no such variant."""
        rows = [row for row in self.cases[case] if row["variant"] == variant]
        if not rows:
            return None
        row = rows[0]
        what = f"{row['file']}: {variant} on {case}"
        if len(rows) > 1:
            raise BadInput(f"{what} is also in {rows[1]['file']}")
        if row["correct"] is False or "ratios" not in row:
            raise BadInput(f"{what} failed its check")
        if baseline not in row["ratios"]:
            raise BadInput(f"{what} has no ratio to {baseline}, only to: {', '.join(row['ratios'])}")
        first = self.cases[case][0]
        # time_pytorch.py records fewer facts than weft-bench does.
        facts = [each["shape"] | {"dtype": each.get("dtype", "bf16")} for each in (row, first)]
        if any(facts[1].get(key, value) != value for key, value in facts[0].items()):
            raise BadInput(f"{what} has another shape or type than in {first['file']}")
        return float(row["ratios"][baseline])


def choose(flag: str, text: str | None, known: list[str]) -> dict[str, str]:
    """Labels by name, from "NAME[=LABEL],...". By default all that are known."""
    parts = [item.partition("=") for item in (text.split(",") if text else known)]
    labels = {name: label or name for name, _, label in parts}
    for name in labels:
        if name not in known:
            raise BadInput(f"{flag} must be among {', '.join(known)}, not '{name}'")
    if not labels:
        raise BadInput("there is nothing to draw but the baseline")
    return labels


def draw(cases: list[str], bars: dict[str, list[float | None]], axis_label: str, title: str) -> Figure:
    """`bars` has a value for each case, by the variant's label."""
    figure = Figure(figsize=(8, 1.4 + len(cases) * (0.2 * len(bars) + 0.12)), layout="constrained")
    axes = figure.subplots()
    height = 0.82 / len(bars)
    for index, (label, values) in enumerate(bars.items()):
        offset = (index - (len(bars) - 1) / 2) * height
        present = {place + offset: value for place, value in enumerate(values) if value is not None}
        drawn = axes.barh(list(present), list(present.values()), height * 0.92, label=label)
        axes.bar_label(drawn, fmt="%.2f", padding=3, fontsize=8, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="0.25", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(cases)), cases)
    axes.set_ylim(len(cases) - 0.5, -0.5)
    axes.margins(x=0.08)
    axes.set_xlabel(axis_label)
    axes.set_title(title, loc="left")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=min(len(bars), 4), frameon=False)
    return figure


def plot(arguments: argparse.Namespace) -> None:
    if arguments.out.suffix not in (".svg", ".png"):
        raise BadInput(f"--out must end in .svg or .png, not '{arguments.out.name}'")
    results = Results()
    for path in arguments.files:
        results.add_file(path)
    baseline, _, baseline_label = (arguments.baseline or results.common_baseline()).partition("=")
    cases = choose("--cases", arguments.cases, list(results.cases))
    others = [row["variant"] for case in cases for row in results.cases[case] if row["variant"] != baseline]
    variants = choose("--variants", arguments.variants, list(dict.fromkeys(others)))

    bars = {}
    for variant, label in variants.items():
        ratios = [results.ratio(case, variant, baseline) for case in cases]
        bars[label] = [1 / ratio if ratio and arguments.speed else ratio for ratio in ratios]
    quantity, better = ("Speed", "higher") if arguments.speed else ("Time", "lower")
    axis_label = f"{quantity} relative to {baseline_label or baseline} ({better} is better)"
    figure = draw(list(cases.values()), bars, axis_label, arguments.title or results.machine)
    # Text stays text, and the same results give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "weft"}):
        figure.savefig(arguments.out, dpi=150, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="from one device; cases of one name are joined")
    parser.add_argument("--out", type=Path, required=True, help="an .svg or .png file")
    parser.add_argument("--baseline", metavar="NAME[=LABEL]", help="default: the first that all rows have")
    parser.add_argument("--variants", metavar="NAME[=LABEL],...", help="the bars, in order (default: all)")
    parser.add_argument("--cases", metavar="NAME[=LABEL],...", help="the groups of bars (default: all)")
    parser.add_argument("--speed", action="store_true", help="draw the baseline's time over the variant's")
    parser.add_argument("--title", help="default: the device")
    try:
        plot(parser.parse_args())
    except (BadInput, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
