#include "targets/cuda/tilings/problem.h"

#include <algorithm>

#include "codegen/neighbours.h"
#include "codegen/one_pass.h"
#include "codegen/scan_chunks.h"
#include "ir/axes.h"
#include "support/integer.h"
#include "targets/cuda/emit/kernel_text.h"

namespace ferrite::cuda {
namespace {

// More would not fit in registers once widened, even where a pack of bytes could hold them.
constexpr int kMostLanes = 8;

// Scalar operations in a thread's unrolled code, beyond which it builds slowly and gains nothing.
constexpr int kMostUnrolledOps = 4096;
constexpr int kMostUnroll = 16;

constexpr int kWorkingRegisters = 24;  // that a thread needs beside the data it holds
constexpr int kMostRegisters = 255;
constexpr int kWindowWords = 128;

constexpr int kHopper = 90;  // brought clusters and wide atomics
constexpr int kLargestCluster = 16;
constexpr int kPortableCluster = 8;
constexpr int kCoresOfAWholeHopper = 128;  // a cut-down one may have no group of 16

// The largest worth proposing. Whether one fits is asked of the driver, once its kernel is built.
int largest_cluster(const Hardware& hardware) {
  if (hardware.architecture < kHopper) return 1;
  const bool is_whole = hardware.chip.cores >= kCoresOfAWholeHopper;
  return hardware.architecture == kHopper && is_whole ? kLargestCluster : kPortableCluster;
}

// Atomics that go one element at a time coalesce only across threads.
int lanes_for_atomics(const Problem& problem, const Hardware& hardware) {
  constexpr int kWidest = 4;
  const Body& body = problem.nest.body;
  const Packing packing(problem.nest, problem.assumptions, problem.axis, kWidest);
  for (OpId id = 0; id < body.size(); ++id) {
    if (body[id].is_atomic() && !packing.is_wide(id)) return 1;
  }
  return hardware.architecture >= kHopper ? kWidest : 1;
}

// Likewise stores at computed places, which are often near each other.
bool scatters_elements(const Problem& problem) {
  return problem.skeleton == Skeleton::Map &&
         std::ranges::any_of(problem.nest.body, [&](const Op& op) {
           return op.kind == OpKind::Store && op.index[0].mentions().loaded &&
                  walk_of(op, problem.axis, problem.placements) == Walk::Scattered;
         });
}

// A pack of more than 16 bytes takes several accesses, each of which fills only part of a sector.
bool moves_mostly_words(const Problem& problem) {
  double bytes = 0;
  double elements = 0;
  for (OpId id = 0; id < problem.nest.body.size(); ++id) {
    const Op& op = problem.nest.body[id];
    if (!op.accesses_memory()) continue;
    const double count = nominal(points_of(problem.nest, problem.placements[id].axes));
    if (walk_of(op, problem.axis, problem.placements) == Walk::Fixed) continue;
    bytes += count * byte_size(op.stored);
    elements += count;
  }
  return bytes >= 2.9 * elements;
}

// Threads side by side must then take elements side by side, or each store fills part of a sector.
bool stores_short_rows(const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  return nest.inner().size() == 1 && !lies_across_rows(nest) &&
         std::ranges::any_of(writes_of(nest.body), [&](OpId id) {
           return walk_of(nest.body[id], nest.rank() - 1, placements) == Walk::Contiguous;
         });
}

// An operand of a reduction over pairs is small, but a scattered load of it is made at every point.
Skeleton skeleton_for(const LoopNest& nest) {
  const Skeleton usual = skeleton_of(nest);
  if (usual != Skeleton::Column) return usual;
  if (stores_short_rows(nest)) return Skeleton::Row;
  if (!is_over_pairs(nest)) return usual;
  const std::vector<Placement> placements = place(nest);
  const auto scattered_along = [&](Skeleton skeleton) {
    int count = 0;
    for (OpId id = 0; id < nest.body.size(); ++id) {
      if (nest.body[id].kind != OpKind::Load || placements[id].level != Level::Element) continue;
      count +=
          walk_of(nest.body[id], pack_axis(nest, skeleton), placements) == Walk::Scattered ? 1 : 0;
    }
    return count;
  };
  return scattered_along(Skeleton::Row) < scattered_along(usual) ? Skeleton::Row : usual;
}

}  // namespace

bool is_over_pairs(const LoopNest& nest) {
  constexpr double kLeastReuse = 16;
  if (!nest.has_inner() || std::ranges::any_of(nest.body, &Op::multiplies_matrices)) return false;
  const std::vector<Placement> placements = place(nest);
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const double elements = nominal(points_of(nest, placements[id].axes));
    if (nest.body[id].accesses_memory() && kLeastReuse * elements > nominal(product(nest.extents)))
      return false;
  }
  return true;
}

Problem::Problem(const LoopNest& nest, const Workload& workload, const Hardware& hardware)
    : nest(nest),
      workload(workload),
      assumptions(workload.assumptions),
      chip(hardware.chip),
      most_cluster(workload.allows_clusters ? largest_cluster(hardware) : 1),
      skeleton(skeleton_for(nest)),
      axis(pack_axis(nest, skeleton)),
      placements(place(nest)),
      rows(value(product(nest.outer()))),
      row_length(value(product(nest.inner()))) {
  if (axis < 0 || !assumptions.aligned_pointers || scatters_elements(*this)) return;
  const int most = nest.body.has_atomics() ? lanes_for_atomics(*this, hardware) : kMostLanes;
  lanes = std::min(natural_lanes(nest, chip), most);
  if (lanes == kMostLanes && moves_mostly_words(*this)) lanes /= 2;
  // A map of many inputs has enough in flight with narrower packs, the more so if it is small.
  // A window's taps come from the cache, and there it is the instructions that count.
  int most_words = rows < busy_threads() ? kUsualWords : kManyWords + kFewWords;
  if (skeleton == Skeleton::Map && rows >= busy_threads() && words_per_pack(lanes) > most_words &&
      has_windows(nest))
    most_words = kWindowWords;
  while (skeleton == Skeleton::Map && lanes > 1 && words_per_pack(lanes) > most_words &&
         narrow_loads(Packing(nest, assumptions, axis, lanes)) == 0)
    lanes /= 2;
  while (lanes > 1 && lanes * nest.body.size() > kMostUnrolledOps) lanes /= 2;
}

int64_t Problem::value(const Expr& size) const {
  return std::max<int64_t>(evaluate(size, workload.symbols), 1);
}

int Problem::lanes_dividing(const Expr& extent, int most) const {
  while (!assumptions.divides(most, extent)) most /= 2;
  return most;
}

int Problem::words_per_pack(int lanes) const {
  int words = 0;
  const Packing packing(nest, assumptions, axis, lanes);
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    if (op.kind != OpKind::Load || (nest.has_inner() && placements[id].level == Level::Row))
      continue;
    const bool is_shared = nest.outer_rank > 0 && (placements[id].axes & nest.outer_mask()) == 0;
    if (is_shared && skeleton == Skeleton::Row) continue;
    const int bytes = byte_size(op.stored);
    // A window's further taps take an element each.
    if (const auto cut = packing.straddling(id); cut && cut->shift > 0) {
      ++words;
      continue;
    }
    switch (walk_of(op, axis, placements)) {
      case Walk::Contiguous: words += std::max(lanes * bytes / 4, 1); break;
      case Walk::Scattered: words += lanes * std::max(bytes / 4, 1); break;
      case Walk::Fixed: break;
    }
  }
  return std::max(words, std::max(lanes / 2, 1));
}

int Problem::narrow_loads(const Packing& packing) const {
  int count = 0;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    if (op.kind != OpKind::Load || op.index[0].mentions().loaded) continue;
    count += packing.varies(id) && !packing.is_wide(id) && !packing.straddling(id) ? 1 : 0;
  }
  return count;
}

bool Problem::rereads() const {
  const std::vector<Placement> all = place(with_one_pass_reducers(nest));
  return std::any_of(all.begin(), all.end(), [](const Placement& placement) {
    return placement.pass > (placement.level == Level::Element ? 0 : 1);
  });
}

int Problem::packs_in(int words, int lanes) const {
  const int affordable = kMostUnrolledOps / (lanes * std::max(nest.body.size(), 1));
  // A single element in flight needs an address and a predicate as well.
  const int each = std::max(words_per_pack(lanes), 2);
  return std::clamp(std::min(words / each, affordable), 1, kMostUnroll);
}

int Problem::blocks_per_core(int threads, int64_t words) const {
  const int64_t registers = ceil_quotient(words + kWorkingRegisters, 8) * 8;
  if (registers > kMostRegisters) return 0;
  // Each of the four schedulers has a quarter of the registers, and holds whole warps.
  const int64_t fitting = chip.on_chip_bytes / 4 / (registers * kSmallBlock) * kSmallBlock;
  return static_cast<int>(std::min<int64_t>(fitting, kBusyThreads) / threads);
}

int row_threads(int64_t wanted) {
  return static_cast<int>(wanted <= kWarp ? power_of_two_at_least(wanted)
                                          : ceil_quotient(wanted, kWarp) * kWarp);
}

}  // namespace ferrite::cuda
