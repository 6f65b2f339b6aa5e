"""What transformers, PEFT and the peer say."""

import contextlib
import io
import json
from unittest import mock

import peer as peer_module
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# White space to Python, but not to Unicode.
SEPARATORS = "\x1c\x1d\x1e\x1f"
TARGETS = [*peer_module.PROJECTIONS, "dense", "fc1", "fc2"]


def peer(*args):
    with mock.patch("sys.argv", ["peer", *map(str, args)]), contextlib.redirect_stdout(io.StringIO()) as out:
        peer_module.main()
    return json.loads(out.getvalue().splitlines()[-1])


def load(model, adapter=None, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True).eval() if adapter else model


def make_adapter(model, folder, spread=0.05, **options):
    """A PEFT adapter in which every matrix matters."""
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"r": 5, "lora_alpha": 8, "target_modules": TARGETS, **options})
    model = peft.get_peft_model(load(model), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name or "magnitude" in name:
            parameter.data += spread * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return folder


def tokenizer_of(model):
    return AutoTokenizer.from_pretrained(model)


def prompt(row, with_context=True):
    return (row["context"] + "\n" if with_context else "") + f"Q: {row['question']}\nA: "


def prompt_ids(tokenizer, row, with_context=True):
    text = prompt(row, with_context)
    if not tokenizer.chat_template:
        return tokenizer.encode(text)
    turn = [{"role": "user", "content": text}]
    chat = tokenizer.apply_chat_template(
        turn, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    return tokenizer.encode(chat, add_special_tokens=False)


@torch.no_grad()
def logits_error(model, inspected):
    """The largest difference between the model's logits and those that `inspect` printed."""
    errors = []
    for row in inspected:
        logits = model(torch.tensor([row["prompt"] + row["answer"]])).logits[0, len(row["prompt"]) - 1 :]
        errors.append((logits.flatten() - torch.tensor(row["logits"])).abs().max())
    return float(torch.stack(errors).max())


def nll(model, tokenizer, row, with_context=True):
    asked, answer = (
        prompt_ids(tokenizer, row, with_context),
        peer_module.answer_ids(tokenizer, row["answers"][0]),
    )
    return model(torch.tensor([asked + answer]), labels=torch.tensor([[-100] * len(asked) + answer])).loss


def loss(model, tokenizer, rows):
    """ParamMute's loss at α = β = 0.5 and γ = 1."""
    kat, closed = (
        torch.stack([nll(model, tokenizer, row, given) for row in rows]) for given in (True, False)
    )
    return (0.5 * kat + 0.5 * torch.relu(1 + kat - closed)).mean()


def gradients(model, tokenizer, rows):
    """By the names that a saved adapter gives its tensors."""
    loss(model, tokenizer, rows).backward()
    return {name.replace(".default", ""): p.grad for name, p in model.named_parameters() if p.requires_grad}


@torch.no_grad()
def answers(model, tokenizer, rows, **options):
    def answer(ids):
        tokens = model.generate(input_ids=torch.tensor([ids]), do_sample=False, max_new_tokens=32, **options)
        text = tokenizer.decode(tokens[0, len(ids) :], skip_special_tokens=True)
        return text.strip("".join(c for c in text if c.isspace() and c not in SEPARATORS))

    return [answer(prompt_ids(tokenizer, row)) for row in rows]
