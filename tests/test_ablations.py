"""Other things to mute, side effects and the analyses, against transformers."""

import json
import math

import peer
import pytest
import reference
import torch
from conftest import read_lines
from tiny import ROWS
from transformers import AutoModel

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
OUTPUTS = {"ffn": ["mlp"], "attention": ["self_attn"], "block": ["self_attn", "mlp"]}


def hooked(model, part, layers, strength):
    def scale(module, inputs, output):
        return (strength * output[0], *output[1:]) if isinstance(output, tuple) else strength * output

    for name, module in model.named_modules():
        if any(name.endswith(f"layers.{layer}.{end}") for layer in layers for end in OUTPUTS[part]):
            module.register_forward_hook(scale)
    return model


@pytest.mark.parametrize("strength", [0, 0.5])
@pytest.mark.parametrize("part", ["attention", "block"])
def test_a_muted_part_matches_hooks_in_training_and_in_its_exports(pm, models, part, strength):
    model, rows = models["qwen2"], ROWS[:4]
    start, tokenizer = reference.make_adapter(model, pm.folder / "start"), reference.tokenizer_of(model)
    settings = {
        "mute.layers": [2, 4],
        "mute.lambda": strength,
        "mute.part": part,
        "lora.init": start,
        "loss.margin": [1, 1],
        "train.steps": 1,
        "train.learning_rate": 0,
        "export.formats": ["merged", "adapter"],
    }
    run = pm.train(model, rows, settings)
    expected = hooked(reference.load(model, start), part, [2, 4], strength)
    loss, [step] = reference.loss(expected, tokenizer, rows), read_lines(run / "metrics.jsonl")
    loss.backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in expected.parameters() if p.grad is not None])
    assert [step["loss"], step["grad_norm"]] == pytest.approx([loss.item(), norm.item()], rel=1e-3)
    inspected = pm.inspect(run, rows[:2])
    for each in [expected, reference.load(run / "merged"), reference.load(model, run / "adapter")]:
        assert reference.logits_error(each, inspected) < 1e-3
    for export in ["merged", "adapter"]:
        assert reference.logits_error(expected, pm.inspect(run / export, rows[:2])) < 1e-3


def nll(model, tokenizer, row, with_context):
    prompt = reference.prompt_ids(tokenizer, row, with_context)
    answer = peer.answer_ids(tokenizer, row["answers"][0])
    return model(torch.tensor([prompt + answer]), labels=torch.tensor([[-100] * len(prompt) + answer])).loss


@pytest.mark.parametrize("strength", [0, 0.5])
def test_the_most_salient_parameters_are_muted_and_fit_no_adapter(pm, models, strength):
    model, rows = models["qwen2"], ROWS[:8]
    settings = {"mute.layers": [2, 4], "mute.lambda": strength, "mute.part": "parameters", "train.steps": 0}
    run = pm.train(model, rows, settings | {"export.formats": ["adapter", "merged"]})
    assert "adapter" in pm.stderr and not (run / "adapter").exists()
    assert "adapter" in pm.error("export", run, "--format", "adapter", "--out", pm.folder / "no")
    assert not (pm.folder / "no").exists()

    base, merged, tokenizer = (
        reference.load(model),
        reference.load(run / "merged"),
        reference.tokenizer_of(model),
    )
    sum(nll(base, tokenizer, row, False) for row in rows).backward()
    for layer, (old, new) in enumerate(zip(base.model.layers, merged.model.layers)):
        names = [name for name, _ in old.named_parameters() if name.endswith("proj.weight")]
        before, after = (torch.cat([each.get_parameter(n).flatten() for n in names]) for each in (old, new))
        saliency = (before * torch.cat([old.get_parameter(n).grad.flatten() for n in names])).abs()
        count = sum(p.numel() for p in old.mlp.parameters()) * (layer in (2, 4))
        expected = before.detach().clone()
        expected[saliency.topk(count).indices] *= strength
        assert (expected != after).sum() <= count / 1000  # Rounding may reorder near ties.
    assert reference.logits_error(merged, pm.inspect(run, rows[:2])) < 1e-3


def test_a_trained_run_with_muted_parameters_exports_its_logits(pm, models):
    settings = {"mute.layers": [3], "mute.lambda": 0, "mute.part": "parameters", "export.formats": ["merged"]}
    run = pm.train(models["qwen2"], ROWS[:8], settings)
    assert reference.logits_error(reference.load(run / "merged"), pm.inspect(run, ROWS[:2])) < 1e-3


def test_a_place_moves_the_muting_and_no_steps_leave_it_alone(pm, models):
    model = models["qwen2"]

    def placed(place, seed=0):
        settings = {"mute.layers": [4, 5], "mute.lambda": 0.5, "mute.place": place, "train.steps": 0}
        run = pm.train(model, ROWS[:4], settings | {"seed": seed})
        layers = json.loads((run / "layers.json").read_text())["layers"]
        expected = hooked(reference.load(model), "ffn", layers, 0.5)
        assert reference.logits_error(expected, pm.inspect(run, ROWS[:1])) < 1e-3
        return tuple(layers)

    assert [placed(place) for place in ["located", "bottom", "middle"]] == [(4, 5), (0, 1), (2, 3)]
    drawn = {placed("random", seed) for seed in range(3)}
    assert len(drawn) > 1 and all(len(set(layers)) == 2 for layers in drawn)


@torch.no_grad()
def perplexity(model, tokenizer, texts):
    passages = [torch.tensor([tokenizer.encode(text)]) for text in texts]
    total = sum(model(ids, labels=ids).loss * (ids.numel() - 1) for ids in passages)
    return math.exp(total / sum(ids.numel() - 1 for ids in passages))


def test_side_effects_of_a_model_that_has_learnt_to_say_one_thing(pm, model):
    questions, texts = [row["question"] for row in ROWS[:16]], [row["context"] for row in ROWS[100:130:3]]
    rows = [{"question": text, "context": "", "answers": ["3 and 4 make 1,200"]} for text in questions]
    tasks = {
        "prose": [{"text": text} for text in texts],
        "sums": [
            {"question": text, "answer": f"It takes 1200 steps.\n#### {result}"}
            for text, result in zip(questions, ["1200", "1,200", "1200.0", "3", "200"])
        ],
        "forms": [
            {"question": text} | check
            for text, check in zip(
                questions,
                [
                    {"pattern": r"^\d and"},
                    {"pattern": "^and"},
                    {"answers": ["make"]},
                    {"answers": ["mak"]},
                    {"answers": ["make"], "pattern": "0$"},
                    {"answers": ["make"], "pattern": "1$"},
                    {"answers": ["take"], "pattern": "0$"},
                    {"pattern": "x"},
                ],
            )
        ],
    }
    files = [pm.rows(each).rename(pm.folder / f"{name}.jsonl") for name, each in tasks.items()]
    settings = {
        "prompt.with_context": "{context}{question}",
        "data.eval": [pm.rows(rows[:4])],
        "loss.beta": 0,
        "lora.rank": 16,
        "train.steps": 60,
        "train.batch_size": 8,
        "eval.side_effects": True,
        "eval.tasks": files,
        "export.formats": ["adapter"],
    }
    args = pm.recipe(model, rows, settings)
    summary, run = pm.text("train", *args, "--precision", "f32"), args[-1]
    *built_in, prose, sums, forms = json.loads((run / "eval/side-effects.json").read_text())
    assert [each["is_perplexity"] for each in built_in] == [True, False, False, False, False]
    assert all(each["rows"] >= 10 and each["name"] in summary for each in built_in)
    tokenizer, networks = (
        reference.tokenizer_of(model),
        [reference.load(model, a) for a in (None, run / "adapter")],
    )
    before, after = (perplexity(network, tokenizer, texts) for network in networks)
    assert [prose["before"], prose["after"]] == pytest.approx([before, after], rel=1e-3)
    assert prose["change"]["value"] == pytest.approx(100 * (after / before - 1), abs=0.1)
    assert (sums["after"], forms["after"]) == (60, 37.5)
    assert after > 1.1 * before and prose["is_large_loss"] and not sums["is_large_loss"]
    assert f"perplexity {prose['before']:.1f} → {prose['after']:.1f}" in "\n".join(summary.splitlines()[:8])


@pytest.mark.parametrize("row", [{"question": "Why?", "pattern": "("}, {"question": "Why?"}])
def test_a_bad_task_is_refused_before_training(pm, model, row):
    task = pm.rows([row])
    args = pm.recipe(model, ROWS[:4], {"data.eval": [pm.rows(ROWS[:2])], "eval.tasks": [task]})
    assert task.stem in pm.error("train", *args)
    assert not (args[-1] / "metrics.jsonl").exists()


@torch.no_grad()
def test_analyse_matches_sentence_embeddings_and_perplexities(pm, model):
    rows = [row for row in ROWS if row.get("parametric_answer")][:4]
    start, tokenizer = reference.make_adapter(model, pm.folder / "start"), reference.tokenizer_of(model)
    settings = {"mute.layers": [3], "mute.lambda": 0.5, "lora.init": start, "train.learning_rate": 0}
    run = pm.train(model, rows, settings)
    found = pm("analyse", "--model", run, "--data", pm.rows(rows), "--out", pm.folder / "analysis")["models"]
    assert (pm.folder / "analysis/report.html").exists()

    encoder, pieces = AutoModel.from_pretrained(EMBEDDER), reference.tokenizer_of(EMBEDDER)

    def embed(texts):
        return torch.cat([encoder(**pieces(text, return_tensors="pt"))[0].mean(1) for text in texts])

    def answer(network, row, with_context):
        ids = torch.tensor([reference.prompt_ids(tokenizer, row, with_context)])
        tokens = network.generate(input_ids=ids, do_sample=False, max_new_tokens=32)[0, ids.numel() :]
        return tokenizer.decode(tokens, skip_special_tokens=True).strip()

    memory, gold = embed(row["parametric_answer"] for row in rows), embed(row["answers"][0] for row in rows)
    tuned = [hooked(reference.load(model, adapter), "ffn", [3], 0.5) for adapter in (None, start)]
    assert [each["model"] for each in found] == ["closed-book", "vanilla", "muted", "adapted"]
    for each, network in zip(found, [reference.load(model)] * 2 + tuned):
        is_open = each["model"] != "closed-book"
        responses = embed(answer(network, row, is_open) for row in rows)
        for name, vectors in [("memory", memory), ("gold", gold)]:
            expected = torch.cosine_similarity(responses, vectors).mean().item()
            assert each[f"similarity_to_{name}"]["value"] == pytest.approx(expected, abs=1e-3)
        for name, with_context in [("without", False), ("with", True)][: 1 + is_open]:
            expected = math.exp(sum(nll(network, tokenizer, row, with_context) for row in rows) / len(rows))
            assert each[f"perplexity_{name}_context"]["value"] == pytest.approx(expected, rel=1e-3)
