#!/usr/bin/env python3
"""The three probes with PyTorch hooks: the yardstick for their numbers and their speed.

Reads the prompts of a `readings.jsonl`, tokenises them itself, and prints one JSON object.
Tracing batches its noise samples, as ROME does; knockout batches its windows.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

Curves = dict[str, list[float]]
Hook = Callable[..., Any]


@dataclass
class Prompt:
    ids: torch.Tensor
    target: int
    subject: range
    context: range
    attribute: range

    def spans(self) -> dict[str, range]:
        return {
            name: span for name, span in [("subject", self.subject), ("attribute", self.attribute)] if span
        }


def tokenise(tokenizer: Any, text: str, fact: dict[str, str], attribute: str) -> Prompt:
    encoding = tokenizer(f"{text} {attribute}", return_offsets_mapping=True)

    def span(start: int, length: int) -> range:
        hit = [
            i for i, (a, b) in enumerate(encoding.offset_mapping) if max(a, start) < min(b, start + length)
        ]
        return range(hit[0], hit[-1] + 1) if hit else range(0)

    context, end = text[: -len(fact["prompt"])], span(len(text) + 1, len(attribute))[0]
    return Prompt(
        torch.tensor([encoding.input_ids[:end]]),
        encoding.input_ids[end],
        span(len(context) + fact["prompt"].index(fact["subject"]), len(fact["subject"])),
        span(0, len(context) - 1),
        span(context.index(attribute), len(attribute)) if context else range(0),
    )


@contextmanager
def hooked(handles: list[Any]) -> Iterator[None]:
    yield
    for handle in handles:
        handle.remove()


def probabilities(model: Any, prompt: Prompt, copies: int) -> torch.Tensor:
    logits = model(prompt.ids.expand(copies, -1), logits_to_keep=1, use_cache=False).logits
    return logits[:, -1].float().softmax(-1)[:, prompt.target]


def window(layer: int, width: int, layers: int) -> range:
    return range(max(0, layer - width // 2), min(layers, layer + (width + 1) // 2))


def trace(model: Any, prompt: Prompt, noise: torch.Tensor, states: list[str]) -> Curves:
    """Row 0 of each batch is the clean run."""
    layers, first, length = model.model.layers, prompt.subject.start, prompt.ids.shape[1]

    def corrupt(_module: Any, _input: Any, out: torch.Tensor) -> None:
        out[1:] += noise.to(out.dtype)

    def run(modules: list[Any], token: int) -> float:
        def restore(_module: Any, _input: Any, out: Any) -> None:
            state = out[0] if isinstance(out, tuple) else out
            state[1:, token] = state[0, token]

        handles = [module.register_forward_hook(restore) for module in modules]
        with hooked([*handles, model.model.embed_tokens.register_forward_hook(corrupt)]):
            return float(probabilities(model, prompt, 1 + len(noise))[1:].mean())

    def restored(state: str, layer: int) -> list[Any]:
        near = [layers[index] for index in window(layer, 10, len(layers))]
        mlps, attentions = [each.mlp for each in near], [each.self_attn for each in near]
        return {"hidden": [layers[layer]], "mlp": mlps, "attention": attentions}[state]

    end, corrupted, curves = prompt.subject.stop, run([], 0), {}
    groups = {
        "first_subject": [first],
        "middle_subject": range(first + 1, end - 1),
        "last_subject": [end - 1],
        "first_subsequent": range(end, length)[:1],
        "further": range(end + 1, length - 1),
        "last": [length - 1],
    }
    for state in states:
        grid = {
            token: torch.tensor([run(restored(state, layer), token) for layer in range(len(layers))])
            for token in range(first, length)
        }
        for name, tokens in groups.items():
            if tokens:
                curves[f"{state}.{name}"] = (
                    torch.stack([grid[t] for t in tokens]).mean(0) - corrupted
                ).tolist()
    return curves


def contribution(model: Any, prompt: Prompt) -> Curves:
    attentions, config = [layer.self_attn for layer in model.model.layers], model.config
    values: list[torch.Tensor] = []
    with hooked(
        [each.v_proj.register_forward_hook(lambda *call: values.append(call[2][0])) for each in attentions]
    ):
        weights = model(prompt.ids, output_attentions=True, logits_to_keep=1, use_cache=False).attentions
    curves: Curves = {name: [] for name in prompt.spans()}
    for attention, weight, value in zip(attentions, weights, values):
        heads = value.view(len(value), config.num_key_value_heads, -1)
        heads = heads.repeat_interleave(config.num_attention_heads // config.num_key_value_heads, 1)
        output = (attention.dense if hasattr(attention, "dense") else attention.o_proj).weight
        for name, span in prompt.spans().items():
            taken = (weight[0, :, -1].T[span, :, None] * heads[span]).flatten(1) @ output.T
            curves[name].append(float(taken.float().norm(dim=1).max()))
    return curves


def knockout(model: Any, prompt: Prompt) -> Curves:
    layers, length = model.model.layers, prompt.ids.shape[1]
    plain, curves = probabilities(model, prompt, 1), {}

    def block(layer: int, span: range) -> Hook:
        mask = torch.full((len(layers), 1, length, length), -torch.inf, dtype=model.dtype).triu(1)
        rows = [centre for centre in range(len(layers)) if layer in window(centre, 9, len(layers))]
        mask[rows, :, -1, span.start : span.stop] = -torch.inf
        return lambda _module, args, options: (args, options | {"attention_mask": mask})

    for name, span in prompt.spans().items():
        attentions = enumerate(layer.self_attn for layer in layers)
        with hooked(
            [each.register_forward_pre_hook(block(i, span), with_kwargs=True) for i, each in attentions]
        ):
            curves[name] = (probabilities(model, prompt, len(layers)) / plain - 1).tolist()
    return curves


@torch.inference_mode()
def probe(
    instrument: str, model: Any, tokenizer: Any, facts: list[dict[str, str]], folder: Path, states: list[str]
) -> list[Curves]:
    """The curves of each line of the folder's `readings.jsonl`, or of those of its tuned model."""
    lines = [
        json.loads(line) for line in (folder / "readings.jsonl").read_text(encoding="utf-8").splitlines()
    ]
    noise = load_file(folder / "noise.safetensors") if instrument == "trace" else {}
    model.set_attn_implementation("eager" if instrument == "contribution" else "sdpa")
    found = []
    for line in (line for line in lines if line["model"] != "base"):
        text = line["prompt"]["text"]
        fact = max(
            (fact for fact in facts if text.endswith(fact["prompt"])), key=lambda fact: len(fact["prompt"])
        )
        prompt = tokenise(
            tokenizer, text, fact, fact["counterfactual" if line["setting"] == "conflict" else "attribute"]
        )
        if instrument == "trace":
            found.append(trace(model, prompt, noise[f"{line['setting']}.{line['fact']}"], states))
        else:
            found.append({"contribution": contribution, "knockout": knockout}[instrument](model, prompt))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instrument", choices=["trace", "contribution", "knockout"])
    parser.add_argument("--model", required=True)
    parser.add_argument("--facts", type=Path, required=True, help="JSON Lines")
    parser.add_argument("--readings", type=Path, required=True, help="the folder of `parammute probe --out`")
    parser.add_argument("--restore", default="mlp,attention,hidden")
    parser.add_argument("--dtype", default="bfloat16")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    facts = [json.loads(line) for line in args.facts.read_text(encoding="utf-8").splitlines()]
    start = time.perf_counter()
    curves = probe(args.instrument, model, tokenizer, facts, args.readings, args.restore.split(","))
    print(json.dumps({"curves": curves, "seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
