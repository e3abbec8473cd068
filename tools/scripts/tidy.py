#!/usr/bin/env python3
"""Runs clang-tidy on C++ and CUDA sources, many to a process. lint.sh calls it.

clang-tidy spends most of its time in the standard library's headers, so sources are joined end to end and
those are read once. Joined as text, not included, they all count as the main file, to which some checks keep.
Sources that declare the same name go into different batches. A source that a batch finds fault with is linted
again alone, and only that is reported: joining can cost time, but cannot cause a finding.
"""

import argparse
import bisect
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BATCH_SIZE = 32

INCLUDE = re.compile(r'^#include ["<](.+)[">]', re.MULTILINE)
# clang-format does not indent namespaces, so what they declare starts in the first column.
DECLARATION = re.compile(
    r"^(?:template <.*> )?(?:(?:struct|class|enum(?: class)?|using) (\w+)(?: [:={]|;| final)"
    r"|(?! |namespace|using)(?:__launch_bounds__\(.*?\) |[\w:<>,&*\[\] ])*?[ &*]([\w:]+)(?:[({;\[]| =))",
    re.MULTILINE,
)
# A macro may configure a header that another source has included. And for each fault that it hides in
# CLI11, performance-unnecessary-value-param searches the whole translation unit.
UNJOINABLE = re.compile(r"^#define |^#include <CLI/", re.MULTILINE)
FINDING = re.compile(r"^(?=\S+:\d+:\d+: (?:error|warning): )", re.MULTILINE)
NOISE = re.compile(r"^\d+ (warning|error)s? .*generated.*\n", re.MULTILINE)


@dataclass(frozen=True)
class Source:
    path: Path
    declared: frozenset[str]
    included: frozenset[str]  # What the project's headers declare to it.

    def clashes_with(self, other: "Source") -> bool:
        return bool(
            self.declared & other.declared
            or (self.declared - self.included) & other.included
            or (other.declared - other.included) & self.included
        )


@cache
def declared_names(path: Path) -> frozenset[str]:
    return frozenset(kind or value for kind, value in DECLARATION.findall(path.read_text()))


def read_source(path: Path, include_folders: list[Path]) -> Source:
    headers: set[Path] = set()
    unread = [path]
    while unread:
        file = unread.pop()
        for name in INCLUDE.findall(file.read_text()):
            candidates = (folder / name for folder in [file.parent, *include_folders])
            header = next((candidate for candidate in candidates if candidate.is_file()), None)
            if header and header not in headers:
                headers.add(header)
                unread.append(header)
    return Source(path, declared_names(path), frozenset().union(*map(declared_names, headers)))


def make_batches(sources: list[Source]) -> list[list[Path]]:
    """First fit, within a language. The longest batches come first."""
    batches: list[list[Source]] = []
    alone = []
    for source in sources:
        if UNJOINABLE.search(source.path.read_text()):
            alone.append([source.path])
            continue
        for batch in batches:
            has_room = len(batch) < BATCH_SIZE and batch[0].path.suffix == source.path.suffix
            if has_room and not any(map(source.clashes_with, batch)):
                batch.append(source)
                break
        else:
            batches.append([source])
    return sorted([[source.path for source in batch] for batch in batches] + alone, key=len, reverse=True)


def joinable_text(path: Path) -> str:
    def anchor(include: re.Match[str]) -> str:
        beside = path.parent / include[1]
        return f'#include "{beside}"' if beside.is_file() else include[0]

    # Any #define makes readability-duplicate-include start afresh.
    return INCLUDE.sub(anchor, path.read_text()) + "\n#define WEFT_END_OF_SOURCE\n"


@dataclass
class Linter:
    flags: dict[str, list[str]]  # By suffix.

    def run(self, path: Path) -> str:
        """What clang-tidy says if it fails, else nothing."""
        command = ["clang-tidy-19", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", str(path)]
        job = subprocess.run(
            [*command, "--", *self.flags[path.suffix]], capture_output=True, text=True, check=False
        )
        if job.returncode == 0:
            return ""
        return job.stdout or NOISE.sub("", job.stderr) or f"{path}: clang-tidy ended with {job.returncode}\n"

    def findings(self, batch: list[Path]) -> list[str]:
        if len(batch) <= 1:
            return [finding for path in batch for finding in FINDING.split(self.run(path)) if finding]

        texts = [joinable_text(path) for path in batch]
        with tempfile.NamedTemporaryFile("w", suffix=batch[0].suffix) as joined:
            joined.write("".join(texts))
            joined.flush()
            output = self.run(Path(joined.name))
        if not output:
            return []

        last_lines = list(accumulate(text.count("\n") for text in texts))
        lines = re.findall(rf"^{re.escape(joined.name)}:(\d+):\d+: (?:error|warning)", output, re.MULTILINE)
        suspects = sorted({batch[bisect.bisect_left(last_lines, int(line))] for line in lines})
        if "[clang-diagnostic-error]" in output or not FINDING.search(output):
            # An error, or a crash, hides findings in the other sources.
            others = [path for path in batch if path not in suspects]
            parts = [others] if suspects else [batch[::2], batch[1::2]]
            found = [finding for part in parts for finding in self.findings(part)]
        else:
            found = [text for text in FINDING.split(output) if text and not text.startswith(joined.name)]
        return found + [finding for path in suspects for finding in self.findings([path])]


def preprocessor_and_warning_flags(build_dir: Path) -> tuple[list[str], list[str]]:
    """Those of all C++ targets together, which also serve the sources that this build leaves out."""
    flags: dict[str, None] = {}
    for entry in json.loads((build_dir / "compile_commands.json").read_text()):
        if not entry["file"].endswith(".cu"):
            flags |= dict.fromkeys(shlex.split(entry["command"].replace(" -isystem ", " -isystem")))
    return (
        [flag for flag in flags if flag.startswith(("-I", "-isystem", "-D"))],
        # The compiler reports shadowing. Here, each source's constants would be shadowed in the next.
        [flag for flag in flags if flag.startswith("-W") and flag not in ("-Werror", "-Wshadow")],
    )


def cuda_flags(build_dir: Path) -> list[str]:
    """The device pass for Hopper, which parses the host code too."""
    nvcc = re.search(r"^CMAKE_CUDA_COMPILER:\w+=(.+)", (build_dir / "CMakeCache.txt").read_text(), re.M)
    if not nvcc:
        sys.exit(f"linting CUDA files needs a {build_dir} that was configured with nvcc")
    toolkit = Path(shutil.which(nvcc[1]) or nvcc[1]).resolve().parents[1]
    # clang 19 includes a header that CUDA 13 has dropped, and lacks one of nvcc's built-in functions.
    shim = build_dir / "clang-cuda-shim"
    shim.mkdir(exist_ok=True)
    (shim / "texture_fetch_functions.h").touch()
    (shim / "built_ins.h").write_text("template <class T> __device__ T __ldcg(const T*);\n")
    return [
        *["-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", f"--cuda-path={toolkit}", "-nocudalib"],
        *["-Wno-unknown-cuda-version", f"-isystem{toolkit}/include/cccl", f"-idirafter{shim}"],
        *["-include", "built_ins.h"],
        # Told no version that it knows, clang would expand <<<>>> to a call that CUDA dropped long ago.
        *["-Xclang", "-target-sdk-version=12.0"],
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build-dir", type=Path, required=True, help="holds compile_commands.json")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("sources", type=Path, nargs="+")
    arguments = parser.parse_args()

    preprocessor, warnings = preprocessor_and_warning_flags(arguments.build_dir)
    own_includes = [flag for flag in preprocessor if flag.startswith("-I")]
    common = ["-std=c++20", "-ferror-limit=0"]
    flags = {".cpp": common + preprocessor + warnings}
    if any(path.suffix == ".cu" for path in arguments.sources):
        flags[".cu"] = common + own_includes + cuda_flags(arguments.build_dir)

    folders = [Path(flag.removeprefix("-I")) for flag in own_includes]
    batches = make_batches([read_source(path.resolve(), folders) for path in arguments.sources])
    with ThreadPoolExecutor(arguments.jobs) as pool:
        findings = {finding for found in pool.map(Linter(flags).findings, batches) for finding in found}
    print("".join(sorted(findings)), end="")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main())
