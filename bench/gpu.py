#!/usr/bin/env python3
"""Checks ParamMute on a GPU and times it beside the peer, with no network. PARAMMUTE names the binary.

  check     each kernel against its definition, in f32 and in bf16
  steps     three training steps against the CPU's in f32, likewise
  train     training, beside the peer
  capped    training within --memory, at the largest shape
  eval      answering, beside the peer
  compiled  the peer's training with torch.compile, which is slow to start

A case that fails or runs out of time is reported, and the rest go on; the exit status is then 1.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import contenders as c
from contenders import BINARY, HERE, Training

Figures = dict[str, Any]
CASES = ["check", "steps", "train", "capped", "eval", "compiled"]
STEPS = 5
# How far the loss and the gradient's norm may be from those of the CPU in f32.
TOLERANCES = {"f32": 0.002, "bf16": 0.03}


@dataclass
class Load:
    muted: range
    micro: int  # The rows in one of the peer's passes, sized for 80 GB.
    batch: int = 32
    passages: int = 10  # In a training row; each has about 90 tokens.
    answers: int = 128


# Largest first: if time runs out, it is the small shapes that are left.
LOADS = {
    "8b": Load(range(19, 27), micro=4),
    "1b": Load(range(10, 14), micro=8),
    "135m": Load(range(18, 25), micro=32),
    "tiny": Load(range(1, 2), micro=2, batch=2, passages=1, answers=4),
}


class Failure(Exception):
    pass


def cuda_environment(work: Path) -> dict[str, str]:
    """Finds NVRTC and its headers in a toolkit, or else puts one together from PyTorch's pip packages."""
    toolkits = [Path(path) for path in [os.environ.get("CUDA_PATH"), "/usr/local/cuda"] if path]
    # CUDA 13's packages share one folder, and CUDA 12's have one each.
    packages = [folder for path in sys.path for folder in sorted(Path(path).glob("nvidia/cu*"), reverse=True)]
    wanted = {
        "lib*/libnvrtc.so*": "nvidia-cuda-nvrtc",
        "include/cuda_runtime.h": "nvidia-cuda-runtime",
        "include/crt/mma.h": "nvidia-cuda-crt",
        "include/**/cuda/barrier": "nvidia-cuda-cccl",
    }
    choices = [[toolkit] for toolkit in toolkits]
    choices += [[folder for folder in packages if (folder.name == "cu13") == new] for new in [True, False]]

    def lacking(folders: list[Path]) -> list[str]:
        return [file for file in wanted if not any(any(folder.glob(file)) for folder in folders)]

    folders = min(choices, key=lambda folders: len(lacking(folders)))
    if missing := lacking(folders):
        sys.exit(
            f"CUDA's {', '.join(missing)} cannot be found. Set CUDA_PATH to a toolkit, or install for "
            f"PyTorch's version of CUDA: {' '.join(wanted[file] for file in missing)} (from pip; with no "
            "network, `pip install --target DIR` elsewhere, and put DIR on PYTHONPATH here)"
        )
    root = folders[0]
    if len(folders) > 1:
        root = work / "cuda"
        shutil.rmtree(root, ignore_errors=True)
        for headers in (folder / "include" for folder in folders if (folder / "include").exists()):
            shutil.copytree(headers, root / "include", dirs_exist_ok=True)
    libraries = {str(file.parent) for folder in folders for file in folder.glob("lib*/libnvrtc.so*")}
    cublas = [str(file.parent) for folder in packages for file in folder.glob("lib/libcublas.so*")]
    paths = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *sorted(libraries), *cublas])
    return {"CUDA_PATH": str(root), "LD_LIBRARY_PATH": ":".join(paths)}


@contextmanager
def polling(log: Path, is_wanted: bool) -> Iterator[list[int]]:
    """Gives a list that afterwards holds the card's used memory in MiB, from before and then every 50 ms."""
    samples: list[int] = []
    if not is_wanted or not shutil.which("nvidia-smi"):
        yield samples
        return
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "-i", card]
    with log.open("w") as out:
        subprocess.run(query, stdout=out)
        poller = subprocess.Popen([*query, "-lms", "50"], stdout=out)
    try:
        yield samples
    finally:
        poller.terminate()
        poller.wait()
    samples += [int(line) for line in log.read_text().splitlines() if line.strip().isdigit()]


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.deadline = args, time.monotonic() + args.seconds
        self.work: Path = args.work.resolve()
        self.work.mkdir(parents=True, exist_ok=True)
        self.env = cuda_environment(self.work) if args.device == "cuda" else {}
        self.peer_device = "cuda" if args.device == "cuda" else "cpu"
        self.results: dict[str, Figures] = {}

    def execute(self, command: list[Any], env: dict[str, str]) -> tuple[str, int | None]:
        """A command's output, and the most that it added to the card's used memory, in MiB."""
        seconds = min(self.deadline - time.monotonic(), self.args.limit)
        if seconds <= 0:
            raise Failure("no time was left")
        with polling(self.work / "memory.log", self.args.device != "cpu") as used:
            process = subprocess.Popen(
                list(map(str, command)),
                env=os.environ | {"HF_HUB_OFFLINE": "1"} | env,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,  # So that the peer's compilers can be ended with it.
            )
            try:
                out, log = process.communicate(timeout=seconds)
            except (subprocess.TimeoutExpired, KeyboardInterrupt) as cause:
                os.killpg(process.pid, signal.SIGKILL)
                _, log = process.communicate()
                if isinstance(cause, KeyboardInterrupt):
                    raise
                raise Failure(f"stopped after {seconds:.0f} s\n{log[-1500:]}") from None
        if process.returncode:
            raise Failure(f"exit status {process.returncode}\n{out[-1500:]}{log[-1500:]}")
        return out, max(used) - used[0] if used else None

    def ours(self, command: list[Any], *options: str, device: str | None = None) -> tuple[Any, int | None]:
        out, peak = self.execute([*command, "--device", device or self.args.device, *options], self.env)
        return json.loads(out), peak

    def peer(self, command: str, arguments: list[Any]) -> tuple[Any, int | None]:
        script = [sys.executable, HERE / "peer.py", command, "--device", self.peer_device]
        out, peak = self.execute([*script, *arguments], {})
        return json.loads(out.splitlines()[-1]), peak

    def model(self, shape: str) -> str:
        if not (self.work / shape).exists():
            self.execute([sys.executable, HERE / "checkpoints.py", shape, self.work / shape, "--offline"], {})
        return str(self.work / shape)

    def rows(self, passages: int) -> Path:
        """The starter's rows, each with other rows' passages after its own."""
        lines = (HERE.parent / "datasets" / "starter-train.jsonl").read_text(encoding="utf-8").splitlines()
        rows, path = [json.loads(line) for line in lines], self.work / f"rows-{passages}.jsonl"
        with path.open("w") as out:
            for i, row in enumerate(rows):
                context = " ".join(rows[(i + 7 * k) % len(rows)]["context"] for k in range(passages))
                print(json.dumps(row | {"context": context}), file=out)
        return path

    def job(self, shape: str) -> Training:
        load = LOADS[shape]
        return Training(self.model(shape), self.rows(load.passages), load.muted, load.batch, STEPS)

    def check(self, precision: str) -> Figures:
        result, _ = self.ours([BINARY, "check", "--json", "--cases", 6], "--precision", precision)
        return result | {"kernels right": len(result["kernels"])}

    def trained(self, job: Training, *options: str, device: str | None = None) -> Figures:
        run = self.work / "run"
        command = c.recipe_command("train", c.training_settings(job), run)
        _, peak = self.ours(command, *options, device=device)
        steps = c.logged_steps(run)
        return {"tokens/s": c.of_steps(steps, 0).rate, "peak MiB": peak, "steps": steps}

    def steps(self, shape: str, precision: str) -> Figures:
        job = replace(self.job(shape), data=self.rows(1), batch=4, steps=3)
        expected = self.trained(job, "--precision", "f32", device="cpu")["steps"]
        steps = self.trained(job, "--precision", precision)["steps"]
        error = max(
            abs(a[key] / b[key] - 1) for a, b in zip(steps, expected) for key in ["loss", "grad_norm"]
        )
        if error > TOLERANCES[precision]:
            raise Failure(f"{error:.2%} from the CPU\n{steps}\nagainst\n{expected}")
        return {"error": error, "steps": steps, "cpu": expected}

    def train(self, shape: str, *options: str) -> Figures:
        return self.trained(self.job(shape), *options)

    def peer_train(self, shape: str, options: str) -> Figures:
        arguments = c.peer_arguments(self.job(shape), f"--micro {LOADS[shape].micro} {options}")
        result, peak = self.peer("train", arguments)
        rate = c.of_steps(result["steps"], 0).rate
        return self.beside(f"train {shape}", "tokens/s", rate) | {"peak MiB": peak, "steps": result["steps"]}

    def questions(self, shape: str) -> list[Any]:
        return ["--model", self.model(shape), "--data", self.rows(3), "--limit", LOADS[shape].answers]

    def eval(self, shape: str) -> Figures:
        command = [BINARY, "eval", "--json", *self.questions(shape)]
        # The first run compiles the kernels.
        self.ours(command)
        result, peak = self.ours(command)
        return {"rows/s": LOADS[shape].answers / result["seconds"], "peak MiB": peak}

    def peer_eval(self, shape: str) -> Figures:
        result, peak = self.peer("generate", [*self.questions(shape), "--batch", 64])
        return self.beside(f"eval {shape}", "rows/s", result["rows_per_second"]) | {"peak MiB": peak}

    def beside(self, ours: str, unit: str, rate: float) -> Figures:
        """The peer's rate, and ours as a multiple of it."""
        own = self.results.get(ours, {}).get(unit)
        return {unit: rate, "ratio": own and own / rate}

    def record(self, name: str, case: Callable[..., Figures], *arguments: str) -> None:
        start = time.monotonic()
        try:
            figures = case(*arguments)
        except Exception as error:
            figures = {"failed": str(error) if isinstance(error, Failure) else repr(error)}
        self.results[name] = figures
        shown = [
            f"{key} {value:{'.0f' if value >= 100 else '.3g'}}"
            if isinstance(value, float)
            else f"{key} {value}"
            for key, value in figures.items()
            if isinstance(value, str | int | float)
        ]
        print(f"{name} ({time.monotonic() - start:.0f} s): {', '.join(shown)}", flush=True)
        self.args.out.write_text(json.dumps({"device": self.args.device, "results": self.results}, indent=1))

    def plan(self) -> Iterator[tuple[Any, ...]]:
        """Each case, the name of a result of it, and what gives that result."""
        shapes = [shape for shape in LOADS if shape in self.args.shapes]
        for precision in TOLERANCES:
            yield "check", f"check {precision}", self.check, precision
            yield (
                "steps",
                f"steps {precision}",
                self.steps,
                "tiny" if shapes == ["tiny"] else "135m",
                precision,
            )
        for shape in shapes:
            yield "train", f"train {shape}", self.train, shape
            yield "train", f"train {shape}, peer", self.peer_train, shape, ""
            if shape == shapes[0]:
                yield "capped", f"capped {shape}", self.train, shape, "--memory", self.args.memory
        for shape in shapes:
            yield "eval", f"eval {shape}", self.eval, shape
            yield "eval", f"eval {shape}, peer", self.peer_eval, shape
        for shape in shapes:
            yield "compiled", f"train {shape}, compiled peer", self.peer_train, shape, "--compile"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add(
        "--device",
        choices=["cuda", "wgpu", "cpu"],
        default="cuda",
        help="without cuda, the peer takes the CPU",
    )
    add("--cases", nargs="+", choices=CASES, default=CASES)
    add("--shapes", nargs="+", choices=LOADS, default=["8b", "1b", "135m"])
    add("--memory", default="20GiB", help="for `capped`")
    add("--seconds", type=float, default=570, help="for everything")
    add("--limit", type=float, default=150, help="the seconds that any one process may take")
    add("--work", type=Path, default=c.WORK / "gpu", help="keeps the checkpoints, 19 GB of them")
    add("--out", type=Path, default=Path("gpu.json"), help="written again after each result")
    args = parser.parse_args()
    if not os.access(BINARY, os.X_OK):
        sys.exit(f"{BINARY} cannot be run; set PARAMMUTE to the binary")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no contender outlives this.
    bench = Bench(args)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for case, *result in bench.plan():
        if case in args.cases:
            bench.record(*result)
    sys.exit(int(any("failed" in figures for figures in bench.results.values())))


if __name__ == "__main__":
    main()
