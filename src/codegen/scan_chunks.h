#pragma once

#include "codegen/nest_part.h"

namespace ferrite {

// Whether most of a scan's bytes lie side by side with those of the next row, and not of their own.
bool lies_across_rows(const LoopNest& nest);

// The launches of a scan whose rows are cut in chunks, in order.
struct ChunkedScan {
  LoopNest totals;   // of every chunk but the last
  LoopNest carries;  // the scan of those
  LoopNest chunks;   // the original work, with a row for each chunk
};

// Whether the nest is one scan along one axis, and writes at each element only.
bool can_chunk(const LoopNest& nest);

// Lets a few long rows fill a chip, at the price of reading them twice.
ChunkedScan chunk_scan(const LoopNest& nest, int64_t length, Workspaces& workspaces);

}  // namespace ferrite
