#pragma once

#include "ir/nest.h"

// Lets one point of a nest do the work of a few neighbours, so that what they have in common is
// done once: the taps of windows that overlap, or a statistic of a few channels.
namespace ferrite {

// Whether neighbouring points load some of the same elements, at different taps.
bool has_windows(const LoopNest& nest);

// By axis, how many neighbours are worth jamming, so that at least `least_points` are left. Empty
// if none are. Packs run along `packed_axis`, which is jammed whole or not at all.
std::vector<int> neighbour_factors(const LoopNest& nest, int packed_axis, double least_points);

// Likewise a pack of steps along a sum whose window slides with the packs; else empty.
std::vector<int> correlation_factors(const LoopNest& nest, int packed_axis, int lanes);

// For `unrolled`: by outer axis, how many components it has, or else 1. An axis has them if it is
// very short, or if a cat has made it of a few runs of one length.
std::vector<int> component_factors(const LoopNest& nest);

// For `unrolled`: a point of each piece of a cat, if that saves work. Else empty.
std::vector<int> cat_factors(const LoopNest& map);

// Whether `jammed`, whose points each do `copies` of the nest's, has much less work in all.
bool saves_work(const LoopNest& nest, const LoopNest& jammed, int copies);

// The result is normalized, so its axes are not the nest's.
LoopNest with_neighbours_jammed(const LoopNest& nest, const std::vector<int>& factors);

}  // namespace ferrite
