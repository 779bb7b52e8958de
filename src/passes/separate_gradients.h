#pragma once

#include "ir/graph.h"

namespace ferrite {

// Autograd keeps a dense gradient as a leaf's `.grad`, and adds to it in place, unless the same
// tensor has another holder. So, among a backward's first `count` outputs, those that are the same
// elements become one value, and one that otherwise overlaps an earlier one becomes a copy.
void separate_gradients(Graph& backward, int count);

// For a backward that runs in several slices, whose gradients cannot be one tensor. Of the first
// `count` outputs, one becomes a copy if it shares storage with an input or with a later output.
void separate_from_other_slices(Graph& slice, int count);

}  // namespace ferrite
