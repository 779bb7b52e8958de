"""A fourth batch of programs that no kernel was tuned for."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from programs import Arguments, N, Program, collector, ids, normal, single, uniform
from timing import DEVICE

CASES: dict[str, tuple[Program, Arguments]] = {}
case = collector(CASES)


@case(lambda: (normal(2 * N, 128, 56, 56, grad=True), normal(128, 1, 1, grad=True)))
def coordinate_attention_train(x: Tensor, gain: Tensor) -> Tensor:
    down, across = (F.hardswish(gain * x.mean(dim, keepdim=True)).sigmoid() for dim in (3, 2))
    return x * down * across


@case(lambda: (normal(N, 8, 64, 56, 56, grad=True),))
def temporal_shift_train(x: Tensor) -> Tensor:
    shifted = torch.zeros_like(x)
    shifted[:, :-1, :8] = x[:, 1:, :8]
    shifted[:, 1:, 8:16] = x[:, :-1, 8:16]
    shifted[:, :, 16:] = x[:, :, 16:]
    return (x + shifted).relu()


@case(lambda: (normal(2 * N, 96, 55, 55, grad=True),))
def local_response_train(x: Tensor) -> Tensor:
    return F.max_pool2d(F.local_response_norm(x.relu(), 5), 3, 2)


@case(lambda: (normal(N, 64, 128, 128, grad=True),))
def blur_pool_train(x: Tensor) -> Tensor:
    taps = x.new_tensor([0.25, 0.5, 0.25])
    x = F.pad(F.max_pool2d(x, 2, 1), (1, 1, 1, 1), mode="reflect")
    return F.conv2d(x, (taps[:, None] * taps).expand(64, 1, 3, 3), stride=2, groups=64)


@case(lambda: (normal(N, 8, 16, 56, 56, grad=True), normal(N, 8, 1, 9, 56, 56, grad=True)))
def involution_train(x: Tensor, windows: Tensor) -> Tensor:
    around = F.unfold(x.flatten(1, 2), 3, padding=1).view(-1, 8, 16, 9, 56, 56)
    return (around * windows).sum(3)


@case(lambda: (normal(4 * N, 3, 224, 224), normal(4 * N, 196, 768, grad=True), uniform(4 * N, 196)))
def masked_patches_train(image: Tensor, guess: Tensor, noise: Tensor) -> Tensor:
    patches = image.view(-1, 3, 14, 16, 14, 16).permute(0, 2, 4, 3, 5, 1).reshape(guess.shape)
    spread, mean = torch.var_mean(patches, -1, keepdim=True)
    is_hidden = noise.argsort(1).argsort(1) >= 49
    errors = (guess - (patches - mean) / (spread + 1e-6).sqrt()).square().mean(-1)
    return (errors * is_hidden).sum() / is_hidden.sum()


@case(lambda: (single(N, 48, 96, 160, grad=True), uniform(N, 96, 160) * 47))
def disparity_regression_train(cost: Tensor, truth: Tensor) -> Tensor:
    levels = torch.arange(48, device=cost.device)[:, None, None]
    return F.smooth_l1_loss(((-cost).softmax(1) * levels).sum(1), truth)


@case(lambda: (uniform(N, 3, 384, 384), single(N, 2, 3) / 9 + torch.eye(2, 3, device=DEVICE)))
def affine_augmentation(image: Tensor, theta: Tensor) -> Tensor:
    grid = F.affine_grid(theta, list(image.shape), align_corners=False)
    turned = F.grid_sample(image, grid, align_corners=False)
    return torch.where(turned > 0.5, 1 - turned, turned).lerp(image.roll(1, 0), 0.3)


@case(lambda: (uniform(N, 1, 512, 512),))
def corner_response(image: Tensor) -> Tensor:
    dy, dx = torch.gradient(image, dim=(2, 3))
    xx, yy, xy = (F.avg_pool2d(z, 5, 1, 2) for z in (dx * dx, dy * dy, dx * dy))
    return xx * yy - xy * xy - 0.04 * (xx + yy) ** 2


@case(lambda: (uniform(2 * N, 1, 256, 256, grad=True),))
def soft_skeleton_train(mask: Tensor) -> Tensor:
    def eroded(x: Tensor) -> Tensor:
        return -F.max_pool2d(-x, (3, 1), 1, (1, 0)).maximum(F.max_pool2d(-x, (1, 3), 1, (0, 1)))

    return (mask - F.max_pool2d(eroded(mask), 3, 1, 1)).relu()


@case(lambda: (single(N, 300, 91), uniform(N, 300, 4), uniform(40 * N, 4), ids(91, 40 * N)))
def matching_costs(logits: Tensor, boxes: Tensor, truth: Tensor, labels: Tensor) -> Tensor:
    p = logits.flatten(0, 1).sigmoid()
    focal = 0.75 * p**2 * (1 - p + 1e-8).log() - 0.25 * (1 - p) ** 2 * (p + 1e-8).log()
    return 2 * focal[:, labels] + 5 * torch.cdist(boxes.flatten(0, 1), truth, p=1)


@case(lambda: (single(N, 19, 192, 192, grad=True), ids(19, N, 192, 192)))
def hard_pixels_train(logits: Tensor, labels: Tensor) -> Tensor:
    losses = F.cross_entropy(logits, labels, ignore_index=0, reduction="none")
    return losses.view(-1, 2304).topk(256).values.mean()


@case(lambda: (single(N, 2048, 3), single(N, 512, 3), normal(N, 512, 128, grad=True)))
def point_interpolation_train(points: Tensor, known: Tensor, features: Tensor) -> Tensor:
    squares, nearest = (points[:, :, None] - known[:, None]).square().sum(-1).topk(3, -1, False)
    weights = F.normalize(1 / (squares + 1e-8), 1, -1)
    clouds = torch.arange(len(points), device=points.device)[:, None, None]
    return (features[clouds, nearest] * weights[..., None]).sum(2)


@case(lambda: (single(16384 * N, 3, grad=True), ids(16384 * N, 32768 * N, 3)))
def vertex_normals_train(vertices: Tensor, faces: Tensor) -> Tensor:
    a, b, c = vertices[faces].unbind(1)
    across = torch.linalg.cross(b - a, c - a).repeat_interleave(3, 0)
    return F.normalize(torch.zeros_like(vertices).index_add(0, faces.flatten(), across))


@case(lambda: (single(N, 6890, 3, grad=True), single(N, 24, 3, 4), uniform(6890, 4)))
def skinning_train(vertices: Tensor, joints: Tensor, weights: Tensor) -> Tensor:
    blended = (weights[:, :, None, None] * joints[:, None, :4]).sum(2)
    return (blended @ F.pad(vertices, (0, 1), value=1)[..., None])[..., 0]


@case(lambda: (normal(2 * N, 256, 2048, grad=True), normal(2 * N, 256, 8, grad=True)))
def gated_residual_train(x: Tensor, condition: Tensor) -> Tensor:
    signal, gate = (x + condition.repeat_interleave(256, -1)).chunk(2, 1)
    return (x[:, :128] + F.pad(signal.tanh() * gate.sigmoid(), (4, -4))) / math.sqrt(2)


@case(lambda: (single(2 * N, 257, 600, 2, grad=True), single(2 * N, 257, 600, 2)))
def compressed_spectrum_train(estimate: Tensor, clean: Tensor) -> Tensor:
    def compressed(pairs: Tensor) -> Tensor:
        z = torch.view_as_complex(pairs)
        return torch.polar((z.abs() + 1e-6) ** 0.3, z.angle())

    a, b = compressed(estimate), compressed(clean)
    return 0.3 * (a - b).abs().square().mean() + 0.7 * (a.abs() - b.abs()).square().mean()


@case(lambda: (single(4 * N, 1000, 80), ids(900, 4 * N, 2), ids(60, 4 * N, 2)))
def feature_stacking(x: Tensor, times: Tensor, bands: Tensor) -> Tensor:
    def is_masked(starts: Tensor, length: int, width: int) -> Tensor:
        gap = torch.arange(length, device=x.device)[:, None] - starts[:, None]
        return ((gap >= 0) & (gap < width)).any(-1)

    x = (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True)
    x = x.masked_fill(is_masked(times, 1000, 40)[..., None] | is_masked(bands, 80, 15)[:, None], 0)
    return x.unfold(1, 7, 6).mT.flatten(2)


@case(lambda: (single(2 * N, 2000, 64, grad=True), single(2 * N, 2000, 1) * 0.01 + 0.03))
def harmonic_synthesis_train(levels: Tensor, pitch: Tensor) -> Tensor:
    harmonics = torch.arange(1, 65, device=pitch.device)
    audible = (2 * levels.sigmoid() ** 2.3 + 1e-7) * (pitch * harmonics < 1.5)
    return (audible / audible.sum(-1, keepdim=True) * (pitch.cumsum(1) * harmonics).sin()).sum(-1)


@case(lambda: (normal(30_000, 96, grad=True), ids(30_000, 256 * N, 40), uniform(256 * N, 40)))
def weighted_history_train(table: Tensor, items: Tensor, age: Tensor) -> Tensor:
    weights = ((-age).exp() * (items != 0)).to(table.dtype)
    pooled = F.embedding_bag(items, table, mode="sum", per_sample_weights=weights)
    return F.layer_norm(pooled / weights.sum(1, keepdim=True), (96,))


@case(lambda: (normal(512 * N, 8, 256, grad=True), normal(512 * N, 3, 8, grad=True)))
def task_gates_train(experts: Tensor, gates: Tensor) -> Tensor:
    return (gates.softmax(-1)[..., None] * experts.relu()[:, None]).sum(2)


@case(lambda: (single(4096 * N, 128, grad=True), *ids(4096 * N, 3, 8192 * N)))
def rotation_scores_train(table: Tensor, head: Tensor, turn: Tensor, tail: Tensor) -> Tensor:
    (a, b), (c, d), angle = table[head].chunk(2, 1), table[tail].chunk(2, 1), table[turn, :64]
    gaps = (a * angle.cos() - b * angle.sin() - c, a * angle.sin() + b * angle.cos() - d)
    return F.logsigmoid(12 - torch.stack(gaps).norm(dim=0).sum(1) / 8)


@case(lambda: (single(32768 * N, 32), ids(4096 * N, 32768 * N)))
def many_aggregators(messages: Tensor, target: Tensor) -> Tensor:
    def gathered(x: Tensor, how: str) -> Tensor:
        places = target[:, None].expand_as(x)
        return x.new_zeros(4096 * N, 32).scatter_reduce(0, places, x, how, include_self=False)

    mean = gathered(messages, "mean")
    spread = ((gathered(messages**2, "mean") - mean**2).relu() + 1e-5).sqrt()
    return torch.cat((mean, gathered(messages, "amax"), gathered(messages, "amin"), spread), 1)


@case(lambda: (single(N, 1024, 16, 64, grad=True), uniform(N, 1024, 16, 64, grad=True)))
def chunked_decay_train(keys: Tensor, gates: Tensor) -> Tensor:
    decay = (F.logsigmoid(gates) / 16).unflatten(1, (-1, 64)).cumsum(2)
    return F.normalize(F.silu(keys), dim=-1).view_as(decay) * (decay[:, :, -1:] - decay).exp()


@case(lambda: (normal(N, 1024, 1024, grad=True), normal(3, 1, 1, 1024, grad=True)))
def token_shift_train(x: Tensor, shares: Tensor) -> Tensor:
    x = F.layer_norm(x, (1024,))
    key, value, gate = x + (F.pad(x, (0, 0, 1, -1)) - x) * shares
    return key.relu().square() * value * gate.sigmoid()


@case(lambda: (single(512 * N, 18, 51, grad=True), ids(18, 512 * N), uniform(512 * N, 51)))
def duelling_atoms_train(advantage: Tensor, action: Tensor, target: Tensor) -> Tensor:
    logs = (advantage[:, :1] + advantage - advantage.mean(1, keepdim=True)).log_softmax(-1)
    taken = logs[torch.arange(len(action), device=action.device), action]
    best = (logs.exp() * torch.linspace(-10, 10, 51, device=action.device)).sum(-1).amax(1)
    return best / 100 - (target * taken).sum(-1)


@case(lambda: (normal(2, 32 * N, 16_000, grad=True), ids(16_000, 2, 32 * N), uniform(2, 32 * N)))
def preference_train(logits: Tensor, tokens: Tensor, reference: Tensor) -> Tensor:
    logs = logits[:, :-1].float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
    chosen, rejected = ((logs + reference[:, 1:]) * (tokens[:, 1:] > 99)).mean(-1)
    return -F.logsigmoid(0.1 * (chosen - rejected))


@case(lambda: (single(N, 5, 10, 128, 128, grad=True), uniform(N, 1, 128, 128)))
def logistic_mixture_train(parameters: Tensor, pixels: Tensor) -> Tensor:
    weights, means, log_scales = parameters[:, 0], parameters[:, 1], parameters[:, 2].clamp(min=-7)
    high, low = (((pixels - means + d) * (-log_scales).exp()).sigmoid() for d in (0.004, -0.004))
    return -((high - low).clamp(min=1e-12).log() + weights.log_softmax(1)).logsumexp(1).mean()


@case(lambda: (uniform(8192 * N, 3, grad=True) * 20, ids(8192 * N, 8192 * N, 48)))
def pair_potential_train(position: Tensor, neighbours: Tensor) -> Tensor:
    gap = position[neighbours] - position[:, None]
    squares = (gap - 20 * (gap / 20).round()).square().sum(-1) + 0.8
    return torch.where(squares < 36, 4 * (squares**-6 - squares**-3), 0).sum()


@case(lambda: (single(3, 16 * N, 128, 128), single(3, 16 * N, 128, 128)))
def field_update(electric: Tensor, magnetic: Tensor) -> Tensor:
    def slope(component: int, dim: int) -> Tensor:
        return magnetic[component] - magnetic[component].roll(1, dim)

    curl = [slope((i + 2) % 3, (i + 1) % 3) - slope((i + 1) % 3, (i + 2) % 3) for i in range(3)]
    return 0.99 * electric + 0.5 * torch.stack(curl)
