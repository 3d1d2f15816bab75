"""The models whose steps the PyTorch benchmark times, each with one batch. The last three are sized for a GPU."""

from __future__ import annotations

import torch
from torch import nn

Workload = tuple[nn.Module, torch.Tensor, torch.Tensor]


def mlp() -> Workload:
    layers = [layer for _ in range(3) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(1024, 10)), torch.randn(256, 1024), torch.randint(10, (256,))


def cnn() -> Workload:
    layers = []
    for before, after in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))
    return model, torch.randn(32, 3, 32, 32), torch.randint(10, (32,))


def transformer() -> Workload:
    blocks = [nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(3)]
    model = nn.Sequential(nn.Embedding(1000, 256), *blocks, nn.Linear(256, 1000), nn.Flatten(0, 1))
    return model, torch.randint(1000, (16, 64)), torch.randint(1000, (16 * 64,))


def tiny() -> Workload:
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 10))
    return model, torch.randn(32, 8), torch.randint(10, (32,))


def launch_bound() -> Workload:
    """ResNet-50's modules with tiny tensors: like a fast accelerator, it spends its time in calls."""
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8, 16, 16], num_labels=10)
    model = Logits(transformers.ResNetForImageClassification(config))
    return model, torch.randn(4, 3, 8, 8), torch.randint(10, (4,))


def resnet50() -> Workload:
    import transformers

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    images = torch.randn(256, 3, 224, 224).to(memory_format=torch.channels_last)
    return Logits(model).to(memory_format=torch.channels_last), images, torch.randint(1000, (256,))


def gpt2() -> Workload:
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=50_304, use_cache=False))
    return Logits(model), torch.randint(50_304, (16, 1024)), torch.randint(50_304, (16 * 1024,))


def llama() -> Workload:
    """1.1 billion weights."""
    import transformers

    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 22, "num_key_value_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, use_cache=False))
    return Logits(model), torch.randint(32_000, (2, 2048)), torch.randint(32_000, (2 * 2048,))


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits.flatten(0, -2)
