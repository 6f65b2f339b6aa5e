"""Several processes under mpirun do what one does."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import BELIEF, RELEASE, Product, read_lines
from test_devices import assert_same_steps, assert_same_tensors, need

MPIRUN = "mpirun --oversubscribe --bind-to none --mca btl self,vader --mca mpi_yield_when_idle 1".split()
ENV = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "RAYON_NUM_THREADS": "1"}
TOLERANCE = 1e-3


class Team(Product):
    """The binary on the CPU, `size` times."""

    size = 1

    def start(self, *args):
        launcher = [*MPIRUN, "--timeout", 200, "-n", self.size] if self.size > 1 else []
        command, pipe = [*launcher, RELEASE / "parammute", *args, "--device", "cpu"], subprocess.PIPE
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.folder,
            env=os.environ | ENV,
            stdout=pipe,
            stderr=pipe,
            text=True,
        )


@pytest.fixture(scope="module", autouse=True)
def mpi(tmp_path_factory):
    need(shutil.which("mpirun"), "Open MPI")
    team = Team(tmp_path_factory.mktemp("probe"))
    team.size = 2
    _, said = team.start("completions", "bash").communicate()
    need("this build has no" not in said, "a build with mpi")


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path)


def files(folder):
    """Files that are named by a time or a hash are only counted."""
    named = (path.relative_to(folder) for path in folder.rglob("*"))
    return sorted(path.parent if path.parent.name in ["cache", "tensorboard"] else path for path in named)


@pytest.mark.parametrize("size, batch", [(2, 5), (3, 7), (3, 2)])
def test_a_whole_run_is_that_of_one_process(team, taught, size, batch):
    model, rows = taught
    rows = [{key: row[key] for key in ["question", "context", "answers"]} for row in rows]
    settings = BELIEF | {
        "data.eval": [team.rows(rows[120:131])],
        "data.validation": 4,
        "mute.layers": None,
        "mute.count": 1,
        "mute.lambda": 0.5,
        "train.batch_size": batch,
        "train.steps": 6,
        "train.validate_every": 3,
        "train.save_every": 2,
        "eval.max_new_tokens": 4,
        "eval.elicit": True,
        "eval.side_effects": False,
        "export.formats": ["adapter", "merged"],
    }
    *recipe, one = team.recipe(model, rows[:120], settings)
    expected, said = team("train", *recipe, one), team.stderr
    team.size, run = size, team.fresh("run")
    # A second process that wrote would make this output more than one JSON object.
    assert team("train", *recipe, run)["sets"] == expected["sets"]
    assert team.stderr.count("Training data:") == said.count("Training data:") == 1
    assert files(run) == files(one)

    assert "validation_nll" in read_lines(one / "metrics.jsonl")[-1]
    assert_same_steps(run, one, TOLERANCE)
    assert_same_tensors(run / "checkpoint.safetensors", one / "checkpoint.safetensors", TOLERANCE)
    found, wanted = (json.loads((each / "layers.json").read_text()) for each in [run, one])
    for key in ["layers", "gap", "faithful_rows", "unfaithful_rows", "unfaithful_nll_muted"]:
        assert found[key] == pytest.approx(wanted[key], rel=TOLERANCE, abs=1e-5), key
    for name in ["eval/base-predictions.jsonl", "eval/predictions.jsonl"]:
        assert read_lines(run / name) == read_lines(one / name)
    assert any(row.get("parametric_answer") for row in read_lines(one / "eval/predictions.jsonl"))


def test_preference_training_is_that_of_one_process(team, taught):
    model, rows = taught
    args = [model, rows[:7], {"loss.kind": "c-dpo", "train.batch_size": 5}]
    one = team.train(*args)
    team.size = 3
    assert_same_steps(team.train(*args), one, TOLERANCE)


@pytest.mark.parametrize("size, count, method", [(2, 7, "vanilla"), (3, 7, "adacad"), (3, 2, "vanilla")])
def test_answers_are_those_of_one_process(team, model, taught, size, count, method):
    args = [model, taught[1][:count], "--method", method, "--max-new-tokens", 6]
    expected = team.answers(*args)
    team.size = size
    assert team.answers(*args) == expected and len(set(expected)) > 1


def test_an_error_of_the_writer_ends_all(team, taught):
    args = team.recipe(*taught)
    args[-1].mkdir()
    (args[-1] / "metrics.jsonl").write_text("mine")
    team.size = 2
    assert "not a run folder" in team.error("train", *args)
    assert files(args[-1]) == [Path("metrics.jsonl")]


def ranks(mpirun):
    """The ids of mpirun's processes, by rank."""
    listed = subprocess.run(["pgrep", "-P", str(mpirun.pid)], capture_output=True, text=True).stdout
    return sorted(map(int, listed.split()), key=rank_of)


def rank_of(pid):
    return Path(f"/proc/{pid}/environ").read_bytes().split(b"OMPI_COMM_WORLD_RANK=")[1].split(b"\0")[0]


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.parametrize("victim, sign", [(0, signal.SIGKILL), (1, signal.SIGKILL), (1, signal.SIGTERM)])
def test_ending_one_ends_all_and_the_run_resumes(team, taught, victim, sign):
    model, rows = taught
    # Only the signal can make a checkpoint in the run that gets SIGTERM.
    every = 2 if sign == signal.SIGKILL else 1000
    settings = {"train.steps": 40, "train.save_every": every, "train.learning_rate": 1e-3}
    *recipe, whole = team.recipe(model, rows[:20], settings)
    team.size, run = 2, team.fresh("run")
    team("train", *recipe, whole)

    mpirun, log = team.start("train", *recipe, run, "--precision", "f32"), run / "metrics.jsonl"
    while not log.exists() or log.read_text().count("\n") < 4:
        assert mpirun.poll() is None, mpirun.communicate()[1]
        time.sleep(0.002)
    pids = ranks(mpirun)
    os.kill(pids[victim], sign)
    mpirun.communicate(timeout=60)
    assert mpirun.returncode != 0 and len(pids) == 2
    deadline = time.monotonic() + 30  # mpirun does not wait for those that it kills to be gone.
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert (run / "checkpoint.safetensors").exists()
    before = log.read_text().splitlines()
    assert len(before) < 40

    team("train", *recipe, run)
    # A step that was taken again would have another time.
    assert log.read_text().splitlines()[:2] == before[:2]
    assert_same_steps(run, whole, 0)
    assert_same_tensors(run / "checkpoint.safetensors", whole / "checkpoint.safetensors", 0)
