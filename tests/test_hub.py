"""Downloads and `push`, against a stand-in that the official client checks."""

import json
import os
import re
import subprocess
import sys

import huggingface_hub as official
import pytest
import reference
from conftest import Product, edit_json
from test_files import columnar, lines
from tiny import ROWS

from hub import TOKEN, Hub, refusal, sha256

NAME, MINE = "acme/tiny", "me/tuned"


@pytest.fixture(autouse=True)
def hub(pm, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(official.constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(official.constants, "HF_HUB_OFFLINE", False)
    hub = Hub()
    pm.env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(pm.folder / "home"), "HF_HUB_DISABLE_XET": "1"}
    yield hub
    hub.close()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def stock_answers(model):
    return reference.answers(reference.load(model), reference.tokenizer_of(model), ROWS[:2])


def download(pm, hub, name, **options):
    api = official.HfApi(endpoint=hub.url, token=TOKEN)
    return pm.folder / api.snapshot_download(name, cache_dir=pm.folder / "home/hub", **options)


@pytest.mark.parametrize("chunk", [1 << 30, 50_000])
def test_the_official_client_takes_the_stand_in_for_the_hub(pm, hub, model, chunk):
    hub.chunk, api = chunk, official.HfApi(endpoint=hub.url, token=TOKEN)
    for _ in range(2):
        api.create_repo(NAME, private=True, exist_ok=True)
    api.upload_folder(repo_id=NAME, folder_path=model)
    api.delete_file(".gitattributes", NAME)
    assert bool(hub.parts) == (chunk == 50_000) and api.model_info(NAME).private
    assert contents(download(pm, hub, NAME)) == contents(model)

    hub.publish("acme/gated", contents(model), gated=True)
    for name, revision, error in [
        (NAME, "main", official.errors.RepositoryNotFoundError),
        ("acme/gated", "v9", official.errors.RevisionNotFoundError),
        ("acme/gated", "main", official.errors.GatedRepoError),
    ]:
        with pytest.raises(error):
            api.hf_hub_download(
                name, "config.json", revision=revision, token=False, cache_dir=pm.fresh("cache")
            )


def test_the_cache_is_shared_with_the_official_client(pm, hub, model):
    expected = stock_answers(model)
    hub.publish(
        NAME, contents(model) | {"original/consolidated.safetensors": b"large", "model.gguf": b"large"}
    )
    assert pm.answers(NAME, ROWS[:2]) == expected
    assert not hub.seen("GET", "consolidated") + hub.seen("GET", "gguf")
    cache = pm.folder / "home/hub"
    for name, data in contents(model).items():
        assert (pm.folder / official.try_to_load_from_cache(NAME, name, cache)).read_bytes() == data
    assert not official.scan_cache_dir(cache).warnings

    hub.publish("acme/theirs", contents(model))
    download(pm, hub, "acme/theirs")
    hub.requests.clear()
    pm.env["HF_HUB_OFFLINE"] = "1"
    assert pm.answers(NAME, ROWS[:2]) == pm.answers("acme/theirs", ROWS[:2]) == expected
    assert "HF_HUB_OFFLINE" in pm.error("ask", "--model", "acme/other", "Why?")
    assert not hub.requests

    del pm.env["HF_HUB_OFFLINE"]
    assert pm.answers("acme/theirs", ROWS[:2]) == expected and not hub.seen("GET", "/resolve/")
    hub.fault = lambda _: refusal(503)
    assert pm.answers(NAME, ROWS[:2]) == expected


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_gated_model_needs_a_token_that_only_the_hub_sees(pm, hub, model, is_saved):
    hub.publish(NAME, contents(model), gated=True)
    message = pm.error("ask", "--model", NAME, "Why?")
    assert all(part in message for part in ["gated", f"{hub.url}/{NAME}", "HF_TOKEN"])
    (pm.folder / "home/token").write_text(f"{TOKEN}\n" if is_saved else "hf_outdated")
    pm.env["HF_TOKEN"] = "" if is_saved else TOKEN
    assert pm.answers(NAME, ROWS[:2]) == stock_answers(model)
    assert {request.has_token for request in hub.seen("GET", "/storage/")} == {False}


def test_revisions_and_a_run_that_keeps_to_its_commits(pm, hub, model, models):
    repo = hub.publish(NAME, contents(model))
    data = hub.publish("acme/rows", {"train.jsonl": lines(ROWS[:8]).encode()}, "datasets")
    first, first_data = repo.refs["main"], data.refs["main"]
    repo.refs["refs/pr/1"] = first
    args = pm.recipe(NAME, [], {"data.train": ["acme/rows"]})
    result, tuned = pm("train", *args), pm.answers(args[-1], ROWS[:2])
    assert set(json.loads((args[-1] / "run.json").read_text())["commits"].values()) == {first, first_data}

    repo.commit(contents(models["qwen2"]))
    data.commit({"train.jsonl": lines(ROWS[8:16]).encode()})
    assert pm.answers(NAME, ROWS[:2]) == stock_answers(models["qwen2"])
    for revision in [first, "refs/pr/1"]:
        assert pm.answers(f"{NAME}@{revision}", ROWS[:2]) == stock_answers(model)
    assert "no revision v9" in pm.error("ask", "--model", f"{NAME}@v9", "Why?")
    assert "acme/typo" in pm.error("ask", "--model", "acme/typo", "Why?")
    for home in ["home", "another"]:
        pm.env["HF_HOME"] = str(pm.folder / home)
        assert pm("train", *args) == result and pm.answers(args[-1], ROWS[:2]) == tuned
    pm("export", args[-1], "--format", "adapter", "--out", "adapter")
    assert pm.answers("adapter", ROWS[:2]) == tuned


def test_a_download_goes_on_from_where_it_broke_off(pm, hub, models):
    model = models["qwen2"]
    weights = contents(model)["model.safetensors"]
    hub.publish(NAME, contents(model))
    hub.cut = 200_000
    hub.fault = lambda _: len(hub.seen("GET", "/storage/")) > 2 and refusal(403)
    assert "model.safetensors" in pm.error("ask", "--model", NAME, "Why?")
    hub.fault = lambda _: None
    hub.requests.clear()
    assert pm.answers(NAME, ROWS[:2]) == stock_answers(model)
    assert [request.headers["range"] for request in hub.seen("GET", "/storage/")] == [
        f"bytes={start}-" for start in range(400_000, len(weights), 200_000)
    ]


def test_a_damaged_download_is_not_kept(pm, hub, models):
    model = models["qwen2"]
    weights = contents(model)["model.safetensors"]
    hub.publish(NAME, contents(model))
    hub.objects[sha256(weights)] = weights[:-4] + b"oops"
    assert "damaged" in pm.error("ask", "--model", NAME, "Why?")
    hub.objects.clear()
    assert pm.answers(NAME, ROWS[:2]) == stock_answers(model)


def test_a_data_sets_splits_paths_and_revisions(pm, hub):
    rows = [{"answer": "x", "prediction": "x"}]
    sizes = {
        "train-00000-of-00001": 1,
        "validation-00000-of-00002": 2,
        "validation-00001-of-00002": 3,
        "odd": 7,
    }
    files = {f"data/{name}.parquet": columnar(rows * size) for name, size in sizes.items()}
    card = {"configs": [{"data_files": [{"split": "hard", "path": "data/odd*"}]}]}
    repo = hub.publish("acme/rows", files | {"README.md": b"Rows"}, "datasets", card=card)
    repo.commit(files | {"test/my rows.jsonl": lines(rows * 9).encode()}, "v2")
    for source, expected in {
        "acme/rows": [5],
        "acme/rows:train": [1],
        "hf://datasets/acme/rows:hard": [7],
        "hf://datasets/acme/rows/data/odd.parquet": [7],
        "acme/rows/*": [7, 1, 5],
        "acme/rows@v2": [9],
        "acme/rows@v2/data:validation": [5],
    }.items():
        assert [found["rows"] for found in pm("score", source)["sets"]] == expected, source
    assert "no split `test`" in pm.error("score", "acme/rows:test")


def test_the_papers_recipe_finds_its_data(pm, hub, model):
    row = {"question": "Where?", "context": "In Lyon.", "answers": ["Lyon"], "parametric_answer": "Paris"}
    ready = {"rag_input": "In Lyon.\nQ: Where?\nA: ", "raw_input": "Q: Where?\nA: ", "output": "Lyon"}
    confiqa = {"question": "Where?", "cf_context": "In Lyon.", "cf_answer": "Lyon", "orig_answer": "Paris"}
    choices = {"answerKey": "B", "choices": {"label": ["A", "B"], "text": ["Paris", "Lyon"]}}
    data = {
        "chengpingan/pip-kag-train": {"rows.jsonl": lines([ready] * 101).encode()},
        "chengpingan/CoConflictQA": {
            f"{s}/SQuAD_kc.jsonl": lines([row] * 13).encode() for s in ["train", "test"]
        },
        "RajMaheshwari/ConFiQA": {"QA/test-00000-of-00001.parquet": columnar([confiqa] * 17)},
        "Salesforce/FaithEval-counterfactual-v1.0": {
            "data/test-00000-of-00001.parquet": columnar([row | choices] * 19)
        },
    }
    for name, files in data.items():
        hub.publish(name, files, "datasets")
    deep = pm.copy(model)
    edit_json(deep / "config.json", num_hidden_layers=32, max_position_embeddings=8192)
    hub.publish("meta-llama/Meta-Llama-3-8B-Instruct", contents(deep), gated=True)
    pm.env["HF_TOKEN"] = TOKEN
    example = pm("train", "--recipe", "llama3-8b.toml", "--dry-run")["example"]
    assert example["prompt_ids"] == reference.prompt_ids(reference.tokenizer_of(model), row)
    assert "101 rows" in pm.stderr and f"{13 + 17 + 19} rows" in pm.stderr, pm.stderr
    assert len(hub.seen("GET", "/datasets/chengpingan/CoConflictQA/resolve/")) == 1
    assert not [request for request in hub.requests if request.path.endswith(".safetensors")]


@pytest.fixture(scope="module")
def run(models, tmp_path_factory):
    """With everything exported, from a base model whose files name the folder they came from."""
    pm = Product(tmp_path_factory.mktemp("confidential"))
    base = pm.copy(models["qwen2"])
    edit_json(base / "config.json", _name_or_path=str(base))
    edit_json(
        base / "tokenizer_config.json", name_or_path=str(base), tokenizer_file=str(base / "tokenizer.json")
    )
    rows = [row | {"question": f"Confidential: {row['question']}"} for row in ROWS[:8]]
    settings = {
        "data.eval": [pm.rows(rows).rename(pm.folder / "tickets.jsonl")],
        "mute.layers": [2, 4],
        "mute.lambda": 0.5,
        "prompt.system": 'Be "brief".',
        "eval.tasks": [pm.rows([{"text": "Some confidential prose."}]).rename(pm.folder / "manuals.jsonl")],
        "export.formats": ["adapter", "merged", "gguf"],
    }
    run = pm.train(base, rows, settings)
    for form in settings["export.formats"]:
        (run / form / "notes.txt").write_text("confidential")
    return run


CARDS_QUESTION = ["--context", "The capital of France is Lyon.", "What is the capital of France?"]


def run_snippet(pm, card):
    snippet = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]
    ran = subprocess.run(
        [sys.executable, "-c", snippet], env=os.environ | pm.env, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout.strip()


@pytest.mark.parametrize("form", ["adapter", "merged", "gguf"])
def test_a_push_sends_the_model_and_its_card_and_nothing_private(pm, hub, models, run, form):
    hub.chunk, pm.env["HF_TOKEN"] = 60_000, TOKEN
    hub.publish(NAME, contents(models["qwen2"]))
    out = pm.text("push", run / form, "--repo", MINE, *(["--base", NAME] if form == "adapter" else []))
    assert f"{hub.url}/{MINE}" in out and TOKEN not in out + pm.stderr and hub.repos["models", MINE].private

    sent, local = contents(download(pm, hub, MINE)), contents(run / form)
    assert sent.keys() == local.keys() - {"notes.txt"} | {"README.md", ".gitattributes"}
    assert all(sent[name] == local[name] for name in local if name.endswith((".safetensors", ".gguf")))
    for name, data in [*sent.items(), *((request.path, request.body) for request in hub.requests)]:
        assert TOKEN.encode() not in data and b"confidential" not in data.lower(), name
    card = official.ModelCard(sent["README.md"].decode())
    assert card.data.base_model == (NAME if form == "adapter" else None)
    assert all(part in card.text for part in ["layers 2, 4", "tickets", "ConR", "manuals"]), card.text
    if form == "gguf":
        return

    answer = run_snippet(pm, card.text)
    for model in [run, MINE]:
        assert pm("ask", "--model", model, *CARDS_QUESTION)["answer"] == answer


def test_an_adapters_card_loads_the_commit_that_it_was_trained_on(pm, hub, models):
    pm.env["HF_TOKEN"] = TOKEN
    base = hub.publish(NAME, contents(models["qwen2"]))
    run = pm.train(NAME, ROWS[:8], {"export.formats": ["adapter"]})
    expected = pm("ask", "--model", run, *CARDS_QUESTION)["answer"]
    base.commit({"README.md": b"The weights have moved."})
    pm("push", run / "adapter", "--repo", MINE)
    assert run_snippet(pm, (download(pm, hub, MINE) / "README.md").read_text()) == expected


def test_a_push_leaves_public_and_foreign_repositories_alone(pm, hub, run):
    push = ["push", run / "merged", "--repo"]
    assert "HF_TOKEN" in pm.error(*push, MINE)
    pm.env["HF_TOKEN"] = "hf_revoked"
    message = pm.error(*push, MINE)
    assert "token" in message and "hf_revoked" not in message and not hub.repos

    pm.env["HF_TOKEN"] = TOKEN
    hub.publish("me/public", {})
    hub.publish("me/thesis", {"README.md": b"Mine"}, private=True)
    assert "--public" in pm.error(*push, "me/public")
    assert "did not put there" in pm.error(*push, "me/thesis")
    assert not hub.objects and not hub.seen("POST", "/commit/")
    for name in ["me/public", MINE]:
        pm.text(*push, name, "--public")
        assert (
            not hub.repos["models", name].private and "model.safetensors" in hub.repos["models", name].files
        )

    pm.text("push", run / "gguf", "--repo", MINE, "--public")
    left = {".gitattributes", "README.md", "parammute.json", "model.gguf", "Modelfile"}
    assert hub.repos["models", MINE].files.keys() == left


@pytest.mark.parametrize("chunk", [1 << 30, 400_000])
def test_a_push_tries_again_and_sends_nothing_twice(pm, hub, run, chunk):
    def flaky(request):
        if len(hub.seen(request.method, request.path)) == 1:
            return (429, {}, {"Retry-After": 0}) if request.method == "POST" else refusal(503)
        return "/commit/" in request.path and refusal(400)

    hub.chunk, hub.fault, pm.env["HF_TOKEN"] = chunk, flaky, TOKEN
    assert "same command" in pm.error("push", run / "merged", "--repo", MINE)
    hub.fault = lambda _: None
    hub.requests.clear()
    pm.text("push", run / "merged", "--repo", MINE)
    assert not hub.seen("PUT")
    assert (
        hub.repos["models", MINE].files["model.safetensors"] == contents(run / "merged")["model.safetensors"]
    )
