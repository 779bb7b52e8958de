"""A vocabulary head and its loss, run on chunks of rows."""

import pytest
import torch
import torch.nn.functional as F

import ferrite
from against_eager import assert_as_accurate_as_eager, check_calls, compile_whole

CHUNKED = {"enable": "chunked_loss"}
WORDS = 50


def operands(dtype=torch.float32):
    x, weight, bias = torch.randn(3, 7, 8), torch.randn(WORDS, 8), torch.randn(WORDS)
    labels = torch.randint(WORDS, (3, 7))
    labels[1, 2] = 0
    return [*(t.to(dtype).requires_grad_() for t in (x, weight, bias)), labels]


def loss_of(logits, labels, **settings):
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return F.cross_entropy(wide.flatten(0, 1), labels.flatten(), ignore_index=0, **settings)


def picked(logits, labels):
    return -logits.log_softmax(-1).gather(-1, labels[..., None])


def soft(labels):
    return (labels[..., None] * torch.arange(WORDS, device=labels.device)).sin().softmax(-1)


def with_z_loss(logits, labels):
    return loss_of(logits, labels) + 0.1 * logits.logsumexp(-1).square().mean()


LOSSES = {
    "shifted": lambda y, labels: loss_of(y[:, :-1].contiguous(), labels[:, 1:]),
    "mean": loss_of,
    "smoothed": lambda y, labels: loss_of(y, labels, label_smoothing=0.1),
    "capped": lambda y, labels: loss_of(3 * torch.tanh(y / 3), labels, reduction="sum") / 5,
    "z_loss": with_z_loss,
    "by_hand": lambda y, labels: (picked(y, labels)[..., 0] * (labels > 9)).sum(),
    "perplexity": lambda y, labels: loss_of(y / 8, labels).exp(),
    "soft_labels": lambda y, labels: F.cross_entropy(y.flatten(0, 1), soft(labels).flatten(0, 1)),
    "squares": lambda y, labels: (y - soft(labels)).square().mean(),
    "all_ignored": lambda y, labels: loss_of(y, labels * 0),
}
WHOLE = {
    "for_each_token": lambda y, labels: loss_of(y, labels, reduction="none"),
    "logits_returned": lambda y, labels: (loss_of(y, labels), y),
    "across_rows": lambda y, labels: loss_of(y - y.mean((0, 1)), labels),
    "weighed_by_itself": lambda y, labels: picked(y, labels).sum(1).square().sum(),
}


def head(loss):
    return lambda x, weight, bias, labels: loss(F.linear(x, weight, bias), labels)


def quick_first(names):
    first, *rest = names
    return [first, *(pytest.param(x, marks=pytest.mark.long) for x in rest)]


@pytest.mark.parametrize("name", quick_first(LOSSES))
def test_a_loss_and_its_gradients_are_taken_in_chunks(name, device):
    report = check_calls(head(LOSSES[name]), [operands()], device=device, options=CHUNKED)
    assert report.rewrites["chunked_loss"] == 1


@pytest.mark.parametrize("name", quick_first(WHOLE))
def test_a_head_stays_whole_unless_one_number_scales_its_gradients(name, device):
    report = check_calls(head(WHOLE[name]), [operands()], device=device, options=CHUNKED)
    assert not report.rewrites.get("chunked_loss")


@pytest.mark.long
def test_a_loss_with_no_backward_is_taken_in_chunks(device):
    arguments = [x.detach() for x in operands()]
    report = check_calls(head(WHOLE["for_each_token"]), [arguments], device=device, options=CHUNKED)
    assert report.rewrites["chunked_loss"] == 1


@pytest.mark.long
@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 1), (torch.float16, 0)])
def test_only_bf16_has_the_range_for_unscaled_gradients(dtype, count, device):
    program, arguments = head(loss_of), operands(dtype)
    report = assert_as_accurate_as_eager(program, *arguments, device=device, options=CHUNKED)
    assert report.rewrites.get("chunked_loss", 0) == count


@pytest.mark.long
def test_the_backward_can_repeat_and_be_differentiated():
    def gradients(program, x, weight, bias, labels):
        loss = program(x, weight, bias, labels)
        first = torch.autograd.grad(3 * loss, weight, retain_graph=True)
        (again,) = torch.autograd.grad(loss, weight, create_graph=True)
        return first, again, torch.autograd.grad(again.square().sum(), x)

    program, arguments = head(loss_of), operands()
    compiled = compile_whole(program, options=CHUNKED)
    torch.testing.assert_close(gradients(compiled, *arguments), gradients(program, *arguments))


def test_a_large_sum_of_products_is_added_in_place(device):
    def program(a, b):
        first = a @ b
        return torch.addmm(torch.addmm(a @ (b + 1), a, b), a, b), torch.addmm(first, a, b), first

    arguments = [torch.randn(shape).round().to(device) for shape in ((1024, 2), (2, 1024))]
    with ferrite.explain() as report:
        got = compile_whole(program)(*arguments)
    assert all(map(torch.equal, got, program(*arguments)))
    assert (report.rewrites["accumulating_matmul"], report.fallbacks) == (2, [])
