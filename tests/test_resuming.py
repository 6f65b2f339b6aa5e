"""Kills, interruptions, full disks and damaged checkpoints; validation and the best checkpoint."""

import json
import random
import re
import resource
import signal
import subprocess
import time

import pytest
import reference
import torch
from conftest import RELEASE, edit_json, read_lines
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import ROWS

LONG = {"train.steps": 100_000, "train.save_every": 100_000}


def logged(run):
    log = run / "metrics.jsonl"
    return log.read_text().count("\n") if log.exists() else 0


def records(run):
    return [step | {"seconds": 0} for step in read_lines(run / "metrics.jsonl")]


def header(path):
    return json.loads(safe_open(path, "pt").metadata()["parammute"])


@pytest.fixture
def start(pm):
    """Starts training, and waits until the run has reached a step or written a file."""
    started = []

    def start(args, until):
        process, run = pm.start("train", *args, "--precision", "f32"), args[-1]
        started.append(process)
        while process.poll() is None and not (
            logged(run) >= until if isinstance(until, int) else any(run.glob(until))
        ):
            time.sleep(0.001)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()


def stop(process, how):
    process.send_signal(how)
    message = process.communicate()[1]
    return process.returncode, message


def test_a_run_killed_at_random_moments_ends_the_same(pm, taught, start):
    model, rows = taught
    settings = {
        "data.eval": [pm.rows(rows[:40])],
        "data.validation": 12,
        "mute.layers": None,
        "train.steps": 120,
        "train.save_every": 3,
        "train.validate_every": 5,
        "export.formats": ["adapter", "merged", "gguf"],
    }
    whole, args = pm.train(model, rows, settings), pm.recipe(model, rows, settings)
    run, chance = args[-1], random.Random(0)
    early = [0, 0, "run.json", "run.json", "cache/*", "cache/*", "layers.json"]
    late = [120, 120, "eval/*", "adapter", "merged"]
    statuses = []
    for moment in [*early, *sorted(chance.sample(range(1, 100), 13)), *late]:
        process = start(args, moment)
        time.sleep(chance.uniform(0, 0.02))
        status, message = stop(process, signal.SIGKILL)
        assert status in (0, -signal.SIGKILL), message
        statuses.append(status)
    assert statuses.count(-signal.SIGKILL) >= 20
    pm("train", *args)

    for name in [
        "checkpoint.safetensors",
        "best.safetensors",
        "adapter/*",
        "merged/*",
        "gguf/*",
        "eval/*.jsonl",
    ]:
        for path in [*run.glob(name)] or [run / name]:
            assert path.read_bytes() == (whole / path.relative_to(run)).read_bytes(), path
    assert records(run) == records(whole) and [step["step"] for step in records(run)] == [*range(1, 121)]
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("validation/nll")] == [*range(5, 121, 5)]

    def files(run):
        return {path.relative_to(run) for path in run.rglob("*")}

    assert files(run) == files(whole)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_saves_first(pm, model, start, how):
    args = pm.recipe(model, ROWS[:8], LONG)
    run = args[-1]
    status, message = stop(start(args, 3), how)
    saved = header(run / "checkpoint.safetensors")["step"]
    assert status == 130 and saved == logged(run) >= 3 and f"after step {saved}" in message
    assert f"Resuming after step {saved} " in stop(start(args, saved + 3), how)[1]

    whole = pm.recipe(model, ROWS[:8], LONG)
    stop(start(whole, logged(run)), how)
    assert records(run) == records(whole[-1])[: logged(run)]


def test_two_runs_cannot_share_a_folder(pm, model, start):
    args = pm.recipe(model, ROWS[:8], LONG)
    first = start(args, 1)
    for command in ["train", "locate"]:
        assert "another run is using" in pm.error(command, *args)
    assert stop(first, signal.SIGINT)[0] == 130
    assert [step["step"] for step in records(args[-1])] == [*range(1, logged(args[-1]) + 1)]


def test_a_full_disk_leaves_the_last_checkpoint_whole(pm, model, start):
    args = pm.recipe(model, ROWS[:8], LONG | {"train.save_every": 2})
    path = args[-1] / "checkpoint.safetensors"
    stop(start(args, 3), signal.SIGINT)
    saved, names = path.read_bytes(), set(args[-1].iterdir())

    def fill():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(saved) // 2,) * 2)

    command = [RELEASE / "parammute", "train", *args, "--precision", "f32"]
    failed = subprocess.run(command, preexec_fn=fill, capture_output=True, text=True)
    assert failed.returncode == 1 and path.name in failed.stderr, failed.stderr
    assert path.read_bytes() == saved and set(args[-1].iterdir()) == names
    resumed = f"Resuming after step {header(path)['step']} "
    assert resumed in stop(start(args, logged(args[-1]) + 3), signal.SIGINT)[1]


def test_a_damaged_or_newer_checkpoint_is_named(pm, model, start):
    args = pm.recipe(model, ROWS[:8], LONG)
    run, path = args[-1], args[-1] / "checkpoint.safetensors"
    stop(start(args, 3), signal.SIGINT)
    whole, own = path.read_bytes(), header(path)
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}

    def rewrite(without="^$", extra=None, **changes):
        kept = {name: tensor for name, tensor in tensors.items() if not re.search(without, name)}
        save_file(kept | (extra or {}), path, {"parammute": json.dumps(own | changes)})

    for damage, named in [
        (lambda: path.write_bytes(whole[:-4]), ""),
        (lambda: path.write_bytes(b""), ""),
        (lambda: rewrite(r"^3\.down"), "lacks"),
        (lambda: rewrite(r"^3\.down\.a\."), "lacks"),
        (lambda: rewrite(extra={"stray": torch.ones(1)}), "stray"),
        (lambda: rewrite(rank=6), "shape"),
        (lambda: rewrite(format=own["format"] + 1), "newer"),
    ]:
        damage()
        for command in [["ask", "--model", run, "Why?"], ["train", *args]]:
            message = pm.error(*command)
            assert path.name in message and named in message, message
    edit_json(run / "run.json", format=own["format"] + 1)
    assert "newer" in pm.error("train", *args)


@torch.no_grad()
def test_validation_holds_out_whole_contexts_and_keeps_the_best(pm, model):
    # Each context has a length of its own, so a step's tokens tell which one it trained on.
    rows = [
        {"question": "Which?", "context": "the " * (4 * length), "answers": [answer]}
        for length in range(1, 11)
        for answer in [str(length % 10), chr(ord("a") + length)]
    ]
    settings = {
        "data.validation": 7,
        "train.batch_size": 1,
        "train.steps": 100,
        "train.validate_every": 8,
        "train.schedule": "constant",
        "mute.layers": [3],
        "mute.lambda": 0.5,
    }
    run, tokenizer = pm.train(model, rows, settings), reference.tokenizer_of(model)

    def answer(row):
        return reference.peer_module.answer_ids(tokenizer, row["answers"][0])

    def tokens(row):
        return sum(len(reference.prompt_ids(tokenizer, row, given) + answer(row)) for given in (True, False))

    steps = records(run)
    held = [row for row in rows if tokens(row) not in {step["tokens"] for step in steps}]
    assert len(held) == 6 and len({row["context"] for row in held}) == 3

    validated = {step["step"]: step["validation_nll"] for step in steps if "validation_nll" in step}
    best = min(validated, key=validated.get)
    assert (
        list(validated) == [*range(8, 100, 8), 100] and header(run / "best.safetensors")["step"] == best < 100
    )
    for source, step in [(run / "best.safetensors", best), (run, 100)]:
        out = pm.fresh("adapter")
        pm("export", source, "--format", "adapter", "--out", out)
        stock = reference.load(model, out)
        nll = torch.stack([reference.nll(stock, tokenizer, row) for row in held]).mean()
        assert validated[step] == pytest.approx(float(nll), rel=1e-3)
