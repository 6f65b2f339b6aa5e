"""What an earlier release stored still opens."""

import shutil

import pytest
from conftest import read_lines
from safetensors.torch import load_file
from tiny import ROOT

STORED = ROOT / "tests/stored"


@pytest.fixture(params=["format-1", "format-2"])
def stored(pm, request):
    """A run, killed in training and finished, with its recipe. All have the first one's model and rows."""
    shutil.copytree(STORED / "format-1/model", pm.folder / "model")
    shutil.copy(STORED / "format-1/rows.jsonl", pm.folder)
    shutil.copytree(STORED / request.param, pm.folder, dirs_exist_ok=True)
    return ["--base", "model"]


def test_a_finished_run_gives_its_answers_and_exports(pm, stored):
    rows = read_lines(pm.folder / "finished/eval/predictions.jsonl")
    assert pm.answers("finished", rows, "--max-new-tokens", 3, *stored) == [row["prediction"] for row in rows]
    assert pm("export", "finished", "--format", "adapter", "--out", "adapter", *stored)["divergence"] < 1e-6


def test_a_killed_run_resumes_to_the_adapter_that_it_would_have_had(pm, stored):
    for _ in range(2):
        pm("train", "--recipe", "recipe.toml", "--out", "killed")
        assert "Resuming after step" in pm.stderr or "already finished" in pm.stderr
    ours, theirs = (load_file(pm.folder / run / "checkpoint.safetensors") for run in ["killed", "finished"])
    assert ours.keys() == theirs.keys()
    assert all((ours[name] - tensor).abs().max() < 1e-4 for name, tensor in theirs.items())
