#pragma once

#include "codegen/tiling.h"
#include "ir/nest.h"
#include "runtime/buckets.h"
#include "runtime/guards.h"

// Divides a nest's launches into those that share a variant.
namespace ferrite {

// The row is the product of the reduced axes, and the breadth that of the outer ones. In a map, the
// row is the last of several axes, and the breadth counts all elements.
Buckets buckets_for(const LoopNest& nest, const Chip& chip);

Guards guards_for(const LoopNest& nest, const Chip& chip);

// What a variant may assume of the launches with these facts.
Assumptions assumptions_of(const Guards& guards, Facts facts);

}  // namespace ferrite
