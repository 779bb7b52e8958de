"""A sixth batch of programs that no kernel was tuned for."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from programs import Arguments, N, Program, collector, ids, normal, single, uniform

CASES: dict[str, tuple[Program, Arguments]] = {}
case = collector(CASES)


@case(lambda: (normal(2 * N, 96, 64, 64, grad=True), normal(2, 96, 1, 1, grad=True)))
def filter_response_train(x: Tensor, affine: Tensor) -> Tensor:
    scaled = x * (x.square().mean((2, 3), keepdim=True) + 1e-6).rsqrt()
    return torch.maximum(scaled * affine[0], affine[1])


@case(lambda: (normal(N, 64, 96, 96, grad=True),))
def strip_pooling_train(x: Tensor) -> Tensor:
    rows, columns = F.adaptive_avg_pool2d(x, (96, 1)), F.adaptive_avg_pool2d(x, (1, 96))
    coarse = F.interpolate(F.adaptive_avg_pool2d(x, 12), (96, 96), mode="bilinear")
    return x * (rows + columns + coarse).sigmoid()


@case(lambda: (normal(N, 32, 48, 48, grad=True), normal(N, 100, 48, 48, grad=True)))
def content_aware_upsampling_train(x: Tensor, windows: Tensor) -> Tensor:
    weights = windows.view(-1, 1, 25, 4, 48, 48).softmax(2)
    around = F.unfold(x, 5, padding=2).view(-1, 32, 25, 1, 48, 48)
    return F.pixel_shuffle((around * weights).sum(2).flatten(1, 2), 2)


@case(lambda: (uniform(N, 3, 256, 256, grad=True), uniform(N, 3, 256, 256)))
def laplacian_pyramid_train(x: Tensor, y: Tensor) -> Tensor:
    gap, loss = x - y, x.new_zeros(())
    for level in range(3):
        coarse = F.avg_pool2d(gap, 2)
        detail = gap - F.interpolate(coarse, scale_factor=2, mode="bilinear")
        loss, gap = loss + 2**level * (detail.square() + 1e-6).sqrt().mean(), coarse
    return loss


@case(lambda: (uniform(N, 3, 480, 640),))
def dark_channel(image: Tensor) -> Tensor:
    light = image.amax((2, 3), keepdim=True)
    darkest = -F.max_pool2d(-(image / light).amin(1, keepdim=True), 15, 1, 7)
    return (image - light) / (1 - 0.95 * darkest).clamp(min=0.1) + light


@case(lambda: (uniform(N, 1, 512, 512),))
def oriented_gradients(image: Tensor) -> Tensor:
    padded = F.pad(image, (1, 1, 1, 1), "reflect")
    dx, dy = (
        padded[..., 1:-1, 2:] - padded[..., 1:-1, :-2],
        padded[..., 2:, 1:-1] - padded[..., :-2, 1:-1],
    )
    sector = (torch.atan2(dx, dy) * (9 / math.pi)).floor().long() % 9
    votes = image.new_zeros(len(image), 9, 512, 512).scatter_add(1, sector, torch.hypot(dx, dy))
    return F.normalize(F.avg_pool2d(votes, 8), dim=1)


@case(
    lambda: (
        single(N, 100, 16384, grad=True),
        uniform(N, 100, 16384).round(),
        uniform(N, 100) < 0.3,
    )
)
def mask_losses_train(logits: Tensor, masks: Tensor, is_matched: Tensor) -> Tensor:
    p = logits.sigmoid()
    dice = 1 - (2 * (p * masks).sum(-1) + 1) / (p.sum(-1) + masks.sum(-1) + 1)
    entropy = F.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean(-1)
    return ((dice + entropy) * is_matched).sum() / is_matched.sum()


@case(lambda: (single(N, 17, 2, grad=True), single(N, 17, 256, 192)))
def keypoint_rendering_train(points: Tensor, guess: Tensor) -> Tensor:
    down, across = (torch.linspace(-2, 2, n, device=points.device) for n in (256, 192))
    squares = (across - points[..., :1])[:, :, None] ** 2 + (down - points[..., 1:])[..., None] ** 2
    return F.mse_loss((-squares / 0.1).exp(), guess)


@case(lambda: (single(4096 * N, 5, grad=True), single(4096 * N, 5)))
def rotated_box_distance_train(guess: Tensor, truth: Tensor) -> Tensor:
    def covariance(box: Tensor) -> Tensor:
        cos, sin = box[:, 4].cos(), box[:, 4].sin()
        turn = torch.stack((cos, -sin, sin, cos), -1).view(-1, 2, 2)
        return turn @ torch.diag_embed(box[:, 2:4].square() + 0.1) @ turn.mT

    a, b = covariance(guess), covariance(truth)
    trace = (a + b).diagonal(dim1=1, dim2=2).sum(-1) - 2 * (a * b).sum((1, 2)).sqrt()
    return 1 - 1 / (1 + ((guess[:, :2] - truth[:, :2]).square().sum(-1) + trace.abs()).log1p())


@case(
    lambda: (
        single(N, 8192, 3),
        single(N, 256, 3),
        normal(N, 8192, 64, grad=True),
        ids(8192, N, 256, 32),
    )
)
def set_abstraction_train(
    points: Tensor, centres: Tensor, features: Tensor, near: Tensor
) -> Tensor:
    clouds = torch.arange(len(points), device=points.device)[:, None, None]
    offsets = (points[clouds, near] - centres[:, :, None]).to(features.dtype)
    return torch.cat((offsets, features[clouds, near]), -1).relu().max(2).values


@case(lambda: (single(65536 * N, 16, 3, grad=True), single(65536 * N, 3)))
def view_dependent_colour_train(coefficients: Tensor, direction: Tensor) -> Tensor:
    x, y, z = F.normalize(direction)[:, :, None].unbind(1)
    terms = (-y, z, -x, x * y, -y * z, 2 * z * z - x * x - y * y, -x * z, x * x - y * y)
    colour = 0.28 * coefficients[:, 0]
    for i, term in enumerate(terms, 1):
        colour = colour + 0.5 * term * coefficients[:, i]
    return (colour + 0.5).clamp(min=0)


@case(lambda: (single(N, 2, 320, 320, 2, grad=True), single(N, 12, 320, 320, 2)))
def coil_combination_train(image: Tensor, coils: Tensor) -> Tensor:
    maps = torch.view_as_complex(coils)
    maps = maps / maps.abs().square().sum(1, keepdim=True).sqrt()
    expanded = torch.view_as_complex(image).sum(1, keepdim=True) * maps
    return (expanded * maps.conj()).sum(1).abs()


@case(lambda: (single(4 * N, 40, 3000),))
def delta_features(x: Tensor) -> Tensor:
    def slope(z: Tensor) -> Tensor:
        taps = torch.arange(-2.0, 3, device=z.device).expand(40, 1, 5)
        return F.conv1d(F.pad(z, (2, 2), "replicate"), taps, groups=40) / 10

    stacked = torch.cat((x, slope(x), slope(slope(x))), 1)
    return (stacked - stacked.mean(-1, keepdim=True)).mT.contiguous()


@case(lambda: (single(N, 250, 1024),))
def pitch_differences(frames: Tensor) -> Tensor:
    later = frames.unfold(-1, 256, 1)[:, :, 1:129]
    squares = (frames[:, :, None, :256] - later).square().sum(-1)
    lags = torch.arange(1, 129, device=frames.device)
    return (squares * lags / squares.cumsum(-1)).argmin(-1)


@case(lambda: (normal(2 * N, 500, 1000, grad=True), ids(1000, 2 * N, 500), ids(250, 2 * N) + 250))
def smoothed_sequence_loss_train(logits: Tensor, labels: Tensor, lengths: Tensor) -> Tensor:
    target = torch.full_like(logits, 0.1 / 999).scatter(2, labels[..., None], 0.9)
    terms = F.kl_div(logits.log_softmax(-1), target, reduction="none")
    is_padding = torch.arange(500, device=logits.device) >= lengths[:, None]
    return terms.masked_fill(is_padding[..., None], 0).sum() / lengths.sum()


@case(lambda: (single(N, 4, 96, 300, grad=True), single(N, 96, 300, 5, 2), single(N, 96, 304, 2)))
def deep_filtering_train(gains: Tensor, taps: Tensor, spectrum: Tensor) -> Tensor:
    frames = torch.view_as_complex(spectrum).unfold(2, 5, 1)
    filtered = (frames * torch.view_as_complex(taps)).sum(-1)
    return (gains.softmax(1) * filtered.abs()[:, None]).log1p()


@case(
    lambda: (
        normal(512 * N, 39, 16, grad=True),
        normal(512 * N, 24, 16, grad=True),
        normal(24, 39, grad=True),
    )
)
def compressed_interaction_train(fields: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    return (hidden[:, :, None] * fields[:, None] * weight[..., None]).sum(2).relu().sum(-1)


@case(
    lambda: (
        single(50_000, 64, grad=True),
        single(512 * N, 64, grad=True),
        ids(50_000, 512 * N, 21),
    )
)
def sampled_softmax_train(table: Tensor, users: Tensor, items: Tensor) -> Tensor:
    scores = (F.normalize(users)[:, None] * F.normalize(table[items], dim=-1)).sum(-1) / 0.05
    scores = scores + (items + 2).float().log()
    is_repeat = F.pad(items[:, 1:] == items[:, :1], (1, 0))
    return -scores.masked_fill(is_repeat, -1e4).log_softmax(-1)[:, 0].mean()


@case(lambda: (single(64 * N, 100, grad=True), ids(5, 64 * N, 100).float()))
def smooth_ranks_train(scores: Tensor, relevance: Tensor) -> Tensor:
    ranks = 0.5 + ((scores[:, None] - scores[..., None]) * 10).sigmoid().sum(-1)
    gains = relevance.exp2() - 1
    places = torch.arange(2, 102, device=scores.device).log2()
    ideal = (gains.sort(descending=True).values / places).sum(-1)
    return -((gains / (1 + ranks).log2()).sum(-1) / ideal).mean()


@case(lambda: (single(512 * N, 128, grad=True), single(512 * N, 40, 3, grad=True)))
def oblivious_trees_train(features: Tensor, leaves: Tensor) -> Tensor:
    turns = features[:, :120].view(-1, 40, 3).sigmoid()
    weights = turns.new_ones(len(turns), 40, 1)
    for turn in turns.split(1, -1):
        weights = torch.cat((weights * turn, weights * (1 - turn)), -1)
    return (weights * F.pad(leaves, (0, 5), value=0.5)).sum(-1).mean(1)


@case(
    lambda: (
        single(2048 * N, 70, grad=True),
        single(16384 * N, 70, grad=True),
        *ids(2048 * N, 2, 16384 * N),
    )
)
def gated_edges_train(nodes: Tensor, edges: Tensor, source: Tensor, target: Tensor) -> Tensor:
    gates = (edges + nodes[source] + nodes[target]).sigmoid()
    zeros = torch.zeros_like(nodes)
    mean = zeros.index_add(0, target, gates * nodes[source]) / (
        zeros.index_add(0, target, gates) + 1e-6
    )
    return nodes + F.batch_norm(mean, None, None, training=True).relu()


@case(lambda: (single(4096 * N, 32, grad=True), single(4096 * N, 32, grad=True)))
def hyperbolic_distance_train(a: Tensor, b: Tensor) -> Tensor:
    def in_ball(v: Tensor) -> Tensor:
        length = v.norm(dim=-1, keepdim=True).clamp(min=1e-7)
        return (length / 8).tanh() * v / length

    x, y = -in_ball(a), in_ball(b)
    xx, yy, xy = ((u * v).sum(-1, keepdim=True) for u, v in ((x, x), (y, y), (x, y)))
    total = ((1 + 2 * xy + yy) * x + (1 - xx) * y) / (1 + 2 * xy + xx * yy)
    return 2 * total.norm(dim=-1).clamp(max=1 - 1e-5).atanh()


@case(
    lambda: (
        single(N, 2048, 256, grad=True),
        single(N, 2048, 256, grad=True),
        single(256, grad=True),
    )
)
def gated_recurrence_train(x: Tensor, gate: Tensor, rate: Tensor) -> Tensor:
    log_decay = -F.softplus(rate) * gate.sigmoid() / 4
    terms = ((1 - (2 * log_decay).exp()).sqrt() * x).unflatten(1, (-1, 32))
    so_far = log_decay.unflatten(1, (-1, 32)).cumsum(2)
    return (so_far.exp() * (terms * (-so_far).exp()).cumsum(2)).flatten(1, 2)


@case(lambda: (single(8 * N, 512, 21, grad=True), single(2, 21, grad=True)))
def patched_series_train(series: Tensor, affine: Tensor) -> Tensor:
    spread, mean = torch.var_mean(series, 1, unbiased=False, keepdim=True)
    x = ((series - mean.detach()) / (spread.detach() + 1e-5).sqrt() * affine[0] + affine[1]).mT
    return F.pad(x, (0, 8), "replicate").unfold(-1, 16, 8).flatten(0, 1).tanh()


@case(lambda: (single(1024 * N, 32, 32, grad=True), single(1024 * N, 32, 32, grad=True)))
def balanced_divergence_train(posterior: Tensor, prior: Tensor) -> Tensor:
    def divergence(a: Tensor, b: Tensor) -> Tensor:
        p, q = (0.99 * x.softmax(-1) + 0.01 / 32 for x in (a, b))
        return (p * (p.log() - q.log())).sum((1, 2)).clamp(min=1)

    return 0.5 * divergence(posterior.detach(), prior) + 0.1 * divergence(posterior, prior.detach())


@case(
    lambda: (
        single(4 * N, 120, 27, 36, grad=True),
        uniform(4 * N, 120, 27, 36) < 0.7,
        ids(36, 4 * N, 120, 27, 1),
    )
)
def team_values_train(values: Tensor, is_allowed: Tensor, actions: Tensor) -> Tensor:
    best = values.detach().masked_fill(~is_allowed, -1e7)[:, 1:].argmax(-1, keepdim=True)
    target = values.detach()[:, 1:].gather(-1, best).sum((2, 3))
    return (values.gather(-1, actions)[:, :-1].sum((2, 3)) - 0.99 * target).square().mean()


@case(lambda: (normal(4 * N, 8, 2048, 16), normal(4 * N, 8, 2048, 128)))
def cache_eviction(weights: Tensor, keys: Tensor) -> Tensor:
    votes = F.avg_pool1d(weights.float().softmax(2).sum(-1), 5, 1, 2)
    kept = votes.topk(512).indices
    return keys.gather(2, kept[..., None].expand(-1, -1, -1, 128))


@case(lambda: (normal(256 * N, 4096, grad=True),))
def block_floating_point_train(x: Tensor) -> Tensor:
    blocks = x.float().unflatten(-1, (-1, 32))
    scale = (blocks.abs().amax(-1, keepdim=True).log2().floor() - 2).exp2()
    scaled = blocks / scale
    step = (scaled.abs().clamp(min=1).log2().floor() - 1).exp2()
    rounded = ((scaled / step).round() * step).clamp(-6, 6) * scale
    return x + (rounded.flatten(-2).to(x.dtype) - x).detach()


@case(lambda: (single(N, 512, 512, grad=True), single(N, 512, 512), uniform(512, 512) + 1))
def wave_propagation_train(field: Tensor, before: Tensor, speed: Tensor) -> Tensor:
    for _ in range(3):
        padded = F.pad(field, (1, 1, 1, 1))
        around = (
            padded[:, 2:, 1:-1] + padded[:, :-2, 1:-1] + padded[:, 1:-1, 2:] + padded[:, 1:-1, :-2]
        )
        field, before = 2 * field - before + 0.1 * speed**2 * (around - 4 * field), field
    return field


@case(lambda: (uniform(65536 * N, 2) * 254, single(65536 * N, 2)))
def particles_to_grid(position: Tensor, velocity: Tensor) -> Tensor:
    corner = position.floor()
    (fx, fy), (x, y) = (position - corner).unbind(1), corner.long().unbind(1)
    carried, grid = F.pad(velocity, (0, 1), value=1), velocity.new_zeros(256 * 256, 3)
    for i, wx in enumerate((1 - fx, fx)):
        for j, wy in enumerate((1 - fy, fy)):
            grid = grid.index_add(0, (x + i) * 256 + y + j, carried * (wx * wy)[:, None])
    return grid[:, :2] / grid[:, 2:].clamp(min=1e-6)
