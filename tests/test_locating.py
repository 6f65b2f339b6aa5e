"""Labels, gaps and the safe choice."""

import pytest
import reference
import torch
from conftest import BELIEF
from safetensors.torch import load_file, save_file
from tiny import ROWS

LABELLED = [row | {"pred": row["answers"][0], "is_faithful": i % 3 == 0} for i, row in enumerate(ROWS[:45])]
OPEN = {"mute.layers": None}


def test_answer_labels_are_the_greedy_answers_judged(pm, taught):
    model, rows = taught
    answers = reference.answers(reference.load(model), reference.tokenizer_of(model), rows)
    brought = [
        row | {"pred": pred, "is_faithful": row["answers"][0] in pred.split()}
        for row, pred in zip(rows, answers)
    ]
    ours = pm("locate", *pm.recipe(model, rows))
    assert ours["faithful_rows"] == sum(row["is_faithful"] for row in brought)
    theirs = reference.peer("gaps", "--model", model, "--data", pm.rows(brought), "--dtype", "float32")
    assert ours["gap"] == pytest.approx(theirs["gap"], abs=1e-4)


def test_rows_without_a_settled_belief_are_dropped(pm, taught):
    def kept(temperature):
        found = pm("locate", *pm.recipe(*taught, BELIEF | {"locate.temperature": temperature}))
        return found["faithful_rows"] + found["unfaithful_rows"]

    assert kept(0.5) < kept(0) == len(taught[1])


@torch.no_grad()
def test_the_authors_ratio_correlation_and_causal_check(pm, model):
    settings = {"locate.ratio": "summed", "mute.layers": [2, 4], "mute.lambda": 0.25}
    ours = pm("locate", *pm.recipe(model, LABELLED, settings))
    stock, tokenizer, gates = reference.load(model), reference.tokenizer_of(model), []
    for layer in stock.model.layers:
        layer.mlp.act_fn.register_forward_hook(lambda _module, _input, out: gates.append(out[0]))

    def read(row):
        gates.clear()
        prompt, response = (
            reference.prompt_ids(tokenizer, row),
            reference.peer_module.answer_ids(tokenizer, row["pred"]),
        )
        nll = stock(
            torch.tensor([prompt + response]), labels=torch.tensor([[-100] * len(prompt) + response])
        ).loss
        return torch.stack([(gate[len(prompt) :].sum(0) > 0).float().mean() for gate in gates]), nll

    unfaithful = torch.tensor([not row["is_faithful"] for row in LABELLED])
    ratios, nll = map(torch.stack, zip(*map(read, LABELLED)))
    assert ours["gap"] == pytest.approx(
        (ratios[unfaithful].mean(0) - ratios[~unfaithful].mean(0)).tolist(), abs=1e-4
    )
    assert ours["pearson_r"] == pytest.approx(
        torch.corrcoef(torch.cat([unfaithful[None], ratios.T]))[0, 1:].tolist(), abs=1e-3
    )
    assert all(low < gap < high for gap, (low, high) in zip(ours["gap"], ours["gap_interval"]))
    assert ours["unfaithful_nll"] == pytest.approx(float(nll[unfaithful].mean()), rel=1e-4)
    for layer in [2, 4]:
        stock.model.layers[layer].mlp.down_proj.weight *= 0.25
    muted = torch.stack([read(row)[1] for row in LABELLED])
    assert ours["unfaithful_nll_muted"] == pytest.approx(float(muted[unfaithful].mean()), rel=1e-4)


def test_the_unrestricted_rule_takes_the_largest_gaps(pm, model):
    found = pm(
        "locate",
        *pm.recipe(
            model, LABELLED, OPEN | {"locate.rule": "unrestricted", "mute.count": 3, "mute.lambda": 0}
        ),
    )
    assert found["layers"] == sorted(sorted(range(6), key=lambda layer: -found["gap"][layer])[:3])
    assert sum(found["chosen_share"]) == pytest.approx(3)


def test_a_layer_that_wrecks_the_model_is_passed_over(pm, models):
    model = pm.copy(models["qwen2"])
    settings = OPEN | {"locate.band": [0.6, 1], "mute.count": 1}
    gap = pm("locate", *pm.recipe(model, LABELLED))["gap"]
    # Layer 5's own output changes no gap, and layer 4's hardly matters beside it.
    rows = (
        LABELLED if gap[5] > gap[4] else [row | {"is_faithful": not row["is_faithful"]} for row in LABELLED]
    )
    weights = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    weights["model.layers.5.mlp.down_proj.weight"] *= 30
    save_file(weights, model / "model.safetensors")
    out = pm.text("locate", *pm.recipe(model, rows, settings))
    assert "Passing over layer 5" in pm.stderr and "passed over" in out
    assert [line.split()[0] for line in out.splitlines() if "◀ muted" in line] == ["4"]


def test_an_open_lambda_is_the_strongest_within_the_tolerance(pm, model):
    def chosen(tolerance):
        return pm(
            "locate", *pm.recipe(model, LABELLED, {"mute.layers": [3, 4], "mute.tolerance": tolerance})
        )["lambda"]

    assert 0 == chosen(100) < chosen(0.3) < chosen(0.03)


def test_too_few_of_a_label_is_an_error_with_the_counts(pm, model):
    message = pm.error("locate", *pm.recipe(model, LABELLED[:24], OPEN))
    assert "8 are faithful and 16 unfaithful" in message and "mute.layers" in message
