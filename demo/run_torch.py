"""A PyTorch text classifier meets an empty review, for which every key of its attention is masked."""

import torch
from torch import nn
from torch.nn import functional as F

import tb_nanplugin

PADDING = 0


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attn = nn.MultiheadAttention(width, num_heads=2, batch_first=True)
        self.norm = nn.LayerNorm(width)

    def forward(self, words, padding):
        context, _ = self.attn(words, words, words, key_padding_mask=padding)
        return self.norm(words + context)


class Sentiment(nn.Module):
    def __init__(self, vocabulary=50, width=16):
        super().__init__()
        self.embed, self.block, self.head = nn.Embedding(vocabulary, width), Block(width), nn.Linear(width, 2)

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens), tokens == PADDING).mean(1))


def train(logdir):
    torch.manual_seed(0)
    steps, rows, longest = 120, 8, 10
    lengths = torch.randint(3, longest + 1, (steps, rows, 1))
    lengths[87, 5] = 0
    reviews = torch.randint(1, 50, (steps, rows, longest)) * (torch.arange(longest) < lengths)

    model = Sentiment()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    with tb_nanplugin.watch(logdir, model, optimizer) as watcher:
        for step, tokens in enumerate(reviews):
            watcher.note(review=torch.arange(rows) + step * rows)
            optimizer.zero_grad()
            F.cross_entropy(model(tokens), tokens[:, 0] % 2).backward()
            optimizer.step()
