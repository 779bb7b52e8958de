"""The operator that found attention becomes. Tensors are [batch, heads, rows, columns]."""

import math
from typing import Any

import torch
from torch import Tensor

from ferrite import _torch_private
from ferrite._attention import dense
from ferrite._attention.choice import Policy
from ferrite._attention.kernel import Problem, Saved

_NO, _YES, _ON_ITS_WAY = 0, 1, 2

_OPERANDS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? saturated, Tensor? filled, "
    "Tensor? any_saturated, Scalar scale, float dropout, bool causal"
)


def _any_on_host(flags: Tensor) -> Tensor:
    """Sends the answer to the host without waiting for it."""
    if not flags.is_cuda:
        return flags.any().to(torch.uint8)
    if torch.cuda.is_current_stream_capturing():
        return torch.tensor(_YES, dtype=torch.uint8, device="cpu")
    answer = torch.full((), _ON_ITS_WAY, dtype=torch.uint8, device="cpu", pin_memory=True)
    return answer.copy_(flags.any().view(torch.uint8), non_blocking=True)


def _may_be_true(answer: Tensor, device: torch.device) -> bool:
    if device.type == "cuda":
        if torch.cuda.is_current_stream_capturing():
            return True
        # Waiting on the stream instead would drain all the work queued since.
        while answer.item() == _ON_ITS_WAY and not torch.cuda.current_stream(device).query():
            pass
    return answer.item() != _NO


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    saturated: Tensor | None,
    _filled: Tensor | None,
    _any_saturated: Tensor | None,
    scale: float,
    dropout: float,
    causal: bool,
    for_backward: bool,
    bias_gradient: bool,
    timed: bool,
    shapes_vary: bool,
) -> Saved:
    """Scores have no effect on the `saturated` rows, but still get eager's gradient there."""
    if saturated is not None:
        query = query.masked_fill(saturated, 0)
    # The kernel sets the dropout mask, which a checkpoint must get again from another graph.
    uses_cudnn = not (shapes_vary or dropout) or dense.has_round_lengths(query, key)
    problem = Problem(query, key, value, bias, scale, dropout, None, 0 if causal else None)
    return dense.forward(problem, Policy(for_backward, bias_gradient, uses_cudnn, timed))


def _attention_result(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float,
    causal: bool,
    timed: bool,
    shapes_vary: bool,
) -> Tensor:
    """With no gradient and no dropout there is nothing to save, and no generator to capture."""
    uses_cudnn = not shapes_vary or dense.has_round_lengths(query, key)
    problem = Problem(query, key, value, bias, scale, 0.0, None, 0 if causal else None)
    return dense.result_alone(problem, Policy(False, False, uses_cudnn, timed))


def _attention_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    saturated: Tensor | None,
    filled: Tensor | None,
    any_saturated: Tensor | None,
    scale: float,
    dropout: float,
    causal: bool,
    bias_gradient: bool,
    gradient: Tensor,
    *saved: Tensor,
) -> list[Tensor]:
    problem = Problem(query, key, value, bias, scale, dropout, None, 0 if causal else None)
    if any_saturated is None or not _may_be_true(any_saturated, query.device):
        return dense.backward(problem, Saved(*saved), gradient, bias_gradient)
    assert bias is not None
    assert saturated is not None
    zeroed = query.masked_fill(saturated, 0)
    gradients = dense.backward(
        problem._replace(query=zeroed), Saved(*saved), gradient, bias_gradient
    )
    # On those rows alone, zeroing the keys instead gives the same weights and the keys' gradient.
    rows = problem._replace(
        bias=torch.where(~saturated if filled is None else ~saturated | filled, -math.inf, bias)
    )
    no_keys = rows._replace(key=torch.zeros_like(key))
    gradients[1] += dense.backward(no_keys, Saved(*saved), gradient, False)[1]
    if filled is not None:
        gradients[0].masked_fill_(saturated, 0)
        gradients[0] += dense.backward(rows._replace(query=zeroed), Saved(*saved), gradient, False)[
            0
        ]
    return gradients


def _fake_attention(query: Tensor, _key: Tensor, value: Tensor, *rest: Any) -> Saved:
    for_backward = rest[7]
    return dense.empty_saved(query, value, for_backward)


def _fake_backward(*arguments: Any) -> list[Tensor]:
    query, key, value, bias = arguments[:4]
    bias_gradient = arguments[10]
    gradients = [torch.empty_like(x) for x in (query, key, value)]
    return [*gradients, bias.new_empty(bias.shape)] if bias_gradient else gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:7], *output)
    ctx.settings = (*inputs[7:10], inputs[11])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    gradients = _backward(*tensors[:7], *ctx.settings, gradient, *tensors[7:])
    return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))


any_on_host = _torch_private.define_operator(
    "attention_flag(Tensor flags) -> Tensor",
    _any_on_host,
    lambda flags: torch.empty((), dtype=torch.uint8, device="cpu"),
)
attention = _torch_private.define_operator(
    f"attention({_OPERANDS}, bool for_backward, bool bias_gradient, bool timed, bool shapes_vary)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _attention,
    _fake_attention,
    is_random=True,
)
attention_result = _torch_private.define_operator(
    "attention_result(Tensor query, Tensor key, Tensor value, Tensor? bias, Scalar scale, "
    "bool causal, bool timed, bool shapes_vary) -> Tensor",
    _attention_result,
    lambda query, _key, value, *_: dense.empty_result(query, value.shape[3]),
)
_backward = _torch_private.define_operator(
    f"attention_backward({_OPERANDS}, bool bias_gradient, Tensor gradient, Tensor result, "
    "Tensor logsumexp, Tensor device_state, Tensor host_state) -> Tensor[]",
    _attention_backward,
    _fake_backward,
)
torch.library.register_autograd(attention, _differentiate, setup_context=_save)
