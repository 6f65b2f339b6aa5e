"""Each family's tiny checkpoint against transformers and PEFT."""

import json

import pytest
import reference
import torch
from conftest import edit_json
from safetensors.torch import load_file, save_file
from tiny import ROWS


@pytest.mark.parametrize("env", [{}, {"PARAMMUTE_NO_AVX512": "1"}])
def test_tokens_and_logits_are_transformers(pm, family, env):
    pm.env = env
    ours, tokenizer = pm.inspect(family, ROWS[:5]), reference.tokenizer_of(family)
    assert [row["prompt"] for row in ours] == [reference.prompt_ids(tokenizer, row) for row in ROWS[:5]]
    assert reference.logits_error(reference.load(family), ours) < 2e-4


def test_greedy_answers_are_transformers(pm, family):
    theirs = reference.answers(reference.load(family), reference.tokenizer_of(family), ROWS[:6])
    assert pm.answers(family, ROWS[:6]) == theirs
    asked = pm("ask", "--model", family, "--context", ROWS[0]["context"], ROWS[0]["question"])
    assert asked["answer"] == theirs[0]


def test_every_gradient_is_pefts_however_the_batch_is_divided(pm, family):
    adapter, rows = reference.make_adapter(family, pm.folder / "adapter"), ROWS[:9]
    theirs = reference.gradients(reference.load(family, adapter), reference.tokenizer_of(family), rows)
    for division in [(10_000, 6), (1, 6), (400, 4), (10_000, 1)]:
        out = pm.fresh("gradient")
        pm.inspect(adapter, rows, out, *division)
        ours = load_file(out / "adapter_model.safetensors")
        assert ours.keys() == theirs.keys()
        for name, gradient in theirs.items():
            assert (ours[name] - gradient).norm() < 1e-3 * gradient.norm(), (name, division)


def test_the_older_layout_of_rope_loads(pm, model):
    older = pm.copy(model)
    rope = json.loads((older / "config.json").read_text())["rope_parameters"]
    edit_json(
        older / "config.json", rope_parameters=None, rope_theta=rope.pop("rope_theta"), rope_scaling=rope
    )
    assert reference.logits_error(reference.load(model), pm.inspect(older, ROWS[:2])) < 2e-4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "yarn"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"model_type": "gemma"}, "gemma"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_hidden_layers": 7}, "lacks the tensor model.layers.6"),
        ({"num_hidden_layers": 5}, "model.layers.5"),
        ({"intermediate_size": 99}, "gate_proj.weight has the shape [100, 48]"),
        ({"num_attention_heads": 0}, "config.json"),
    ],
)
def test_a_config_that_changes_the_maths_is_refused_by_name(pm, model, change, named):
    changed = pm.copy(model)
    edit_json(changed / "config.json", **change)
    assert named in pm.error("ask", "--model", changed, "Why?")


def test_a_forked_architecture_needs_its_muting(pm, model):
    fork, stock = pm.copy(model), reference.load(model)
    edit_json(fork / "config.json", architectures=["LlamaForCausalLM_w_act_inhibit"])
    message = pm.error("ask", "--model", fork, "Why?")
    assert "LlamaForCausalLM_w_act_inhibit" in message and "--mute" in message
    for layer in [2, 3]:
        stock.model.layers[layer].mlp.down_proj.weight.data.zero_()
    theirs = reference.answers(stock, reference.tokenizer_of(model), ROWS[:3])
    assert pm.answers(fork, ROWS[:3], "--mute", "2,3") == theirs


def test_a_base_that_has_moved_is_given_by_name(pm, model):
    base = pm.copy(model)
    adapter, run = reference.make_adapter(base, pm.folder / "adapter"), pm.train(base, ROWS[:8])
    tuned = pm.answers(run, ROWS[:3])
    moved = base.rename(pm.folder / "moved")
    for lost in [adapter, run]:
        assert "--base" in pm.error("ask", "--model", lost, "Why?")
    theirs = reference.answers(reference.load(moved, adapter), reference.tokenizer_of(moved), ROWS[:3])
    assert pm.answers(adapter, ROWS[:3], "--base", moved) == theirs
    assert pm.answers(run, ROWS[:3], "--base", moved) == tuned


def test_a_truncated_shard_is_named(pm, model):
    shard = sorted(pm.copy(model).glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-7])
    assert shard.name in pm.error("ask", "--model", shard.parent, "Why?")


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"use_rslora": True},
        {"target_modules": ["q_proj", "v_proj"]},
        {"layers_to_transform": [1, 4]},
    ],
)
@pytest.mark.parametrize("family", ["llama3", "bare", "qwen3"], indirect=True)
def test_adapter_options_match_peft(pm, family, options):
    adapter = reference.make_adapter(family, pm.folder / "adapter", **options)
    assert reference.logits_error(reference.load(family, adapter), pm.inspect(adapter, ROWS[:2])) < 2e-4


@pytest.mark.parametrize(
    "option",
    [
        {"rank_pattern": {"q_proj": 2}},
        {"alpha_pattern": {"q_proj": 2}},
        {"init_lora_weights": "pissa"},
        {"modules_to_save": ["lm_head"]},
        {"bias": "all"},
        {"an_option_of_the_future": True},
    ],
)
def test_other_adapter_options_are_refused_by_name(pm, model, option):
    adapter = reference.make_adapter(model, pm.folder / "adapter")
    edit_json(adapter / "adapter_config.json", **option)
    assert next(iter(option)) in pm.error("ask", "--model", adapter, "Why?")


def test_an_unused_or_missing_adapter_tensor_is_named(pm, model):
    adapter = reference.make_adapter(model, pm.folder / "adapter")
    path = adapter / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    a, b = (f"base_model.model.model.layers.2.mlp.up_proj.lora_{part}.weight" for part in "AB")
    for changed, named in [
        (tensors | {"stray.weight": torch.ones(1)}, "stray.weight"),
        ({"other." + name: tensor for name, tensor in tensors.items()}, "other.base_model"),
        ({name: tensor for name, tensor in tensors.items() if name != b}, b),
        ({name: tensor for name, tensor in tensors.items() if name not in (a, b)}, a),
    ]:
        save_file(changed, path)
        assert named in pm.error("ask", "--model", adapter, "Why?")
