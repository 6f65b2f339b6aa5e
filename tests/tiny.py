"""Tiny random checkpoints of each family, saved by transformers."""

import json
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

ROOT = Path(__file__).parent.parent
ROWS = [json.loads(line) for line in (ROOT / "datasets/starter-train.jsonl").open(encoding="utf-8")]
SHAPE = {
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    "max_position_embeddings": 512,
}

HEADERS = """{{- bos_token }}
{%- for message in messages %}
    {{- '<|start_header_id|>' + message['role'] + '<|end_header_id|>\\n\\n' }}
    {{- message['content'] | trim + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"""
CHATML = """{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}"""
THINKING = CHATML.replace(
    "assistant\n",
    "assistant\n{% if enable_thinking is false %}\n<think>\n\n</think>\n\n{% endif %}\n",
)
INST = """{% for message in messages %}
{% if message.role == 'assistant' %}{{ message.content.strip() + eos_token }}
{%- else %}{{ bos_token + '[INST] ' + message.content.strip() + ' [/INST]' }}{% endif %}
{% endfor %}"""


def trained(pre_tokenizer, decoder, specials, alphabet):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizer, decoder
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator((row["context"] for row in ROWS), trainer)
    # The template of such a model adds the start token too.
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{specials[0]} $A", special_tokens=[(specials[0], 0)]
    )
    return tokenizer


def byte_level(specials):
    level = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return trained(level, decoders.ByteLevel(), specials, level.alphabet())


def qwen_tokenizer(template):
    bpe = json.loads(byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"]).to_str())["model"]
    tokenizer = hf.Qwen2Tokenizer(
        vocab=bpe["vocab"],
        merges=[tuple(pair) for pair in bpe["merges"]],
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=template,
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(["<tool_call>", "<think>", "</think>"])
    return tokenizer


def sentence_piece():
    """As in Llama 2, a line break is a byte, and any two pieces merge in the order of the piece they make."""
    learnt = trained(pre_tokenizers.Metaspace(), decoders.Metaspace(), ["<unk>"], list("[]/")).get_vocab()
    pieces = [piece for piece in sorted(learnt, key=learnt.get)[1:] if "\n" not in piece]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces][:900]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    halves = ((piece[:cut], piece[cut:]) for piece in pieces[259:] for cut in range(1, len(piece)))
    merges = [pair for pair in halves if all(half in vocab for half in pair)]
    return hf.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True, chat_template=INST)


def save(folder, config, tokenizer, dtype, **options):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith("bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)


def llama3(folder):
    """Llama 3.1's RoPE scaling and several end tokens; untied, sharded, bf16."""
    specials = [
        "<|begin_of_text|>",
        "<|end_of_text|>",
        "<|eot_id|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
    ]
    core = byte_level(specials)
    core.enable_truncation(20)
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=specials[0], eos_token=specials[2], chat_template=HEADERS
    )
    rope = {
        "rope_type": "llama3",
        "rope_theta": 5000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    config = hf.LlamaConfig(
        vocab_size=900, rope_parameters=rope, head_dim=20, bos_token_id=0, eos_token_id=[1, 2], **SHAPE
    )
    save(folder, config, tokenizer, torch.bfloat16, max_shard_size="200KB")


def qwen2(folder):
    """Biased Q, K and V, a padded vocabulary, and a pad token that is the end token; tied, f32."""
    config = hf.Qwen2Config(vocab_size=933, tie_word_embeddings=True, eos_token_id=2, **SHAPE)
    save(folder, config, qwen_tokenizer(CHATML), torch.float32)


def qwen3(folder):
    """Normalised Q and K, wide heads, and a template that can think; its rows fit q8_0's blocks."""
    shape = SHAPE | {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
    config = hf.Qwen3Config(vocab_size=933, tie_word_embeddings=True, eos_token_id=2, **shape)
    save(folder, config, qwen_tokenizer(THINKING), torch.bfloat16)


def llama2(folder):
    """Byte fallback, and as many keys as queries; f16."""
    config = hf.LlamaConfig(vocab_size=900, **SHAPE | {"num_key_value_heads": 4})
    save(folder, config, sentence_piece(), torch.float16)


def mistral(folder):
    """A sliding window that is shorter than the prompts."""
    config = hf.MistralConfig(vocab_size=900, sliding_window=24, **SHAPE)
    save(folder, config, sentence_piece(), torch.bfloat16)


def bare(folder):
    """No chat template, a SentencePiece-like tokenizer, every bias and linear RoPE scaling; f16."""
    core = trained(pre_tokenizers.Metaspace(), decoders.Metaspace(), ["<s>", "</s>"], list("\n:?QA"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    rope = {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}
    config = hf.LlamaConfig(
        vocab_size=900, attention_bias=True, mlp_bias=True, rope_parameters=rope, eos_token_id=1, **SHAPE
    )
    save(folder, config, tokenizer, torch.float16)


def phi2(folder):
    """LayerNorm, biases, GELU beside attention, RoPE on 40% of a head, and no chat template; f16."""
    core = byte_level(["<|endoftext|>"])
    core.post_processor = processors.ByteLevel(trim_offsets=False)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|endoftext|>")
    shape = SHAPE | {"hidden_size": 80, "num_key_value_heads": 4}
    config = hf.PhiConfig(vocab_size=900, partial_rotary_factor=0.4, eos_token_id=0, **shape)
    save(folder, config, tokenizer, torch.float16)


FAMILIES = {make.__name__: make for make in [llama3, qwen2, bare, llama2, mistral, qwen3, phi2]}
