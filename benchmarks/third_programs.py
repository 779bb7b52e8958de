"""A third batch of programs that no kernel was tuned for."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from programs import Arguments, N, Program, collector, ids, normal, single, uniform
from timing import DEVICE

CASES: dict[str, tuple[Program, Arguments]] = {}
case = collector(CASES)


@case(lambda: (normal(2 * N, 232, 56, 56, grad=True),))
def shuffle_unit_train(x: Tensor) -> Tensor:
    kept, changed = x.chunk(2, 1)
    both = torch.cat((kept, F.batch_norm(changed, None, None, training=True).relu()), 1)
    return both.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


@case(lambda: (normal(4 * N, 56, 56, 128, grad=True), normal(128, grad=True)))
def response_norm_train(x: Tensor, gain: Tensor) -> Tensor:
    energy = F.gelu(x).norm(dim=(1, 2), keepdim=True)
    return gain * F.gelu(x) * energy / (energy.mean(-1, keepdim=True) + 1e-6) + x


@case(lambda: (normal(2 * N, 128, 56, 56, grad=True), normal(2, 1, 1)))
def spatial_gate_train(x: Tensor, w: Tensor) -> Tensor:
    pooled = torch.cat((x.mean(1, keepdim=True), x.amax(1, keepdim=True)), 1)
    return x * (F.avg_pool2d(pooled, 7, 1, 3) * w).sum(1, keepdim=True).sigmoid()


@case(lambda: (normal(N, 64, 128, 128, grad=True),))
def wavelet_train(x: Tensor) -> Tensor:
    a, b, c, d = (x[..., i::2, j::2] / 2 for j in range(2) for i in range(2))
    return torch.cat((a + b + c + d, c + d - a - b, b + d - a - c, a + d - b - c), 1)


@case(lambda: (normal(N, 256, 64, 64, grad=True), normal(64, 1, 1, grad=True)))
def subpixel_train(x: Tensor, slope: Tensor) -> Tensor:
    return F.prelu(F.pixel_shuffle(x, 2), slope.flatten())


@case(lambda: tuple(normal(N, 128, side, side, grad=True) for side in (96, 48, 24)))
def feature_pyramid_train(fine: Tensor, middle: Tensor, coarse: Tensor) -> Tensor:
    middle = F.silu(middle + F.interpolate(coarse, scale_factor=2))
    fine = F.silu(fine + F.interpolate(middle, scale_factor=2))
    return middle + F.max_pool2d(fine, 3, 2, 1)


@case(lambda: (torch.randint(256, (2 * N, 360, 480, 3), device=DEVICE, dtype=torch.uint8),))
def preprocessing(pixels: Tensor) -> Tensor:
    x = F.interpolate(pixels.permute(0, 3, 1, 2) / 255, size=(256, 341), mode="bilinear")
    grey = (x * x.new_tensor([0.299, 0.587, 0.114])[:, None, None]).sum(1, keepdim=True)
    x = (1.2 * x - 0.2 * grey).clamp(0, 1)[..., 16:240, 58:282].flip(-1)
    return ((x - x.mean((1, 2, 3), keepdim=True)) / 0.225).contiguous()


@case(lambda: (uniform(N, 3, 512, 512),))
def hue_and_saturation(image: Tensor) -> Tensor:
    (top, which), low = image.max(1), image.amin(1)
    r, g, b = (top[:, None] - image).unbind(1)
    spread = (top - low).clamp(min=1e-8)
    hues = torch.stack((b - g, r - b + 2 * spread, g - r + 4 * spread), 1) / spread[:, None]
    hue = hues.gather(1, which[:, None])[:, 0] / 6 % 1
    return torch.stack((hue, spread / (top + 1e-8), top), 1)


@case(lambda: (uniform(N, 3, 256, 256),))
def median_blur(image: Tensor) -> Tensor:
    patches = F.pad(image, (1, 1, 1, 1), mode="reflect").unfold(2, 3, 1).unfold(3, 3, 1)
    return patches.flatten(-2).median(-1).values


@case(lambda: (uniform(N, 1, 384, 640, grad=True), uniform(N, 3, 384, 640)))
def depth_smoothness_train(disparity: Tensor, image: Tensor) -> Tensor:
    disparity = disparity / (disparity.mean((2, 3), keepdim=True) + 1e-7)
    terms = (
        disparity.diff(dim=dim).abs() * (-image.diff(dim=dim).abs().mean(1, keepdim=True)).exp()
        for dim in (2, 3)
    )
    return torch.stack([term.mean() for term in terms]).sum()


@case(lambda: (uniform(65536 * N, 4, grad=True), uniform(65536 * N, 4)))
def complete_overlap_train(a: Tensor, b: Tensor) -> Tensor:
    (centre, size), (goal, wanted) = a.chunk(2, -1), b.chunk(2, -1)
    lows, highs = (centre - size / 2, goal - wanted / 2), (centre + size / 2, goal + wanted / 2)
    shared = (torch.minimum(*highs) - torch.maximum(*lows)).clamp(min=0)
    area = shared[:, 0] * shared[:, 1]
    overlap = area / (size[:, 0] * size[:, 1] + wanted[:, 0] * wanted[:, 1] - area + 1e-7)
    diagonal = (torch.maximum(*highs) - torch.minimum(*lows)).square().sum(-1) + 1e-7
    skew = (size[:, 0].atan2(size[:, 1]) - wanted[:, 0].atan2(wanted[:, 1])).square()
    return (1 - overlap + (centre - goal).square().sum(-1) / diagonal + 0.4 * skew).mean()


@case(lambda: (single(2 * N, 64, 2100, grad=True), uniform(2 * N, 4, 2100) * 14))
def distribution_focal_train(logits: Tensor, target: Tensor) -> Tensor:
    logs, low = logits.unflatten(1, (4, 16)).log_softmax(2), target.long()[:, :, None]
    share = target[:, :, None] - low
    return -(logs.gather(2, low) * (1 - share) + logs.gather(2, low + 1) * share).mean()


@case(lambda: (single(64 * N, 4096, grad=True), ids(2, 64 * N, 4096).float()))
def lovasz_hinge_train(logits: Tensor, labels: Tensor) -> Tensor:
    errors, order = (1 - logits * (2 * labels - 1)).sort(descending=True)
    truth = labels.gather(1, order)
    total = truth.sum(1, keepdim=True)
    jaccard = 1 - (total - truth.cumsum(1)) / (total + (1 - truth).cumsum(1))
    return (errors.relu() * (jaccard - F.pad(jaccard[:, :-1], (1, 0)))).sum(1).mean()


@case(lambda: (uniform(32 * N, 10_000, grad=True), ids(10_000, 32 * N)))
def angular_margin_train(cosine: Tensor, labels: Tensor) -> Tensor:
    turned = cosine * math.cos(0.5) - (1 - cosine**2).clamp(1e-6, 1).sqrt() * math.sin(0.5)
    hot = torch.zeros_like(cosine).scatter(1, labels[:, None], 1)
    return F.cross_entropy(64 * (hot * turned + (1 - hot) * cosine), labels, label_smoothing=0.1)


@case(lambda: (normal(2 * N, 64, 4096, grad=True), normal(64, 1, 12)))
def antialiased_activation_train(x: Tensor, taps: Tensor) -> Tensor:
    x = x.repeat_interleave(2, -1)
    return F.conv1d(F.pad(x + x.sin().square(), (5, 6), mode="replicate"), taps, None, 2, groups=64)


@case(lambda: (normal(2 * N, 384, 2048, grad=True), normal(2 * N, 384, 2048, grad=True)))
def attentive_statistics_train(x: Tensor, scores: Tensor) -> Tensor:
    weights = scores.tanh().softmax(-1)
    mean = (weights * x).sum(-1)
    return torch.cat((mean, ((weights * x * x).sum(-1) - mean**2).clamp(min=1e-4).sqrt()), 1)


@case(lambda: (single(N, 1000, 512), torch.hann_window(512, device=DEVICE)))
def overlap_add(frames: Tensor, window: Tensor) -> Tensor:
    def folded(x: Tensor) -> Tensor:
        return F.fold(x.mT, (1, 999 * 128 + 512), (1, 512), stride=(1, 128)).flatten(1)

    return folded(frames * window) / (folded(window.square().expand(1, 1000, -1)) + 1e-8)


@case(lambda: (normal(2 * N, 128, 384, grad=True), ids(8, 2 * N, 128) + 1))
def length_regulator_train(phonemes: Tensor, durations: Tensor) -> Tensor:
    ends = durations.cumsum(1)
    frames = torch.arange(1024, device=ends.device).repeat(len(ends), 1)
    source = torch.searchsorted(ends, frames, right=True).clamp(max=127)
    spread = phonemes.gather(1, source[..., None].expand(-1, -1, 384))
    return spread * (frames < ends[:, -1:])[..., None]


@case(lambda: (normal(256 * N, 20, 20, 16, grad=True),))
def field_aware_train(x: Tensor) -> Tensor:
    return (x * x.transpose(1, 2)).sum(-1).triu(1).sum((1, 2)).sigmoid()


@case(lambda: (single(256 * N, 64, grad=True), ids(5, 256 * N, 64).float()))
def pairwise_ranking_train(scores: Tensor, relevance: Tensor) -> Tensor:
    rank = scores.argsort(dim=1, descending=True).argsort(dim=1)
    discount, gain = 1 / (rank + 2.0).log2(), 2**relevance - 1

    def gaps(x: Tensor) -> Tensor:
        return x[:, :, None] - x[:, None]

    return (F.softplus(-gaps(scores)) * gaps(discount).abs() * gaps(gain).relu()).mean()


@case(lambda: (single(128 * N, 4000), ids(4000, 128 * N, 20), ids(4000, 128 * N, 1)))
def retrieval_gain(scores: Tensor, seen: Tensor, wanted: Tensor) -> Tensor:
    best = scores.scatter(1, seen, -torch.inf).topk(50).indices
    return ((best == wanted) / torch.arange(2, 52, device=scores.device).log2()).sum(1)


@case(lambda: (single(4096 * N, 64, grad=True), *ids(4096 * N, 2, 32768 * N)))
def normalised_propagation_train(x: Tensor, source: Tensor, target: Tensor) -> Tensor:
    scale = x.new_ones(len(x)).scatter_add(0, target, x.new_ones(len(target))).rsqrt()
    messages = (scale[source] * scale[target])[:, None] * x.index_select(0, source)
    return 0.9 * torch.zeros_like(x).index_add(0, target, messages) + 0.1 * x


@case(lambda: (single(32768 * N, 3, grad=True),))
def spherical_harmonics_train(vectors: Tensor) -> Tensor:
    x, y, z = F.normalize(vectors).unbind(-1)
    second = (x * z, x * y, y * y - (x * x + z * z) / 2, y * z, (z * z - x * x) / 2)
    return torch.stack((torch.ones_like(x), x, y, z, *(math.sqrt(15) * t for t in second)), -1)


@case(lambda: (single(32768 * N, 3, 3, grad=True), single(32768 * N, 3, grad=True), single(2, 3)))
def splat_covariance_train(rotation: Tensor, log_scale: Tensor, camera: Tensor) -> Tensor:
    axes = rotation * log_scale.exp()[:, None]
    flat = camera @ (axes @ axes.mT) @ camera.T
    a, b, c = flat[:, 0, 0] + 0.3, flat[:, 0, 1], flat[:, 1, 1] + 0.3
    return torch.stack((c, -b, a), -1) / (a * c - b * b + 1)[:, None]


@case(lambda: (single(16384 * N, 3, grad=True),))
def frequency_encoding_train(x: Tensor) -> Tensor:
    angles = (x[:, None] * 2.0 ** torch.arange(10, device=x.device)[:, None]).flatten(1)
    return torch.cat((x, angles.sin(), angles.cos()), -1)


@case(lambda: (single(2 * N, 3, 256, 512),))
def shallow_water(state: Tensor) -> Tensor:
    h, u, v = F.pad(state, (1, 1, 1, 1), mode="circular").unbind(1)

    def across(f: Tensor) -> Tensor:
        return f[:, 1:-1, 2:] - f[:, 1:-1, :-2]

    def down(f: Tensor) -> Tensor:
        return f[:, 2:, 1:-1] - f[:, :-2, 1:-1]

    fluxes = ((h * u, h * v), (u * u / 2 + 9.8 * h, u * v), (u * v, v * v / 2 + 9.8 * h))
    return state - 0.01 * torch.stack([across(f) + down(g) for f, g in fluxes], 1)


@case(lambda: (single(256, 32, grad=True), single(256, 32, grad=True), single(64 * N)))
def diagonal_kernel_train(log_decay: Tensor, frequency: Tensor, times: Tensor) -> Tensor:
    poles = torch.complex(-log_decay.exp(), frequency)
    return 2 * (poles[..., None] * times.abs()).exp().sum(1).real


@case(lambda: (single(8, 1024 * N, 32, grad=True), uniform(8, 1024 * N, 32), single(8, 1024 * N)))
def latent_divergence_train(logits: Tensor, noise: Tensor, reward: Tensor) -> Tensor:
    p = 0.99 * logits.softmax(-1) + 0.01 / 32
    drawn = F.one_hot((p.log() - (-noise.log()).log()).argmax(-1), 32) + p - p.detach()
    place = (reward.sign() * reward.abs().log1p())[..., None] * 4 + 16
    two_hot = (1 - (torch.arange(32, device=p.device) - place).abs()).relu()
    return (p * (p.log() - noise.log_softmax(-1))).sum(-1).clamp(min=1) + (drawn * two_hot).sum(-1)


@case(lambda: (single(16384 * N, 17, grad=True), single(16384 * N, 17, grad=True), single(17)))
def squashed_policy_train(mean: Tensor, log_spread: Tensor, noise: Tensor) -> Tensor:
    log_spread = log_spread.clamp(-5, 2)
    action = mean + noise * log_spread.exp()
    slope = 2 * (math.log(2) - action - F.softplus(-2 * action))
    return 0.2 * (-(noise**2) / 2 - log_spread - slope).sum(-1) - action.tanh().amin(-1)


@case(lambda: (single(16384 * N, grad=True), single(16384 * N, 3, 8, grad=True)))
def spline_flow_train(x: Tensor, knots: Tensor) -> Tensor:
    xs, ys = (F.pad(knots[:, i].softmax(-1).cumsum(-1), (1, 0)) for i in range(2))
    x = x.sigmoid()[:, None]
    piece = ((x >= xs).sum(-1, keepdim=True) - 1).clamp(max=7)
    left, right, low, high = (z.gather(1, piece + i) for z in (xs, ys) for i in range(2))
    t, slope = (x - left) / (right - left), F.softplus(knots[:, 2]).gather(1, piece)
    return low + (high - low) * (t * t + slope * t * (1 - t)) / (1 + (slope - 1) * t * (1 - t))
