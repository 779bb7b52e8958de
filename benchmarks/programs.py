"""Programs from many fields that no kernel was tuned for. `N` scales each one."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from timing import DEVICE, ON_GPU

N = 16 if ON_GPU else 1
DTYPE = torch.bfloat16 if ON_GPU else torch.float32

Program = Callable[..., object]
Arguments = Callable[[], tuple[Tensor, ...]]
CASES: dict[str, tuple[Program, Arguments]] = {}


def collector(
    cases: dict[str, tuple[Program, Arguments]],
) -> Callable[[Arguments], Callable[[Program], Program]]:
    """A program is also differentiated where an argument requires a gradient."""

    def case(arguments: Arguments) -> Callable[[Program], Program]:
        def add(program: Program) -> Program:
            cases[program.__name__] = program, arguments
            return program

        return add

    return case


case = collector(CASES)


def normal(*shape: int, grad: bool = False, dtype: torch.dtype = DTYPE) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=grad)


def single(*shape: int, grad: bool = False) -> Tensor:
    return normal(*shape, grad=grad, dtype=torch.float32)


def uniform(*shape: int, grad: bool = False) -> Tensor:
    return torch.rand(shape, device=DEVICE, requires_grad=grad)


def ids(high: int, *shape: int) -> Tensor:
    return torch.randint(high, shape, device=DEVICE)


@case(lambda: (single(16384 * N, 16), single(256, 16)))
def nearest_centre(x: Tensor, centres: Tensor) -> Tensor:
    return (x[:, None] - centres).square().sum(-1).argmin(1)


@case(lambda: (normal(N, 128, 64, 64, grad=True), normal(N, 64, 128, 128, grad=True)))
def upsample_cat_train(x: Tensor, skip: Tensor) -> Tensor:
    return torch.cat((F.interpolate(x, scale_factor=2, mode="bilinear"), skip), 1).relu()


@case(lambda: (single(4096 * N, 128),))
def router(logits: Tensor) -> tuple[Tensor, Tensor]:
    weight, expert = logits.softmax(-1).topk(8)
    return weight / weight.sum(-1, keepdim=True), expert


@case(lambda: (normal(N, 1024, 32, 128), normal(1024, 1, 64).float()))
def complex_rotary(x: Tensor, angle: Tensor) -> Tensor:
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    turned = pairs * torch.polar(torch.ones_like(angle), angle)
    return torch.view_as_real(turned).flatten(-2).to(x.dtype)


@case(lambda: (normal(8 if ON_GPU else 1, 2048, 2048, grad=True), normal(2048, 1, 4, grad=True)))
def causal_convolution_train(x: Tensor, w: Tensor) -> Tensor:
    return F.silu(F.conv1d(x, w, padding=3, groups=len(w))[..., :-3])


@case(lambda: (single(65536 * N, 8), single(4096 * N, 8, 16), *ids(4096 * N, 2, 65536 * N)))
def edge_softmax(score: Tensor, value: Tensor, source: Tensor, target: Tensor) -> Tensor:
    places = target[:, None].expand(-1, 8)
    top = score.new_zeros(len(value), 8).scatter_reduce(
        0, places, score, "amax", include_self=False
    )
    weight = (score - top[target]).exp()
    weight = weight / torch.zeros_like(top).index_add(0, target, weight)[target]
    return torch.zeros_like(value).index_add(0, target, value[source] * weight[..., None])


@case(lambda: (normal(200_000, 128, grad=True), ids(200_000, 1024 * N, 20)))
def bags_train(table: Tensor, members: Tensor) -> Tensor:
    return F.embedding_bag(members, table, mode="mean").tanh()


@case(lambda: (normal(2 * N, 1, 352, 352, grad=True),))
def wide_pool_train(x: Tensor) -> Tensor:
    return (x - F.avg_pool2d(x, 31, 1, 15)).abs()


@case(lambda: (uniform(1024 * N, 4), uniform(1024, 4)))
def box_overlaps(a: Tensor, b: Tensor) -> Tensor:
    low, high = a[:, None, :2].maximum(b[:, :2]), (a[:, None, 2:] + 1).minimum(b[:, 2:] + 1)
    shared = (high - low).clamp(min=0).prod(-1)
    areas = [(x[:, 2:] + 1 - x[:, :2]).prod(-1) for x in (a, b)]
    return shared / (areas[0][:, None] + areas[1] - shared)


@case(lambda: (single(2 * N, 1024, 3, grad=True), single(2 * N, 1024, 3, grad=True)))
def chamfer_train(a: Tensor, b: Tensor) -> Tensor:
    squares = (a[:, :, None] - b[:, None]).square().sum(-1)
    return squares.min(2).values.mean() + squares.min(1).values.mean()


@case(lambda: (single(2 * N, 16, 128, 128), uniform(2 * N, 128, 128, 2) * 2 - 1))
def warp(image: Tensor, grid: Tensor) -> Tensor:
    return (F.grid_sample(image, grid, align_corners=False) - image).abs().mean(1)


@case(lambda: (uniform(2 * N, 3, 192, 192, grad=True), uniform(2 * N, 3, 192, 192)))
def ssim_train(x: Tensor, y: Tensor) -> Tensor:
    bell = torch.exp(-((torch.arange(11, device=x.device) - 5) ** 2) / 4.5)
    window = (bell[:, None] * bell / bell.sum() ** 2).expand(3, 1, 11, 11)
    mx, my, xx, yy, xy = (
        F.conv2d(z, window, padding=5, groups=3) for z in (x, y, x * x, y * y, x * y)
    )
    alike = (2 * mx * my + 1e-4) * (2 * (xy - mx * my) + 9e-4)
    return (alike / ((mx * mx + my * my + 1e-4) * (xx - mx * mx + yy - my * my + 9e-4))).mean()


@case(lambda: (normal(4 * N, 96, 56, 56), normal(96, 1, 3, 3), normal(96)))
def depthwise_block(x: Tensor, w: Tensor, bias: Tensor) -> Tensor:
    y = F.hardswish(F.conv2d(x, w, bias, padding=1, groups=96))
    return y * y.mean((2, 3), keepdim=True).sigmoid()


@case(lambda: (normal(2 * N, 64, 40, 40),))
def pyramid_pooling(x: Tensor) -> Tensor:
    return torch.cat([x, *(F.max_pool2d(x, size, 1, size // 2) for size in (5, 9, 13))], 1)


@case(lambda: (normal(N, 32, 100, 100),))
def bicubic(x: Tensor) -> Tensor:
    return F.interpolate(x, size=(224, 224), mode="bicubic").clamp(-1, 1)


@case(lambda: (normal(N, 64, 48, 64), normal(N, 64, 48, 64)))
def cost_volume(left: Tensor, right: Tensor) -> Tensor:
    padded = F.pad(right, (3, 3, 3, 3))
    shifted = (padded[..., i : i + 48, j : j + 64] for i in range(7) for j in range(7))
    return F.leaky_relu(torch.stack([(left * x).mean(1) for x in shifted], 1), 0.1)


@case(lambda: (single(4096 * N, 80, grad=True), ids(80, 4096 * N)))
def focal_loss_train(logits: Tensor, labels: Tensor) -> Tensor:
    target = F.one_hot(labels, 80).float()
    loss = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return (loss * (target - logits.sigmoid()).abs() ** 2).sum()


@case(lambda: (single(8 * N, 257, 500, 2), single(8 * N, 257, 500, 2)))
def spectral_mask(mixture: Tensor, mask: Tensor) -> Tensor:
    clean = torch.view_as_complex(mixture) * torch.view_as_complex(mask.tanh())
    return clean.abs().clamp(min=1e-5).log()


@case(lambda: (single(16 * N, 80, 1000), ids(500, 16 * N) + 500))
def utterance_norm(x: Tensor, lengths: Tensor) -> Tensor:
    seen = (torch.arange(1000, device=x.device) < lengths[:, None])[:, None]
    mean = (x * seen).sum(-1, keepdim=True) / lengths[:, None, None]
    spread = ((x - mean) * seen).square().sum(-1, keepdim=True) / lengths[:, None, None]
    return (x - mean) * seen / (spread + 1e-5).sqrt()


@case(lambda: (normal(2 * N, 128, 4096, grad=True), normal(128, 1, grad=True)))
def snake_train(x: Tensor, alpha: Tensor) -> Tensor:
    return x + (alpha * x).sin().square() / (alpha.abs() + 0.1)


@case(lambda: (normal(100_000, 32), ids(100_000, 4096 * N, 26)))
def factorisation_machine(table: Tensor, features: Tensor) -> Tensor:
    x = F.embedding(features, table)
    return (x.sum(1).square() - x.square().sum(1)).sum(-1) / 2


@case(
    lambda: (
        normal(100_000, 64),
        ids(100_000, 40_960 * N),
        torch.arange(0, 40_960 * N, 10, device=DEVICE),
    )
)
def ragged_bags(table: Tensor, members: Tensor, starts: Tensor) -> Tensor:
    return F.normalize(F.embedding_bag(members, table, starts, mode="sum"))


@case(lambda: (single(1024 * N, 100, grad=True), ids(5, 1024 * N, 100).float()))
def list_ranking_train(scores: Tensor, relevance: Tensor) -> Tensor:
    ranked = scores.gather(1, relevance.argsort(dim=1, stable=True))
    return (ranked.logcumsumexp(1) - ranked).sum()


@case(lambda: (single(8192 * N, 64, grad=True), *ids(8192 * N, 2, 65536 * N)))
def neighbour_mean_train(x: Tensor, source: Tensor, target: Tensor) -> Tensor:
    degree = x.new_zeros(len(x)).index_add(0, target, x.new_ones(len(target)))
    return (
        torch.zeros_like(x).index_add(0, target, x[source]) / degree.clamp(min=1)[:, None]
    ).relu()


@case(lambda: (single(65536 * N, 32), ids(2048 * N, 65536 * N)))
def pillar_max(points: Tensor, cell: Tensor) -> Tensor:
    cells = points.new_zeros(2048 * N, 32)
    return cells.scatter_reduce(0, cell[:, None].expand(-1, 32), points.relu(), "amax")


@case(lambda: (single(2 * N, 1024, 3),))
def nearest_neighbours(x: Tensor) -> Tensor:
    return (x[:, :, None] - x[:, None]).square().sum(-1).topk(16, largest=False).values


@case(lambda: (single(4 * N, 8, 16, 64) - 3,))
def segment_decay(x: Tensor) -> Tensor:
    below = torch.ones(64, 64, dtype=torch.bool, device=x.device)
    sums = x[..., None].expand(*x.shape, 64).masked_fill(~below.tril(-1), 0).cumsum(-2)
    return sums.masked_fill(~below.tril(), -torch.inf).exp()


@case(lambda: (single(N, 512, 256), uniform(N, 512, 256)))
def minimal_gru(value: Tensor, gate: Tensor) -> Tensor:
    decay = (gate / 50).neg().cumsum(1)
    return (decay + (value - decay).logcumsumexp(1)).exp()


@case(
    lambda: (
        single(32 * N, 1024, 16),
        single(32 * N, 1024),
        single(1024, 16),
        single(32 * N, 16),
        single(32 * N, 16),
    )
)
def state_update(
    state: Tensor, x: Tensor, a: Tensor, b: Tensor, c: Tensor
) -> tuple[Tensor, Tensor]:
    step = F.softplus(x)[..., None]
    state = state * (-step * a.exp()).exp() + step * b[:, None] * x[..., None]
    return (state * c[:, None]).sum(-1), state


@case(lambda: (single(16384 * N, 18, grad=True), ids(18, 16384 * N), *single(2, 16384 * N)))
def policy_loss_train(logits: Tensor, action: Tensor, before: Tensor, gain: Tensor) -> Tensor:
    logs = logits.log_softmax(-1)
    ratio = (logs.gather(1, action[:, None])[:, 0] + 3 - before / 9).exp()
    gain = (gain - gain.mean()) / gain.std()
    return (logs.exp() * logs).sum(-1).mean() / 100 - (ratio * gain).minimum(
        ratio.clamp(0.8, 1.2) * gain
    ).mean()


@case(lambda: (single(256 * N, 64, grad=True), single(256 * N, 64)))
def quantile_loss_train(quantiles: Tensor, target: Tensor) -> Tensor:
    gap = target[:, None] - quantiles[..., None]
    level = (torch.arange(64, device=gap.device)[:, None] + 0.5) / 64
    huber = torch.where(gap.abs() < 1, gap * gap / 2, gap.abs() - 0.5)
    return ((level - (gap < 0).float()).abs() * huber).mean()


@case(lambda: (single(8 * N, 32000),))
def nucleus(logits: Tensor) -> Tensor:
    ranked, order = logits.softmax(-1).sort(descending=True, stable=True)
    kept = ranked * (ranked.cumsum(-1) - ranked < 0.9)
    return torch.zeros_like(kept).scatter(-1, order, kept)


@case(lambda: (single(512 * N, 64, grad=True), ids(32, 512 * N)))
def hard_triplets_train(x: Tensor, labels: Tensor) -> Tensor:
    distance = (x[:, None] - x[:512]).abs().sum(-1)
    same = labels[:, None] == labels[:512]
    return ((distance * same).amax(1) - (distance + 1e3 * same).amin(1) + 1).relu().mean()


@case(lambda: (uniform(4096 * N, 64) + 0.01, uniform(4096 * N, 128)))
def inverse_sampling(weights: Tensor, draws: Tensor) -> Tensor:
    edges = F.pad((weights / weights.sum(-1, keepdim=True)).cumsum(-1), (1, 0))
    above = torch.searchsorted(edges, draws, right=True).clamp(1, 64)
    low, high = edges.gather(1, above - 1), edges.gather(1, above)
    return above + (draws - low) / (high - low)


@case(lambda: (uniform(4096 * N, 128, grad=True), uniform(4096 * N, 128, 3, grad=True)))
def volume_rendering_train(density: Tensor, colour: Tensor) -> Tensor:
    opacity = 1 - (-density / 16).exp()
    passed = F.pad((-density / 16).cumsum(-1)[:, :-1], (1, 0)).exp()
    return ((opacity * passed)[..., None] * colour).sum(1)


@case(lambda: (single(1024 * N, 3), single(1024, 3), uniform(1024)))
def gravity(x: Tensor, y: Tensor, mass: Tensor) -> Tensor:
    gap = y - x[:, None]
    return (gap * (mass * (gap.square().sum(-1) + 0.01) ** -1.5)[..., None]).sum(1)


@case(lambda: (single(64 * N, 128, 128),))
def heat_step(u: Tensor) -> Tensor:
    around = sum(u.roll(shift, dim) for shift in (-1, 1) for dim in range(3))
    return u + 0.1 * (around - 6 * u)


@case(lambda: (single(65536 * N, 4), single(65536 * N, 3)))
def quaternion_rotation(q: Tensor, v: Tensor) -> Tensor:
    q = F.normalize(q)
    twice = 2 * torch.linalg.cross(q[:, 1:], v)
    return v + q[:, :1] * twice + torch.linalg.cross(q[:, 1:], twice)


@case(lambda: (single(2048 * N, 16), single(64, 16), single(64, 16)))
def mixture_density(x: Tensor, mean: Tensor, log_scale: Tensor) -> Tensor:
    terms = ((x[:, None] - mean) / log_scale.exp()).square() / 2 + log_scale
    return (-terms.sum(-1)).logsumexp(-1)
