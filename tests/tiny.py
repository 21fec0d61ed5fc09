"""Tiny random models with a character tokenizer and a chat template, saved as Hugging Face folders."""

import string
from pathlib import Path

SPECIAL = ["<pad>", "<eos>", "<user>", "<assistant>", "<system>", "<tool>", "<unk>"]
EOS = 1
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
CHARACTERS = string.digits + string.ascii_lowercase + ' +-=?.,:{}[]"/<>_\n#!*'


def tiny_tokenizer(template=TEMPLATE, merges=()):
    """One token a character; each pair in `merges`, such as ("1", "2"), adds one more."""
    from tokenizers import Tokenizer, decoders, models
    from transformers import PreTrainedTokenizerFast

    vocab = {token: index for index, token in enumerate([*SPECIAL, *CHARACTERS, *map("".join, merges)])}
    core = Tokenizer(models.BPE(vocab, list(merges), unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", pad_token="<pad>", unk_token="<unk>")
    tokenizer.chat_template = template
    return tokenizer


def tiny_model(folder, kind="llama", *, seed=0, tokenizer=None, **settings) -> Path:
    """Save a two-layer decoder of the transformers type `kind`. Heads are 32 wide, the least that vLLM takes on CPU."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tokenizer or tiny_tokenizer()
    sizes = {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 512}
    if kind != "gpt2":
        sizes = {
            "hidden_size": 128,
            "intermediate_size": 128,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "max_position_embeddings": 512,
        }
    ids = {"vocab_size": len(tokenizer), "eos_token_id": EOS, "bos_token_id": None, "pad_token_id": 0}
    config = AutoConfig.for_model(kind, **{**sizes, **ids, "initializer_range": 0.05, **settings})
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def plain_logprobs(model, tokens, temperature=1.0):
    """Each token's log-probability by one plain transformers forward; 0 for the first."""
    import torch

    ids = torch.as_tensor([[int(token) for token in tokens]], device=model.device)
    logprobs = torch.log_softmax(model(ids).logits[0, :-1].float() / temperature, -1)
    return torch.nn.functional.pad(logprobs.gather(1, ids[0, 1:, None])[:, 0], (1, 0))
