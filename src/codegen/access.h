#pragma once

#include <set>

#include "codegen/tiling.h"
#include "ir/contraction.h"

// How a nest walks memory: the axis analysis that all targets share.
namespace ferrite {

Skeleton skeleton_of(const LoopNest& nest);

// The axis that packs run along, or -1 in a nest with no axes.
int pack_axis(const LoopNest& nest, Skeleton skeleton);

// How an operation's offset moves from one point of an axis to the next.
enum class Walk : uint8_t { Fixed, Contiguous, Scattered };

Walk walk_of(const Op& op, int axis, const std::vector<Placement>& placements);

// How far from an access the unmasked ones of its kind, buffer and type lie, where that is fixed.
std::set<int64_t> distances_to_peers(const Body& body, const Op& access);

// The axis along which a matmul's weights lie in memory: the last inner one, an outer one, or -1.
int streamed_axis(const LoopNest& nest, const Contraction& contraction);

// The lanes that fill a vector with the narrowest type that the nest streams.
int natural_lanes(const LoopNest& nest, const Chip& chip);

// Another axis of a Map along which a large access is contiguous, or -1.
int transposed_axis(const LoopNest& nest);

// The symbolic sizes that must be multiples of the lanes for packs to be aligned.
std::vector<Expr> alignment_sizes(const LoopNest& nest, int lanes);

// Sizes that bound every index the nest computes.
std::vector<Expr> index_magnitudes(const LoopNest& nest);

// Bytes that the nest must move at least.
Expr traffic_of(const LoopNest& nest);

}  // namespace ferrite
