"""Makes what the benchmark runs on: random-weight checkpoints, and a GGUF file for llama.cpp.

checkpoints.py tiny|135m|1b|8b|gguf FOLDER [--offline]

With --offline a random checkpoint gets a tokenizer made from datasets/, instead of SmolLM2's.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA3 = {
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 8192,
    },
    "135m": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    "1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
SHARDS = 4
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def own_tokenizer() -> Any:
    """Byte-level BPE, learned from the starter's passages, with SmolLM2's first three tokens."""
    source = Path(__file__).resolve().parent.parent / "datasets" / "starter-train.jsonl"
    passages = [json.loads(line)["context"] for line in source.read_text(encoding="utf-8").splitlines()]
    bpe, specials = ByteLevelBPETokenizer(), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    bpe.train_from_iterator(passages, vocab_size=8192, special_tokens=specials, show_progress=False)
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(bpe.to_str()), eos_token=specials[2], chat_template=CHATML
    )


def random_checkpoint(shape: str, folder: Path, offline: bool = False) -> None:
    """Sharded bf16."""
    config = LlamaConfig(**LLAMA3 | SHAPES[shape], rope_theta=500000.0, eos_token_id=2, dtype="bfloat16")
    with torch.device("meta"):
        parameters = list(AutoModelForCausalLM.from_config(config).named_parameters())
    # Drawing eight billion numbers takes minutes, so tensors are windows on one long draw.
    torch.manual_seed(0)
    draw = torch.empty(2 * max(parameter.numel() for _, parameter in parameters), dtype=torch.bfloat16)
    draw.uniform_(-0.035, 0.035)

    def values(shape: torch.Size) -> torch.Tensor:
        start = int(torch.randint(len(draw) // 2, ()))
        return draw[start : start + shape.numel()].view(shape) + (len(shape) == 1)

    folder.mkdir(parents=True, exist_ok=True)
    index: dict[str, str] = {}
    for shard in range(SHARDS):
        file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        part = parameters[shard * len(parameters) // SHARDS : (shard + 1) * len(parameters) // SHARDS]
        save_file(
            {name: values(parameter.shape) for name, parameter in part}, folder / file, {"format": "pt"}
        )
        index |= {name: file for name, _ in part}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    (own_tokenizer() if offline else AutoTokenizer.from_pretrained(SMOL)).save_pretrained(folder)
    config.save_pretrained(folder)


def smol_gguf(folder: Path) -> None:
    """SmolLM2-135M at 16 bits, once as f16 and once as bf16."""
    import gguf

    source = Path(snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"]))
    config = LlamaConfig.from_pretrained(source)
    bpe = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    folder.mkdir(parents=True, exist_ok=True)
    for kind, dtype in [("f16", torch.float16), ("bf16", torch.bfloat16)]:
        out = gguf.GGUFWriter(folder / f"{kind}.gguf", "llama")
        out.add_block_count(config.num_hidden_layers)
        out.add_context_length(config.max_position_embeddings)
        out.add_embedding_length(config.hidden_size)
        out.add_feed_forward_length(config.intermediate_size)
        out.add_head_count(config.num_attention_heads)
        out.add_head_count_kv(config.num_key_value_heads)
        out.add_layer_norm_rms_eps(config.rms_norm_eps)
        out.add_rope_freq_base(config.rope_parameters["rope_theta"])
        out.add_tokenizer_model("gpt2")
        out.add_tokenizer_pre("smollm")
        out.add_token_list(sorted(bpe["model"]["vocab"], key=bpe["model"]["vocab"].get))
        out.add_token_types(
            [3 if token < len(bpe["added_tokens"]) else 1 for token in range(config.vocab_size)]
        )
        out.add_token_merges(
            [pair if isinstance(pair, str) else " ".join(pair) for pair in bpe["model"]["merges"]]
        )
        out.add_eos_token_id(config.eos_token_id)
        out.add_add_bos_token(False)
        out.add_chat_template(AutoTokenizer.from_pretrained(source).chat_template)
        for name, tensor in load_file(source / "model.safetensors").items():
            target = str(names.get_name(name, try_suffixes=[".weight"]))
            if "q_proj" in name or "k_proj" in name:
                # llama.cpp rotates neighbours, where transformers rotates the halves of a head.
                tensor = (
                    tensor.view(-1, 2, config.head_dim // 2, config.hidden_size).transpose(1, 2).flatten(0, 2)
                )
            if tensor.dim() == 1:
                out.add_tensor(target, tensor.float().numpy())
            else:
                raw = tensor.to(dtype).view(torch.uint8).numpy()
                out.add_tensor(target, raw, raw_dtype=gguf.GGMLQuantizationType[kind.upper()])
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()
        out.close()


if __name__ == "__main__":
    what, target = sys.argv[1], Path(sys.argv[2])
    draft = target.with_suffix(".draft")
    smol_gguf(draft) if what == "gguf" else random_checkpoint(what, draft, "--offline" in sys.argv)
    draft.rename(target)
