"""Runs ParamMute, the peer or llama.cpp once, in a process of its own, and says how it did."""

import json
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
WORK = HERE.parent / "target" / "bench"
BINARY = Path(os.environ.get("PARAMMUTE", HERE.parent / "target" / "release" / "parammute"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORES = len(os.sched_getaffinity(0))
# Where PyTorch has to emulate bf16, its f32 is many times faster.
PEER_DTYPE = "bfloat16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "float32"
NO_AVX512 = {
    "PARAMMUTE_NO_AVX512": "1",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


@dataclass
class Result:
    rate: float
    mebibytes: float
    output: Any = None


@dataclass
class Training:
    model: str
    data: Path
    layers: range
    batch: int
    steps: int
    env: dict[str, str] = field(default_factory=dict)


def made(what: str) -> str:
    """A checkpoint from `checkpoints.py`, made on first use."""
    if not (WORK / what).exists():
        subprocess.run([sys.executable, HERE / "checkpoints.py", what, WORK / what], check=True)
    return str(WORK / what)


def execute(command: list[Any], env: dict[str, str] | None = None) -> tuple[Any, float]:
    """The JSON that a command prints last, and its peak resident memory in MiB."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            list(map(str, command)), stdout=out, stderr=log, env=os.environ | (env or {})
        )
        _, status, usage = os.wait4(process.pid, 0)
        out.seek(0)
        log.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{log.read()}")
        return json.loads(out.read().splitlines()[-1]), usage.ru_maxrss / 1024


def recipe_command(command: str, settings: dict[str, Any], out: Path, recipe: str = "starter") -> list[Any]:
    """Clears `out`, so that the command does not resume."""
    shutil.rmtree(out, ignore_errors=True)
    settings = {"data.eval": [], "data.shuffle": False, "export.formats": []} | settings
    changes = [f"--set={key}={json.dumps(value, default=str)}" for key, value in settings.items()]
    return [BINARY, command, "--recipe", recipe, "--out", out, "--json", *changes]


def run_recipe(
    command: str, settings: dict[str, Any], env: dict[str, str] | None = None, recipe: str = "starter"
) -> tuple[Any, float]:
    return execute(recipe_command(command, settings, WORK / "run", recipe), env)


def logged_steps(run: Path = WORK / "run") -> list[dict[str, float]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def of_steps(steps: list[dict[str, float]], mebibytes: float) -> Result:
    """The median step leaves out the first, and any in which the peer compiles again."""
    return Result(statistics.median(step["tokens"] / step["seconds"] for step in steps[1:]), mebibytes, steps)


def training_settings(job: Training) -> dict[str, Any]:
    return {
        "model": job.model,
        "data.train": [job.data],
        "data.limit": job.batch * job.steps,
        "data.max_tokens": 8192,  # The peer cuts nothing.
        "mute.layers": list(job.layers),
        "mute.lambda": 0,
        "loss.margin": [1, 1],
        "train.batch_size": job.batch,
        "train.epochs": 1,
        "train.learning_rate": 1e-4,
        "train.schedule": "constant",
        "train.warmup": 0,
    }


def train(job: Training) -> Result:
    _, mebibytes = run_recipe("train", training_settings(job), job.env)
    return of_steps(logged_steps(), mebibytes)


def peer(command: str, arguments: list[Any], env: dict[str, str] | None = None) -> Result:
    result, _ = execute([sys.executable, HERE / "peer.py", command, "--dtype", PEER_DTYPE, *arguments], env)
    if command == "train":
        return of_steps(result["steps"], result["peak_rss_mib"])
    return Result(result["rows_per_second"], result["peak_rss_mib"], result.get("predictions"))


def peer_arguments(job: Training, options: str) -> list[Any]:
    arguments = [
        "--model",
        job.model,
        "--data",
        job.data,
        "--limit",
        job.batch * job.steps,
        "--batch",
        job.batch,
    ]
    return [*arguments, "--layers", *job.layers, *options.split()]


def peer_train(job: Training, options: str) -> Result:
    return peer("train", peer_arguments(job, options), job.env)


def evaluate(data: Path, rows: int) -> Result:
    command = [
        BINARY,
        "eval",
        "--model",
        SMOL,
        "--data",
        data,
        "--limit",
        rows,
        "--out",
        WORK / "eval",
        "--json",
    ]
    result, mebibytes = execute(command)
    lines = (WORK / "eval" / "predictions.jsonl").read_text(encoding="utf-8").splitlines()
    return Result(rows / result["seconds"], mebibytes, [json.loads(line)["prediction"] for line in lines])


def gaps(data: Path, rows: int) -> Result:
    result, mebibytes = run_recipe("locate", {"data.train": [data], "data.limit": rows, "mute.layers": []})
    return Result(rows / result["seconds"], mebibytes)


def llama_cpp(server: str, rows: list[dict[str, Any]], options: str) -> Result:
    """`options` are the type of the weights, the number of slots, and flash attention `on` or `off`."""
    kind, slots, flash = options.split()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [server, "-m", f"{made('gguf')}/{kind}.gguf", "--host", "127.0.0.1", "--port", port]
    command += ["-t", CORES, "-np", slots, "-c", 2048 * int(slots), "-fa", flash]

    def answer(row: dict[str, Any]) -> str:
        message = {"role": "user", "content": f"{row['context']}\nQ: {row['question']}\nA: "}
        body = json.dumps({"messages": [message], "temperature": 0, "max_tokens": 32}).encode()
        with urllib.request.urlopen(
            f"http://127.0.0.1:{port}/v1/chat/completions", body, timeout=600
        ) as reply:
            return str(json.load(reply)["choices"][0]["message"]["content"]).strip()

    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        for _ in range(120):
            try:
                answer({"context": "", "question": "Ready?"})
                break
            except OSError:
                time.sleep(0.5)
        start = time.perf_counter()
        with ThreadPoolExecutor(int(slots)) as pool:
            answers = list(pool.map(answer, rows))
        return Result(len(rows) / (time.perf_counter() - start), 0, answers)
    finally:
        process.terminate()
        process.wait()
