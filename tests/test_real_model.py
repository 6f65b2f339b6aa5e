"""SmolLM2-135M against the peer, and its exports in the stock libraries."""

import pytest
import reference
import torch
from conftest import read_lines
from reference import SMOL, peer
from safetensors.torch import load_file
from tiny import ROWS

LAYERS = list(range(18, 25))


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    return reference.make_adapter(SMOL, tmp_path_factory.mktemp("start"), 0.01, r=16, lora_alpha=16)


@pytest.mark.parametrize("lam", [0.0, 0.4])
def test_three_steps_match_the_peer(pm, start, lam):
    settings = {
        "data.shuffle": False,
        "mute.layers": LAYERS,
        "mute.lambda": lam,
        "lora.rank": 16,
        "lora.init": start,
        "loss.margin": [1, 1],
        "train.learning_rate": 1e-4,
        "train.schedule": "constant",
        "train.warmup": 0,
    }
    ours = read_lines(pm.train(SMOL, ROWS[:12], settings) / "metrics.jsonl")
    options = ["--dtype", "float32", "--style", "published", "--batch", 4, "--lam", lam, "--layers", *LAYERS]
    theirs = peer("train", "--data", pm.rows(ROWS[:12]), "--adapter", start, *options)["steps"]
    for key in ["loss", "kat", "kpo", "grad_norm", "tokens"]:
        assert [step[key] for step in ours] == pytest.approx(
            [step[key] for step in theirs], rel=2e-3, abs=1e-5
        )
    print(
        "largest difference",
        max(abs(a[k] / b[k] - 1) for a, b in zip(ours, theirs) for k in ["loss", "grad_norm"]),
    )


def test_gaps_match_the_peer(pm):
    rows = [row | {"pred": row["answers"][0], "is_faithful": i % 2} for i, row in enumerate(ROWS[:24])]
    ours = pm("locate", *pm.recipe(SMOL, rows))["gap"]
    theirs = peer("gaps", "--data", pm.rows(rows), "--dtype", "float32")["gap"]
    assert ours == pytest.approx(theirs, abs=1e-4)
    print("largest difference", max(abs(a - b) for a, b in zip(ours, theirs)))


def test_greedy_answers_match_the_peer(pm):
    options = ["--dtype", "float32", "--layers", 19, 20, "--lam", 0.5]
    theirs = peer("generate", "--data", pm.rows(ROWS[:16]), *options)["predictions"]
    assert pm.answers(SMOL, ROWS[:16], "--mute", "19,20", "--lambda", 0.5) == theirs


@pytest.fixture(scope="module")
def error_of(start):
    """Of a gradient on the first rows, from PyTorch's in f32."""
    exact = reference.gradients(reference.load(SMOL, start), reference.tokenizer_of(SMOL), ROWS[:4])
    size = sum(g.square().sum() for g in exact.values())
    return lambda found: (sum((found[k] - g).square().sum() for k, g in exact.items()) / size).sqrt()


def default_gradient(pm, start):
    pm.inspect(start, ROWS[:4], pm.folder / "gradient", 1024, 30, precision="bf16")
    return load_file(pm.folder / "gradient/adapter_model.safetensors")


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="this CPU has no bf16")
def test_bf16_stays_closer_to_f32_than_pytorchs(pm, start, error_of):
    stock = reference.load(SMOL, start, torch.bfloat16)
    theirs = error_of(reference.gradients(stock, reference.tokenizer_of(SMOL), ROWS[:4]))
    ours = error_of(default_gradient(pm, start))
    assert ours <= theirs
    print("gradient errors", ours, theirs)


def test_16_bit_integers_stay_close_to_f32(pm, start, error_of):
    pm.env = {"PARAMMUTE_NO_AVX512": "1"}
    error = error_of(default_gradient(pm, start))
    assert error < 0.01  # PyTorch's bf16 has been off by 4 to 12%.
    print("gradient error", error)


def test_both_exports_give_the_runs_answers(pm):
    settings = {
        "mute.layers": [19, 20, 21],
        "mute.lambda": 0.3,
        "lora.rank": 16,
        "train.steps": 8,
        "train.learning_rate": 1e-3,
        "export.formats": ["adapter", "merged"],
    }
    run, rows, tokenizer = pm.train(SMOL, ROWS[:32], settings), ROWS[100:108], reference.tokenizer_of(SMOL)
    ours = pm.answers(run, rows)
    assert ours != pm.answers(SMOL, rows)
    assert (
        reference.answers(reference.load(run / "merged"), reference.tokenizer_of(run / "merged"), rows)
        == ours
    )
    assert (
        reference.answers(reference.load(SMOL, run / "adapter").merge_and_unload(), tokenizer, rows) == ours
    )
