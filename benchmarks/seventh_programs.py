"""A seventh batch of programs that no kernel was tuned for."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from programs import Arguments, N, Program, collector, ids, normal, single, uniform

CASES: dict[str, tuple[Program, Arguments]] = {}
case = collector(CASES)


@case(lambda: (normal(N, 128, 64, 64, grad=True), normal(N, 256, 32, 32, grad=True)))
def spatial_modulation_train(x: Tensor, maps: Tensor) -> Tensor:
    gain, shift = F.interpolate(maps, scale_factor=2).chunk(2, 1)
    return F.leaky_relu(F.batch_norm(x, None, None, training=True) * (1 + gain) + shift, 0.2)


@case(lambda: (single(2 * N, 256, 32, 32, grad=True),))
def minibatch_deviation_train(x: Tensor) -> Tensor:
    x = x * (x.square().mean(1, keepdim=True) + 1e-8).rsqrt()
    spread = (x.unflatten(0, (2, -1)).var(0, unbiased=False) + 1e-8).sqrt()
    return torch.cat((x, spread.mean((1, 2, 3), keepdim=True).repeat(2, 1, 32, 32)), 1)


@case(lambda: (normal(2 * N, 56, 56, 192, grad=True),))
def axial_shift_train(x: Tensor) -> Tensor:
    groups = F.pad(x, (0, 0, 1, 1, 1, 1)).chunk(3, -1)
    shifted = torch.cat([part.roll(i - 1, 1) for i, part in enumerate(groups)], -1)
    return F.gelu(F.layer_norm(shifted[:, 1:-1, 1:-1], (192,)))


@case(lambda: (normal(N, 12, 288, 64), normal(N, 577, 768)))
def token_merging(scores: Tensor, tokens: Tensor) -> Tensor:
    likeness, partner = scores.mean(1).max(-1)
    order = likeness.argsort(dim=-1, descending=True, stable=True)[..., None]
    merged, kept = (x.expand(-1, -1, 768) for x in (order[:, :32], order[:, 32:]))
    sources, targets = tokens[:, 1::2], tokens[:, ::2]
    places = partner[..., None].gather(1, order[:, :32]).expand(-1, -1, 768)
    joined = targets.scatter_add(1, places, sources.gather(1, merged))
    return torch.cat((sources.gather(1, kept), joined), 1)


@case(lambda: (single(N, 21, 256, 256, grad=True), single(N, 21, 256, 256)))
def pseudo_labels_train(strong: Tensor, weak: Tensor) -> Tensor:
    confidence, labels = weak.softmax(1).max(1)
    return (F.cross_entropy(strong, labels, reduction="none") * (confidence > 0.2)).mean()


@case(lambda: (uniform(N, 3, 512, 512, grad=True), single(N, 24, 512, 512, grad=True)))
def light_curves_train(image: Tensor, curves: Tensor) -> Tensor:
    for curve in curves.tanh().split(3, 1):
        image = image + curve * (image * image - image)
    return (F.avg_pool2d(image.mean(1, keepdim=True), 16) - 0.6).square().mean()


@case(lambda: (uniform(N, 1, 768, 1024),))
def demosaicking(raw: Tensor) -> Tensor:
    red, green, other, blue = F.pixel_unshuffle(raw, 2).split(1, 1)
    rgb = F.interpolate(
        torch.cat((red, (green + other) / 2, blue), 1), scale_factor=2, mode="bilinear"
    )
    balanced = rgb * rgb.mean((1, 2, 3), keepdim=True) / rgb.mean((2, 3), keepdim=True)
    return (255 * balanced.clamp(0, 1).sqrt()).byte()


@case(lambda: (uniform(N, 3, 192, 192),))
def bilateral_filter(image: Tensor) -> Tensor:
    windows = F.pad(image, (2, 2, 2, 2), "reflect").unfold(2, 5, 1).unfold(3, 5, 1).flatten(-2)
    weights = (-50 * (windows - image[..., None]).abs().sum(1, keepdim=True).square()).exp()
    return (windows * weights).sum(-1) / weights.sum(-1)


@case(
    lambda: (
        single(N, 192, 16, 16, grad=True),
        uniform(N, 192, 16, 16),
        single(N, 384, 16, 16, grad=True),
    )
)
def entropy_model_train(latent: Tensor, noise: Tensor, prior: Tensor) -> Tensor:
    mean, scale = prior.chunk(2, 1)
    gap, scale = (latent + noise - 0.5 - mean).abs(), scale.abs().clamp(min=0.11)
    upper, lower = (0.5 * torch.erfc((gap - edge) / scale / math.sqrt(2)) for edge in (0.5, -0.5))
    return -(upper - lower).clamp(min=1e-9).log2().sum() / 65536


@case(lambda: (single(N, 8400, 2), uniform(N, 32, 4), single(N, 8400, 4, grad=True)))
def centredness_train(points: Tensor, boxes: Tensor, guess: Tensor) -> Tensor:
    at, low = points.sigmoid()[:, :, None], boxes[:, None, :, :2] / 2
    sides = torch.cat((at - low, low + boxes[:, None, :, 2:] - at), -1)
    area = boxes[:, None, :, 2:].prod(-1).masked_fill(sides.amin(-1) <= 0, 1e8)
    best = (
        sides.gather(2, area.argmin(-1)[..., None, None].expand(-1, -1, 1, 4))[:, :, 0].abs() + 1e-3
    )
    ratios = best[..., :2].minimum(best[..., 2:]) / best[..., :2].maximum(best[..., 2:])
    return ((guess - best).abs().sum(-1) * ratios.prod(-1).sqrt()).mean()


@case(lambda: (single(4 * N, 243, 24, 6, grad=True), single(4 * N, 243, 24, 3, 3)))
def geodesic_pose_train(pose: Tensor, truth: Tensor) -> Tensor:
    a = F.normalize(pose[..., :3], dim=-1)
    b = F.normalize(pose[..., 3:] - (a * pose[..., 3:]).sum(-1, keepdim=True) * a, dim=-1)
    turn = torch.stack((a, b, torch.linalg.cross(a, b)), -2)
    cosine = ((turn @ truth.mT).diagonal(dim1=-2, dim2=-1).sum(-1) - 1) / 2
    return cosine.clamp(-0.999, 0.999).acos().mean() + turn.diff(dim=1).abs().mean()


@case(lambda: (single(2048 * N, 128, grad=True), uniform(2048 * N, 128, grad=True)))
def distortion_train(distance: Tensor, depth: Tensor) -> Tensor:
    inside = (8 * distance).sigmoid()
    opacity = ((inside[:, :-1] - inside[:, 1:]) / (inside[:, :-1] + 1e-5)).clamp(0, 0.9)
    weights, middle = opacity / 16, depth.cumsum(1)[:, 1:] / 64
    before, moment = weights.cumsum(1) - weights, (weights * middle).cumsum(1) - weights * middle
    return (2 * weights * (middle * before - moment) + weights.square() / 384).sum(1).mean()


@case(lambda: (single(2 * N, 513, 400, grad=True), uniform(2 * N, 513, 400) + 0.01))
def spectral_convergence_train(estimate: Tensor, target: Tensor) -> Tensor:
    size = (estimate.square() + 1e-7).sqrt()
    ratio = torch.linalg.matrix_norm(target - size) / torch.linalg.matrix_norm(target)
    return ratio.mean() + F.l1_loss(size.log(), target.log())


@case(lambda: (normal(N, 32, 24001, grad=True),))
def period_folding_train(wave: Tensor) -> Tensor:
    def folded(period: int) -> Tensor:
        rows = F.pad(wave, (0, -24001 % period), "reflect").unflatten(-1, (-1, period))
        return F.leaky_relu(rows, 0.1).mean(2).square().mean()

    return folded(2) + folded(3) + folded(7)


@case(lambda: (single(N, 400, 150, grad=True), ids(150, N, 400)))
def guided_attention_train(scores: Tensor, path: Tensor) -> Tensor:
    frames, tokens = (torch.arange(n, device=scores.device) / n for n in (400, 150))
    weights = scores.softmax(-1)
    penalty = 1 - (-(tokens - frames[:, None]).square() / 0.32).exp()
    taken = weights.gather(-1, path[..., None]).clamp(min=1e-12).log()
    return (weights * penalty).mean() - taken.mean() + (weights.sum(1) - 1).abs().mean()


@case(lambda: (normal(4 * N, 400, 8, 64, grad=True), normal(4 * N, 400, 8, 7, grad=True)))
def dynamic_convolution_train(x: Tensor, taps: Tensor) -> Tensor:
    windows = F.pad(x, (0, 0, 0, 0, 6, 0)).unfold(1, 7, 1)
    return (windows * taps.softmax(-1)[:, :, :, None]).sum(-1)


@case(
    lambda: (normal(1024 * N, 26, 32, grad=True), normal(26, 32, grad=True), normal(26, grad=True))
)
def field_excitation_train(fields: Tensor, slope: Tensor, gain: Tensor) -> Tensor:
    chance = F.batch_norm(fields.flatten(1), None, None, training=True).view_as(fields).sigmoid()
    x = chance * fields + (1 - chance) * slope * fields
    weights = ((x.mean(-1) + x.amax(-1)) * gain).relu()
    return (x * weights[..., None]).flatten(1)


@case(
    lambda: (
        normal(4 * N, 4, 200, 200, grad=True),
        uniform(4 * N, 200).cumsum(1) * 1e4,
        normal(129, grad=True),
    )
)
def time_buckets_train(scores: Tensor, times: Tensor, table: Tensor) -> Tensor:
    gaps = (times[:, :, None] - times[:, None]).abs().clamp(min=1)
    bias = table[(gaps.log() / 0.301).long().clamp(max=128)]
    return (F.silu(scores + bias[:, None]) / 200).tril()


@case(lambda: (single(64 * N, 20_000), uniform(64 * N, 20_000) < 0.01, ids(20_000, 64 * N, 1)))
def full_ranking(scores: Tensor, is_seen: Tensor, target: Tensor) -> Tensor:
    rank = (scores.masked_fill(is_seen, -math.inf) > scores.gather(1, target)).sum(1)
    cuts = torch.tensor([5, 10, 50, 1000], device=rank.device)[:, None]
    return ((rank < cuts) / (rank + 2).log2()).mean(1)


@case(
    lambda: (
        single(1024 * N, 8, 16, grad=True),
        single(16384 * N, 8, grad=True),
        *ids(1024 * N, 2, 16384 * N),
    )
)
def dot_attention_edges_train(
    nodes: Tensor, bias: Tensor, source: Tensor, target: Tensor
) -> Tensor:
    weights = ((nodes[source] * nodes[target]).sum(-1) / 4 + bias).clamp(-5, 5).exp()
    totals = weights.new_zeros(len(nodes), 8).index_add(0, target, weights)
    summed = torch.zeros_like(nodes).index_add(0, target, nodes[source] * weights[..., None])
    return summed / (totals[..., None] + 1e-6)


@case(
    lambda: (
        single(N // 2 or 1, 256, 256, 32, grad=True),
        uniform(N // 2 or 1, 256) < 0.9,
        single(N // 2 or 1, 256, 3),
    )
)
def distance_histogram_train(logits: Tensor, is_known: Tensor, atoms: Tensor) -> Tensor:
    squares = (atoms[:, :, None] - atoms[:, None]).square().sum(-1, keepdim=True)
    bins = (squares > torch.linspace(0.2, 4, 31, device=atoms.device).square()).sum(-1)
    logs = (logits + logits.transpose(1, 2)).log_softmax(-1)
    errors = -(logs * F.one_hot(bins, 32)).sum(-1)
    pairs = is_known[:, :, None] & is_known[:, None]
    return ((errors * pairs).sum((1, 2)) / pairs.sum((1, 2))).mean()


@case(lambda: (single(2048 * N, 24, 3, grad=True), single(8, grad=True)))
def angular_descriptors_train(gaps: Tensor, shifts: Tensor) -> Tensor:
    length = gaps.norm(dim=-1)
    unit, cutoff = gaps / length[..., None], (-length).exp()
    cosine = (unit[:, :, None] * unit[:, None]).sum(-1)
    terms = (1 + cosine[..., None] * shifts.tanh()).square().square()
    return (terms * (cutoff[:, :, None] * cutoff[:, None])[..., None]).sum((1, 2))


@case(
    lambda: (
        normal(N, 1024, 24, 64, grad=True),
        normal(N, 1024, 24, 64, grad=True),
        single(N, 1024, 24, grad=True),
    )
)
def gated_state_output_train(y: Tensor, gate: Tensor, step: Tensor) -> Tensor:
    y = y.float() * F.softplus(step).clamp(max=4)[..., None] * F.silu(gate.float())
    return F.rms_norm(y.view(-1, 4, 384), (384,)).view_as(gate).to(gate.dtype)


@case(lambda: (single(8 * N, 8, 64, 64), *single(4, 8 * N, 8, 64)))
def delta_rule_step(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, gate: Tensor
) -> Tensor:
    key = F.normalize(key, dim=-1)[..., None]
    state = state * gate.sigmoid()[..., None]
    state = state + key * (value - (state * key).sum(-2))[..., None, :]
    return torch.cat((state, (state * query[..., None]).sum(-2, keepdim=True)), -2)


@case(
    lambda: (
        single(2 * N, 8, 1024, grad=True),
        single(2 * N, 8, 1024),
        uniform(2 * N, 8),
        ids(1024, 2 * N, 8, 1),
    )
)
def group_relative_train(logs: Tensor, before: Tensor, reward: Tensor, lengths: Tensor) -> Tensor:
    gain = ((reward - reward.mean(1, keepdim=True)) / (reward.std(1, keepdim=True) + 1e-4))[
        ..., None
    ]
    gap = (logs - before) / 9
    loss = -(gap.exp() * gain).minimum(gap.exp().clamp(0.8, 1.28) * gain) + 0.04 * (
        (-gap).exp() + gap - 1
    )
    is_said = torch.arange(1024, device=logs.device) <= lengths
    return ((loss * is_said).sum(-1) / is_said.sum(-1)).mean()


@case(lambda: (single(256 * N, 30, 12), single(256 * N, 30)))
def path_integral_control(actions: Tensor, rewards: Tensor) -> Tensor:
    returns = (rewards * 0.97 ** torch.arange(30, device=rewards.device)).sum(1).view(-1, 256)
    best, chosen = returns.topk(32)
    elites = actions.view(-1, 256, 360).gather(1, chosen[..., None].expand(-1, -1, 360))
    weights = (best / 2).softmax(1)[..., None]
    mean = (weights * elites).sum(1, keepdim=True)
    return torch.cat((mean[:, 0], (weights * (elites - mean).square()).sum(1).sqrt()), 1)


@case(lambda: (single(32 * N, 9605, grad=True), (uniform(32 * N, 9605) < 0.01).float()))
def asymmetric_loss_train(logits: Tensor, labels: Tensor) -> Tensor:
    p = logits.sigmoid()
    q = (1.05 - p).clamp(max=1)
    logs = labels * p.clamp(min=1e-8).log() + (1 - labels) * q.clamp(min=1e-8).log()
    weights = (1 - p * labels - q * (1 - labels)).pow(labels + 4 * (1 - labels))
    return -(logs * weights.detach()).sum()


@case(lambda: (single(N // 2 or 1, 16, 20, 121, 240, grad=True), single(N // 2 or 1, 20, 121, 240)))
def ensemble_score_train(members: Tensor, truth: Tensor) -> Tensor:
    members = members[:, :8]
    skill = (members - truth[:, None]).abs().mean(1)
    spread = (members[:, :, None] - members[:, None]).abs().sum((1, 2)) / 56
    area = torch.linspace(-math.pi / 2, math.pi / 2, 121, device=truth.device).cos()[:, None]
    return ((skill - spread / 2) * area).mean()


@case(lambda: (uniform(2, 4 * N, 256, 256),))
def reaction_diffusion(state: Tensor) -> Tensor:
    stencil = state.new_tensor([[0.05, 0.2, 0.05], [0.2, -1, 0.2], [0.05, 0.2, 0.05]])
    u, v = state[:, :, None]
    for _ in range(2):
        du, dv = (F.conv2d(F.pad(x, (1, 1, 1, 1), "circular"), stencil[None, None]) for x in (u, v))
        u, v = u + du - u * v * v + 0.055 * (1 - u), v + dv / 2 + u * v * v - 0.117 * v
    return torch.stack((u, v))


@case(lambda: (single(N, 1 << 18, 2, grad=True), single(3, grad=True)))
def qubit_rotations_train(amplitudes: Tensor, angles: Tensor) -> Tensor:
    state = torch.view_as_complex(amplitudes)
    for wire, angle in zip((0, 7, 16), angles, strict=True):
        low, high = state.view(len(state), 1 << wire, 2, -1).unbind(2)
        cos, sin = angle.cos(), angle.sin()
        state = torch.stack((cos * low - sin * high, sin * low + cos * high), 2).flatten(1)
    chances = state.abs().square().view(len(state), 2, -1).sum(-1)
    return chances[:, 0] - chances[:, 1]
