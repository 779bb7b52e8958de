#pragma once

#include "lower/scalar.h"

namespace ferrite {

struct Keyed {
  Scalar key, payload;
};

// Sorts by rising key in straight-line code: a bitonic network of `width` wires, a power of two,
// whose spare wires count as greater than any key. The order of ties depends on the width.
std::vector<Keyed> bitonic_sort(const std::vector<Keyed>& entries, size_t width);

}  // namespace ferrite
