#pragma once

#include "ir/nest.h"

namespace ferrite {

// Unroll-and-jam: a point of the result does factors[a] points of each axis a, so what they have in
// common is computed once. The axes stay, with fewer steps.
//
// Along an outer axis the points lie a whole run of steps apart, so that each walks memory as the
// one point did. Those past the end repeat the last, and store nothing. Along an inner axis they
// are neighbours, the factor must divide the extent, and every reducer must be a sum.
LoopNest unrolled(const LoopNest& nest, const std::vector<int>& factors);

// Whether a reducer's state is one value, which `merged_states` can merge.
bool has_plain_state(Reducer reducer);
OpId merged_states(Body& body, Reducer reducer, OpId a, OpId b);

// Whether the nest has one inner axis, of a fixed length, and only reducers with plain states.
bool can_unroll_rows(const LoopNest& nest);
// A map with a point for each row, which does the whole of it in straight-line code.
LoopNest with_rows_unrolled(const LoopNest& nest);

// The nest with axis `axis` cut in two, of which the second has the extent `factor`, a divisor.
LoopNest with_axis_split(const LoopNest& nest, int axis, const Expr& factor);

// The nest with this outer axis after the other outer ones.
LoopNest with_last_outer_axis(const LoopNest& nest, int axis);

}  // namespace ferrite
