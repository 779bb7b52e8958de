"""A fifth batch of programs that no kernel was tuned for."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from programs import Arguments, N, Program, collector, ids, normal, single, uniform

CASES: dict[str, tuple[Program, Arguments]] = {}
case = collector(CASES)


@case(lambda: (normal(2 * N, 2, 128, 56, 56, grad=True), normal(2, 128, grad=True)))
def split_attention_train(branches: Tensor, gain: Tensor) -> Tensor:
    summary = branches.sum(1).mean((2, 3))
    return (branches * (summary[:, None] * gain).softmax(1)[..., None, None]).sum(1)


@case(lambda: (normal(2 * N, 64, 96, 96, grad=True),))
def energy_attention_train(x: Tensor) -> Tensor:
    squares = (x - x.mean((2, 3), keepdim=True)).square()
    spread = squares.sum((2, 3), keepdim=True) / (96 * 96 - 1) + 1e-4
    return x * (squares / (4 * spread) + 0.5).sigmoid()


@case(lambda: (uniform(N, 3, 256, 256, grad=True), uniform(N, 3, 256, 256)))
def census_loss_train(warped: Tensor, image: Tensor) -> Tensor:
    def census(x: Tensor) -> Tensor:
        grey = 255 * (0.3 * x[:, :1] + 0.59 * x[:, 1:2] + 0.11 * x[:, 2:])
        gaps = F.unfold(grey, 3, padding=1).view(-1, 9, 256, 256) - grey
        return gaps / (0.81 + gaps * gaps).sqrt()

    squares = (census(warped) - census(image)).square()
    return ((squares / (0.1 + squares)).sum(1)[:, 1:-1, 1:-1] + 0.01).pow(0.4).mean()


@case(lambda: (uniform(N, 3, 384, 384), uniform(N, 3, 384, 384)))
def guided_filter(guide: Tensor, image: Tensor) -> Tensor:
    def mean(x: Tensor) -> Tensor:
        return F.avg_pool2d(x, 9, 1, 4, count_include_pad=False)

    centre, level = mean(guide), mean(image)
    slope = (mean(guide * image) - centre * level) / (mean(guide * guide) - centre**2 + 1e-2)
    return mean(slope) * guide + mean(level - slope * centre)


@case(lambda: (uniform(N, 3, 512, 512, grad=True), single(N, 3, 512, 512)))
def colour_difference_train(rgb: Tensor, target: Tensor) -> Tensor:
    r, g, b = torch.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92).unbind(1)
    xyz = torch.stack(
        (
            0.43 * r + 0.38 * g + 0.19 * b,
            0.21 * r + 0.72 * g + 0.07 * b,
            0.02 * r + 0.11 * g + 0.87 * b,
        ),
        1,
    )
    x, y, z = torch.where(xyz > 0.0089, xyz.clamp(min=0.0089) ** (1 / 3), 7.8 * xyz + 0.14).unbind(
        1
    )
    return F.l1_loss(torch.stack((116 * y - 16, 500 * (x - y), 200 * (y - z)), 1), target)


@case(lambda: (uniform(N, 8400, 80), uniform(N, 24, 8400), ids(80, N, 24)))
def task_aligned_assignment(scores: Tensor, overlaps: Tensor, labels: Tensor) -> Tensor:
    images = torch.arange(len(scores), device=scores.device)[:, None]
    fit = scores[images, :, labels].sqrt() * overlaps**6
    is_near = fit >= fit.amax(-1, keepdim=True) * 0.5
    owner = (overlaps * is_near).argmax(1)
    return F.one_hot(labels.gather(1, owner), 80) * (fit * is_near).amax(1)[..., None]


@case(lambda: (single(2 * N, 80, 128, 128, grad=True), uniform(2 * N, 80, 128, 128) ** 8))
def centre_heat_map_train(logits: Tensor, target: Tensor) -> Tensor:
    p = logits.sigmoid().clamp(1e-4, 1 - 1e-4)
    is_centre = target > 0.99
    hits = p.log() * (1 - p) ** 2 * is_centre
    misses = (1 - p).log() * p**2 * (1 - target) ** 4 * ~is_centre
    return -(hits.sum() + misses.sum()) / is_centre.sum()


@case(
    lambda: (normal(N, 64, 24, 32, grad=True), normal(N, 32, 24, 32, grad=True), ids(4096, 49152))
)
def lift_and_splat_train(depth: Tensor, features: Tensor, cells: Tensor) -> Tensor:
    volume = (depth.softmax(1)[:, None] * features[:, :, None]).flatten(2).mT
    return volume.new_zeros(len(depth), 4096, 32).index_add(1, cells, volume)


@case(lambda: (uniform(N, 1, 192, 640, grad=True), single(N, 3, 3), single(N, 3, 1)))
def reprojection_train(disparity: Tensor, turn: Tensor, shift: Tensor) -> Tensor:
    axes = (torch.arange(n, device=turn.device).float() for n in (192, 640))
    v, u = torch.meshgrid(*axes, indexing="ij")
    rays = torch.stack((u / 640, v / 192, torch.ones_like(u))).flatten(1)
    points = turn @ (rays / (0.1 + 10 * disparity.flatten(2))) + shift
    return (points[:, :2] / (points[:, 2:].abs() + 0.1)).mT.reshape(-1, 192, 640, 2) * 2 - 1


@case(lambda: (single(N, 3, 64, 64, 64, grad=True),))
def jacobian_penalty_train(flow: Tensor) -> Tensor:
    corner = flow[:, :, :-1, :-1, :-1]
    along = flow[:, :, 1:, :-1, :-1], flow[:, :, :-1, 1:, :-1], flow[:, :, :-1, :-1, 1:]
    a, b, c = (x - corner for x in along)
    return (-(a * torch.linalg.cross(b, c, dim=1)).sum(1)).relu().mean()


@case(lambda: (single(4 * N, 80, 1500), uniform(80)))
def energy_normalisation(mel: Tensor, power: Tensor) -> Tensor:
    energy = mel.square()
    smooth = F.avg_pool1d(F.pad(energy, (19, 0), "replicate"), 20, 1)
    return (energy / (smooth + 1e-6) ** power[:, None] + 2).sqrt() - math.sqrt(2)


@case(lambda: (single(4 * N, 160_000),))
def filterbank_frames(wave: Tensor) -> Tensor:
    frames = wave.unfold(1, 400, 160)
    frames = frames - frames.mean(-1, keepdim=True)
    frames = frames - 0.97 * F.pad(frames, (1, 0), "replicate")[..., :-1]
    window = 0.5 - 0.5 * (torch.arange(400, device=wave.device) * (2 * math.pi / 399)).cos()
    return F.pad(frames * window**0.85, (0, 112))


@case(lambda: (single(N, 3, 64_000, grad=True), single(N, 3, 64_000)))
def permutation_invariant_train(estimates: Tensor, sources: Tensor) -> Tensor:
    x, y = (z - z.mean(-1, keepdim=True) for z in (estimates[:, :, None], sources[:, None]))
    target = (x * y).sum(-1, keepdim=True) * y / y.square().sum(-1, keepdim=True)
    ratio = 10 * (target.square().sum(-1) / (x - target).square().sum(-1) + 1e-8).log10()
    orders = [ratio.roll(i, 1).diagonal(dim1=1, dim2=2).mean(-1) for i in range(3)]
    return -torch.stack(orders).amax(0).mean()


@case(lambda: (single(2 * N, 192, 800, grad=True), uniform(2 * N, 200) * 8))
def gaussian_upsampling_train(states: Tensor, durations: Tensor) -> Tensor:
    centres = durations.cumsum(1) - durations / 2
    frames = torch.arange(800, device=states.device)[:, None]
    weights = (-0.1 * (frames - centres[:, None]).square()).softmax(-1)
    return states * weights.amax(-1)[:, None] + (weights * centres[:, None]).sum(-1)[:, None] / 800


@case(lambda: (single(4 * N, 1500, 6, 5, grad=True),))
def finite_quantisation_train(x: Tensor) -> Tensor:
    half = x.new_tensor([3.5, 2, 2, 2, 2])
    bounded = x.tanh() * half
    codes = bounded + (bounded.round() - bounded).detach()
    number = ((codes + half) * x.new_tensor([1, 8, 40, 200, 1000])).sum(-1, keepdim=True)
    return torch.cat((codes / half, number.detach()), -1)


@case(lambda: (normal(256 * N, 50, 64, grad=True), normal(256 * N, 4, 64, grad=True)))
def interest_routing_train(items: Tensor, interests: Tensor) -> Tensor:
    for _ in range(2):
        shares = (interests[:, :, None] * items[:, None]).sum(-1).softmax(1)
        pooled = (shares[..., None] * items[:, None]).sum(2)
        squares = pooled.square().sum(-1, keepdim=True)
        interests = pooled * squares / (1 + squares) / (squares + 1e-9).sqrt()
    return interests


@case(lambda: (single(1024 * N, 13), single(13, 48).sort().values, single(13, 47, 8, grad=True)))
def piecewise_encoding_train(x: Tensor, edges: Tensor, table: Tensor) -> Tensor:
    filled = ((x[..., None] - edges[:, :-1]) / edges.diff(dim=1)).clamp(0, 1)
    return (filled[..., None] * table).sum(2).relu()


@case(lambda: (single(2048 * N, grad=True), uniform(2048 * N), uniform(2048 * N) < 0.6))
def partial_likelihood_train(risk: Tensor, time: Tensor, has_event: Tensor) -> Tensor:
    order = time.argsort(descending=True, stable=True)
    ranked = risk[order]
    return -((ranked - ranked.logcumsumexp(0)) * has_event[order]).sum() / has_event.sum()


@case(
    lambda: (*(single(256 * N, 2000, grad=True) for _ in range(3)), ids(4, 256 * N, 2000).float())
)
def inflated_counts_train(mean: Tensor, spread: Tensor, dropout: Tensor, counts: Tensor) -> Tensor:
    mu, theta = mean.softmax(-1) * counts.sum(-1, keepdim=True), F.softplus(spread) + 1e-3
    total = (theta + mu + 1e-8).log()
    of_zero = -dropout + theta * (theta.log() - total)
    of_count = of_zero + counts * ((mu + 1e-8).log() - total) + (counts + theta).lgamma()
    of_count = of_count - theta.lgamma() - (counts + 1).lgamma()
    return -(torch.where(counts < 0.5, F.softplus(of_zero), of_count) - F.softplus(-dropout)).sum(
        -1
    )


@case(
    lambda: (single(2048 * N, 3, 64, grad=True), single(32768 * N, 3), *ids(2048 * N, 2, 32768 * N))
)
def vector_messages_train(vectors: Tensor, gaps: Tensor, source: Tensor, target: Tensor) -> Tensor:
    length = gaps.norm(dim=1, keepdim=True)
    cutoff = 0.5 * ((length * (math.pi / 5)).cos() + 1) * (length < 5)
    messages = (vectors[source] + (gaps / length)[..., None]) * cutoff[..., None]
    updated = vectors.index_add(0, target, messages)
    return updated * updated.square().sum(1, keepdim=True).add(1e-8).rsqrt()


@case(lambda: (single(16384 * N, 3, grad=True), ids(16384 * N, 4, 32768 * N)))
def torsion_energy_train(positions: Tensor, atoms: Tensor) -> Tensor:
    a, b, c = positions[atoms].diff(dim=0)
    first, second = torch.linalg.cross(a, b), torch.linalg.cross(b, c)
    angle = torch.atan2(b.norm(dim=1) * (a * second).sum(1), (first * second).sum(1) + 1e-6)
    return (1 + (3 * angle).cos()).sum()


@case(
    lambda: (
        single(N // 4 or 1, 384, 3, 3),
        single(N // 4 or 1, 1536, 3, grad=True),
        single(384, 1536, 3),
    )
)
def aligned_point_error_train(frames: Tensor, points: Tensor, truth: Tensor) -> Tensor:
    gaps = points[:, None] - points[:, ::4, None]
    local = (frames[:, :, None] * gaps[..., None]).sum(-2)
    return ((local - truth).square().sum(-1) + 1e-4).sqrt().clamp(max=10).mean() / 10


@case(lambda: (single(16, 1024 * N, 9, grad=True), ids(9, 16, 1024 * N), *single(3, 16, 1024 * N)))
def corrected_returns_train(
    logits: Tensor, action: Tensor, before: Tensor, reward: Tensor, value: Tensor
) -> Tensor:
    taken = logits.log_softmax(-1).gather(-1, action[..., None])[..., 0]
    weight = (taken.detach() + before.abs()).exp().clamp(max=1)
    errors = weight[:-1] * (reward[:-1] + 0.99 * value[1:] - value[:-1])
    gains = [torch.zeros_like(value[0])]
    for step in reversed(range(15)):
        gains.append(errors[step] + 0.99 * weight[step] * gains[-1])
    return -(taken * torch.stack(gains[::-1])).mean()


@case(lambda: (single(1024 * N, 255, grad=True), single(1024 * N) * 50))
def two_hot_train(logits: Tensor, value: Tensor) -> Tensor:
    place = (value.sign() * value.abs().log1p() + 20) * (254 / 40)
    below = place.floor().long().clamp(0, 253)
    share = (place - below)[:, None]
    target = F.one_hot(below, 255) * (1 - share) + F.one_hot(below + 1, 255) * share
    return -(target * logits.log_softmax(-1)).sum(-1).mean()


@case(lambda: (normal(8, N, 64, 32, 32, grad=True),))
def leaky_spiking_train(currents: Tensor) -> Tensor:
    potential, spikes = torch.zeros_like(currents[0]), []
    for current in currents:
        potential = potential + (current - potential) / 2
        smooth = (4 * (potential - 1)).sigmoid()
        spikes.append((potential >= 1).to(smooth.dtype) + smooth - smooth.detach())
        potential = potential * (1 - spikes[-1].detach())
    return torch.stack(spikes)


@case(lambda: (single(N, 512, 4, 4, 64, grad=True), single(N, 512, 4, 64, grad=True)))
def exponential_gates_train(gates: Tensor, state: Tensor) -> Tensor:
    enter, forget, cell, leave = gates.unbind(2)
    kept = F.logsigmoid(forget) + state
    level = torch.maximum(enter, kept)
    old, new = (kept - level).exp(), (enter - level).exp()
    hidden = leave.sigmoid() * (old * state + new * cell.tanh()) / (old + new)
    return F.group_norm(hidden.flatten(0, 1).flatten(1), 4)


@case(lambda: (single(4 * N, 4, 128, 128), single(4 * N, 4, 128, 128), single(4 * N, 4, 128, 128)))
def rescaled_guidance(latent: Tensor, plain: Tensor, prompted: Tensor) -> Tensor:
    guided = plain + 7.5 * (prompted - plain)
    ratio = prompted.std((1, 2, 3), keepdim=True) / guided.std((1, 2, 3), keepdim=True)
    noise = 0.7 * guided * ratio + 0.3 * guided
    return 0.9 * ((latent - 0.6 * noise) / 0.8).clamp(-3, 3) + 0.43 * noise


@case(lambda: (single(8 * N, 50_000), ids(50_000, 8 * N, 512)))
def penalised_sampling(logits: Tensor, history: Tensor) -> Tensor:
    seen = logits.gather(1, history)
    logits = logits.scatter(1, history, torch.where(seen < 0, seen * 1.2, seen / 1.2))
    p = (logits / 0.7).softmax(-1)
    return logits.masked_fill(p < 0.05 * p.amax(-1, keepdim=True), -1e9).log_softmax(-1)


@case(lambda: (uniform(4 * N, 65536),))
def essentially_smooth_flux(u: Tensor) -> Tensor:
    a, b, c, d, e = ((u * u / 2).roll(shift, 1) for shift in (2, 1, 0, -1, -2))
    guesses = (2 * a - 7 * b + 11 * c, -b + 5 * c + 2 * d, 2 * c + 5 * d - e)
    bends = (a - 2 * b + c, b - 2 * c + d, c - 2 * d + e)
    slopes = (a - 4 * b + 3 * c, b - d, 3 * c - 4 * d + e)
    roughness = 13 / 12 * torch.stack(bends) ** 2 + torch.stack(slopes) ** 2 / 4
    weights = u.new_tensor([0.1, 0.6, 0.3])[:, None, None] / (roughness + 1e-6) ** 2
    flux = (weights * torch.stack(guesses)).sum(0) / (6 * weights.sum(0))
    return u - 0.1 * (flux - flux.roll(1, 1))


@case(lambda: (single(4096 * N, 252), uniform(1, grad=True) / 2 + 0.1))
def asian_option_train(noise: Tensor, volatility: Tensor) -> Tensor:
    steps = (0.03 - volatility**2 / 2) / 252 + volatility * noise / math.sqrt(252)
    prices = 100 * steps.cumsum(1).exp()
    return ((prices.mean(1) - 100).relu() * (prices.amax(1) < 150)).mean()
