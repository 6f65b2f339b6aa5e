"""The training loop, recipes and the run folder."""

import json
import re
import shlex
import time

import pytest
import reference
from conftest import BELIEF, edit_json, read_lines
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import ROOT, ROWS


def figures(run, key):
    return [step[key] for step in read_lines(run / "metrics.jsonl")]


def test_a_cosine_run_ends_with_the_peers_adapter(pm, model):
    start, rows = reference.make_adapter(model, pm.folder / "start"), ROWS[:82]
    settings = {
        "data.shuffle": False,
        "mute.layers": [3],
        "mute.lambda": 0.5,
        "lora.init": start,
        "loss.margin": [2, 2],
        "train.steps": None,
        "train.epochs": 1,
        "train.learning_rate": 1e-3,
        "export.formats": ["adapter"],
    }
    run = pm.train(model, rows, settings)
    options = [
        "--dtype",
        "float32",
        "--batch",
        4,
        "--lr",
        1e-3,
        "--gamma",
        2,
        "--cosine",
        "--layers",
        3,
        "--lam",
        0.5,
    ]
    theirs = reference.peer(
        "train",
        "--model",
        model,
        "--data",
        pm.rows(rows),
        "--adapter",
        start,
        "--out",
        pm.folder / "peer",
        *options,
    )
    assert figures(run, "loss") == pytest.approx([step["loss"] for step in theirs["steps"]], rel=2e-3)
    ours = load_file(run / "adapter/adapter_model.safetensors")
    for name, tensor in load_file(pm.folder / "peer/adapter_model.safetensors").items():
        assert (ours[name] - tensor).abs().max() < 2e-4, name


def test_the_margin_rises_linearly(pm, model):
    run = pm.train(model, ROWS[:4], {"loss.margin": [20, 24], "train.steps": 5, "train.learning_rate": 0})
    kpo = figures(run, "kpo")
    assert [value - kpo[0] for value in kpo] == pytest.approx([0, 1, 2, 3, 4], abs=1e-4)


@pytest.mark.parametrize("precision", ["f32", "bf16"])
def test_a_run_killed_in_its_second_epoch_ends_the_same(pm, model, precision):
    settings = {"train.steps": None, "train.epochs": 2, "train.save_every": 7, "export.formats": ["adapter"]}
    whole = pm.train(model, ROWS[:400], settings, precision=precision)
    args = pm.recipe(model, ROWS[:400], settings)
    run, process = args[-1], pm.start("train", *args, "--precision", precision)
    log = run / "metrics.jsonl"
    while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 115):
        time.sleep(0.002)
    process.kill()
    process.communicate()
    pm("export", run, "--format", "adapter", "--out", run / "adapter")  # Stale once the run goes on.
    pm.env = {"RAYON_NUM_THREADS": "3"}
    pm("train", *args, precision=precision)
    resumed = int(re.search(r"Resuming after step (\d+)", pm.stderr)[1])
    assert resumed > 100 and resumed % 7 == 0

    for name in ["checkpoint.safetensors", "adapter/adapter_model.safetensors"]:
        assert (run / name).read_bytes() == (whole / name).read_bytes()
    assert figures(run, "step") == list(range(1, 201)) and figures(run, "loss") == figures(whole, "loss")
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("train/loss")
    assert [(event.step, event.value) for event in events] == list(zip(range(1, 201), figures(whole, "loss")))


def test_a_finished_run_is_measured_in_other_ways_without_training(pm, model):
    args = pm.recipe(model, ROWS[:8], {"data.eval": [pm.rows(ROWS[8:10])]})
    [first] = pm("train", *args)["sets"]
    changes = ["scoring=parammute", "role=system", "temperature=1", "lambda=0"]
    [again] = pm("train", *args, *(f"--set=eval.{change}" for change in changes))["sets"]
    assert "already finished" in pm.stderr
    assert "λ" not in again["name"] and again["rows"] == first["rows"]  # Nothing is muted.


def test_a_diverging_run_stops_and_keeps_a_good_checkpoint(pm, model):
    settings = {"train.steps": 50, "train.save_every": 1, "train.learning_rate": 1, "train.weight_decay": 1e3}
    args = pm.recipe(model, ROWS[:8], settings)
    assert "not finite" in pm.error("train", *args)
    assert all(loss is not None for loss in figures(args[-1], "loss"))
    assert all(None not in row["logits"] for row in pm.inspect(args[-1], ROWS[:2]))


def outcome(pm, model, rows, settings):
    run = pm.train(model, rows, settings)
    layers = json.loads((run / "layers.json").read_text()) | {"seconds": 0}
    files = [
        "checkpoint.safetensors",
        "eval/results.json",
        "eval/predictions.jsonl",
        "eval/side-effects.json",
        "adapter/adapter_config.json",
    ]
    validated = ["validation_nll" in step for step in read_lines(run / "metrics.jsonl")]
    return layers, validated, [(run / name).read_bytes() for name in files if (run / name).exists()]


def test_each_recipe_key_changes_the_result(pm, taught, models):
    model, rows = taught
    # Only a substring of the answers, so the scorings disagree.
    test = pm.rows([row | {"answers": ["e"]} for row in rows[:40]])
    base = {
        "data.eval": [test],
        "mute.layers": None,
        "mute.tolerance": 0.05,
        "locate.band": [0.3, 1],
        "train.steps": 4,
    }
    belief, pinned = BELIEF, {"mute.layers": [4]}
    # A random model's answers move with anything.
    touchy = pinned | {"model": models["qwen2"], "data.eval_limit": 4}
    others = {"question": "Why?", "context": "So.", "answers": ["blue"], "parametric_answer": "red"}
    wide = pm.rows([row | {f"other {part}": value for part, value in others.items()} for row in rows[:40]])
    columns = pinned | {"data.train": [wide], "data.eval": [wide]}
    forgetful = pm.rows(
        [{part: row[part] for part in ["question", "context", "answers"]} for row in rows[:40]]
    )
    # A swap needs the answer in the context.
    extractive = pinned | {"data.train": [pm.rows(ROWS[:40])]}
    changes = {
        "model": (models["qwen2"], pinned),
        "seed": 1,
        "data.train": [pm.rows(rows[1:])],
        "data.eval": [pm.rows(rows[:9])],
        "data.limit": 150,
        "data.eval_limit": 5,
        "data.validation": (20, pinned),
        "data.counterfactual": (0.5, extractive),
        "data.distractors": (True, extractive),
        **{f"data.columns.{part}": (f"other {part}", columns) for part in others},
        "data.shuffle": False,
        "data.max_tokens": 70,
        "prompt.with_context": "{question} {context}",
        "prompt.closed_book": "{question}",
        "prompt.system": "Hi",
        "prompt.quote": (True, extractive),
        "locate.labels": ("belief", BELIEF | {"locate.labels": None}),
        "locate.rows": 120,
        "locate.ratio": "summed",
        "locate.rule": "unrestricted",
        "locate.band": [0.5, 1],
        "locate.belief_prompt": ("Be brief, please.\nQ: {question}\nA: ", belief),
        "locate.samples": (1, belief),
        "locate.temperature": (0.05, belief),
        "mute.layers": [2],
        "mute.count": 2,
        "mute.lambda": 0.95,
        "mute.tolerance": 10,
        "mute.part": ("attention", pinned),
        "mute.place": "bottom",
        "lora.rank": 2,
        "lora.alpha": 20,
        "lora.init": reference.make_adapter(model, pm.folder / "start", lora_alpha=5),
        "loss.kind": ("c-dpo", extractive),
        "loss.dpo_beta": (2, extractive | {"loss.kind": "c-dpo"}),
        "loss.anchor": (0.2, pinned),
        "loss.alpha": 1,
        "loss.beta": 0.1,
        "loss.margin": [0, 0],
        "train.batch_size": 3,
        "train.steps": 5,
        "train.epochs": (1, {"train.steps": None}),
        "train.learning_rate": 0.02,
        "train.schedule": "constant",
        "train.schedule_steps": 9,
        "train.warmup": 0.5,
        "train.weight_decay": 0.1,
        "train.max_grad_norm": 1e-3,
        "train.validate_every": (3, pinned | {"data.validation": 20}),
        "eval.max_new_tokens": (1, pinned),
        "eval.scoring": "confiqa",
        "eval.role": ("system", touchy),
        "eval.temperature": 3,
        "eval.method": ("closed-book", touchy),
        "eval.lambda": (9, touchy),
        "eval.noise": (1, touchy),
        "eval.elicit": (True, pinned | belief | {"data.eval": [forgetful]}),
        "eval.side_effects": (True, pinned),
        "eval.tasks": ([pm.rows([{"text": rows[0]["context"]}])], pinned),
        "export.formats": ["adapter"],
    }
    documented = re.findall(
        r"^\| `([a-z_.]+)(?<!toml)` \|", (ROOT / "docs/recipes.md").read_text(), re.MULTILINE
    )
    # The test that kills a run covers `save_every`.
    assert set(documented) - set(changes) == {"train.save_every"}
    unchanged, ignored = {"{}": outcome(pm, model, rows, base)}, []
    assert outcome(pm, model, rows, base) == unchanged["{}"]
    for key, change in changes.items():
        value, needs = change if isinstance(change, tuple) else (change, {})
        if str(needs) not in unchanged:
            unchanged[str(needs)] = outcome(pm, model, rows, base | needs)
        if outcome(pm, model, rows, base | needs | {key: value}) == unchanged[str(needs)]:
            ignored.append(key)
    assert not ignored


def test_a_wrong_recipe_fails_before_any_download(pm):
    pm.env = {"HF_HUB_OFFLINE": "1"}
    for change, named in [
        ("train.epoch=1", "`train.epochs`"),
        ("mute.lambda=-1", "mute.lambda"),
        ("data.train=gone.jsonl", "gone.jsonl"),
    ]:
        assert named in pm.error("train", "--recipe", "llama3-8b.toml", "--set", change)
    assert not list(pm.folder.iterdir())


def test_the_resolved_recipe_repeats_the_run(pm, taught):
    run = pm.train(*taught, {"mute.layers": None, "train.batch_size": None, "train.learning_rate": None})
    pm("train", "--recipe", run / "recipe.toml", "--out", run)
    assert "already finished" in pm.stderr
    pm("train", "--recipe", run / "recipe.toml", "--out", "again")
    assert (pm.folder / "again/checkpoint.safetensors").read_bytes() == (
        run / "checkpoint.safetensors"
    ).read_bytes()


def test_a_used_folder_refuses_other_settings_data_or_weights(pm, model, models):
    model, data = pm.copy(model), pm.rows(ROWS[:8])
    args = pm.recipe(model, [], {"data.train": [data], "data.eval": [data]})
    first = pm("train", *args)
    assert "8 ask a question that training also asks" in pm.stderr
    assert pm("train", *args) == first
    assert "train.steps: 3 → 4" in pm.error("train", *args, "--set", "train.steps=4")
    original = data.read_text()
    data.write_text(original.replace("Ford", "Fiat"))
    assert "the data" in pm.error("train", *args)
    data.write_text(original)
    shard = sorted(model.glob("*.safetensors"))[0]
    weights, config = bytearray(shard.read_bytes()), model / "config.json"
    weights[len(weights) // 2] ^= 1
    for path, changed in [(shard, weights), (config, config.read_bytes().replace(b"5000.0", b"6000.0"))]:
        original = path.read_bytes()
        path.write_bytes(changed)
        assert "weights or config have changed" in pm.error("train", *args)
        assert "are not those" in pm.error("ask", "--model", args[-1], "Why?")
        path.write_bytes(original)

    assert (
        pm("train", *args, "--set", f"model={pm.copy(model)}", "--set", f"data.train={pm.rows(ROWS[:8])}")
        == first
    )
    edit_json(args[-1] / "layers.json", layers=[1])
    assert "undo the change" in pm.error("train", *args)


def test_a_run_keeps_its_templates_date(pm, model):
    model = pm.copy(model)
    template = model / "chat_template.jinja"
    template.write_text("{{ strftime_now('%d %b') }}" + template.read_text())
    args = pm.recipe(model, ROWS[:8])
    for zone in ["XXX+12", "XXX-14"]:
        pm.env = {"TZ": zone}
        pm("train", *args)
    assert "already finished" in pm.stderr


def test_a_run_that_failed_early_takes_its_remedy(pm, model):
    args = pm.recipe(model, ROWS[:8], {"mute.layers": None})
    for dry_run in [["--dry-run"], []]:
        assert "pin `mute.layers`" in pm.error("train", *args, *dry_run)
    assert pm("train", *args, "--set", "mute.layers=3")["layers"] == [3]


def test_a_dry_run_finds_what_would_fail_later(pm, model):
    unanswerable = pm.rows([ROWS[0] | {"question": "Why? " * 600}])
    assert "row 1" in pm.error(
        "train", *pm.recipe(model, ROWS[:8], {"data.eval": [unanswerable]}), "--dry-run"
    )
    assert "cannot write" in pm.error("train", *pm.recipe(model, ROWS[:8])[:-1], unanswerable, "--dry-run")


def test_a_run_overwrites_nothing_of_anothers(pm, model):
    args = pm.recipe(model, ROWS[:8])
    args[-1].mkdir()
    (args[-1] / "metrics.jsonl").write_text("mine")
    assert "not a run folder" in pm.error("train", *args)
    assert [path.read_text() for path in args[-1].iterdir()] == ["mine"]


def test_the_seed_reproduces_the_held_out_rows(pm, model):
    def held_out(seed):
        run = pm.train(model, ROWS[:200], {"data.eval": None, "seed": seed, "train.steps": 1})
        return [(row["context"], row["question"]) for row in read_lines(run / "eval/predictions.jsonl")]

    held = held_out(0)
    assert len(held) == 20 and held == held_out(0) != held_out(1)
    contexts = {context for context, _ in held}
    assert sum(row["context"] in contexts for row in ROWS[:200]) == 20


def test_a_run_that_ends_worse_says_so_first(pm, taught):
    model, rows = taught
    wrong = [row | {"answers": ["purple"]} for row in rows]
    right = rows[0] | {"answers": pm.answers(model, rows[:1])}
    one_right = [right] + [
        row | {"answers": ["mauve"], "context": f"{i}."} for i, row in enumerate(rows[:20])
    ]
    sets = [pm.rows(rows), pm.rows(one_right)]
    out = pm.text("train", *pm.recipe(model, wrong, {"data.eval": sets, "train.steps": 30}))
    warnings = [line for line in out.splitlines() if "This run ends worse than its base model" in line]
    assert out.startswith(warnings[0])
    assert ["(within noise)" in line for line in warnings] == [False, True]
    assert "Worse:" in out and "parammute ask --model" in out


def test_a_dry_run_shows_the_loss_tokens_and_writes_nothing(pm, model):
    args = pm.recipe(model, ROWS[:8])
    out = pm.text("train", *args, "--dry-run")
    assert "⟦<|eot_id|>⟧" in out and "of memory" in out and "8 rows" in pm.stderr
    assert not args[-1].exists()


@pytest.mark.parametrize("command", [["train", "--dry-run"], ["locate"]])
def test_the_command_that_is_suggested_keeps_every_option(pm, taught, command):
    args = [*pm.recipe(*taught), "--set", "prompt.system=locate it", "--device", "cpu", "--memory", "8GiB"]
    suggested = pm.text(*command, *args).splitlines()[-1]
    assert shlex.split(suggested) == ["parammute", "train", *map(str, args)]
