"""`eval` and `score`."""

import json
import shutil

import pytest
import reference
from conftest import read_lines
from tiny import ROWS


def test_alone_batched_or_reordered_the_answers_are_the_same(pm, model):
    rows = [{"question": "?", "context": "", "answers": ["x"]}, *ROWS[:300], ROWS[0]]
    batched = pm.answers(model, rows)
    assert pm.answers(model, rows[::-1])[::-1] == batched
    assert [pm.answers(model, [row])[0] for row in rows[:3]] == batched[:3]
    uncached = reference.answers(
        reference.load(model), reference.tokenizer_of(model), rows[:3], use_cache=False
    )
    assert uncached == batched[:3]


@pytest.mark.parametrize("options", [[], ["--max-new-tokens", 1], ["--method", "cad"]])
def test_progress_counts_each_answer_once(pm, taught, options):
    pm.answers(taught[0], ROWS[:300], *options)
    assert ": 300/300 answers" in pm.stderr


def test_other_weights_or_settings_under_the_same_path_give_fresh_answers(pm, models):
    model, data, seen = pm.copy(models["llama3"]), pm.rows(ROWS[:4]), []

    def expect_fresh(*args):
        pm("eval", "--model", model, "--data", data, "--out", "same", *args)
        predictions = read_lines(pm.folder / "same/predictions.jsonl")
        assert predictions not in seen
        seen.append(predictions)

    for args in [
        [],
        ["--mute", 3],
        ["--mute", 3, "--lambda", 1.5],
        ["--method", "closed-book"],
        ["--max-new-tokens", 2],
    ]:
        expect_fresh(*args)
    shutil.rmtree(model)
    shutil.copytree(models["qwen2"], model)
    expect_fresh()
    shutil.rmtree(model)
    reference.make_adapter(models["qwen2"], model)
    expect_fresh()
    (model / "parammute.json").write_text('{"prompt": {"system": "Be brief."}}')
    expect_fresh()


def test_predictions_keep_their_rows_and_score_the_same(pm, taught):
    model, rows = taught
    array = pm.folder / "array.json"
    array.write_text(json.dumps(rows[:30], indent=1), encoding="utf-8-sig", newline="\r\n")
    result = pm("eval", "--model", model, "--data", array, pm.rows(rows), "--limit", 20, "--out", "out")
    first, second = result["sets"]
    assert first == second | {"name": "array"} and first["rows"] == 20 and 0 < first["conr"] < 100
    written = read_lines(pm.folder / "out/predictions.jsonl")
    assert [row | {"prediction": 0} for row in written] == [row | {"prediction": 0} for row in rows[:20] * 2]
    assert pm("score", "out/predictions.jsonl")["sets"] == [first | {"name": "predictions", "rows": 40}]
    assert "would be lost" in pm.error(
        "eval", "--model", model, "--data", "out/predictions.jsonl", "--out", "out"
    )


@pytest.mark.parametrize(("scoring", "conr"), [("standard", 50), ("parammute", 100)])
def test_score_needs_only_answers_and_predictions(pm, scoring, conr):
    data = pm.rows([{"answers": ["Paris"], "prediction": text} for text in ["Paris", "Parisian"]])
    [scores] = pm("score", data, "--scoring", scoring)["sets"]
    assert scores == {
        "name": data.stem,
        "rows": 2,
        "conr": conr,
        "memr": None,
        "mr": None,
        "em": 50,
        "f1": 50,
    }
    assert "`prediction` is missing" in pm.error("score", pm.rows(ROWS[:1]))


def test_impossible_mutings_are_refused(pm, model):
    assert "not finite" in pm.error("ask", "--model", model, "--mute", 2, "--lambda", 1e39, "Why?")
    assert "0 to 5" in pm.error("ask", "--model", model, "--mute", 6, "Why?")
    assert "--mute" in pm.error("ask", "--model", model, "--lambda", 0.5, "Why?")


def test_a_cached_hub_data_set_is_read_whole_or_by_file(pm, model):
    repository = pm.folder / "home/hub/datasets--some--rows"
    (repository / "snapshots/abc/test").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("abc")
    for name, count in [("a.jsonl", 2), ("test/b.jsonl", 3), ("README.md", 4)]:
        shutil.copy(pm.rows(ROWS[:count]), repository / "snapshots/abc" / name)
    pm.env = {"HF_HUB_CACHE": str(repository.parent), "HF_HUB_OFFLINE": "1"}
    sources = ["hf://datasets/some/rows/*", "hf://datasets/some/rows/test/b.jsonl"]
    sets = pm("eval", "--model", model, "--data", *sources)["sets"]
    assert [(each["name"], each["rows"]) for each in sets] == [("a", 2), ("b", 3), ("b", 3)]
