#include "run/guards.h"

#include <algorithm>

#include "schedule/access.h"
#include "support/error.h"
#include "support/integer.h"
#include "sym/interval.h"

namespace ferrite {
namespace {

// Short of 2^31, because a target rounds extents up to whole tiles and steps past their ends.
constexpr int64_t kNarrowLimit = (int64_t{1} << 31) - (int64_t{1} << 26);

}  // namespace

void append(std::string& out, Facts facts) {
  out += !facts.aligned_pointers ? "unaligned" : facts.aligned_sizes ? "aligned" : "odd sizes";
  out += facts.narrow_indices ? "" : ", 64-bit";
}

Guards::Guards(const LoopNest& nest, const Chip& chip)
    : pointer_mask_(chip.vector_bytes - 1),
      modulus_(natural_lanes(nest, chip)),
      multiples_(alignment_sizes(nest, modulus_)) {
  FERRITE_ASSERT(modulus_ == power_of_two_at_most(modulus_));
  std::vector<Expr> sizes = multiples_;
  for (const Expr& size : index_magnitudes(nest)) {
    if (interval_of(size).high >= kNarrowLimit) sizes.push_back(size);
  }
  sizes_ = SizeProgram(sizes);
  for (const Op& op : nest.body) {
    if (op.accesses_memory() && !op.index[0].is_size() &&
        std::count(streamed_buffers_.begin(), streamed_buffers_.end(), op.ref) == 0) {
      streamed_buffers_.push_back(op.ref);
    }
  }
}

Facts Guards::check(std::span<const int64_t> symbols, std::span<void* const> buffers) const {
  if (!buffers.empty()) {
    uintptr_t bits = 0;
    for (const int buffer : streamed_buffers_) bits |= reinterpret_cast<uintptr_t>(buffers[buffer]);
    if ((bits & pointer_mask_) != 0) return {};
  }
  Facts facts{true, true, true};
  sizes_.run(symbols, [&](size_t i, int64_t value) {
    if (i < multiples_.size()) {
      facts.aligned_sizes &= (value & (modulus_ - 1)) == 0;
    } else {
      facts.narrow_indices &= value < kNarrowLimit;
    }
  });
  return facts;
}

Assumptions Guards::assumptions(Facts facts) const {
  if (!facts.aligned_sizes) return {facts.aligned_pointers, facts.narrow_indices};
  return {facts.aligned_pointers, facts.narrow_indices, modulus_, multiples_};
}

}  // namespace ferrite
