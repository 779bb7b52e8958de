"""Norms, losses, pooling and the library calls between them, forward and backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.utils.checkpoint import checkpoint

from against_eager import check_calls, leaf

FORMATS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)


def images(*shape, layout=torch.contiguous_format):
    return randn(shape).contiguous(memory_format=layout).requires_grad_()


@pytest.mark.parametrize("shape", [(3, 7, 45), (300, 256)], ids=str)
def test_layer_norm(check, shape):
    width = shape[-1]
    check(lambda x, w, b: F.layer_norm(x, (width,), w, b), leaf(*shape), leaf(width), leaf(width))


def test_layer_norm_over_two_axes_without_weights(check):
    check(lambda x: F.layer_norm(x, (7, 9)), leaf(3, 7, 9))


def test_rms_norm(check):
    check(lambda x, w: F.rms_norm(x, (45,), w, 1e-6), leaf(11, 45), leaf(45))


@FORMATS
def test_group_norm(check, layout):
    # Eager's group norm keeps channels-last on the CPU only, so the layout is stated.
    def program(x, w, b):
        return F.group_norm(x, 4, w, b).contiguous(memory_format=layout)

    check(program, images(3, 12, 5, 7, layout=layout), leaf(12), leaf(12))


@FORMATS
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_and_its_running_statistics(check, layout, training):
    def program(x, mean, variance, w, b):
        return F.batch_norm(x, mean, variance, w, b, training).relu()

    check(
        program, images(4, 6, 5, 7, layout=layout), randn(6), torch.rand(6) + 0.5, leaf(6), leaf(6)
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy_ignores_an_index(check, reduction):
    labels = torch.randint(101, (12,))
    labels[::4] = -100
    check(lambda x, y: F.cross_entropy(x, y, reduction=reduction), leaf(12, 101), labels)


def test_cross_entropy_with_weights_and_smoothing(check):
    def program(x, y, w):
        return F.cross_entropy(x, y, w, label_smoothing=0.1)

    check(program, leaf(12, 10), torch.randint(10, (12,)), torch.rand(10) + 0.5)


def test_cross_entropy_per_pixel(check):
    check(lambda x, y: F.cross_entropy(x * 2, y), leaf(2, 5, 4, 6), torch.randint(5, (2, 4, 6)))


def test_regression_and_binary_losses(check):
    def program(x, y):
        distances = F.mse_loss(x, y), F.l1_loss(x, y), F.smooth_l1_loss(x, y), F.huber_loss(x, y)
        return distances, F.binary_cross_entropy_with_logits(x, y)

    check(program, leaf(9, 14), torch.rand(9, 14))


@FORMATS
def test_max_pool(check, layout):
    def program(x):
        return F.max_pool2d(x, 3, 2, 1), F.max_pool2d(x, 2, ceil_mode=True, return_indices=True)

    check(program, images(2, 3, 11, 13, layout=layout))


def test_dilated_max_pool_with_ties(check):
    check(lambda x: F.max_pool2d(x.relu(), 3, 1, 1, dilation=2), images(2, 3, 9, 10))


@FORMATS
def test_average_pool(check, layout):
    def program(x):
        excluding = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)
        return F.avg_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1), excluding

    # On CUDA, eager's channels-last backward ignores the padding (pytorch/pytorch#188344).
    check(program, images(2, 3, 11, 12, layout=layout), eager_on_cpu=True)


def test_adaptive_average_pool(check):
    check(lambda x: [F.adaptive_avg_pool2d(x, n) for n in (1, (3, 4), (4, 5))], images(2, 3, 9, 12))


def test_linear_layers(check):
    def program(x, w, b):
        hidden = F.gelu(F.linear(x, w, b))
        return hidden @ hidden.transpose(1, 2)

    assert check(program, leaf(3, 5, 16), leaf(24, 16), leaf(24)).library_calls


@FORMATS
def test_convolution(check, layout):
    def program(x, w, b):
        return F.conv2d(x, w, b, stride=2, padding=1).tanh()

    weight = (randn(8, 4, 3, 3) / 6).requires_grad_()
    assert check(program, images(2, 4, 9, 9, layout=layout), weight, leaf(8)).library_calls


def test_scaled_dot_product_attention(check):
    def program(q, k, v):
        return (
            F.scaled_dot_product_attention(q * 2, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )

    assert check(program, *(leaf(2, 3, 16, 8) for _ in range(3))).library_calls


@pytest.mark.parametrize(("side", "dtype"), [(181, torch.int16), (182, torch.int32)])
def test_pooling_saves_narrow_indices(check, device, side, dtype):
    def program(x):
        return F.max_pool2d(x, 3, 2, 1)

    ascending = torch.arange(side * side, dtype=torch.float32).view(1, 1, side, side)
    check(program, ascending.requires_grad_())
    result = torch.compile(program, backend="ferrite")(ascending.to(device))
    assert [x.dtype for x in result.grad_fn.saved_tensors if not x.is_floating_point()] == [dtype]


POOLS = {
    "max": lambda x: F.max_pool2d(x, 3, 2, 1),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, 3),
    "max in 3-D": lambda x: F.max_pool3d(x, (1, 2, 3)),
}


def saved_shapes(program, *arguments, **settings):
    result = torch.compile(program, backend="ferrite", **settings)(*arguments)
    return [x.shape for x in result.grad_fn.saved_tensors]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.long)])
@pytest.mark.parametrize("pool", POOLS)
def test_a_rectified_image_is_not_saved_for_max_pooling(check, pool, dynamic):
    def program(x, w, v):
        pooled = POOLS[pool](F.conv2d(x, w).relu())
        return F.conv2d(pooled, v) * 2

    arguments = leaf(2, 3, 11, 13), leaf(4, 3, 2, 2), leaf(5, 4, 1, 1)
    assert check(program, *arguments, dynamic=dynamic).rewrites["pooling_input"] == 1
    assert (2, 4, 10, 12) not in saved_shapes(program, *arguments, dynamic=dynamic)
    assert (2, 4, 10, 12) in saved_shapes(program, *arguments, options={"disable": "pooling_input"})


@pytest.mark.parametrize(
    ("shape", "order"),
    [((2, 4, 6, 2), (0, 3, 1, 2)), ((2, 2, 6, 4), (0, 1, 3, 2))],
    ids=["channels last", "transposed"],
)
def test_results_are_in_the_format_of_each_devices_kernel(check, shape, order):
    def program(x):
        rolled = x.roll(1, 2), x.roll(1)
        padded = [F.pad(x, (1, 1, 2, 0), mode) for mode in ("reflect", "replicate")]
        resized = [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
        shuffled = [F.pixel_unshuffle(x, 2), F.pixel_shuffle(x, 1)]
        if order[1] == 3:  # eager's CUDA kernel refuses the other
            shuffled.append(F.channel_shuffle(x, 2))
        return rolled, padded, resized, shuffled, F.logsigmoid(x)

    check(program, randn(shape).permute(order))


def test_an_empty_tensor_needs_no_other_layout(check):
    check(lambda x: (x.roll(1, 0), x // 2, F.logsigmoid(x)), randn(3, 0, 2))


def test_an_averaged_image_is_not_saved(check):
    def program(x):
        return F.avg_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 3)

    check(program, leaf(2, 3, 6, 6), dynamic=True)
    assert saved_shapes(program, leaf(2, 3, 6, 6)) == []


def test_a_mask_of_something_else_stays_where_it_is(check):
    def program(x, w):
        rectified = x.relu()
        return F.conv2d(F.max_pool2d(rectified + 1, 2), w), F.conv2d(F.max_pool2d(rectified, 3), w)

    check(program, leaf(2, 3, 6, 6), leaf(4, 3, 1, 1))


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("scale", [1.05, 2.05])
def test_a_scale_that_rounds_away(check, mode, scale):
    image = torch.randn(1, 4, 10, 13)
    check(lambda x: F.interpolate(x, scale_factor=scale, mode=mode), image, lowered=False)


def enlarge(x):
    return F.interpolate(x, scale_factor=1.1, mode="bilinear")


@pytest.mark.parametrize(
    "program",
    [
        lambda x: torch.ops.aten.upsample_bilinear2d.vec(x, None, False, [1.1, 1.1]),
        lambda x: checkpoint(enlarge, x, use_reentrant=False),
    ],
    ids=["operator", "checkpointed"],
)
def test_a_scale_that_rounds_away_is_found_wherever_it_stands(check, program):
    check(program, leaf(2, 2, 5, 5), lowered=False)


def test_a_scale_that_rounds_away_only_in_a_later_call(device):
    calls = [[torch.randn(2, 3, size, size)] for size in (30, 5, 41)]
    report = check_calls(enlarge, calls, device=device, lowered=False, dynamic=True)
    assert report.kernels
    assert report.fallbacks == ["graph"]
