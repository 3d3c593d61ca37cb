"""Runs the bundle that `pack` makes: the GPU tests, then Ashloom beside PyTorch, and prints the table.

It needs an NVIDIA driver, and a Python with PyTorch and transformers. Any part that fails or runs out of time is
reported, and the others still run. Logs and profiles go to the folder `--out`.
"""

import argparse
import json
import os
import re
import selectors
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
MIB = 1 << 20


@dataclass(frozen=True)
class Case:
    shape: str
    batch: int
    seq_len: int


@dataclass(frozen=True)
class Setup:
    device: str
    torch_device: str
    precision: str
    steps: int
    cases: list[Case]
    test_filters: list[str]


ON_GPU = Setup("cuda", "cuda", "bf16", 10, [Case("llama-3.2-1b", 4, 2048), Case("gpt2-124m", 32, 1024)], [])
# Shows that the bundle works, on a machine without a GPU. Its figures mean nothing.
REHEARSAL = Setup("wgpu", "cpu", "f32", 1, [Case("rehearsal", 2, 32)], ["self_test_notices", "from_the_device_once"])


@dataclass
class Run:
    """What all parts share."""

    setup: Setup
    out: Path
    deadline: float
    failures: list[str] = field(default_factory=list)

    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0.0)

    def output_of(self, name: str, command: list[str]) -> str | None:
        """The standard output of `command`, or None if it fails. Its standard error goes to the log."""
        with (self.out / "log.txt").open("a") as log:
            try:
                done = subprocess.run(
                    command, stdout=subprocess.PIPE, stderr=log, text=True, timeout=self.seconds_left()
                )
            except subprocess.TimeoutExpired:
                self.failures.append(f"{name} ran out of time")
                return None
        if done.returncode != 0:
            self.failures.append(f"{name} ended with status {done.returncode}")
            return None
        return done.stdout


def find_cuda() -> None:
    """Adds NVIDIA's libraries and headers from PyTorch's own packages, after any that the machine has."""
    packages = Path(sysconfig.get_paths()["purelib"]) / "nvidia"
    folders = [Path(os.environ.get("CUDA_PATH", "/usr/local/cuda")) / "lib64", *sorted(packages.glob("*/lib"))]
    os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *map(str, folders)]))
    if not Path("/usr/local/cuda/include").is_dir():
        for header in packages.glob("*/include/cuda_runtime.h"):
            os.environ.setdefault("CUDA_PATH", str(header.parent.parent))


def run_tests(run: Run, seconds: float) -> list[str]:
    """Runs both test programs at once, since they mostly wait for the kernel compiler."""
    programs = {"kernel-tests": ["gpu_tests::"], "engine-tests": ["gpu::", "--skip", "on_wgpu"]}
    logs = {name: run.out / f"{name}.txt" for name in programs}
    processes = {}
    for name, filters in programs.items():
        with logs[name].open("w") as log:
            command = [str(HERE / name), *(run.setup.test_filters or filters)]
            processes[name] = subprocess.Popen(command, stdout=log, stderr=log)
    end = time.monotonic() + seconds
    lines = []
    for name, process in processes.items():
        try:
            process.wait(max(end - time.monotonic(), 0.0))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        text = logs[name].read_text()
        passed = len(re.findall(r"^test .* ok$", text, re.MULTILINE))
        failed = re.findall(r"^test (\S+) .* FAILED$", text, re.MULTILINE)
        lines.append(f"{name}: {passed} passed, {len(failed)} failed {' '.join(failed)}")
        if process.returncode != 0 or passed == 0:
            run.failures.append(f"{name} failed or ran out of time")
    return lines


class Yardstick:
    """A PyTorch process that stays alive between rounds, so that it compiles only once."""

    def __init__(self, run: Run, case: Case, compiled: bool) -> None:
        self.run = run
        self.name = f"{'compiled' if compiled else 'eager'} PyTorch on {case.shape}"
        setup = run.setup
        command = [sys.executable, str(HERE / "yardstick.py"), str(HERE / "shapes" / f"{case.shape}.json"), "--wait"]
        command += f"--batch {case.batch} --seq-len {case.seq_len} --steps {setup.steps}".split()
        command += ["--device", setup.torch_device, "--precision", setup.precision, *(["--compile"] * compiled)]
        with (run.out / "log.txt").open("a") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, bufsize=0
            )
        # The first round only shows that the warm-up is over.
        self.works = self.read_round() is not None

    def read_round(self) -> dict[str, Any] | None:
        assert self.process.stdout
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            line = self.process.stdout.readline() if selector.select(self.run.seconds_left()) else b""
        if not line:
            self.run.failures.append(f"{self.name} failed or ran out of time")
            self.stop()
            return None
        figures: dict[str, Any] = json.loads(line)
        return figures

    def time_round(self) -> dict[str, Any] | None:
        if not self.works:
            return None
        assert self.process.stdin
        self.process.stdin.write(b"\n")
        return self.read_round()

    def stop(self) -> None:
        self.works = False
        self.process.kill()
        self.process.wait()


def ashloom_command(run: Run, case: Case, subcommand: str) -> list[str]:
    flags = f"--batch {case.batch} --micro-batch {case.batch} --seq-len {case.seq_len}"
    flags += f" --device {run.setup.device} --precision {run.setup.precision}"
    return [str(HERE / "ashloom"), subcommand, "--model", str(HERE / "shapes" / f"{case.shape}.json"), *flags.split()]


def time_ashloom(run: Run, case: Case) -> dict[str, Any] | None:
    command = [*ashloom_command(run, case, "bench"), "--json", "--steps", str(run.setup.steps)]
    output = run.output_of(f"Ashloom on {case.shape}", command)
    if output is None:
        return None
    (run.out / f"{case.shape}.json").write_text(output)
    report: dict[str, Any] = json.loads(output)
    return report


def compare(run: Run, case: Case, rounds: int) -> list[str]:
    """Alternates Ashloom with each PyTorch, and returns the table's lines for `case`."""
    lines = [f"\n{case.shape}, {case.batch} x {case.seq_len} tokens, {run.setup.precision}"]
    lines.append(f"  {'':<18}{'tokens/s':>10}{'peak MiB':>10}{'our speed':>11}{'our memory':>12}{'rounds':>8}")
    own_rounds = []
    # One PyTorch at a time, since two with Ashloom might not fit in the GPU's memory.
    for compiled in [False, True]:
        yardstick = Yardstick(run, case, compiled)
        pairs = [(time_ashloom(run, case), yardstick.time_round()) for _ in range(rounds if compiled else 1)]
        yardstick.stop()
        own_rounds += [own for own, _ in pairs if own]
        both = [(own, peer) for own, peer in pairs if own and peer]
        if not both:
            continue
        speed = statistics.median(peer["tokens_per_second"] for _, peer in both)
        ratio = statistics.median(own["tokens_per_second"] / peer["tokens_per_second"] for own, peer in both)
        own, peer = both[-1]
        peak = f"{peer['peak_memory'] / MIB:.0f}" if peer["peak_memory"] else "-"
        memory_ratio = f"{own['peak_memory'] / peer['peak_memory']:.2f}x" if peer["peak_memory"] else "-"
        name = "compiled PyTorch" if compiled else "eager PyTorch"
        lines.append(f"  {name:<18}{speed:>10.0f}{peak:>10}{ratio:>10.2f}x{memory_ratio:>12}{len(both):>8}")
    if not own_rounds:
        return lines

    own = sorted(own_rounds, key=lambda report: report["tokens_per_second"])[len(own_rounds) // 2]
    lines.append(
        f"  {'Ashloom':<18}{own['tokens_per_second']:>10.0f}{own['peak_memory'] / MIB:>10.0f}{len(own_rounds):>31}"
    )
    lines.append(f"  {own['mfu']:.1%} of the peak ({own['peak_source']}), {own['launches_per_step']} launches a step")
    lines.append(f"  fast paths: {' '.join(own['fast_paths'])}")
    for kernel in own["kernels"][:8]:
        lines.append(f"    {kernel['name']:<24}{kernel['launches']:>6} launches{1e3 * kernel['seconds']:>9.2f} ms")
    return lines


def measure_save(run: Run, case: Case) -> list[str]:
    """Trains a step, and returns what the log says of the checkpoint."""
    with tempfile.TemporaryDirectory() as scratch:
        tokens = Path(scratch) / "tokens.bin"
        tokens.write_bytes(bytes(2 * (case.batch + 1) * case.seq_len))
        command = [
            *ashloom_command(run, case, "train"),
            "--steps",
            "1",
            "--data",
            str(tokens),
            "--out",
            f"{scratch}/run",
        ]
        if run.output_of("the save", command) is None:
            return []
        log = (Path(scratch) / "run/logs/workerlog.0").read_text()
    return [
        f"\n{case.shape}, a save within a budget of 64 MiB: {found}" for found in re.findall(r"saved .*: (.*)", log)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-results"))
    parser.add_argument("--seconds", type=float, default=570, help="everything is stopped after this long")
    parser.add_argument("--rounds", type=int, default=3, help="alternations with compiled PyTorch")
    parser.add_argument("--only", choices=["tests", "speed", "save"], help="run one part alone")
    parser.add_argument("--rehearse", action="store_true", help="run a tiny model on wgpu, to check the bundle itself")
    args = parser.parse_args()

    args.out.mkdir(parents=True, exist_ok=True)
    run = Run(REHEARSAL if args.rehearse else ON_GPU, args.out, time.monotonic() + args.seconds)
    find_cuda()
    os.environ.update(ASHLOOM_TEST_BINARY=str(HERE / "ashloom"), ASHLOOM_TEST_DEVICE=run.setup.device)

    def say(lines: list[str]) -> None:
        print("\n".join(lines), flush=True)

    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version,power.limit", "--format=csv,noheader"])
    if args.only in (None, "tests"):
        say(run_tests(run, run.seconds_left() if args.only else run.seconds_left() / 4))
    # The shorter case comes first, so that a run which is cut short has something to show.
    if args.only in (None, "speed"):
        for case in reversed(run.setup.cases):
            say(compare(run, case, args.rounds))
    if args.only in (None, "save"):
        say(measure_save(run, run.setup.cases[-1]))
    say([f"FAILED: {failure}; see {run.out}" for failure in run.failures])
    return int(bool(run.failures))


if __name__ == "__main__":
    sys.exit(main())
