"""`sweep`: its cells, what they share, and its table."""

import csv
import json
import re

import numpy
import pytest
from conftest import Product, read_lines
from tiny import ROWS

LOCATED = {"mute.layers": None, "mute.count": 1, "mute.lambda": 0.5, "locate.rule": "unrestricted"}


@pytest.fixture(scope="module")
def own_answers(models, tmp_path_factory):
    """Rows whose gold answer is the random model's own first word, so that any tuning loses some."""
    pm, distinct = (
        Product(tmp_path_factory.mktemp("own")),
        list({row["context"]: row for row in ROWS}.values()),
    )
    words = pm.answers(models["llama3"], distinct[:250], "--max-new-tokens", 1)
    return [
        row | {"answers": [word], "parametric_answer": "nothing at all"}
        for row, word in zip(distinct, words)
        if re.fullmatch("[a-z]{2,}", word) and word not in ("an", "the")
    ]


@pytest.fixture
def recipe(pm, model, own_answers):
    """There are 50 training rows. The test set has 40 contexts, with three rows each."""
    test = pm.rows([row for row in own_answers[:40] for _ in range(3)])
    rows = own_answers[-25:] + ROWS[-25:]
    common = {"data.eval": [test], "eval.max_new_tokens": 1, "train.learning_rate": 0.003}
    return lambda settings=None: pm.recipe(model, rows, common | (settings or {}))


def plan(pm, text):
    path = pm.fresh("plan").with_suffix(".toml")
    path.write_text(text)
    return ["--plan", path]


def metric(line, side="after", name="conr"):
    return line["sets"][0][side][name]["value"]


def stamps(folder, pattern):
    return {path: path.stat().st_mtime_ns for path in folder.glob(pattern)}


def test_lines_equal_separate_runs_and_the_same_command_resumes(pm, recipe):
    args = recipe(LOCATED)
    vary, out = ["--vary", "mute.lambda=[0, 0.5]", "--vary", "loss.beta=[0, 1]"], args[-1]
    lines = pm("sweep", *args, *vary)["lines"]
    assert pm.stderr.count("Loading ") == 1
    assert len({json.dumps(line["sets"]) for line in lines}) == 4
    for line in [lines[0], lines[-1]]:
        alone = recipe(LOCATED | dict(line["point"]))
        pm("train", *alone)
        [expected] = json.loads((alone[-1] / "eval/results.json").read_text())
        assert line["sets"][0] | {"examples": 0} == expected | {"examples": 0}

    # The labels and the base model's answers, then each cell's answers; and one set of gaps.
    sizes = sorted(len(json.loads(path.read_text())) for path in out.glob("**/cache/answers-*.json"))
    assert sizes.count(50) == 1 and sizes.count(120) == 1 + 4
    assert len(list(out.glob("**/cache/ratios-*.json"))) == 1

    kept = stamps(out, "cache/*") | stamps(out, "runs/*/checkpoint.safetensors")
    assert pm("sweep", *args, *vary)["lines"] == lines
    assert "Loading " not in pm.stderr
    wider = pm("sweep", *args, *vary[:3], "loss.beta=[0, 1, 2]")["lines"]
    assert len(wider) == 6 and all(line in wider for line in lines)
    assert kept.items() < (stamps(out, "cache/*") | stamps(out, "runs/*/checkpoint.safetensors")).items()


def test_a_run_is_found_again_under_the_name_that_an_earlier_release_gave_it(pm, recipe):
    args = [*recipe(), "--vary", "seed=[0]"]
    [line] = pm("sweep", *args)["lines"]
    run = pm.folder / line["runs"][0]
    identity = json.loads((run / "run.json").read_text())
    del identity["recipe"]["loss"]["anchor"], identity["recipe"]["data"]["distractors"]
    (run / "run.json").write_text(json.dumps(identity))
    old = run.rename(run.with_name("seed-0-0123456789ab"))
    assert pm("sweep", *args)["lines"] == [line | {"runs": [str(old)]}]
    assert "already finished" in pm.stderr


def test_cells_that_differ_in_evaluation_share_a_run(pm, recipe):
    args = recipe({"mute.layers": [1, 2], "mute.lambda": 0.5})
    lines = pm("sweep", *args, "--vary", "eval.lambda=[0, 1]", "--vary", 'eval.method=["vanilla", "cad"]')[
        "lines"
    ]
    assert pm.stderr.count("Loading ") == 1
    [run], test = (args[-1] / "runs").iterdir(), pm.folder / "rows1.jsonl"
    assert len({metric(line) for line in lines}) > 1
    for line in lines:
        options = [f"--{key.removeprefix('eval.')}={value}" for key, value in line["point"]]
        [alone] = pm("eval", "--model", run, "--data", test, "--max-new-tokens", 1, *options)["sets"]
        assert metric(line) == pytest.approx(alone["conr"])


@pytest.mark.parametrize(
    "name, count, runs", [("main-table", 11, 6), ("ablations", 9, 9)], ids=["main-table", "ablations"]
)
def test_a_shipped_plan_runs(pm, recipe, name, count, runs):
    args = recipe(LOCATED | {"data.eval_limit": 20})
    lines = {line["name"]: line for line in pm("sweep", *args, "--plan", name)["lines"]}
    assert len(lines) == count and len(list((args[-1] / "runs").iterdir())) == runs
    assert metric(lines["Vanilla" if name == "main-table" else "ParamMute"], "change") == 0
    assert not list(args[-1].glob("runs/*/merged"))
    assert pm.stderr.count("Loading ") == 1 or name == "ablations"  # Muted parameters change the weights.


@pytest.mark.parametrize("name, count", [("settings", 17), ("model-sizes", 16)])
def test_a_dry_run_lists_a_plans_cells(pm, name, count):
    assert len(pm("sweep", "--recipe", "llama3-8b", "--plan", name, "--dry-run")["cells"]) == count
    assert not list(pm.folder.iterdir())


def test_seeds_are_pooled_and_variants_compared_seed_by_seed(pm, recipe):
    args = recipe()
    text = "[grid]\nseed = [0, 1]\n[[variant]]\nname = 'SFT'\nloss.beta = 0\n[[variant]]\nname = 'KPO'\n"
    pooled = pm("sweep", *args, *plan(pm, text))["lines"]
    assert [(line["name"], len(line["runs"])) for line in pooled] == [("SFT", 2), ("KPO", 2)]
    single = [pm("sweep", *args, "--set", "loss.beta=0", "--vary", f"seed=[{s}]")["lines"][0] for s in (0, 1)]
    assert metric(single[0]) != metric(single[1])
    assert metric(pooled[0]) == pytest.approx(numpy.mean([metric(line) for line in single]))
    sft, kpo = pm("sweep", *args, *plan(pm, text), "--against", "SFT")["lines"]
    assert sft["sets"][0]["change"]["conr"] == {"value": 0, "interval": [0, 0]}
    assert metric(kpo, "change") == pytest.approx(metric(pooled[1]) - metric(pooled[0]))


def test_the_paired_interval_is_that_of_a_bootstrap_by_context(pm, recipe):
    args = recipe()
    [line] = pm("sweep", *args, "--vary", "loss.beta=[0]")["lines"]
    [cell], gains = (args[-1] / "cells").iterdir(), {}

    def follows(row):
        return row["answers"][0] == row["prediction"].lower()

    for before, after in zip(*(read_lines(cell / f"{side}predictions.jsonl") for side in ("base-", ""))):
        gains.setdefault(before["context"], []).append(follows(after) - follows(before))
    groups = numpy.array([[sum(group), len(group)] for group in gains.values()])
    sums = numpy.random.default_rng(0).choice(groups, (20000, len(groups))).sum(1)
    low, high = numpy.percentile(100 * sums[:, 0] / sums[:, 1], [2.5, 97.5])
    assert metric(line, "change") == pytest.approx(100 * groups[:, 0].sum() / 120)
    assert high - low > 10
    assert line["sets"][0]["change"]["conr"]["interval"] == pytest.approx(
        [low, high], abs=0.12 * (high - low)
    )


def test_a_failing_cell_is_named_and_the_others_reach_every_table(pm, recipe):
    args = recipe()
    text = "[[variant]]\nname = 'Broken'\nmute.layers = [99]\n[[variant]]\nname = '=1+1 | <b>'\n"
    shown = pm.text("sweep", *args, *plan(pm, text), "--precision", "f32", status=1)
    assert "Broken has failed: " in pm.stderr and "99" in pm.stderr
    broken, line = json.loads((args[-1] / "results.json").read_text())
    assert "99" in broken["error"] and line["error"] is None
    conr, change = f"{metric(line):.1f}", line["sets"][0]["change"]["conr"]
    assert any(
        "=1+1" in text and conr in text and "has the highest" not in text for text in shown.splitlines()
    )
    table = [text for text in (args[-1] / "results.md").read_text().splitlines() if text.startswith("|")]
    assert conr in table[-1] and "<b>" not in table[-1].replace("\\<", "")
    assert len({text.replace("\\|", "").count("|") for text in table}) == 1
    with (args[-1] / "results.csv").open(encoding="utf-8-sig") as file:
        [row] = [row for row in csv.DictReader(file) if row["metric"] == "ConR"]
    assert row["setting"] == "'=1+1 | <b>"
    figures = [float(row[name]) for name in ["value", "change", "change_low", "change_high"]]
    assert figures == pytest.approx([metric(line), change["value"], *change["interval"]])


def test_the_markdown_table_names_a_cell_that_failed(pm, recipe):
    args = recipe({"train.steps": 0})
    pm.error(
        "sweep", *args, *plan(pm, "[[variant]]\nname = 'Broken'\nmute.layers = [99]\n[[variant]]\nname = 'A'")
    )
    assert "Broken" in (args[-1] / "results.md").read_text()


@pytest.mark.parametrize("name", ["results.csv", "report.html", "figures/mine.svg"])
def test_a_foreign_file_is_not_overwritten(pm, recipe, name):
    args = recipe()
    mine = args[-1] / name
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    assert name.split("/")[0] in pm.error("sweep", *args, "--vary", "seed=[0]")
    assert mine.read_text() == "mine"


@pytest.mark.parametrize(
    "options, said",
    [
        (["--vary", "mute.lamda=[0]"], "lamda"),
        (["--vary", "mute.lambda=[0, -1]"], "lambda"),
        (["--vary", "seed=[]"], "seed"),
        (["--plan", "main-tabel"], "main-table"),
        (["--plan", "ablations", "--against", "Nobody"], "Nobody"),
    ],
)
def test_a_wrong_plan_is_refused_before_any_work(pm, recipe, options, said):
    args = recipe()
    assert said in pm.error("sweep", *args, *options)
    assert not args[-1].exists()
