"""`ferrite.fusion_attention`, which takes the arguments of Ascend's `npu_fusion_attention_v3`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ferrite import _torch_private
from ferrite._attention import ascend, fusion_kernels, library
from ferrite._attention.packed import Packed
from ferrite._attention.problem import Saved, empty_saved
from ferrite._attention.request import PACKED, Request, as_4d

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, SymInt head_num, str input_layout, Tensor? pse=None, "
    "Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., float keep_prob=1., "
    "SymInt pre_tockens=2147483647, SymInt next_tockens=2147483647, int inner_precise=0, "
    "SymInt[]? prefix=None, Tensor? actual_seq_qlen=None, Tensor? actual_seq_kvlen=None, "
    "int sparse_mode=0, bool gen_mask_parallel=True, bool sync=False"
)
_PSE = Request._fields.index("pse")


def _outputs(request: Request, saved: Saved) -> tuple[Tensor, ...]:
    logsumexp = saved.logsumexp[0].t() if request.layout == PACKED else saved.logsumexp
    shape = (*logsumexp.shape, ascend.STATISTIC_WIDTH)
    return (
        request.in_layout(saved.result).detach(),
        logsumexp[..., None].expand(shape).detach(),
        logsumexp.new_ones(()).expand(shape).detach(),
        request.query.new_empty(0),
        saved.device_state,
        saved.host_state,
    )


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    request = Request(*arguments).checked()
    if ascend.serves(request.query.device):
        return ascend.forward(request)

    def both_passes() -> None:
        saved = _library_forward(request)
        _library_backward(request, saved, saved.result, False)

    is_generated = fusion_kernels.are_chosen(request, both_passes)
    return _outputs(
        request, (fusion_kernels.forward if is_generated else _library_forward)(request)
    )


def _library_forward(request: Request) -> Saved:
    if request.layout == PACKED:
        return Packed(request).forward()
    # Whether cuDNN serves depends on its version, and with it would the dropout mask.
    is_plain = request.keep_prob == 1 and request.pse is None and request.mask is None
    problem = request.problem(request.operands(), request.pse, request.mask)
    saved = library.forward(problem, request.pse is not None, may_use_cudnn=is_plain)
    if not problem.dropout or saved.host_state[1]:
        saved.device_state.zero_()
    return saved


def _library_backward(
    request: Request, saved: Saved, gradient: Tensor, pse_gradient: bool
) -> list[Tensor]:
    """Those of the operands by head, then that of `pse` with four dimensions."""
    if request.layout == PACKED:
        gradients = Packed(request).backward(saved, gradient, pse_gradient)
    else:
        problem = request.problem(request.operands(), request.pse, request.mask)
        gradients = library.backward(problem, saved, gradient, pse_gradient)
    if pse_gradient and request.pse is not None:
        gradients[3] = gradients[3].sum_to_size(as_4d(request.pse).shape) * request.scale
    return gradients


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    request = Request(*arguments).checked()
    if ascend.serves(request.query.device):
        return ascend.fake_forward(request)
    query, _, value = request.operands()
    ends = request.actual_seq_qlen if request.layout == PACKED else None
    rows = [] if ends is None else [torch.sym_max(ends.shape[0], 1)]
    return _outputs(request, empty_saved(query, value, *rows))


def _backward(
    gradient: Tensor, outputs: list[Tensor], pse_gradient: bool, *arguments: Any
) -> list[Tensor]:
    request = Request(*arguments)
    if ascend.serves(request.query.device):
        return ascend.backward(request, outputs, gradient, pse_gradient)
    result, statistic, *states = outputs
    logsumexp = statistic[..., 0].t()[None] if request.layout == PACKED else statistic[..., 0]
    saved = Saved(request.by_head(result, request.head_num), logsumexp.contiguous(), *states)
    gradient = request.by_head(gradient, request.head_num)
    kernels = fusion_kernels.backward if fusion_kernels.have_made(saved) else _library_backward
    gradients = kernels(request, saved, gradient, pse_gradient)
    laid_out = [request.in_layout(x).detach() for x in gradients[:3]]
    if pse_gradient and (pse := request.pse) is not None:
        laid_out.append(gradients[3].reshape(pse.shape).to(pse.dtype).contiguous())
    return laid_out


def _fake_backward(_: Tensor, _outputs: Any, pse_gradient: bool, *arguments: Any) -> list[Tensor]:
    operands = [*arguments[:3], arguments[_PSE]] if pse_gradient else arguments[:3]
    return [x.new_empty(x.shape) for x in operands]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.others = {i: x for i, x in enumerate(inputs) if not isinstance(x, Tensor)}
    # Elsewhere the first statistic is the whole logsumexp.
    outputs = (*output[: 3 if ascend.serves(output[0].device) else 2], *output[4:])
    ctx.output_count = len(outputs)
    ctx.save_for_backward(*outputs, *(x for x in inputs if isinstance(x, Tensor)))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, gradient: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    tensors = iter(saved[ctx.output_count :])
    inputs = [
        ctx.others[i] if i in ctx.others else next(tensors) for i in range(len(Request._fields))
    ]
    pse_gradient = ctx.needs_input_grad[_PSE : _PSE + 1] == (True,)
    gradients = _backward_operator(gradient, list(saved[: ctx.output_count]), pse_gradient, *inputs)
    by_position = dict(zip((0, 1, 2, _PSE), gradients, strict=False))
    return tuple(by_position.get(position) for position in range(len(inputs)))


def _as_tensor(ends: Tensor | Sequence[int] | None) -> Tensor | None:
    if ends is None or isinstance(ends, Tensor):
        return ends
    return torch.tensor(ends, device="cpu", dtype=None if len(ends) else torch.int64)


def _call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = 2**31 - 1,
    next_tockens: int = 2**31 - 1,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Tensor | Sequence[int] | None = None,
    actual_seq_kvlen: Tensor | Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
) -> tuple[Tensor, ...]:
    """dropout(softmax(mask(scale * (query @ key.mT + pse)))) @ value, by a fused kernel.

    `input_layout` is BSH, SBH, BSND, BNSD, or TND with the sequences' cumulative ends in
    `actual_seq_qlen` and `actual_seq_kvlen`. True in `atten_mask` excludes a key. Returns the
    result in the query's layout, then softmax statistics and the state that the backward needs.
    """
    outputs: tuple[Tensor, ...] = torch.ops.ferrite.fusion_attention.default(
        *(query, key, value, head_num, input_layout, pse, padding_mask, atten_mask, scale),
        *(keep_prob, pre_tockens, next_tockens, inner_precise, prefix),
        *(_as_tensor(actual_seq_qlen), _as_tensor(actual_seq_kvlen), sparse_mode),
        *(gen_mask_parallel, sync),
    )
    return outputs


_operator = torch.library.custom_op(
    "ferrite::fusion_attention",
    _forward,
    mutates_args=(),
    schema=f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=[torch.Tag.nondeterministic_seeded],
)
_operator.register_fake(_fake_forward)
_operator.register_autograd(_differentiate, setup_context=_save)
_backward_operator = _torch_private.define_operator(
    f"fusion_attention_backward(Tensor gradient, Tensor[] outputs, bool pse_gradient, {_ARGUMENTS})"
    " -> Tensor[]",
    _backward,
    _fake_backward,
)
fusion_attention = _torch_private.with_front(_operator, _call)
