import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ferrite
from against_eager import assert_values_match, compile_whole

STEPS = 20


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(50, 32)
        self.norm = nn.LayerNorm(32)
        self.qkv = nn.Linear(32, 96)
        self.head = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 50))

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        future = torch.ones(12, 12, dtype=torch.bool, device=x.device).triu(1)
        weights = (q @ k.mT / 8**0.5).masked_fill(future, -torch.inf).softmax(-1)
        return self.head(x + (weights @ v).transpose(1, 2).flatten(2)).flatten(0, 1)


def language_task():
    tokens = torch.randint(50, (4, 13))
    return LanguageModel(), tokens[:, :-1], tokens[:, 1:].flatten()


def image_task():
    features = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.SiLU()
    model = nn.Sequential(*features, nn.AvgPool2d(3), nn.Flatten(), nn.Linear(128, 5))
    return model, torch.randn(16, 3, 12, 12), torch.randint(5, (16,))


def loss_of(model, inputs, labels):
    return F.cross_entropy(model(inputs), labels)


def train(loss_function, model, inputs, labels):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    losses = []
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = loss_function(model, inputs, labels)
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("task", [language_task, image_task])
def test_loss_follows_eager(device, task):
    model, inputs, labels = (part.to(device) for part in task())
    twin = copy.deepcopy(model)

    with ferrite.explain() as report:
        losses = train(compile_whole(loss_of), model, inputs, labels)

    assert losses == pytest.approx(train(loss_of, twin, inputs, labels), rel=1e-4, abs=1e-6)
    assert losses[-1] < losses[0] / 2
    for name, value in twin.state_dict().items():
        assert_values_match(model.state_dict()[name], value, name, tolerance=1e-4)
    assert report.fallbacks == []
