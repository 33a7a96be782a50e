"""GPT-2 and Llama blocks in bare torch, whose Python hides as little of ours as can be.

Each has `batch(rows)`, which makes random inputs, and a `forward` that turns them into a loss.
"""

import torch
from torch import nn
from torch.nn import functional

SEQUENCE = 1024


def _sequences(rows):
    return max(1, rows // SEQUENCE), min(rows, SEQUENCE)


def _attend(q, k, v, head):
    q, k, v = (t.unflatten(-1, (-1, head)).transpose(1, 2) for t in (q, k, v))
    mixed = functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=q.shape != k.shape
    )
    return mixed.transpose(1, 2).flatten(2)


class Gpt2Block(nn.Module):
    def __init__(self, width, head):
        super().__init__()
        self.head, self.norm1, self.norm2 = head, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        x = x + self.mix(_attend(*self.qkv(self.norm1(x)).chunk(3, -1), self.head))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class Gpt2(nn.Module):
    """The 124 M model, with its tied head padded to a multiple of 64 words."""

    def __init__(self, width=768, head=64, blocks=12, words=50304):
        super().__init__()
        self.words, self.places = nn.Embedding(words, width), nn.Embedding(SEQUENCE, width)
        for table in self.words, self.places:
            nn.init.normal_(table.weight, std=0.02)
        layers = (Gpt2Block(width, head) for _ in range(blocks))
        self.blocks = nn.Sequential(*layers, nn.LayerNorm(width), nn.Linear(width, words, False))
        self.blocks[-1].weight = self.words.weight

    def batch(self, rows):
        return torch.randint(self.words.num_embeddings, (2, *_sequences(rows)))

    def forward(self, tokens, targets):
        places = torch.arange(tokens.shape[1], device=tokens.device)
        logits = self.blocks(self.words(tokens) + self.places(places))
        return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


class LlamaBlock(nn.Module):
    """Without the rotary embedding, which has no weights."""

    def __init__(self, width, head, hidden):
        super().__init__()
        self.head, self.norm1, self.norm2 = head, nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.k, self.v, self.mix, self.gate, self.up = (
            nn.Linear(width, outputs, False)
            for outputs in (width, width // 4, width // 4, width, hidden, hidden)
        )
        self.down = nn.Linear(hidden, width, False)

    def forward(self, x):
        normed = self.norm1(x)
        x = x + self.mix(_attend(self.q(normed), self.k(normed), self.v(normed), self.head))
        normed = self.norm2(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class LlamaBlocks(nn.Module):
    """Two blocks of Llama 3 8B: 436 M parameters."""

    def __init__(self, width=4096, head=128, blocks=2, hidden=14336):
        super().__init__()
        self.width = width
        self.blocks = nn.Sequential(*(LlamaBlock(width, head, hidden) for _ in range(blocks)))

    def batch(self, rows):
        return torch.randn(2, *_sequences(rows), self.width, dtype=torch.bfloat16)

    def forward(self, x, targets):
        return functional.mse_loss(self.blocks(x).float(), targets.float())
