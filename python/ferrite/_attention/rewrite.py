"""Replaces attention in Dynamo's graph by one operator, whose backward autograd then uses."""

import torch
from torch import fx

from ferrite import _core
from ferrite._attention import guards, regions
from ferrite._attention.excerpt import Excerpt
from ferrite._attention.replacement import Replacement
from ferrite._attention.site import Site
from ferrite._dynamo_graph import argument_of, example_of, modules_of, name_of
from ferrite._import_graph import ImportedGraph
from ferrite._options import Options
from ferrite._report import Decisions

SPELLED_OUT = "attention"
DIRECT_CALL = "attention_call"
MASK_DROPPED = "attention_mask"


def fuse_attention(root: fx.GraphModule, options: Options) -> Decisions:
    decisions = Decisions()
    if options.disable >= {SPELLED_OUT, DIRECT_CALL}:
        return decisions
    for module in modules_of(root):
        if chosen := regions.candidate_nodes(module.graph):
            _fuse(module.graph, chosen, options, decisions)
            module.recompile()
    return decisions


def _fuse(graph: fx.Graph, chosen: set[fx.Node], options: Options, decisions: Decisions) -> None:
    excerpt = Excerpt(graph, chosen)
    imported = ImportedGraph(excerpt.graph)
    names = {imported.value_of(name.traced): name for name in excerpt.names}
    lifetimes = {value: _core.Lifetime(name.start, name.until) for value, name in names.items()}
    findings = _core.find_attention(imported.graph, lifetimes)
    if SPELLED_OUT not in options.disable:
        decisions.declined.update((SPELLED_OUT, reason) for reason in findings.refusals)
    replacement = Replacement(graph, imported.numbers, options)
    has_chosen_kernels = any("sdpa_kernel" in name_of(node) for node in graph.nodes)
    for found in findings.found:
        site = Site(found, names, imported.numbers)
        rule = DIRECT_CALL if found.is_direct else SPELLED_OUT
        if rule in options.disable or (found.is_direct and has_chosen_kernels):
            continue
        if found.is_direct and not guards.improves_direct_call(site):
            continue
        if reason := guards.objection_to(site, options):
            decisions.declined[rule, reason] += 1
            continue
        replacement.apply(site)
        decisions.applied.update({rule: 1, MASK_DROPPED: found.masks_dropped})
    replacement.remove_unused(chosen)
    for node in graph.nodes:
        if name_of(node) == regions.DIRECT_CALL and DIRECT_CALL not in options.disable:
            _make_mask_rows_contiguous(node)


def _make_mask_rows_contiguous(call: fx.Node) -> None:
    """CUDA's fused kernels take no other mask, and PyTorch would compute in fp32 matmuls."""
    mask = argument_of(call, 3, "attn_mask")
    example = example_of(mask) if isinstance(mask, fx.Node) else None
    if isinstance(example, torch.Tensor) and example.is_cuda and example.stride()[-1:] != (1,):
        with call.graph.inserting_before(call):
            copy = call.graph.call_method(
                "clone", (mask,), {"memory_format": torch.contiguous_format}
            )
        call.replace_input_with(mask, copy)
