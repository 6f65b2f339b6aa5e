"""Exports, in the stock libraries."""

import json

import pytest
import reference
import torch
from conftest import edit_json
from safetensors import safe_open
from safetensors.torch import load_file
from tiny import FAMILIES, ROWS


def weights(folder):
    return {
        name: tensor for file in folder.glob("model*.safetensors") for name, tensor in load_file(file).items()
    }


@pytest.mark.parametrize(
    ("family", "lam"),
    [*((name, 0.5) for name in FAMILIES), ("llama3", 0.0), ("bare", 0.0), ("qwen2", None)],
    indirect=["family"],
)
def test_every_export_gives_the_runs_logits(pm, family, lam):
    base_files = {path: path.read_bytes() for path in family.iterdir()}
    settings = {"mute.layers": [] if lam is None else [2, 5], "mute.lambda": lam, "lora.alpha": 7.5}
    run = pm.train(family, ROWS[:12], settings | {"export.formats": ["adapter", "merged"]})
    ours = pm.inspect(run, ROWS[20:23])
    assert reference.logits_error(reference.load(family), ours) > 0.1
    assert reference.logits_error(reference.load(run / "merged"), ours) < 3e-4
    assert reference.logits_error(reference.load(family, run / "adapter"), ours) < 3e-4
    assert json.loads((run / "adapter/adapter_config.json").read_text())["use_dora"] == (lam is not None)

    # We read them back too, the adapter also without our own note of its muting.
    stock, anonymous = reference.load(run / "merged"), pm.copy(run / "adapter")
    (anonymous / "muting.json").unlink()
    for folder in [run / "merged", run / "adapter", anonymous]:
        assert reference.logits_error(stock, pm.inspect(folder, ROWS[20:23])) < 3e-4

    base, merged = weights(family), weights(run / "merged")
    assert {name: tensor.shape for name, tensor in merged.items()} == {
        name: tensor.shape for name, tensor in base.items()
    }
    assert torch.equal(merged["model.embed_tokens.weight"], base["model.embed_tokens.weight"].float())
    assert {path: path.read_bytes() for path in family.iterdir()} == base_files
    for file in run.glob("*/*.safetensors"):
        assert safe_open(file, "pt").metadata() == {"format": "pt"}
        assert file.stat().st_mode == (run / "recipe.toml").stat().st_mode
    assert reference.prompt_ids(reference.tokenizer_of(run / "merged"), ROWS[20]) == ours[0]["prompt"]


@pytest.mark.parametrize(("trained", "exported"), [(0.5, 0), (0.5, 1.25), (0, 0.5)])
def test_an_export_at_another_lambda_scales_the_muted_ffns(pm, model, trained, exported):
    run = pm.train(
        model, ROWS[:12], {"mute.layers": [2], "mute.lambda": trained, "export.formats": ["merged"]}
    )
    expected = reference.load(run / "merged")
    if not trained:
        expected.model.layers[2].mlp = reference.load(model).model.layers[2].mlp
    expected.model.layers[2].mlp.down_proj.weight.data *= exported / (trained or 1)
    for form in ["merged", "adapter"]:
        pm("export", run, "--format", form, "--out", form, "--lambda", exported)
    ids = torch.tensor([reference.prompt_ids(reference.tokenizer_of(model), ROWS[20])])
    for stock in [reference.load(pm.folder / "merged"), reference.load(model, pm.folder / "adapter")]:
        assert (stock(ids).logits - expected(ids).logits).abs().max() < 3e-4


def test_a_merged_model_answers_greedily_by_default(pm, model):
    model, tokenizer = pm.copy(model), reference.tokenizer_of(model)
    edit_json(model / "generation_config.json", do_sample=True, temperature=5.0, repetition_penalty=3.0)
    run = pm.train(model, ROWS[:12], {"export.formats": ["merged"]})
    ids = torch.tensor([reference.prompt_ids(tokenizer, ROWS[20])])
    answer = reference.load(run / "merged").generate(input_ids=ids, max_new_tokens=32)[0, ids.shape[1] :]
    assert [tokenizer.decode(answer, skip_special_tokens=True).strip()] == pm.answers(run, ROWS[20:21])


def test_a_merge_is_rounded_once_and_shows_its_drift(pm, model):
    run = pm.train(model, ROWS[:12], {"mute.layers": [2], "mute.lambda": 0.3})
    assert pm("export", run, "--format", "merged", "--out", "exact")["drift"] == 0
    drift = pm("export", run, "--format", "merged", "--out", "rounded", precision="bf16")["drift"]
    exact, rounded = weights(pm.folder / "exact"), weights(pm.folder / "rounded")
    assert all(torch.equal(rounded[name], tensor.bfloat16()) for name, tensor in exact.items())
    exact, rounded = (
        torch.cat([each[name].flatten() for name in sorted(each) if "proj" in name])
        for each in (exact, rounded)
    )
    assert drift == pytest.approx(float((rounded - exact).norm() / exact.norm()), rel=1e-2)


def test_an_export_overwrites_nothing(pm, model):
    run = pm.train(model, ROWS[:4])
    assert "already exists" in pm.error("export", run, "--format", "merged", "--out", model)
    assert "not a run folder" in pm.error("export", model, "--format", "merged", "--out", "new")


def test_a_runs_prompt_and_lambda_reach_its_exports(pm, model):
    settings = {
        "prompt.system": "Be brief.",
        "mute.layers": [2],
        "mute.lambda": 0.5,
        "export.formats": ["adapter", "merged"],
    }
    run = pm.train(model, ROWS[:4], settings)
    assert (
        pm.answers(run, ROWS[:4])
        == pm.answers(run / "adapter", ROWS[:4])
        == pm.answers(run / "merged", ROWS[:4])
    )
    louder = pm.answers(run, ROWS[:4], "--lambda", 2)
    assert louder == pm.answers(run / "adapter", ROWS[:4], "--lambda", 2) != pm.answers(run, ROWS[:4])
    assert "already mute layer 2" in pm.error("ask", "--model", run / "merged", "--lambda", 1, "Why?")
