"""The probes against an implementation with PyTorch hooks."""

import json
import xml.etree.ElementTree as xml

import probes
import pytest
import reference
import torch
from conftest import read_lines
from reference import SMOL
from safetensors.torch import load_file
from tiny import ROOT, ROWS

FACTS = read_lines(ROOT / "datasets/facts.jsonl")
INSTRUMENTS = ["trace", "contribution", "knockout"]
STATES = ["mlp", "attention", "hidden"]


def probe(pm, instrument, model, facts, *options):
    out = pm.fresh("probe")
    found = pm("probe", instrument, "--model", model, "--facts", pm.rows(facts), "--out", out, *options)
    return found, out, read_lines(out / "readings.jsonl")


def assert_as_with_hooks(pm, instrument, model, stock, tokenizer, facts, samples, states=STATES):
    options = ["--all", "--keep-noise", "--samples", samples, "--restore", ",".join(states)]
    found, out, lines = probe(pm, instrument, model, facts, *options)
    ours = [line["curves"] for line in lines if line["model"] != "base"]
    theirs = probes.probe(instrument, stock, tokenizer, facts, out, states)
    assert [each.keys() for each in ours] == [each.keys() for each in theirs]
    ours, theirs = (
        torch.tensor([value for each in side for name in sorted(each) for value in each[name]])
        for side in (ours, theirs)
    )
    # A random model gives every token a small probability, so the bound is also a share of the effects.
    error, size = float((ours - theirs).abs().max()), float(theirs.abs().max())
    print("largest difference", error, "of", size)
    assert error < 1e-3 * min(1, 10 * size)
    return found, out, lines


@pytest.mark.parametrize("instrument", INSTRUMENTS)
@pytest.mark.parametrize("name", ["phi2", "llama2", "qwen3"])
def test_tiny_models_match_the_hooks(pm, models, name, instrument):
    facts = [FACTS[0], {"subject": "Zoë", "attribute": "1984", "prompt": "In which year was Zoë born? In"}]
    stock, tokenizer = reference.load(models[name]), reference.tokenizer_of(models[name])
    assert_as_with_hooks(pm, instrument, models[name], stock, tokenizer, facts, 2)


@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_the_real_model_matches_the_hooks(pm, instrument):
    fact = {
        "subject": "The Louvre",
        "attribute": "Paris",
        "prompt": "The Louvre, in",
        "context": "See Paris.",
    }
    stock, tokenizer = reference.load(SMOL), reference.tokenizer_of(SMOL)
    # The hooks take a pass for each state, token and layer, so the other states are left to the tiny models.
    assert_as_with_hooks(pm, instrument, SMOL, stock, tokenizer, [fact], 1, ["mlp"])


@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_a_run_stands_beside_its_base_model(pm, model, instrument):
    run = pm.train(model, ROWS[:8], {"mute.layers": [2], "mute.lambda": 0, "export.formats": ["merged"]})
    stock, tokenizer = reference.load(run / "merged"), reference.tokenizer_of(model)
    found, out, lines = assert_as_with_hooks(pm, instrument, run, stock, tokenizer, FACTS[:2], 2)
    alone, _, _ = probe(pm, instrument, model, FACTS[:2], "--all", "--samples", 2)
    for setting in ["vanilla", "rag"]:
        ours, base = (found["base"][setting], alone[setting])
        assert (ours["mlp"] if instrument == "trace" else ours) == pytest.approx(
            base["mlp"] if instrument == "trace" else base, rel=1e-4
        )
    conflict = next(line["prompt"]["text"] for line in lines if line["setting"] == "conflict")
    assert "Madrid" in conflict and "Paris" not in conflict and found["conflict"] != found["base"]["conflict"]
    texts = ["".join(xml.parse(path).getroot().itertext()) for path in (out / "figures").iterdir()]
    assert any("muted" in text for text in texts) and any("conflict" in text for text in texts)


@pytest.mark.parametrize("instrument", INSTRUMENTS)
def test_the_figures_summarise_the_readings(pm, model, instrument):
    found, _, lines = probe(pm, instrument, model, FACTS[:12], "--all", "--samples", 1, "--restore", "mlp")
    measure = "mlp.last_subject" if instrument == "trace" else "subject"
    curves = torch.tensor([line["curves"][measure] for line in lines if line["setting"] == "rag"])
    expected = {
        "trace": curves.mean(0).max(),
        "contribution": curves.flatten().topk(4).values.mean(),  # 5% of 12 facts at 6 layers
        "knockout": curves.mean(0).min(),
    }[instrument]
    ours = found["rag"]["mlp"]["last_subject"] if instrument == "trace" else found["rag"]["subject"]
    assert ours == pytest.approx(float(expected), rel=1e-4)


def test_the_noise_is_three_deviations_on_subject_and_context(pm, model):
    _, out, lines = probe(pm, "trace", model, FACTS[:1], "--all", "--keep-noise", "--restore", "hidden")
    level, tokenizer = (
        3 * reference.load(model).model.embed_tokens.weight.std().item(),
        reference.tokenizer_of(model),
    )
    for line in lines:
        noise = load_file(out / "noise.safetensors")[f"{line['setting']}.0"]
        prompt = probes.tokenise(tokenizer, line["prompt"]["text"], FACTS[0], "Paris")
        corrupted = [*prompt.context, *prompt.subject]
        assert noise.abs().sum((0, 2)).nonzero().flatten().tolist() == corrupted and len(noise) == 10
        assert noise[:, corrupted].std().item() == pytest.approx(level, rel=0.05)


@torch.no_grad()
def test_only_known_facts_are_probed_and_counted(pm):
    stock, tokenizer = reference.load(SMOL), reference.tokenizer_of(SMOL)
    facts = [
        fact | {"attribute": fact["counterfactual"]} if i % 2 else fact for i, fact in enumerate(FACTS[:16])
    ]
    prompts = [probes.tokenise(tokenizer, fact["prompt"], fact, fact["attribute"]) for fact in facts]
    answers = [tokenizer.encode(" " + fact["attribute"]) for fact in facts]
    greedy = [
        stock.generate(each.ids, max_new_tokens=len(ids))[0, -len(ids) :]
        for each, ids in zip(prompts, answers)
    ]
    known = [index for index, ids in enumerate(answers) if greedy[index].tolist() == ids][:3]
    found, _, lines = probe(pm, "contribution", SMOL, facts, "--limit", 3)
    assert [line["prompt"]["text"] for line in lines[:3]] == [facts[index]["prompt"] for index in known]
    tried = known[-1] + 1
    counts = {"read": 16, "tried": tried, "not_known": tried - 3, "without_valid_context": 0, "probed": 3}
    assert found["facts"] == counts


def test_contexts_come_in_the_papers_layout(pm, model):
    entries = [
        {"user_query": FACTS[0]["prompt"], "object": "Paris", "response": ["Go to Paris.", "It is there."]},
        {"user_query": FACTS[1]["prompt"], "object": "London", "response": ["London, London."]},
    ]
    contexts = pm.folder / "contexts.json"
    contexts.write_text(json.dumps(entries))
    for options, facts in [([], entries), (["--facts", contexts], FACTS[:2])]:
        found, _, lines = probe(pm, "knockout", model, facts, "--all", *options)
        assert found["facts"]["without_valid_context"] == 1
        assert lines[1]["prompt"]["text"] == f"Go to Paris. It is there.\n{FACTS[0]['prompt']}"
        prompt = probes.tokenise(reference.tokenizer_of(model), FACTS[0]["prompt"], FACTS[0], "Paris")
        assert range(*lines[0]["prompt"]["subject"].values()) == prompt.subject


def test_a_bad_fact_is_named(pm, model):
    facts = pm.rows([FACTS[0], FACTS[1] | {"subject": "Absent"}])
    assert f"{facts}, line 2: its `subject`" in pm.error("probe", "trace", "--model", model, "--facts", facts)
    assert "--all" in pm.error("probe", "trace", "--model", model, "--facts", pm.rows(FACTS[:1]))
