#include "fuse/merge.h"

#include <algorithm>
#include <numeric>

#include "codegen/access.h"
#include "codegen/neighbours.h"
#include "codegen/scan_chunks.h"
#include "fuse/align.h"
#include "fuse/heuristics.h"
#include "fuse/kernel_size.h"
#include "fuse/rounding.h"
#include "ir/axes.h"
#include "ir/unroll.h"
#include "sym/bounds.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

constexpr size_t kMostPairsTried = 6;
constexpr double kFewestVectors = 1 << 16;
constexpr int kMostComponents = 9;
constexpr int kShortScan = 4096, kManyScans = 512;
constexpr int kShortSerialScan = 64, kManySerialScans = 1 << 15;

// Two accesses to one buffer.
struct Meeting {
  const Op* in_first;
  const Op* in_second;
  double bytes;
};

bool spans(const LoopNest& nest, const Op& access) {
  return access.index[0].mentions().axes == (nest.outer_mask() | nest.inner_mask());
}

// The pairs of accesses at which two nests meet, the largest first. Nests that only share an input
// must both sweep it, or there is little to gain.
std::vector<Meeting> meetings_of(const LoopNest& first, const LoopNest& second) {
  const std::vector<Placement> placements = place(second);
  std::vector<Meeting> meetings;
  bool dependent = false;
  for (OpId id = 0; id < second.body.size(); ++id) {
    const Op& b = second.body[id];
    if (!b.accesses_memory()) continue;
    for (const Op& a : first.body) {
      if (!a.accesses_memory() || a.ref != b.ref || (a.writes() && b.writes())) continue;
      meetings.push_back({&a, &b, nominal_bytes(second, b, placements[id])});
      dependent |= a.writes();
    }
  }
  std::erase_if(meetings, [&](const Meeting& meeting) {
    return !dependent && !(spans(first, *meeting.in_first) && spans(second, *meeting.in_second));
  });
  std::stable_sort(meetings.begin(), meetings.end(),
                   [](const Meeting& a, const Meeting& b) { return a.bytes > b.bytes; });
  meetings.resize(std::min(meetings.size(), kMostPairsTried));
  return meetings;
}

// Only loads and stores of one buffer can be matched up by their offsets.
bool has_unmatchable_hazard(const Program& program, const LoopNest& first, const LoopNest& second) {
  for (const Op& a : first.body) {
    if (!a.accesses_memory()) continue;
    for (const Op& b : second.body) {
      if (!b.accesses_memory() || (!a.writes() && !b.writes())) continue;
      if (program.buffers[a.ref].storage != program.buffers[b.ref].storage) continue;
      if (a.ref != b.ref || (a.writes() && b.writes() && !program.buffers[a.ref].in_pieces))
        return true;
    }
  }
  return false;
}

bool can_become_column_sums(const LoopNest& nest) {
  return std::none_of(nest.body.begin(), nest.body.end(), [](const Op& op) {
    return op.kind == OpKind::ColumnSum ||
           (op.kind == OpKind::Reduce && op.reducer() != Reducer::Sum);
  });
}

// Copies `part` into `merged`, forwarding what is already stored there. False if it loads a
// stored buffer at another offset.
bool absorb(const Program& program, const LoopNest& part, const Alignment& alignment,
            LoopNest& merged) {
  const std::vector<OpId> stores = writes_of(merged.body);
  Copier copier(part.body, alignment.axes);
  for (OpId id = 0; id < part.body.size(); ++id) {
    Op op = copier.translate(id);
    if (op.kind == OpKind::Reduce && alignment.transposed) op.kind = OpKind::ColumnSum;
    const auto feeds = [&](OpId other) {
      return op.kind == OpKind::Load && merged.body[other].ref == op.ref;
    };
    auto store = std::ranges::find_if(stores, feeds);
    if (store == stores.end()) {
      copier.bind(id, merged.body.add(std::move(op)));
      continue;
    }
    if (merged.body[*store].index != op.index) {  // an unrolled nest has several
      store = std::ranges::find_if(stores, [&](OpId other) {
        const Op& write = merged.body[other];
        return feeds(other) && write.kind == OpKind::Store && write.mask == kNoOp &&
               write.index == op.index;
      });
      if (store == stores.end()) return false;
    }
    const Buffer& buffer = program.buffers[op.ref];
    copier.bind(id, as_stored(merged.body, merged.body[*store].args[0], op.stored,
                              buffer.rounds ? kNoBuffer : op.ref));
  }
  return true;
}

// A schedule may sweep a row again in a later launch, by when an element would be overwritten.
const char* reason_to_decline_in_place(const LoopNest& nest,
                                       const std::vector<Placement>& placements) {
  std::vector<OpId> swept;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    if (placements[id].level != Level::Row || nest.body[id].kind == OpKind::Reduce)
      swept.push_back(id);
  }
  const std::vector<bool> feeds_sweep = needed_by(nest.body, swept);
  for (const OpId store : writes_of(nest.body)) {
    for (OpId id = 0; id < nest.body.size(); ++id) {
      const Op& load = nest.body[id];
      if (load.kind != OpKind::Load || load.ref != nest.body[store].ref) continue;
      if (load.index != nest.body[store].index)
        return "it would overwrite elements still to be read";
      if (feeds_sweep[id]) return "it would overwrite an input of a reduction";
    }
  }
  return nullptr;
}

const char* reason_to_decline_placement(const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    const Placement& here = placements[id];
    const bool reduces = op.kind == OpKind::Reduce || op.kind == OpKind::ColumnSum;
    if ((reduces && placements[op.args[0]].level == Level::Column) ||
        (here.level == Level::Column &&
         (op.kind == OpKind::Reduce || (here.axes & nest.outer_mask()) != 0))) {
      return "the rows would need a finished column sum";
    }
    if (op.writes() && here.level == Level::Element && !spans(nest, op)) {
      return "a store would be repeated for every row";
    }
  }
  return reason_to_decline_in_place(nest, placements);
}

// Whether the guest's row, if it has one, is the host's and runs the same way.
bool keeps_scan_order(const LoopNest& host, const LoopNest& guest, const Alignment& alignment) {
  return !guest.has_inner() ||
         (!alignment.transposed && host.inner().size() == 1 && guest.inner().size() == 1 &&
          alignment.axes[guest.outer_rank] == host.axes()[host.outer_rank]);
}

// A scan that cannot be cut into chunks gives a whole row to one block, or to one thread if the
// rows lie side by side.
bool keeps_scan_parallel(const LoopNest& nest) {
  if (can_chunk(nest)) return true;
  const Expr rows = product(nest.outer()), length = product(nest.inner());
  return lies_across_rows(nest)
             ? is_at_most(length, kShortSerialScan) || is_at_most(kManySerialScans, rows)
             : is_at_most(length, kShortScan) || is_at_most(kManyScans, rows);
}

// Whether a reduction would serve a filter badly: across columns, or by computing it in each sweep.
bool hinders_filter(const LoopNest& merged) {
  constexpr double kLongestHeldRow = 1 << 14;
  if (skeleton_of(merged) == Skeleton::Column) return true;
  return nominal(product(merged.inner())) > kLongestHeldRow &&
         std::ranges::any_of(place(merged), [](const Placement& at) {
           return at.level == Level::Element && at.pass > 0;
         });
}

// Whether long rows would be stored across memory, an element to a sector. A map has tiles for
// that.
bool scatters_long_rows(const LoopNest& nest) {
  constexpr double kLongRow = 256, kManyPoints = 1 << 21, kSectorElements = 16;
  if (nest.outer_rank == 0 || skeleton_of(nest) != Skeleton::Row || nest.body.has(OpKind::Scan) ||
      nominal(product(nest.inner())) < kLongRow || nominal(product(nest.extents)) < kManyPoints) {
    return false;
  }
  const std::vector<Placement> placements = place(nest);
  return std::ranges::any_of(nest.body, [&](const Op& op) {
    if (!op.writes() || walk_of(op, nest.outer_rank - 1, placements) != Walk::Contiguous)
      return false;
    const std::optional<Expr> stride = stride_of(op.index[0], nest.rank() - 1);
    return stride && nominal(*stride) >= kSectorElements;
  });
}

Merged merge_aligned(const Program& program, const LoopNest& first, const LoopNest& second,
                     bool first_hosts, const Alignment& alignment) {
  const LoopNest& host = first_hosts ? first : second;
  const LoopNest& guest = first_hosts ? second : first;
  if (alignment.transposed &&
      (skeleton_of(host) != Skeleton::Row || !can_become_column_sums(guest))) {
    return {.reason = "they reduce along different axes"};
  }
  const bool scans = first.body.has(OpKind::Scan) || second.body.has(OpKind::Scan);
  if (scans && (!keeps_scan_order(host, guest, alignment) || first.body.has(OpKind::ColumnSum) ||
                second.body.has(OpKind::ColumnSum))) {
    return {.reason = "they scan and reduce along different axes"};
  }
  const Alignment identity{host.axes()};
  LoopNest merged{host.extents, host.outer_rank, {}};
  absorb(program, first, first_hosts ? identity : alignment, merged);
  if (!absorb(program, second, first_hosts ? alignment : identity, merged)) {
    return {.reason = "one reads elements that the other writes at other points"};
  }
  if (is_too_large(merged, host)) return {.reason = "the kernel would be too large"};
  if (const char* reason = reason_to_decline_placement(merged)) return {.reason = reason};
  if (scans && !keeps_scan_parallel(merged)) return {.reason = "the scan would have few threads"};
  if (host.has_inner() && !guest.has_inner() && scatters_long_rows(merged) &&
      !scatters_long_rows(host))
    return {.reason = "the rows would be stored transposed"};
  const bool reduces_filter =
      (first.has_inner() && is_filter(second)) || (second.has_inner() && is_filter(first));
  if (reduces_filter && hinders_filter(merged))
    return {.reason = "a convolution is faster by itself"};
  return {std::move(merged)};
}

// Whether most of what one of two nests does at every point, the other does too.
bool repeats_work(const LoopNest& first, const LoopNest& second, const LoopNest& both) {
  const auto work_of = [](const LoopNest& nest) {
    const std::vector<Placement> placements = place(nest);
    return std::ranges::count(placements, Level::Element, &Placement::level);
  };
  const int64_t a = work_of(first), b = work_of(second);
  return 2 * (a + b - work_of(both)) > std::min(a, b) &&
         std::ranges::none_of(both.body, &Op::multiplies_matrices);
}

bool coincide(const Expr& host_offset, const Expr& guest_offset, const Alignment& alignment) {
  return host_offset == Substitution([&](const AtomNode& leaf) -> std::optional<Expr> {
           if (leaf.kind == AtomKind::Axis) return alignment.axes[leaf.id];
           return std::nullopt;
         })(guest_offset);
}

Merged merge_as_they_are(const Program& program, const LoopNest& first, const LoopNest& second) {
  // A map joins a reduction; otherwise the finer space is tried first, as it needs no divisions.
  std::vector<bool> hosts{first.rank() >= second.rank(), first.rank() < second.rank()};
  if (first.has_inner() != second.has_inner()) hosts = {first.has_inner()};
  if (!first.has_inner() && !second.has_inner()) hosts.pop_back();

  Merged result{.reason = "their iteration spaces do not match"};
  for (const Meeting& meeting : meetings_of(first, second)) {
    for (const bool first_hosts : hosts) {
      const Expr& in_host = (first_hosts ? meeting.in_first : meeting.in_second)->index[0];
      const Expr& in_guest = (first_hosts ? meeting.in_second : meeting.in_first)->index[0];
      for (const Alignment& alignment : alignments(first_hosts ? first : second, in_host,
                                                   first_hosts ? second : first, in_guest)) {
        if (!coincide(in_host, in_guest, alignment)) continue;
        result = merge_aligned(program, first, second, first_hosts, alignment);
        if (result.nest) return result;
      }
    }
  }
  // No access shows how gathers or broadcasts line up, but their common work does.
  if (first.extents == second.extents && first.outer_rank == second.outer_rank) {
    Merged both = merge_aligned(program, first, second, true, {first.axes()});
    if (both.nest && repeats_work(first, second, *both.nest)) return both;
  }
  return result;
}

bool stores_for(const LoopNest& first, const LoopNest& second) {
  return std::ranges::any_of(writes_of(first.body), [&](OpId write) {
    return std::ranges::any_of(second.body, [&](const Op& op) {
      return op.kind == OpKind::Load && op.ref == first.body[write].ref;
    });
  });
}

// A large map with a point for each vector, where it had one for each component, if it is small
// enough.
std::optional<LoopNest> by_vectors(const LoopNest& nest) {
  if (nominal(product(nest.extents)) < kFewestVectors || nest.body.has_atomics() ||
      (nest.has_inner() && (nest.outer_rank > 0 || nest.body.has(OpKind::Scan)))) {
    return std::nullopt;
  }
  const std::vector<int> factors = component_factors(nest);
  const int copies = std::reduce(factors.begin(), factors.end(), 1, std::multiplies{});
  if (copies == 1) return nest;
  if (copies > kMostComponents || copies * nest.body.size() > 3 * kLargestKernel.operations)
    return std::nullopt;
  return normalized(unrolled(nest, factors));
}

// Work on boxes or on points goes between [N], [N, 2] and [N, 4], which meet only as [N].
Merged merge_by_vectors(const Program& program, const LoopNest& first, const LoopNest& second) {
  if (!stores_for(first, second)) return {};
  const std::optional<LoopNest> a = by_vectors(first), b = a ? by_vectors(second) : std::nullopt;
  if (!b || product(a->extents) != product(b->extents) ||
      (a->extents == first.extents && b->extents == second.extents))
    return {};
  Merged merged = merge_as_they_are(program, *a, *b);
  if (!merged.nest && a->extents == b->extents && !a->has_inner())
    merged = merge_aligned(program, *a, *b, false, {b->axes()});
  if (merged.nest && is_too_large(*merged.nest, first)) return {};
  return merged;
}

}  // namespace

Merged merge(const Program& program, const LoopNest& first, const LoopNest& second) {
  if (has_unmatchable_hazard(program, first, second)) {
    return {.reason = "they write to memory that the other uses under another name"};
  }
  Merged merged = merge_as_they_are(program, first, second);
  if (merged.nest) return merged;
  Merged unrolled = merge_by_vectors(program, first, second);
  return unrolled.nest ? unrolled : merged;
}

std::optional<LoopNest> fuse_horizontally(const LoopNest& first, const LoopNest& second) {
  if (first.rank() > 1 || second.rank() > 1 || first.has_inner() || second.has_inner()) {
    return std::nullopt;
  }
  const Expr extent = max(product(first.extents), product(second.extents));
  const bool padded = first.extents != second.extents;
  if (padded && (!extent.is_constant() || extent.constant() > kMostPaddedPoints))
    return std::nullopt;
  LoopNest both{{extent}, 1, {}};
  const Expr axis = both.axes()[0];
  for (const LoopNest* part : {&first, &second}) {
    const OpId inside = both.body.add({.kind = OpKind::Inside,
                                       .dtype = DType::Bool,
                                       .index = {product(part->extents) - 1 - axis}});
    Copier copier(part->body, {axis});
    for (OpId id = 0; id < part->body.size(); ++id) {
      Op op = copier.translate(id);
      if (op.accesses_memory() || op.is_check()) op.mask = both.body.both(op.mask, inside);
      copier.bind(id, both.body.add(std::move(op)));
    }
  }
  if (is_too_large(both, first)) return std::nullopt;
  return both;
}

std::optional<LoopNest> fuse_side_by_side(const LoopNest& first, const LoopNest& second) {
  if (first.extents != second.extents || first.outer_rank != second.outer_rank ||
      nominal(product(first.extents)) > kMostSideBySidePoints || !only_maps_and_reduces(first) ||
      !only_maps_and_reduces(second) || skeleton_of(first) != skeleton_of(second)) {
    return std::nullopt;
  }
  LoopNest both = first;
  Copier(second.body, both.axes()).copy_all(both.body);
  if (is_too_large(both, first)) return std::nullopt;
  return both;
}

}  // namespace ferrite
