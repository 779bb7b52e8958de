#include "autotune/bucketing.h"

#include <algorithm>
#include <numeric>

#include "codegen/access.h"
#include "support/error.h"
#include "support/integer.h"
#include "sym/interval.h"

namespace ferrite {
namespace {

constexpr int64_t kShortestRow = 16;
constexpr int64_t kWideRatio = 4;  // between boundaries, where a tiling is good over a wide range

// Below this many bytes a launch costs more than its work, so no boundary is worth a build.
constexpr double kTrivialBytes = 32 << 10;
// Once the data is this many times the chip's own memory and fills its cache, growing it changes
// nothing...
constexpr double kStreamingRatio = 4;
// ...provided that each core has this many rows, which a Column takes a pack of threads at a time.
constexpr int64_t kRowsPerCore = 16;
constexpr int64_t kColumnsPerCore = 1024;

// Whether a tiling may want to hold a whole row, and so be sized for the longest in its bucket.
bool holds_rows(const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  return std::any_of(placements.begin(), placements.end(), [](const Placement& placement) {
    return placement.level == Level::Column ||
           (placement.level == Level::Element && placement.pass > 0);
  });
}

// Where boundaries would go if every size were possible.
class Boundaries {
 public:
  Boundaries(const LoopNest& nest, const Chip& chip)
      : chip_(chip),
        skeleton_(skeleton_of(nest)),
        holds_rows_(skeleton_ == Skeleton::Row && holds_rows(nest)),
        point_bytes_(std::max(
            nominal(traffic_of(nest)) / std::max(nominal(product(nest.extents)), 1.0), 1.0)),
        streaming_bytes_(
            std::max(kStreamingRatio * chip.cores * static_cast<double>(chip.on_chip_bytes),
                     static_cast<double>(chip.shared_cache_bytes))) {}

  std::vector<int64_t> of_rows() const {
    // A map cares only how well its last axis fills a pack and a block.
    if (skeleton_ == Skeleton::Map) return {kShortestRow, 128, 1024};
    std::vector<int64_t> tops{kShortestRow};
    while (bytes(tops.back()) < streaming_bytes_) {
      const bool could_be_held = holds_rows_ && tops.back() < chip_.on_chip_bytes;
      tops.push_back(tops.back() * (could_be_held ? 2 : kWideRatio));
    }
    return tops;
  }

  // Multiples of the core count, and below it fractions.
  std::vector<int64_t> of_breadths(int64_t row) const {
    const int64_t points = skeleton_ == Skeleton::Map ? 1 : std::max<int64_t>(row, 1);
    const int64_t enough =
        chip_.cores * (skeleton_ == Skeleton::Column ? kColumnsPerCore : kRowsPerCore);
    std::vector<int64_t> tops;
    for (int64_t part = chip_.cores / kWideRatio; part > 0; part /= kWideRatio) {
      tops.insert(tops.begin(), part);
    }
    tops.push_back(chip_.cores);
    const auto work = [&](int64_t breadth) { return bytes(breadth) * static_cast<double>(points); };
    while (tops.back() < enough || work(tops.back()) < streaming_bytes_) {
      tops.push_back(tops.back() * kWideRatio);
    }
    const int64_t last = tops.back();
    std::erase_if(tops, [&](int64_t top) { return top != last && work(top) < kTrivialBytes; });
    return tops;
  }

 private:
  double bytes(int64_t points) const { return static_cast<double>(points) * point_bytes_; }

  const Chip& chip_;
  Skeleton skeleton_;
  bool holds_rows_;
  double point_bytes_;
  double streaming_bytes_;
};

// The product of the feature's static axes: its values are multiples of this.
int64_t unit_of(const Expr& feature) {
  int64_t unit = feature.constant();
  for (const Term& term : feature.terms()) unit = std::gcd(unit, term.coefficient);
  return std::max<int64_t>(unit, 1);
}

// The stretches that the feature can reach, in whole units of its dynamic part. A closed stretch is
// tuned for its top over `headroom`, and the open one for twice the last boundary.
std::vector<Stretch> stretches_of(const Expr& feature, std::vector<int64_t> tops,
                                  int64_t headroom) {
  const Interval reach = interval_of(feature);
  const int64_t unit = unit_of(feature);
  const int64_t beyond = 2 * tops.back();
  tops.push_back(kNoUpperBound);
  std::vector<Stretch> stretches;
  int64_t low = std::max<int64_t>(reach.low, 0);
  for (const int64_t top : tops) {
    const bool open = top == kNoUpperBound;
    const int64_t high = std::min(open ? top : top / unit * unit, reach.high);
    // A size of 0 has no work to tune for, so it joins the next stretch.
    if (high < std::max(low, std::min<int64_t>(reach.high, 1))) continue;
    const int64_t typical = std::max(open ? beyond : top / headroom, unit);
    stretches.push_back({low, high, std::clamp(typical, low, high)});
    if (high == reach.high) break;
    low = high + unit;
  }
  return stretches;
}

}  // namespace

Buckets buckets_for(const LoopNest& nest, const Chip& chip) {
  Buckets buckets{
      !nest.has_inner() && nest.rank() > 1 ? nest.extents.back() : product(nest.inner()),
      product(nest.outer())};
  const Boundaries boundaries(nest, chip);
  // Rows are tuned at a bucket's top: tiles are sized for it, and powers of two are common.
  for (const Stretch& row : stretches_of(buckets.row, boundaries.of_rows(), 1)) {
    buckets.bands.push_back(buckets.size());
    const std::vector<int64_t> tops = boundaries.of_breadths(row.typical);
    for (const Stretch& breadth : stretches_of(buckets.breadth, tops, 2)) {
      buckets.all.push_back({row, breadth});
    }
  }
  buckets.bands.push_back(buckets.size());
  return buckets;
}

Guards guards_for(const LoopNest& nest, const Chip& chip) {
  Guards guards{.pointer_alignment = chip.vector_bytes, .modulus = natural_lanes(nest, chip)};
  FERRITE_ASSERT(guards.modulus == power_of_two_at_most(guards.modulus));
  guards.multiples = alignment_sizes(nest, guards.modulus);
  for (const Expr& size : index_magnitudes(nest)) {
    if (interval_of(size).high >= kNarrowLimit) guards.magnitudes.push_back(size);
  }
  for (const Op& op : nest.body) {
    if (op.accesses_memory() && !op.index[0].is_size() &&
        std::ranges::count(guards.streamed_buffers, op.ref) == 0) {
      guards.streamed_buffers.push_back(op.ref);
    }
  }
  return guards;
}

Assumptions assumptions_of(const Guards& guards, Facts facts) {
  if (!facts.aligned_sizes) return {facts.aligned_pointers, facts.narrow_indices};
  return {facts.aligned_pointers, facts.narrow_indices, guards.modulus, guards.multiples};
}

}  // namespace ferrite
