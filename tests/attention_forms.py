"""Ways to spell attention. Each takes q, k, v as [batch, heads, length, width], and extras."""

import math

import torch
import torch.nn.functional as F

BATCH, HEADS, QUERIES, KEYS, WIDTH = 2, 4, 6, 10, 8
FORMS = {}


def form(*extras, keys=KEYS, key_heads=HEADS):
    def register(program):
        def arguments(dtype=torch.float32, grad=True):
            shapes = [(HEADS, QUERIES), (key_heads, keys), (key_heads, keys)]
            operands = [torch.randn(BATCH, *shape, WIDTH).to(dtype) for shape in shapes]
            made = [extra(dtype, keys) for extra in extras]
            return [x.requires_grad_(grad) for x in operands] + made

        FORMS[program.__name__] = (program, arguments)
        return program

    return register


def bias(dtype, keys):
    return torch.randn(BATCH, 1, QUERIES, keys).to(dtype)


def wide_bias(dtype, keys):
    return torch.randn(BATCH, 1, QUERIES, keys)


def padding(dtype, keys):
    return (torch.arange(keys) < torch.tensor([[keys], [keys // 2]])).long()


def allowed(dtype, keys):
    return torch.ones(1, 1, QUERIES, keys, dtype=torch.bool).tril(1)


def temperature(dtype, keys):
    return torch.rand(HEADS, 1, 1).add(1).to(dtype)


def from_rows(*operands):
    """As if they had come from a projection, with heads inside rows."""
    return [x.transpose(1, 2).contiguous().permute(0, 2, 1, 3) for x in operands]


@form()
def divided(q, k, v):
    return torch.matmul(q, k.transpose(-2, -1)).div(3.0).softmax(dim=-1).matmul(v)


@form()
def multiplied(q, k, v):
    return F.softmax(0.3 * (q @ k.mT), -1) @ v


@form()
def negative_scale(q, k, v):
    return torch.softmax(-(q @ k.mT) / 2, 3) @ v


@form()
def unscaled_from_rows(q, k, v):
    q, k, v = from_rows(q, k, v)
    return ((q @ k.permute(0, 1, 3, 2)).softmax(-1) @ v).transpose(1, 2).flatten(2)


@form()
def scale_on_the_query(q, k, v):
    q, k, v = from_rows(q, k, v)
    return ((q / math.sqrt(q.size(-1))) @ k.mT).float().softmax(-1).to(v.dtype) @ v


@form()
def scale_on_both(q, k, v):
    return ((q * 0.5) @ (k * 0.5).mT).softmax(-1) @ v


@form()
def scores_in_fp32(q, k, v):
    return (q.float() @ k.float().mT / 4).softmax(-1).to(v.dtype) @ v


@form()
def softmax_with_a_type(q, k, v):
    return F.softmax(q @ k.mT / 4, dim=-1, dtype=torch.float32).type_as(q) @ v


@form()
def cast_there_and_back(q, k, v):
    return (q @ k.mT / 4).float().type_as(q).float().softmax(-1).type_as(q) @ v


@form()
def keys_and_values_returned(q, k, v):
    q, k, v = from_rows(q, k, v)
    return (q @ k.mT / 3).softmax(-1) @ v, k, v


@form()
def three_dimensions(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.bmm(q, k.transpose(1, 2)).mul(0.3).softmax(-1), v)


@form()
def two_dimensions(q, k, v):
    return (q[0, 0] @ k[0, 0].t() / 3).softmax(1) @ v[0, 0]


@form(bias)
def added_mask(q, k, v, mask):
    return torch.softmax(q @ k.mT / math.sqrt(q.size(-1)) + mask, dim=-1) @ v


@form(bias)
def mask_first_then_scaled(q, k, v, mask):
    return ((mask + q @ k.mT) * 0.25).softmax(-1) @ v


@form(bias)
def subtracted_mask(q, k, v, mask):
    return torch.sub(q @ k.mT / 3, mask, alpha=2).softmax(-1) @ v


@form(wide_bias)
def mask_of_a_wider_type(q, k, v, mask):
    return (q @ k.mT / 3 + mask).type_as(q).float().softmax(-1).type_as(q) @ v


@form(bias)
def mask_added_between_views(q, k, v, mask):
    batch, heads, queries, width = q.shape
    q, k, v = (x.reshape(batch * heads, -1, width) for x in (q, k, v))
    scores = torch.bmm(q, k.mT / 3).view(batch, heads, queries, -1) + mask
    weights = scores.view(batch * heads, queries, -1).softmax(-1)
    return torch.bmm(weights, v).view(batch, heads, queries, width)


@form(bias)
def by_baddbmm(q, k, v, mask):
    mask = mask.expand(-1, q.shape[1], -1, -1)
    q, k, v, mask = (x.flatten(0, 1) for x in (q, k, v, mask))
    return torch.baddbmm(mask, q, k.mT, beta=0.5, alpha=0.25).softmax(-1).bmm(v)


@form()
def by_baddbmm_into_nothing(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    unused = q.new_empty(q.shape[0], q.shape[1], k.shape[1])
    return torch.baddbmm(unused, q, k.mT, beta=0, alpha=0.25).softmax(-1) @ v


@form(padding)
def filled_padding(q, k, v, tokens):
    q, k, v = from_rows(q, k, v)
    scores = (q @ k.mT).div(3.0)
    padded = (tokens == 0).view(q.size(0), 1, 1, -1).expand_as(scores)
    fill = torch.full((), -math.inf, dtype=q.dtype, device=q.device)
    return scores.masked_fill(padded, fill).softmax(-1) @ v


@form(allowed)
def selected(q, k, v, keep):
    scores = q @ k.mT / torch.full([], v.size(-1) ** 0.5, dtype=q.dtype, device=q.device)
    lowest = torch.full((), torch.finfo(q.dtype).min, dtype=q.dtype, device=q.device)
    return torch.where(keep, scores, lowest).softmax(-1) @ v


@form(allowed, bias)
def selected_the_other_way_then_added(q, k, v, keep, mask):
    scores = torch.where(~keep, torch.finfo(q.dtype).min, q @ k.mT / 3) + mask
    return scores.softmax(-1).type(v.dtype) @ v


@form(allowed)
def in_place(q, k, v, keep):
    scores = q @ k.mT
    scores /= 3
    scores.masked_fill_(~keep, -math.inf)
    return scores.softmax(-1) @ v


@form()
def values_of_max_subtracted(q, k, v):
    scores = q @ k.mT / 3
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1) @ v


@form()
def maximum_subtracted(q, k, v):
    scores = q @ k.mT / 3
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


@form(temperature)
def scale_for_each_head(q, k, v, scale):
    return (q @ k.mT / scale / 2).softmax(-1) @ v


@form()
def by_einsum(q, k, v):
    weights = (torch.einsum("bhid,bhjd->bhij", q, k) / 3).softmax(-1)
    return torch.einsum("bhij,bhjd->bihd", weights, v)


@form()
def transposed_throughout(q, k, v):
    return (v.mT @ (k @ q.mT / 3).softmax(-2)).mT


@form(key_heads=2)
def repeated_heads(q, k, v):
    k, v = (x.repeat_interleave(2, dim=1) for x in (k, v))
    return (q @ k.mT / 3).softmax(-1) @ v


@form(key_heads=1)
def one_key_head(q, k, v):
    return (q @ k.mT / 3).softmax(-1) @ v


@form(key_heads=2, keys=QUERIES)
def grouped_by_einsum(q, k, v):
    scores = torch.einsum("bkgid,bkjd->bkgij", q.unflatten(1, (2, -1)), k) / 3
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    weights = scores.masked_fill(future, -math.inf).softmax(-1)
    return torch.einsum("bkgij,bkjd->bkgid", weights, v)


@form()
def narrower_values(q, k, v):
    return (q @ k.mT / 3).softmax(-1) @ v[..., :5]


@form()
def twice(q, k, v):
    once = ((q @ k.mT / 3).softmax(-1) @ v).transpose(1, 2).contiguous().transpose(1, 2)
    return (once @ k.mT / 3).softmax(-1) @ v
