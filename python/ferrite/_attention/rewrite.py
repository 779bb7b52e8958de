"""Replaces attention in Dynamo's graph by one operator, whose backward autograd then uses."""

from torch import fx

from ferrite import _core
from ferrite._attention import declining, regions
from ferrite._attention.replacement import Replacement
from ferrite._attention.site import Site
from ferrite._attention.traced_region import TracedRegion
from ferrite._frontend.dynamo_graph import modules_of, name_of
from ferrite._frontend.import_graph import ImportedGraph
from ferrite._options import Options
from ferrite._report import Decisions

SPELLED_OUT = "attention"
DIRECT_CALL = "attention_call"
NAMES = (SPELLED_OUT, DIRECT_CALL)
MASK_DROPPED = "attention_mask"  # a count without a switch


def fuse_attention(root: fx.GraphModule, options: Options) -> Decisions:
    decisions = Decisions()
    for module in modules_of(root):
        if chosen := regions.candidate_nodes(module.graph):
            _fuse(module.graph, chosen, options, decisions)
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
    has_chosen_kernels = any("sdpa_kernel" in name_of(node) for node in graph.nodes)
    for found in findings.found:
        site = Site(found, names, imported.numbers)
        rule = DIRECT_CALL if found.is_direct else SPELLED_OUT
        if rule in options.disable or (found.is_direct and has_chosen_kernels):
            continue
        if found.is_direct and not declining.improves_direct_call(site, options):
            continue
        if reason := declining.reason_to_decline(site, options):
            decisions.declined[rule, reason] += 1
            continue
        replacement.apply(site)
        decisions.applied.update({rule: 1, MASK_DROPPED: found.masks_dropped})
    replacement.remove_unused(chosen)
