#pragma once

#include "ir/program.h"

// Ways for a matmul's nest, the host, to take in a nest that reads its product. Each gives one nest
// with the host's axes, which still stores the product.
namespace ferrite {

// A map that reads the product at one point, perhaps for both halves of a cat, or a nest that also
// sums its results over the rows, as a bias's gradient does.
std::optional<LoopNest> with_reader(const Program& program, const LoopNest& host,
                                    const LoopNest& reader);

// A map that reads pairs of columns, a fixed distance apart: the halves of a product that gate each
// other, or those of a head that turn together. A point of the result takes a pair, with two Dots.
std::optional<LoopNest> with_reader_of_pairs(const Program& program, const LoopNest& host,
                                             const LoopNest& reader);

// A reduction, cut where it stores elements that it goes on to reduce, as a norm does after a
// residual.
struct PeeledReader {
  LoopNest map;
  LoopNest rest;  // it loads those elements, and nothing of the host's
};
std::optional<PeeledReader> peel_stored_elements(const LoopNest& host, const LoopNest& reader);

// Likewise where it adds two of the host's products and needs them no further, as a norm's backward
// does. The sum gets a new buffer.
std::optional<PeeledReader> peel_sum_of_products(Program& program, const LoopNest& host,
                                                 const LoopNest& reader);

}  // namespace ferrite
