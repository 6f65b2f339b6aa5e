"""GGUF exports, in gguf-py and llama.cpp."""

import contextlib
import json
import shutil
import socket
import subprocess
import time
import urllib.request

import gguf
import numpy as np
import pytest
import reference
import torch
from reference import SMOL
from tiny import ROWS

MUTED = {"mute.layers": [2, 4], "mute.lambda": 0.5}
AWKWARD = {"question": "Combien ?", "context": "In 1984,\n\n  it's 12,345 cafés — 北京 🙂", "answers": ["x"]}
needs_llama = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH")


@contextlib.contextmanager
def served(path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def call(route, **body):
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", json.dumps(body).encode())
        return json.load(urllib.request.urlopen(request))

    options = f"--host 127.0.0.1 --port {port} -c 512 -np 1 -t 1 -ctk f32 -ctv f32 -fa off --no-warmup"
    log = path.with_suffix(".log")
    with log.open("w") as out:
        server = subprocess.Popen(["llama-server", "-m", path, *options.split()], stdout=out, stderr=out)
    try:
        while True:
            assert server.poll() is None, log.read_text(errors="replace")
            with contextlib.suppress(OSError):
                call("tokenize", content="")
                break
            time.sleep(0.05)
        yield call
    finally:
        server.kill()
        server.wait()


def turn(row):
    return [{"role": "user", "content": reference.prompt(row)}]


def chat_ids(call, row):
    text = call("apply-template", messages=turn(row))["prompt"]
    return call("tokenize", content=text, add_special=True)["tokens"]


@pytest.mark.parametrize(("form", "kind"), [("gguf", "F16"), ("gguf-q8_0", "Q8_0")])
def test_tensors_are_the_merged_weights_as_gguf_py_rounds_them(pm, models, form, kind):
    run = pm.train(models["qwen3"], ROWS[:8], MUTED | {"export.formats": ["merged"]})
    pm("export", run, "--format", form, "--out", "tuned.gguf")
    assert 'FROM "./tuned.gguf"' in (pm.folder / "tuned.Modelfile").read_text()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 6)
    weights = reference.load(run / "merged").named_parameters()
    merged = {names.get_name(name, [".weight"]): tensor.detach().numpy() for name, tensor in weights}
    tensors = gguf.GGUFReader(pm.folder / "tuned.gguf").tensors
    assert {tensor.name for tensor in tensors} == merged.keys()
    for tensor in tensors:
        exact = merged[tensor.name]
        assert tensor.tensor_type.name == (kind if exact.ndim == 2 else "F32"), tensor.name
        assert np.array_equal(tensor.data, gguf.quantize(exact, tensor.tensor_type)), tensor.name


@needs_llama
@pytest.mark.parametrize("name", ["llama3", "qwen2", "qwen3", "llama2", "mistral"])
def test_llama_cpp_gives_each_familys_tokens_and_probabilities(pm, models, name):
    run = pm.train(models[name], ROWS[:8], MUTED | {"export.formats": ["gguf"]})
    # Mistral's file is limited to its window.
    rows = [AWKWARD | {"question": "It", "context": "the"}] + [AWKWARD, ROWS[20]] * (name != "mistral")
    tokenizer = reference.tokenizer_of(models[name])
    with served(run / "gguf/model.gguf") as call:
        for row, ours in zip(rows, pm.inspect(run, rows)):
            if name in ["llama2", "mistral"]:
                # Plain text, since llama.cpp puts a space after each control token.
                text = reference.prompt(AWKWARD)
                assert call("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)
            else:
                assert chat_ids(call, row) == ours["prompt"]
            prompt = ours["prompt"]
            # The grammar keeps the one token valid UTF-8, which the server needs to report on it.
            answer = call(
                "completion", prompt=prompt, n_predict=1, n_probs=5, temperature=0, grammar="root ::= [a-z]+"
            )
            top = answer["completion_probabilities"][0]["top_logprobs"]
            expected = (
                torch.tensor(ours["logits"]).view(len(ours["answer"]) + 1, -1)[0].log_softmax(0).tolist()
            )
            assert [each["logprob"] for each in top] == pytest.approx(
                [expected[each["id"]] for each in top], abs=0.03
            )
            assert top[0]["logprob"] == pytest.approx(max(expected), abs=0.03)


@needs_llama
def test_llama_cpp_gives_a_tuned_real_models_answers(pm):
    settings = {"mute.layers": [20], "mute.lambda": 0.5, "train.steps": 8, "train.learning_rate": 3e-3}
    run = pm.train(SMOL, ROWS[:32], settings | {"loss.beta": 0}, precision="bf16")
    rows = [
        {"question": "What is the capital of France?", "context": "The capital of France is Lyon."},
        {"question": "How many cafés are there?", "context": "There are 12,345 cafés."},
    ]
    rows, tokenizer = [row | {"answers": ["x"]} for row in rows], reference.tokenizer_of(SMOL)
    ours = pm.answers(run, rows, "--max-new-tokens", 10)
    assert ours != pm.answers(SMOL, rows, "--max-new-tokens", 10)
    for form in ["gguf", "gguf-q8_0"]:
        pm("export", run, "--format", form, "--out", form)
        with served(pm.folder / form / "model.gguf") as call:
            assert chat_ids(call, AWKWARD) == reference.prompt_ids(tokenizer, AWKWARD)
            replies = [
                call("v1/chat/completions", messages=turn(row), temperature=0, max_tokens=10) for row in rows
            ]
        assert [reply["choices"][0]["message"]["content"].strip() for reply in replies] == ours
