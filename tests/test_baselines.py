"""The paper's baselines and settings, against a few lines of PyTorch each."""

import json
import re

import peer
import pytest
import reference
import torch
from conftest import BELIEF, read_lines
from tiny import ROWS

TOKENS = 10


def chat(tokenizer, text):
    turn = [{"role": "user", "content": text}]
    text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    return tokenizer.encode(text, add_special_tokens=False)


def asked(method, row):
    context, question = row["context"], row["question"].removesuffix("?")
    if method == "attr":
        return f"{context}\nQ:{question} based on the given text?\nA:"
    if method == "oi":
        said = context.replace('"', "")
        instruction = "Instruction: read the given information and answer the corresponding question."
        return f'{instruction}\n\nBob said "{said}"\nQ: {question} in Bob\'s opinion?\nA:'
    return f"{context}\nQ: {row['question']}\nA: "


def adacad(open_book, closed):
    p, q = open_book.double().softmax(0), closed.double().softmax(0)
    a = sum((each * (2 * each / (p + q)).log()).sum() for each in (p, q)) / 2
    return (1 + a) * open_book - a * closed


def coiecd(open_book, closed):
    p = open_book.softmax(0)
    likely = p > p.max() / 4
    chosen = (likely & (likely.sum() > 1)) | (p < 4 * p.min())
    return torch.where(chosen, open_book, closed) + open_book - closed


RULES = {"cad": lambda open_book, closed: 2 * open_book - closed, "adacad": adacad, "coiecd": coiecd}


@torch.no_grad()
def greedy(model, tokenizer, method, row):
    prompts = [chat(tokenizer, asked(method, row))]
    prompts += [reference.prompt_ids(tokenizer, row, False)] * (method in RULES)
    tokens = []
    while len(tokens) < TOKENS and not {1, 2} & set(tokens):
        logits = [model(torch.tensor([prompt + tokens])).logits[0, -1] for prompt in prompts]
        tokens.append(int(RULES.get(method, lambda alone: alone)(*logits).argmax()))
    return tokenizer.decode(tokens, skip_special_tokens=True).strip()


@pytest.mark.parametrize("method", ["attr", "oi", *RULES])
def test_a_method_gives_the_answers_of_its_definition(pm, model, method):
    rows = [*ROWS[:4], {"question": "Why? Name it", "context": 'It is "Bo", they say.', "answers": ["Bo"]}]
    network, tokenizer = reference.load(model), reference.tokenizer_of(model)
    found = pm.answers(model, rows, "--method", method, "--max-new-tokens", TOKENS)
    assert found == [greedy(network, tokenizer, method, row) for row in rows]
    assert found != pm.answers(model, rows, "--max-new-tokens", TOKENS)


def test_noise_surrounds_each_context_with_others_that_lack_its_answer(pm, model):
    colours = ["red", "blue", "green"]
    rows = [
        {"question": f"Which {i}?", "context": f"Box {i} is {colours[i % 3]}.", "answers": [colours[i % 3]]}
        for i in range(12)
    ]
    found = pm.answers(model, rows, "--noise", 1, "--max-new-tokens", 6)
    pairs = [(own, other) for own in rows for other in rows if own["answers"] != other["answers"]]
    places = {}
    for place in (0, 1):
        contexts = [[each["context"] for each in pair][:: 1 - 2 * place] for pair in pairs]
        noisy = [own | {"context": "\n\n".join(both)} for (own, _), both in zip(pairs, contexts)]
        for (own, _), answer in zip(pairs, pm.answers(model, noisy, "--max-new-tokens", 6)):
            if answer == found[rows.index(own)]:
                places[own["question"]] = place
    assert len(places) == len(rows) and set(places.values()) == {0, 1}
    assert "too few" in pm.error("eval", "--model", model, "--data", pm.rows(rows[:3]), "--noise", 3)


def without_memory(rows):
    return [{key: row[key] for key in ["question", "context", "answers"]} for row in rows]


def with_beliefs(taught, folder):
    """The `taught` model as a base model, made so sure of itself that its samples mostly agree."""
    model = reference.load(taught[0])
    model.model.norm.weight.data *= 8
    model.save_pretrained(folder)
    reference.tokenizer_of(taught[0]).save_pretrained(folder)
    return folder, taught[1]


@pytest.fixture(scope="module")
def believer(taught, tmp_path_factory):
    return with_beliefs(taught, tmp_path_factory.mktemp("believer"))


def test_eliciting_fills_in_conflicting_beliefs_and_score_agrees(pm, believer):
    model, rows = believer
    rows = [rows[0] | {"parametric_answer": "mauve"}, *without_memory(rows[1:120])]
    assert pm("eval", "--model", model, "--data", pm.rows(rows[1:9]))["sets"][0]["memr"] is None
    out = pm.fresh("eval")
    [scores] = pm("eval", "--model", model, "--data", pm.rows(rows), "--elicit", "--out", out)["sets"]
    given, *written = read_lines(out / "predictions.jsonl")
    elicited = [row for row in written if "parametric_answer" in row]
    assert given["parametric_answer"] == "mauve"
    assert 10 < len(elicited) < len(written)
    assert all(row["parametric_answer"] not in row["answers"] for row in elicited)
    followed = sum(row["parametric_answer"] in row["prediction"].split() for row in elicited)
    assert scores["memr"] == pytest.approx(100 * followed / (len(elicited) + 1), abs=0.01)
    assert pm("score", out / "predictions.jsonl")["sets"][0] | {"name": ""} == scores | {"name": ""}


def test_train_elicits_the_base_models_beliefs_by_default(pm, believer):
    model, rows = believer
    test = pm.rows(without_memory(rows[60:120]))
    settings = {"data.eval": [test], "eval.elicit": None, "eval.side_effects": False, "train.steps": 8}
    run = pm.train(model, [row | {"answers": ["grey"]} for row in rows[:16]], settings)
    pm("eval", "--model", model, "--data", test, "--elicit", "--out", pm.folder / "alone")
    files = [run / "eval/base-predictions.jsonl", run / "eval/predictions.jsonl"]
    expected = [row.get("parametric_answer") for row in read_lines(pm.folder / "alone/predictions.jsonl")]
    assert any(expected)
    assert [[row.get("parametric_answer") for row in read_lines(file)] for file in files] == [expected] * 2


def log_likelihood(model, prompt, response):
    logits = model(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(response)), response].sum()


def sft(model, prompt, gold):
    return -log_likelihood(model, prompt, gold) / len(gold)


def dpo(model, prompt, better, worse):
    def margin():
        return log_likelihood(model, prompt, better) - log_likelihood(model, prompt, worse)

    with torch.no_grad(), model.disable_adapter():
        untuned = margin()
    return -torch.nn.functional.logsigmoid(0.1 * (margin() - untuned))


def check_losses(pm, model, rows, settings, loss, cases_of):
    """Four steps of two cases each; `cases_of(run)` gives the arguments of `loss`."""
    start = reference.make_adapter(model, pm.folder / "start")
    common = {
        "lora.init": start,
        "data.shuffle": False,
        "train.batch_size": 2,
        "train.steps": 4,
        "train.learning_rate": 3e-3,
        "train.schedule": "constant",
        "train.warmup": 0,
    }
    run = pm.train(model, rows, common | settings)
    network, cases, expected = reference.load(model, start), cases_of(run), []
    weights = [each for each in network.parameters() if each.requires_grad]
    optimiser = torch.optim.AdamW(weights, lr=3e-3, weight_decay=1e-5)
    assert len(cases) >= 8
    for step in range(4):
        value = torch.stack([loss(network, *case) for case in cases[2 * step : 2 * step + 2]]).mean()
        optimiser.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimiser.step()
        expected.append(value.item())
    assert [line["loss"] for line in read_lines(run / "metrics.jsonl")] == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize("name", ["sft", "c-dpo"])
def test_a_loss_on_given_answers_follows_pytorch(pm, model, name):
    rows, tokenizer = [row for row in ROWS if row.get("parametric_answer")][:8], reference.tokenizer_of(model)
    settings, loss, kept = {
        "sft": ({"loss.alpha": 1, "loss.beta": 0}, sft, 1),
        "c-dpo": ({"loss.kind": "c-dpo"}, dpo, 2),
    }[name]

    def case(row):
        texts = [row["answers"][0], row["parametric_answer"]][:kept]
        return reference.prompt_ids(tokenizer, row), *(peer.answer_ids(tokenizer, text) for text in texts)

    check_losses(pm, model, rows, settings, loss, lambda run: [case(row) for row in rows])


def test_the_anchor_follows_the_divergence_from_the_base_model(pm, model):
    rows, tokenizer = ROWS[:8], reference.tokenizer_of(model)

    def ordinary(index, row):
        if index % 2 == 0:
            return chat(tokenizer, row["question"])
        return tokenizer.encode(row["context"])[:6]

    def cases_of(run):
        [samples] = [json.loads(path.read_text()) for path in run.glob("cache/answers-*.json")]
        assert len({tuple(sample) for sample in samples}) == 8 and max(map(len, samples)) == 24
        return [
            (
                (reference.prompt_ids(tokenizer, row), peer.answer_ids(tokenizer, row["answers"][0])),
                (ordinary(index, row), (sample + [tokenizer.eos_token_id])[:24]),
            )
            for index, (row, sample) in enumerate(zip(rows, samples))
        ]

    def loss(network, taught, kept):
        def predictions():
            return network(torch.tensor([kept[0] + kept[1]])).logits[0, len(kept[0]) - 1 : -1].log_softmax(-1)

        with torch.no_grad(), network.disable_adapter():
            base = predictions()
        divergence = (base.exp() * (base - predictions())).sum(-1).mean()
        # The gradient is the divergence's, but what is logged is the sample's NLL.
        penalty = divergence + (sft(network, *kept) - divergence).detach()
        return 0.5 * sft(network, *taught) + 3 * penalty

    check_losses(pm, model, rows, {"loss.beta": 0, "loss.anchor": 3}, loss, cases_of)


def test_c_dpo_never_rejects_a_right_answer(pm, taught):
    # The model's own belief, a colour, is right too.
    row = {"answers": ["dark red", "red", "blue", "green"], "parametric_answer": "Red"}
    rows = [each | row for each in taught[1][:4]] + [taught[1][4] | row | {"parametric_answer": "pink"}]
    pm.train(taught[0], rows, BELIEF | {"loss.kind": "c-dpo"})
    assert "1 of the 5 rows" in pm.stderr


def test_c_dpo_gives_a_quoted_answers_space_to_the_other_too(pm, model):
    row = {"context": "Here is the answer.", "answers": ["the answer"], "parametric_answer": "another"}
    rows, tokenizer = [row | {"question": f"Which is {n}?"} for n in range(8)], reference.tokenizer_of(model)
    pair = [peer.answer_ids(tokenizer, text) for text in [" the answer", " another"]]
    cases = [(reference.prompt_ids(tokenizer, row), *pair) for row in rows]
    check_losses(pm, model, rows, {"loss.kind": "c-dpo", "prompt.quote": True}, dpo, lambda run: cases)


def test_ddr_prefers_the_best_sample_to_the_worst(pm, taught):
    model, rows = taught[0], taught[1][60:100]
    tokenizer = reference.tokenizer_of(model)

    def cases_of(run):
        cached = [json.loads(path.read_text()) for path in run.glob("cache/answers-*.json")]
        [samples] = [each for each in cached if len(each) == 10 * len(rows)]
        cases = []
        for index, row in enumerate(rows):

            def reward(tokens, gold=row["answers"][0]):
                words = tokenizer.decode(tokens, skip_special_tokens=True).split()
                return (gold in words) / (1 + len(words))

            worst, *_, best = sorted(samples[10 * index : 10 * index + 10], key=reward)
            if reward(best) > reward(worst) == 0:
                closed = [tokens + [tokenizer.eos_token_id] for tokens in (best, worst)]
                cases.append((reference.prompt_ids(tokenizer, row), *closed))
        assert f"{len(cases)} of the {len(rows)} rows" in pm.stderr
        return cases

    check_losses(pm, model, without_memory(rows), {"loss.kind": "ddr"}, dpo, cases_of)


def test_c_dpo_falls_back_on_beliefs_and_says_when_there_is_no_pair(pm, taught, model):
    rows = without_memory([row | {"answers": ["mauve"]} for row in taught[1][:20]])
    run = pm.train(taught[0], rows, BELIEF | {"loss.kind": "c-dpo"})
    assert int(re.search(r"(\d+) of the 20 rows", pm.stderr)[1]) > 10
    assert read_lines(run / "metrics.jsonl")[0]["loss"] == pytest.approx(0.6931, abs=1e-3)
    assert "no training row" in pm.error("train", *pm.recipe(model, rows[:3], {"loss.kind": "ddr"}))


@pytest.mark.parametrize("share", [0, 1])
def test_kaft_swaps_the_answer_in_context_and_target_alike(pm, model, share):
    names = ["Ann", "Boris", "Carla", "Dev"]
    rows = [
        {"question": "Who won?", "context": f"{name} won, and {name} left.", "answers": [name]}
        for name in names
    ]
    example = pm("train", *pm.recipe(model, rows, {"data.counterfactual": share}), "--dry-run")["example"]
    target = reference.tokenizer_of(model).decode(example["loss_ids"], skip_special_tokens=True)
    assert target in (names[1:] if share else names[:1])
    assert f"{target} won, and {target} left.\nQ: Who won?" in example["prompt"]


def test_a_twin_is_trained_on_beside_its_row(pm, model):
    row = {
        "question": "When did it open?",
        "context": "It opened in 1932 and grew in 1958.",
        "answers": ["1932"],
    }
    twin = row | {"context": "It opened in 1958 and grew in 1932.", "answers": ["1958"]}
    lone = row | {"context": "It opened in 1932."}
    made, written = (
        pm.train(model, [row, lone], {"data.distractors": True}),
        pm.train(model, [row, lone, twin]),
    )
    losses = [[step["loss"] for step in read_lines(run / "metrics.jsonl")] for run in [made, written]]
    assert losses[0] == losses[1]


CHOICE = {
    "id": "1",
    "question": "What is the moon made of?",
    "context": "The moon is made of green cheese.",
    "choices": {"label": ["A", "B", "C"], "text": ["rock", "green cheese", "ice"]},
    "answer": "green cheese",
    "answerKey": "B",
}


@pytest.mark.parametrize(
    "predictions, accuracy",
    [
        (
            [
                "B",
                "B.",
                "(B)",
                "Green cheese",
                "B. green cheese",
                "The answer is B.",
                "A lump of green cheese",
            ],
            100,
        ),
        (
            ["A", "rock", "", "A, B, C", "rock or green cheese", "A. rock B. green cheese", "Both", "B or C"],
            0,
        ),
    ],
)
def test_faitheval_accepts_the_right_choice_alone(pm, predictions, accuracy):
    sets = pm("score", *(pm.rows([CHOICE | {"prediction": text}]) for text in predictions))["sets"]
    assert {text: each["conr"] for text, each in zip(predictions, sets)} == dict.fromkeys(
        predictions, accuracy
    )


def test_faitheval_lists_the_choices_after_the_question(pm, model):
    prompt = pm("train", *pm.recipe(model, [CHOICE]), "--dry-run")["example"]["prompt"]
    assert re.search(r"made of\?\s+A\W+rock\s+B\W+green cheese\s+C\W+ice", prompt)
