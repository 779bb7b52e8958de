"""Replaces attention in Dynamo's graph by one operator, whose backward autograd then uses."""

from torch import fx

from ferrite import _core, _torch_private
from ferrite._attention import declining, dropout, generated, regions
from ferrite._attention.replacement import Replacement
from ferrite._attention.site import Site
from ferrite._attention.traced_region import TracedRegion
from ferrite._frontend.dynamo_graph import (
    argument_of,
    example_of,
    is_contiguous,
    modules_of,
    name_of,
)
from ferrite._frontend.import_graph import ImportedGraph
from ferrite._options import Options
from ferrite._report import Decisions

SPELLED_OUT = "attention"
DIRECT_CALL = "attention_call"
DROPOUT = "attention_dropout"
NAMES = (SPELLED_OUT, DIRECT_CALL, DROPOUT)
MASK_DROPPED = "attention_mask"  # a count without a switch


def fuse_attention(root: fx.GraphModule, options: Options) -> Decisions:
    decisions = Decisions()
    for module in modules_of(root):
        is_wanted = not options.disable.issuperset({SPELLED_OUT, DIRECT_CALL})
        if chosen := is_wanted and regions.candidate_nodes(module.graph):
            _fuse(module.graph, chosen, options, decisions)
        count = 0 if SPELLED_OUT in options.disable else _respell_dropouts(module.graph, options)
        decisions.applied[DROPOUT] += count
        if chosen or count:
            module.recompile()
    return decisions


def _fuse(graph: fx.Graph, chosen: set[fx.Node], options: Options, decisions: Decisions) -> None:
    region = TracedRegion(graph, chosen)
    imported = ImportedGraph(region.graph)
    names = {imported.value_of(name.traced): name for name in region.names}
    lifetimes = {value: _core.Lifetime(name.start, name.until) for value, name in names.items()}
    findings = _core.find_attention(imported.graph, lifetimes)
    if SPELLED_OUT not in options.disable:
        decisions.declined.update((SPELLED_OUT, reason) for reason in findings.declined)
    replacement = Replacement(graph, imported.numbers, options)
    has_chosen_kernels = not _torch_private.has_default_attention_kernels() or any(
        "sdpa_kernel" in name_of(node) for node in graph.nodes
    )
    for found in findings.found:
        site = Site(found, names, imported.numbers)
        rule = DIRECT_CALL if found.is_direct else SPELLED_OUT
        if rule in options.disable or (found.is_direct and has_chosen_kernels):
            continue
        is_generated = generated.takes(site, options)
        if not is_generated:
            if found.is_direct and not declining.improves_direct_call(site, options):
                continue
            if reason := declining.reason_to_decline(site, options):
                decisions.declined[rule, reason] += 1
                continue
        replacement.apply(site, is_generated)
        decisions.applied.update({rule: 1, MASK_DROPPED: found.masks_dropped})
    replacement.remove_unused(chosen)


def _respell_dropouts(graph: fx.Graph, options: Options) -> int:
    """The dropouts between a softmax and a product that the recogniser has left."""
    calls = [x for x in graph.nodes if name_of(x) == "dropout" and _is_worth_respelling(x, options)]
    for call in calls:
        weights, example, last = call.all_input_nodes[0], example_of(call), call.prev
        with graph.inserting_before(call):
            proxy = fx.Proxy(weights, fx.proxy.GraphAppendingTracer(graph))
            made = dropout.dropped(proxy, example.dim(), argument_of(call, 1, "p"), example.device)
            made = made.to(example.dtype).node
        regions.give_meta(call, after=last)
        call.replace_all_uses_with(made)
        graph.erase_node(call)
    return len(calls)


def _is_worth_respelling(call: fx.Node, options: Options) -> bool:
    rate, example = argument_of(call, 1, "p"), example_of(call)
    is_training = all(argument_of(call, 2, x) in (None, True) for x in ("training", "train"))
    if not (is_training and isinstance(rate, float) and 0 < rate < 1) or regions.is_in_place(call):
        return False
    product = regions.product_around_weights(call)
    if product is None or example.dim() < 2 or not is_contiguous(example):
        return False
    result = example_of(product)
    sizes = (*example.shape[-2:], result.size(-1), result.size(-1))
    return generated.has_dropout(result.device, result.dtype, sizes, options)
