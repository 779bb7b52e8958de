"""A second batch of programs that no kernel was tuned for."""

import torch
import torch.nn.functional as F
from torch import Tensor

from programs import Arguments, N, Program, collector, ids, normal, single, uniform
from timing import DEVICE

CASES: dict[str, tuple[Program, Arguments]] = {}
case = collector(CASES)


@case(lambda: (normal(2 * N, 56, 56, 96, grad=True),))
def shifted_windows_train(x: Tensor) -> Tensor:
    x = F.layer_norm(x, (96,)).roll((-3, -3), (1, 2))
    return x.view(-1, 8, 7, 8, 7, 96).transpose(2, 3).reshape(-1, 49, 96)


@case(lambda: (single(N, 21, 64, 64, grad=True), ids(21, N, 256, 256)))
def segmentation_loss_train(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.interpolate(logits, size=(256, 256), mode="bilinear"), labels)


@case(lambda: (single(N, 4, 48, 64, 64, grad=True), ids(4, N, 48, 64, 64)))
def dice_loss_train(logits: Tensor, labels: Tensor) -> Tensor:
    p, hot = logits.softmax(1), F.one_hot(labels, 4).movedim(-1, 1)
    return 1 - (2 * (p * hot).sum((2, 3, 4)) / ((p + hot).sum((2, 3, 4)) + 1)).mean()


@case(lambda: (single(2 * N, 3, 256, 256, grad=True),))
def total_variation_train(x: Tensor) -> Tensor:
    down, across = x[..., 1:, :-1] - x[..., :-1, :-1], x[..., :-1, 1:] - x[..., :-1, :-1]
    return (down * down + across * across + 1e-6).sqrt().mean()


@case(lambda: (single(4 * N, 17, 64, 48, grad=True),))
def soft_argmax_train(heat: Tensor) -> Tensor:
    p = heat.flatten(2).softmax(-1).view_as(heat)
    x = (p.sum(2) * torch.arange(48, device=p.device)).sum(-1)
    return torch.stack((x, (p.sum(3) * torch.arange(64, device=p.device)).sum(-1)), -1)


@case(lambda: (single(N, 80, 128, 128),))
def heat_map_peaks(heat: Tensor) -> tuple[Tensor, Tensor]:
    heat = heat.sigmoid()
    return (heat * (F.max_pool2d(heat, 3, 1, 1) == heat)).flatten(2).max(-1)


@case(lambda: (single(2 * N, 85, 80, 80),))
def box_decoding(x: Tensor) -> Tensor:
    x = x.permute(0, 2, 3, 1).sigmoid()
    side = torch.arange(80, device=x.device)
    cell = torch.stack(torch.meshgrid(side, side, indexing="xy"), -1)
    return torch.cat(((x[..., :2] * 2 + cell) * 8, (x[..., 2:4] * 2) ** 2, x[..., 4:]), -1)


@case(lambda: (single(N, 2, 48, 64), single(N, 576, 48, 64)))
def convex_upsampling(flow: Tensor, mask: Tensor) -> Tensor:
    weights = mask.view(-1, 1, 9, 8, 8, 48, 64).softmax(2)
    around = F.unfold(8 * flow, 3, padding=1).view(-1, 2, 9, 1, 1, 48, 64)
    return (weights * around).sum(2).permute(0, 1, 4, 2, 5, 3).reshape(-1, 2, 384, 512)


@case(lambda: (normal(N, 128, 64, 64, grad=True), normal(N, 128, 1, 1, grad=True)))
def adaptive_instance_norm_train(x: Tensor, style: Tensor) -> Tensor:
    y = F.leaky_relu(F.instance_norm(x) * (1 + style), 0.2)
    return F.interpolate(y, scale_factor=2, mode="nearest")


@case(lambda: (normal(4 * N, 96, 28, 28, grad=True),))
def pooling_mixer_train(x: Tensor) -> Tensor:
    y = F.group_norm(x, 1)
    return x + F.avg_pool2d(y, 3, 1, 1, count_include_pad=False) - y


@case(lambda: (single(2 * N, 160_000),))
def spectrogram(wave: Tensor) -> Tensor:
    frames = wave.unfold(-1, 400, 160) * torch.hann_window(400, device=wave.device)
    level = torch.fft.rfft(frames).abs().square().clamp(min=1e-10).log10()
    return (level.maximum(level.amax((1, 2), keepdim=True) - 8) + 4) / 4


@case(lambda: (normal(2 * N, 1024, 512, grad=True), normal(512, 1, 31, grad=True)))
def conformer_convolution_train(x: Tensor, w: Tensor) -> Tensor:
    return F.silu(F.conv1d(F.glu(x, 1), w / 6, padding=15, groups=512))


@case(lambda: (single(N, 100, 20, 256, grad=True), ids(256, N, 1, 20, 1)))
def transducer_scores_train(logits: Tensor, labels: Tensor) -> Tensor:
    logs = logits.log_softmax(-1)
    return logs[..., 0].logaddexp(logs.gather(-1, labels.expand(-1, 100, -1, -1))[..., 0])


@case(lambda: (normal(N, 8, 256, 511),))
def relative_shift(x: Tensor) -> Tensor:
    shifted = F.pad(x, (1, 0)).view(-1, 8, 512, 256)[:, :, 1:].reshape(x.shape)
    return (shifted[..., :256] / 8).softmax(-1)


@case(lambda: (single(4 * N, 32_000, grad=True), single(4 * N, 32_000)))
def signal_to_noise_train(estimate: Tensor, clean: Tensor) -> Tensor:
    estimate, clean = (x - x.mean(-1, keepdim=True) for x in (estimate, clean))
    part = (estimate * clean).sum(-1, keepdim=True) / clean.square().sum(-1, keepdim=True) * clean
    return (part.square().sum(-1) / (estimate - part).square().sum(-1)).log10().mean()


@case(lambda: (normal(1024 * N, 27, 27, grad=True),))
def feature_interaction_train(products: Tensor) -> Tensor:
    rows, columns = torch.tril_indices(27, 27, -1, device=products.device)
    return products[:, rows, columns].relu()


@case(lambda: (normal(50_000, 64, grad=True), ids(50_000, 128 * N, 50), ids(50_000, 128 * N)))
def history_attention_train(table: Tensor, history: Tensor, item: Tensor) -> Tensor:
    seen, wanted = table[history], table[item][:, None]
    return (((seen * wanted).sum(-1, keepdim=True) / 8).softmax(1) * seen).sum(1)


@case(lambda: (single(2048 * N, 64, grad=True), ids(2048 * N, 2048 * N, 16)))
def edge_features_train(x: Tensor, neighbours: Tensor) -> Tensor:
    return F.leaky_relu(x[neighbours] - x[:, None], 0.2).max(1).values


@case(lambda: (single(4096 * N, 3, grad=True), *ids(4096 * N, 2, 32768 * N)))
def radial_basis_train(position: Tensor, source: Tensor, target: Tensor) -> Tensor:
    distance = ((position[source] - position[target]).square().sum(-1, keepdim=True) + 1e-6).sqrt()
    centres = torch.linspace(0, 5, 32, device=position.device)
    return (-10 * (distance - centres) ** 2).exp() * ((distance * 0.6).cos() + 1)


@case(lambda: (single(8192 * N, 128), ids(256 * N, 8192 * N).sort().values))
def graph_norm(x: Tensor, graph: Tensor) -> Tensor:
    def mean(y: Tensor) -> Tensor:
        places = graph[:, None].expand_as(y)
        return y.new_zeros(256 * N, 128).scatter_reduce(0, places, y, "mean", include_self=False)

    centred = x - mean(x)[graph]
    return centred / (mean(centred.square())[graph] + 1e-5).sqrt()


@case(lambda: (single(1024 * N, 64), single(1024 * N, 65), uniform(1024 * N, 64)))
def advantage_estimation(reward: Tensor, value: Tensor, alive: Tensor) -> Tensor:
    error = reward + 0.99 * value[:, 1:] * alive - value[:, :-1]
    total, totals = torch.zeros_like(reward[:, 0]), []
    for t in reversed(range(64)):
        total = error[:, t] + 0.94 * alive[:, t] * total
        totals.append(total)
    return torch.stack(totals[::-1], 1)


@case(lambda: (uniform(4096 * N, 51), single(4096 * N, 1)))
def distribution_projection(p: Tensor, reward: Tensor) -> Tensor:
    place = ((reward + 0.99 * torch.linspace(-10, 10, 51, device=p.device)) * 2.5 + 25).clamp(0, 50)
    low = place.floor().long().clamp(max=49)
    above = p * (place - low)
    return torch.zeros_like(p).scatter_add(1, low, p - above).scatter_add(1, low + 1, above)


@case(lambda: (normal(256 * N, 256, grad=True), single(256)))
def grouped_router_train(logits: Tensor, bias: Tensor) -> Tensor:
    scores = logits.float().sigmoid()
    groups = (scores + bias).view(-1, 8, 32)
    best = groups.topk(2).values.sum(-1).topk(4, sorted=False).indices
    is_open = torch.zeros_like(groups[..., 0]).scatter(1, best, 1)[..., None] > 0
    weights = scores.gather(1, groups.where(is_open, -torch.inf).flatten(1).topk(8).indices)
    return weights / weights.sum(-1, keepdim=True)


@case(lambda: (normal(16 * N, 32_000, grad=True), normal(16 * N, 32_000)))
def distillation_train(student: Tensor, teacher: Tensor) -> Tensor:
    student, teacher = ((x.float() / 2).log_softmax(-1) for x in (student, teacher))
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


@case(lambda: (single(4 * N, 256, 256),))
def sinkhorn(scores: Tensor) -> Tensor:
    for _ in range(3):
        scores = scores - scores.logsumexp(2, keepdim=True)
        scores = scores - scores.logsumexp(1, keepdim=True)
    return scores.exp()


@case(lambda: (single(64 * N, 64, 16), single(16, 16)))
def viterbi_scores(emissions: Tensor, transitions: Tensor) -> Tensor:
    score = emissions[:, 0]
    for t in range(1, 16):
        score = (score[..., None] + transitions).amax(1) + emissions[:, t]
    return score


@case(lambda: (normal(128 * N, 4096, grad=True),))
def fake_quantisation_train(w: Tensor) -> Tensor:
    groups = w.view(-1, 128)
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    step = ((high - low) / 15).detach()
    level = (groups - low) / step
    return ((level + (level.round() - level).detach()) * step + low).view_as(w)


@case(lambda: (single(1 << 18, 2, grad=True), uniform(16384 * N, 3)))
def hash_grid_train(table: Tensor, x: Tensor) -> Tensor:
    corners = (torch.arange(8, device=x.device)[:, None] >> torch.arange(3, device=x.device)) & 1
    cell, within = (x * 256).long()[:, None] + corners, (x * 256).frac()[:, None]
    entry = (cell[..., 0] ^ cell[..., 1] * 2654435761 ^ cell[..., 2] * 805459861) % len(table)
    return (table[entry] * within.where(corners > 0, 1 - within).prod(-1, keepdim=True)).sum(1)


@case(lambda: (uniform(9, 64 * N, 1024) + 1, torch.randint(-1, 2, (2, 9, 1, 1), device=DEVICE)))
def lattice_collision(f: Tensor, directions: Tensor) -> Tensor:
    density = f.sum(0)
    velocity = (directions * f).sum(1) / density
    along = (directions * velocity[:, None]).sum(0)
    settled = density / 9 * (1 + 3 * along + 4.5 * along**2 - 1.5 * velocity.square().sum(0))
    return f + (settled - f) / 0.6


@case(lambda: (single(8192 * N, 17).cumsum(-1), single(8192 * N, 1)))
def median_deviation(x: Tensor, centre: Tensor) -> Tensor:
    return (x - x.median(-1, keepdim=True).values - centre).abs().sort(-1).values[:, 4:-4].mean(-1)
