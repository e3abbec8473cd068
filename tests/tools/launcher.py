"""Runs weft-run in a folder of its own, and holds each run to the contract for its exit status."""

import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy, and so safetensors, bfloat16)
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

Array = NDArray[Any]
Tensors = dict[str, Array]

ENVIRONMENT = os.environ | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",  # Otherwise mpirun idles for seconds after a rank fails.
    "OPENBLAS_NUM_THREADS": "1",
}
MPIRUN = ["mpirun", "--oversubscribe", "--bind-to", "none"]
TIME_LIMIT = 180


@dataclass
class Launcher:
    program: Path
    device: str
    folder: Path

    @property
    def output(self) -> Path:
        return self.folder / "out.safetensors"

    def save(self, tensors: Tensors, name: str = "in.safetensors") -> None:
        (self.folder / name).parent.mkdir(exist_ok=True)
        save_file(tensors, self.folder / name)

    def rank_command(self, line: str) -> list[str]:
        """The words of `line`, with the usual files and device unless it names its own."""
        words = line.split()
        defaults = {"--in": "in.safetensors", "--out": self.output.name, "--device": self.device}
        for flag, value in defaults.items():
            words += [] if flag in words else [flag, value]
        return [str(self.program), *words]

    def command(self, line: str, ranks: int) -> list[str]:
        """One rank starts without mpirun."""
        return ([*MPIRUN, "-np", str(ranks)] if ranks > 1 else []) + self.rank_command(line)

    def start(
        self, command: list[str], prepare: Callable[[], None] | None = None
    ) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            ["timeout", "--kill-after=10", str(TIME_LIMIT), *command],
            cwd=self.folder,
            env=ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            preexec_fn=prepare,
            check=False,
        )

    def run(self, line: str, tensors: Tensors, ranks: int) -> Tensors:
        self.save(tensors)
        job = self.start(self.command(line, ranks))
        assert job.returncode == 0, job.stderr
        return load_file(self.output)

    def refusal(self, command: list[str], prepare: Callable[[], None] | None = None) -> str:
        """The one message of a job that must end as bad input, with no file changed and no rank left."""
        before = self.contents()
        job = self.start(command, prepare)
        assert job.returncode == 2, job.stderr
        messages = [line for line in job.stderr.splitlines() if line.startswith(f"{self.program.name}:")]
        assert len(messages) == 1, job.stderr
        assert "MPI_ABORT" not in job.stderr
        assert self.contents() == before
        deadline = time.monotonic() + 5  # A rank that mpirun has killed takes a moment to go.
        while self.ranks_running():
            assert time.monotonic() < deadline, "a rank is still running"
            time.sleep(0.05)
        return messages[0]

    def contents(self) -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in self.folder.rglob("*") if path.is_file()}

    def ranks_running(self) -> bool:
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if (process / "exe").samefile(self.program) and (process / "cwd").samefile(self.folder):
                    return True
            except OSError:  # It has ended, or is another user's.
                continue
        return False
