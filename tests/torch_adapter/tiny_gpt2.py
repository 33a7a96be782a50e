"""A random GPT-2, a tokenizer of whole words, and a text that is easy to learn."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = "a sum of many small gradients needs more bits than each one has".split()  # noqa: SIM905


def write_model_and_text(folder):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_positions": 128, "n_embd": 32, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(vocab_size=len(WORDS), **sizes, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    (folder / "text").write_text(" ".join(WORDS * 40))
    return folder
