#!/usr/bin/env python3
"""Times ParamMute and its peers in turn, and prints the ratios with their spread. Run nothing beside it.

The first round tries each of a peer's settings; later rounds keep the fastest.
"""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import contenders as c
from contenders import HERE, SMOL, WORK, Result, Training

SMOL_MUTED = range(18, 25)


def spread(values: list[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def read_rows(path: Path, limit: int | None = None) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in itertools.islice(lines, limit)]


def write_rows(name: str, rows: list[dict[str, Any]]) -> Path:
    (WORK / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return WORK / name


def lengthened(passages: int) -> Path:
    """The starter's rows, each with other rows' passages after its own."""
    rows = read_rows(HERE.parent / "datasets" / "starter-train.jsonl")
    contexts = [
        " ".join(rows[(i + 7 * k) % len(rows)]["context"] for k in range(passages)) for i in range(len(rows))
    ]
    return write_rows(
        f"starter-{passages}.jsonl", [row | {"context": text} for row, text in zip(rows, contexts)]
    )


def unshared(path: Path) -> Path:
    """One row for each context, since ParamMute would read a shared one once and the peer each time."""
    return write_rows("unshared.jsonl", list({row["context"]: row for row in read_rows(path)}.values()))


def timed(*arguments: Any) -> float:
    start = time.perf_counter()
    c.execute([c.BINARY, *arguments, "--json"])
    return time.perf_counter() - start


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.rounds: int = args.rounds
        self.server: str | None = args.llama_server
        self.short: Path = args.short or lengthened(2)
        self.long = unshared(args.long or lengthened(9))
        self.answered: Path = args.eval or lengthened(3)

    def race(
        self,
        name: str,
        unit: str,
        ours: Callable[[], Result],
        theirs: Callable[[str], Result],
        settings: list[str],
    ) -> list[Result]:
        first, tried = ours(), {setting: theirs(setting) for setting in settings}
        best = max(tried, key=lambda setting: tried[setting].rate)
        pairs = [(first, tried[best])]
        for turn in range(1, self.rounds):  # The machine's speed drifts, so each side goes first in turn.
            pairs.append((theirs(best), ours())[::-1] if turn % 2 else (ours(), theirs(best)))
        print(f"{name}: {spread([a.rate / b.rate for a, b in pairs])}× the peer at `{best}`")
        for side, results in zip(["ours", "peer"], zip(*pairs)):
            memory = max(result.mebibytes for result in results)
            print(
                f"  {side}: {spread([result.rate for result in results], 1)} {unit}"
                + f", {memory:.0f} MiB" * (memory > 0)
            )
        print(
            "  tried:",
            "; ".join(f"`{key}` {each.rate:.1f}, {each.mebibytes:.0f} MiB" for key, each in tried.items()),
        )
        if unit == "rows/s" and first.output:
            same = sum(a == b for a, b in zip(first.output, tried[best].output))
            print(f"  the same answer in {same} of {len(first.output)} rows")
        return [result for result, _ in pairs]

    def training(self, name: str, job: Training, settings: list[str]) -> list[Result]:
        return self.race(
            name, "tokens/s", lambda: c.train(job), lambda setting: c.peer_train(job, setting), settings
        )

    def train_short(self) -> None:
        job = Training(SMOL, self.short, SMOL_MUTED, 8, 8)
        self.training("train, 135M, short rows", job, [f"--compile --micro {micro}" for micro in [2, 4]])

    def train_long(self) -> None:
        job = Training(SMOL, self.long, SMOL_MUTED, 4, 5)
        self.training("train, 135M, long rows", job, [f"--compile --micro {micro}" for micro in [1, 2]])

    def train_1b_short(self) -> None:
        job = Training(c.made("1b"), self.short, range(10, 14), 4, 4)
        self.training("train, 1B shape, short rows", job, [f"--compile --micro {micro}" for micro in [2, 4]])

    def train_1b_long(self) -> None:
        job = Training(c.made("1b"), self.long, range(10, 14), 2, 4)
        self.training("train, 1B shape, long rows", job, [f"--compile --micro {micro}" for micro in [1, 2]])

    def train_avx2(self) -> None:
        job = Training(SMOL, self.short, SMOL_MUTED, 8, 4, c.NO_AVX512)
        self.training("train, 135M, short rows, AVX2", job, ["--dtype float32 --compile", "--dtype float32"])

    def eval(self) -> None:
        rows, data = 64, self.answered
        peer = ["--data", data, "--limit", rows, "--batch"]
        self.race(
            "eval",
            "rows/s",
            lambda: c.evaluate(data, rows),
            lambda batch: c.peer("generate", [*peer, batch]),
            ["2", "4", "8"],
        )

    def llama_cpp(self) -> None:
        if not (server := self.server):
            return print("llama.cpp: skipped; give --llama-server")
        rows, settings = read_rows(self.answered, 16), ["f16 16 on", "bf16 16 off"]
        self.race(
            "eval, against llama.cpp",
            "rows/s",
            lambda: c.evaluate(self.answered, len(rows)),
            lambda setting: c.llama_cpp(server, rows, setting),
            settings,
        )

    def gaps(self) -> None:
        rows = [
            row | {"pred": row["answers"][0], "is_faithful": i % 2}
            for i, row in enumerate(read_rows(self.short, 96))
        ]
        data = write_rows("labelled.jsonl", rows)
        self.race(
            "gap pass",
            "rows/s",
            lambda: c.gaps(data, len(rows)),
            lambda micro: c.peer("gaps", ["--data", data, "--micro", micro]),
            ["1", "2", "4"],
        )

    def ask(self) -> None:
        row = read_rows(self.short, 1)[0]
        for name, arguments in [
            ("a row", ["--context", row["context"], row["question"]]),
            ("32 tokens", ["Tell a story."]),
        ]:
            seconds = [timed("ask", "--model", SMOL, *arguments) for _ in range(6)]
            print(f"ask, {name}: {spread(seconds[1:])} s, start-up included")

    def contrast(self) -> None:
        def seconds(method: str, rows: int) -> float:
            options = ["--data", self.answered, "--limit", rows, "--method", method, "--json"]
            return float(c.execute([c.BINARY, "eval", "--model", SMOL, *options])[0]["seconds"])

        for rows in [4, 64]:
            methods = ["vanilla", "cad", "adacad", "coiecd"]
            rounds = [{method: seconds(method, rows) for method in methods} for _ in range(self.rounds)]
            costs = (
                f"{method} {spread([each[method] / each['vanilla'] for each in rounds])}"
                for method in methods[1:]
            )
            print(f"{rows} rows, as a multiple of plain eval's time:", ", ".join(costs))

    def beliefs(self) -> None:
        """Long questions and one new token, so that the time is that of reading the prompts."""
        data = write_rows(
            "asked.jsonl", [row | {"question": row["context"]} for row in read_rows(self.long, 12)]
        )

        def seconds(samples: int) -> float:
            options = ["--max-new-tokens", 1, "--belief-samples", samples, "--out", WORK / "built"]
            shutil.rmtree(WORK / "built", ignore_errors=True)
            return timed("build", "--model", SMOL, "--data", data, *options)

        print(f"five beliefs: {spread([seconds(5) / seconds(1) for _ in range(self.rounds)])}× one")

    def probing(self, instrument: str, facts: int) -> None:
        data, out = HERE.parent / "datasets" / "facts.jsonl", WORK / "probe"
        shared = [instrument, "--model", SMOL, "--facts", data, "--restore", "mlp"]

        def ours() -> Result:
            options = ["--all", "--limit", facts, "--keep-noise", "--out", out, "--json"]
            result, mebibytes = c.execute([c.BINARY, "probe", *shared, *options])
            return Result(60 * facts / result["seconds"], mebibytes)

        def theirs(dtype: str) -> Result:
            result, mebibytes = c.execute(
                [sys.executable, HERE / "probes.py", *shared, "--readings", out, "--dtype", dtype]
            )
            return Result(60 * facts / result["seconds"], mebibytes)

        self.race(f"probe {instrument}", "facts/min", ours, theirs, [c.PEER_DTYPE])

    def trace(self) -> None:
        self.probing("trace", 1)

    def contribution(self) -> None:
        self.probing("contribution", 60)

    def knockout(self) -> None:
        self.probing("knockout", 6)

    def scaling(self) -> None:
        for batch, steps in [(8, 6), (8, 60), (64, 2)]:
            result = c.train(Training(SMOL, self.short, SMOL_MUTED, batch, steps))
            print(f"{steps} steps of {batch} rows: {result.rate:.0f} tokens/s, {result.mebibytes:.0f} MiB")

    def peak(self) -> None:
        """Counts only needed products: shared prefixes once, and no closed-book backward."""
        from tokenizers import Tokenizer

        subprocess.run(["cc", "-O2", HERE / "peak.c", "-o", WORK / "peak"], check=True)
        cores = [subprocess.Popen([WORK / "peak"], stdout=subprocess.PIPE) for _ in range(c.CORES)]
        if not (peak := sum(float(core.communicate()[0] or 0) for core in cores)):
            return print("peak: skipped; this CPU has no AVX-512 BF16")
        job, tokenizer = Training(SMOL, self.short, SMOL_MUTED, 8, 8), Tokenizer.from_pretrained(SMOL)
        dry_run, _ = c.execute(
            [c.BINARY, "train", "--recipe", "starter", "--dry-run", "--json", "--out", WORK / "none"]
        )
        preamble = "".join(dry_run["example"]["prompt"].partition("user\n")[:2])

        def prefixes(texts: list[str]) -> set[tuple[int, ...]]:
            sequences = [tokenizer.encode(preamble + text).ids for text in texts]
            return {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids) + 1)}

        # The last layer's FFN and output projection see only the answers, and are not counted.
        frozen = 30 * 576 * 960 + 29 * 576 * 576 + 22 * 3 * 576 * 1536
        lora = 64 * (30 * (3 * 576 + 960) + 29 * 2 * 576 + 22 * 3 * 2112)
        rows, steps, flops = read_rows(job.data, job.batch * job.steps), c.train(job).output, 0
        for step in range(1, job.steps):
            batch = rows[step * job.batch :][: job.batch]
            closed = [
                f"Q: {row['question']}\nA: <|im_end|>\n<|im_start|>assistant\n{row['answers'][0]}"
                for row in batch
            ]
            opened = prefixes([f"{row['context']}\n{text}" for row, text in zip(batch, closed)])
            flops += sum(4 * frozen + 6 * lora + 29 * 12 * 576 * len(prefix) for prefix in opened)
            flops += len(prefixes(closed) - opened) * 2 * (frozen + lora)
        rate = flops / sum(step["seconds"] for step in steps[1:]) / 1e9
        print(f"train, 135M, short rows: {rate:.0f} GFLOP/s, {rate / peak:.0%} of the peak of {peak:.0f}")

    def full_size(self) -> None:
        rows = [row | {"context": row["context"] * 8} for row in read_rows(self.long, 2)]
        settings: dict[str, Any] = {
            "model": c.made("8b"),
            "data.train": [write_rows("full.jsonl", rows)],
            "mute.layers": list(range(19, 27)),
        }
        settings |= {"train.batch_size": 1, "train.steps": 2, "export.formats": ["adapter", "merged"]}
        start = time.perf_counter()
        _, mebibytes = c.run_recipe("train", settings, recipe="llama3-8b.toml")
        steps = ", ".join(f"{step['tokens']} tokens in {step['seconds']:.0f} s" for step in c.logged_steps())
        seconds = time.perf_counter() - start
        print(f"8B shape: {steps}; {seconds:.0f} s with both exports, {mebibytes / 1024:.1f} GiB")
        shutil.rmtree(WORK / "run")


CASES = ["train-short", "train-long", "train-1b-short", "train-1b-long", "train-avx2"]
CASES += ["eval", "llama-cpp", "gaps", "ask", "scaling", "peak"]
CASES += ["contrast", "beliefs", "trace", "contribution", "knockout"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", help=f"of {', '.join(CASES)} (the default), and full-size (32 GB of disk)"
    )
    for name, what in [
        ("short", "short training rows"),
        ("long", "long training rows"),
        ("eval", "rows to answer"),
    ]:
        parser.add_argument(
            f"--{name}", type=Path, help=f"JSON Lines of {what}; by default made from the starter's"
        )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-server", default=shutil.which("llama-server"))
    args = parser.parse_args()
    if unknown := set(args.cases) - {*CASES, "full-size"}:
        parser.error(f"unknown cases: {', '.join(unknown)}")
    if "PARAMMUTE" not in os.environ:
        subprocess.run(["cargo", "build", "--release", "--locked"], cwd=HERE.parent, check=True)
    WORK.mkdir(parents=True, exist_ok=True)
    bench = Bench(args)
    for case in args.cases or CASES:
        getattr(bench, case.replace("-", "_"))()


if __name__ == "__main__":
    main()
