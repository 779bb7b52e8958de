"""Ten architectures that no kernel was tuned for, as jobs for race.py.

They have their usual widths but few layers, so that Inductor compiles them all in minutes.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

from models import Model, images, tokens
from race import Compile, Job
from suites import model_step
from timing import Step


class Recommender(nn.Module):
    """DLRM: bags of embeddings, and their products in pairs with each other and dense features."""

    FIELDS, MEMBERS, WIDTH, DENSE = 26, 4, 128, 13

    def __init__(self) -> None:
        super().__init__()
        rows = [1000 * (1 + field) for field in range(self.FIELDS)]
        self.tables = nn.ModuleList(nn.EmbeddingBag(n, self.WIDTH, mode="sum") for n in rows)
        self.bottom = self._layers(self.DENSE, 512, 256, self.WIDTH)
        pairs = self.FIELDS * (self.FIELDS + 1) // 2
        self.top = nn.Sequential(self._layers(self.WIDTH + pairs, 1024, 512), nn.Linear(512, 1))

    @staticmethod
    def _layers(*widths: int) -> nn.Module:
        layers = (nn.Sequential(nn.Linear(a, b), nn.ReLU()) for a, b in pairwise(widths))
        return nn.Sequential(*layers)

    @classmethod
    def example(cls, batch: int) -> Tensor:
        return torch.randint(1000, (cls.FIELDS + 1, batch, cls.MEMBERS * 4))

    def forward(self, features: Tensor) -> Tensor:
        counts = features[-1, :, : self.DENSE].to(self.tables[0].weight.dtype)
        dense = self.bottom(counts.log1p())
        bags = [table(features[i, :, : self.MEMBERS]) for i, table in enumerate(self.tables)]
        every = torch.stack([dense, *bags], 1)
        rows, columns = torch.tril_indices(
            self.FIELDS + 1, self.FIELDS + 1, -1, device=dense.device
        )
        return self.top(torch.cat((dense, (every @ every.mT)[:, rows, columns]), 1)).sigmoid()


class UNet(nn.Module):
    """As in diffusion models: residual blocks with group norms, and nearest upsampling."""

    def __init__(self, widths: tuple[int, ...] = (64, 128, 256)) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.first, self.last = nn.Conv2d(3, widths[0], 3, 1, 1), self._layer(widths[0], 3)
        self.down = nn.ModuleList(self._layer(a, b) for a, b in steps)
        self.up = nn.ModuleList(self._layer(a + b, a) for a, b in reversed(steps))
        self.blocks = nn.ModuleList(
            nn.Sequential(self._layer(n, n), self._layer(n, n)) for n in (*widths, *widths[-2::-1])
        )

    @staticmethod
    def _layer(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(
            nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, 1, 1)
        )

    def forward(self, image: Tensor) -> Tensor:
        x, skips, blocks = self.first(image), [], iter(self.blocks)
        for layer in self.down:
            skips.append(x + next(blocks)(x))
            x = layer(F.avg_pool2d(skips[-1], 2))
        x = x + next(blocks)(x)
        for layer in self.up:
            x = layer(torch.cat((F.interpolate(x, scale_factor=2), skips.pop()), 1))
            x = x + next(blocks)(x)
        return self.last(x)


class WithDecoderInput(nn.Module):
    def __init__(self, model: nn.Module, length: int) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("target", torch.randint(1000, (1, length)))

    def forward(self, source: Tensor) -> Tensor:
        target = self.target.expand(len(source), -1)
        return self.model(source, decoder_input_ids=target, use_cache=False).logits


def _signals(*shape: int) -> Callable[[int], Tensor]:
    return lambda batch: torch.randn(batch, *shape)


# Layers that are dropped at random, and masks that are drawn in NumPy, would break the graph.
_SPEECH = {"layerdrop": 0.0, "apply_spec_augment": False, "mask_time_prob": 0.0}
_Conformer = partial(hf.Wav2Vec2ConformerConfig, position_embeddings_type="rotary", **_SPEECH)
_WHISPER = hf.WhisperConfig(encoder_layers=2, decoder_layers=2)

MODELS = {
    "mobilenet": Model(
        lambda: hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(tf_padding=False)),
        images,
        128,
    ),
    "efficientnet": Model(
        lambda: hf.EfficientNetForImageClassification(
            hf.EfficientNetConfig(width_coefficient=1.0, depth_coefficient=0.5, hidden_dim=1280)
        ),
        images,
        64,
    ),
    "swin": Model(
        lambda: hf.SwinForImageClassification(hf.SwinConfig(depths=[2, 2, 2, 2])), images, 64
    ),
    "segformer": Model(
        lambda: hf.SegformerForSemanticSegmentation(
            hf.SegformerConfig(num_labels=150, depths=[1, 1, 1, 1])
        ),
        _signals(3, 512, 512),
        16,
    ),
    "unet": Model(UNet, _signals(3, 128, 128), 32),
    "conformer": Model(
        lambda: hf.Wav2Vec2ConformerModel(_Conformer(num_hidden_layers=3)), _signals(160_000), 16
    ),
    "whisper": Model(
        lambda: WithDecoderInput(hf.WhisperForConditionalGeneration(_WHISPER), 128),
        _signals(80, 3000),
        16,
    ),
    "t5": Model(
        lambda: WithDecoderInput(hf.T5ForConditionalGeneration(hf.T5Config(num_layers=2)), 128),
        tokens(512),
        32,
    ),
    "deberta": Model(
        lambda: hf.DebertaV2Model(
            hf.DebertaV2Config(
                hidden_size=768,
                num_hidden_layers=3,
                num_attention_heads=12,
                intermediate_size=3072,
                relative_attention=True,
                position_buckets=256,
                pos_att_type=["p2c", "c2p"],
                position_biased_input=False,
            )
        ),
        tokens(512),
        16,
    ),
    "dlrm": Model(Recommender, Recommender.example, 16384),
}


def _step(spec: Model, task: str, compiler: Compile) -> Step:
    return model_step(spec, task, compiler)[1]


JOBS = {
    f"{name}_{task}": Job(partial(_step, spec, task))
    for name, spec in MODELS.items()
    for task in ("infer", "train")
}
