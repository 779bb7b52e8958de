#include "targets/cuda/emit/sweeps.h"

#include <algorithm>

#include "support/error.h"

namespace ferrite::cuda {
namespace {

// A thread with more elements than this cannot afford to hold them in full precision.
constexpr int kMostWideElements = 32;

constexpr int kLargestState = 24;  // bytes: a Welford of doubles
constexpr int kMostScratch = 16 << 10;

// What each sweep over the row must do, and what is left for the row as a whole.
struct Duties {
  std::vector<std::vector<OpId>> sweeps;
  std::vector<OpId> row_writes;
};

Duties duties_of(const KernelText& kernel, uint64_t swept_axes) {
  Duties duties;
  const auto assign = [&](OpId id, size_t sweep) {
    duties.sweeps.resize(std::max(duties.sweeps.size(), sweep + 1));
    duties.sweeps[sweep].push_back(id);
  };
  std::vector<OpId> in_place;
  for (OpId id = 0; id < kernel.body.size(); ++id) {
    const Op& op = kernel.body[id];
    const Placement& place = kernel.placements[id];
    if (op.kind == OpKind::Reduce) assign(id, place.pass - 1);
    if (op.kind == OpKind::ColumnSum) assign(id, place.pass);
    if (!op.writes() || place.level == Level::Column) continue;
    if ((place.axes & swept_axes) == 0) {
      duties.row_writes.push_back(id);
    } else if (kernel.overwrites_input(id)) {
      in_place.push_back(id);
    } else {
      assign(id, place.pass);
    }
  }
  // Last, so that no sweep loads the new value.
  size_t last = std::max<size_t>(duties.sweeps.size(), 1) - 1;
  for (const OpId id : in_place) last = std::max<size_t>(last, kernel.placements[id].pass);
  for (const OpId id : in_place) assign(id, last);
  return duties;
}

std::vector<OpId> those_of_kind(const Body& body, const std::vector<OpId>& ids, OpKind kind) {
  std::vector<OpId> found;
  std::copy_if(ids.begin(), ids.end(), std::back_inserter(found),
               [&](OpId id) { return body[id].kind == kind; });
  return found;
}

// The costly values of a sweep that the `later` ones need too.
std::vector<OpId> worth_keeping(const KernelText& kernel, const Strip& strip,
                                const std::vector<OpId>& now, const std::vector<OpId>& later) {
  const Body& body = kernel.body;
  const std::vector<bool> work = strip.work_for(now);
  const auto is_candidate = [&](OpId id) {
    return work[id] && is_expensive(body[id].kind) && kernel.placements[id].level == Level::Element;
  };
  std::vector<OpId> seeds;
  for (const OpId id : later) {
    for (const OpId input : body[id].inputs()) seeds.push_back(input);
  }
  const std::vector<bool> needed = needed_by(
      body, seeds, [&](OpId id) { return is_candidate(id) || body[id].kind == OpKind::Reduce; });
  std::vector<OpId> kept;
  for (OpId id = 0; id < body.size(); ++id) {
    if (needed[id] && is_candidate(id)) kept.push_back(id);
  }
  return kept;
}

void declare_carries(KernelText& kernel, const Strip& strip, const std::vector<OpId>& roots) {
  const std::vector<bool> work = strip.work_for(roots);
  for (OpId id = 0; id < kernel.body.size(); ++id) {
    if (!work[id] || kernel.body[id].kind != OpKind::Scan || kernel.body[id].sorts()) continue;
    const std::string state = kernel.state_type(id);
    kernel.out.line("__shared__ Words<", state, "> slots", id, "[", kernel.block_threads() / kWarp,
                    "];");
    kernel.out.line(state, " a", id, " = ", state, "::identity();");
  }
}

void sweep_in_registers(KernelText& kernel, RowWalk& walk, const Duties& duties, size_t sweep) {
  const std::vector<OpId>& roots = duties.sweeps[sweep];
  std::vector<OpId> later;
  for (size_t next = sweep + 1; next < duties.sweeps.size(); ++next) {
    later.insert(later.end(), duties.sweeps[next].begin(), duties.sweeps[next].end());
  }
  declare_carries(kernel, walk.strips[0], roots);
  for (Strip& strip : walk.strips) strip.fetch(roots);
  if (sweep == 0 && walk.strips[0].points().packs > 1) kernel.out.line("ptx_finish_issuing();");
  for (Strip& strip : walk.strips) {
    // Two inputs often make one value, and then cost no more than one.
    const int elements = strip.points().packs * strip.points().packing.lanes();
    const bool is_frugal = elements * std::max(strip.wide_loads(), 2) > 2 * kMostWideElements;
    std::vector<OpId> all =
        is_frugal ? std::vector<OpId>{} : worth_keeping(kernel, strip, roots, later);
    all.insert(all.end(), roots.begin(), roots.end());
    strip.run(all);
    if (!is_frugal || later.empty()) continue;
    strip.conceal_loads(elements > kMostWideElements && strip.wide_loads() > 2);
  }
}

void sweep_in_a_loop(KernelText& kernel, const RowWalk& walk, const std::vector<OpId>& roots) {
  std::vector<Strip> strips = walk.strips;
  strips[0].borrow(roots);
  kernel.out.open();
  declare_carries(kernel, strips[0], roots);
  kernel.out.line("#pragma unroll 1");
  kernel.out.open(walk.loop);
  strips[0].run(roots);
  kernel.out.close();
  for (size_t i = 1; i < strips.size(); ++i) strips[i].run(roots);
  kernel.out.close();
}

void define_results(const KernelText& kernel, Strip& row, OpId reduce) {
  static constexpr std::array kComponents{".first", ".second", ".third"};
  const std::string state = cat("a", reduce, row.subscripts(row.points().packing.varies(reduce)));
  row.define(reduce, state + kComponents[0]);
  for (OpId id = reduce; id < kernel.body.size(); ++id) {
    const Op& op = kernel.body[id];
    if (op.kind == OpKind::Part && op.args[0] == reduce)
      row.define(id, state + kComponents[op.ref]);
  }
}

void write_row_results(KernelText& kernel, Strip& row, const std::vector<OpId>& writes,
                       const std::string& leader) {
  if (std::any_of(writes.begin(), writes.end(),
                  [&](OpId id) { return kernel.overwrites_input(id); })) {
    // The row's other threads may have yet to load the old value.
    kernel.out.line(kernel.tiling.cluster > 1 ? "ptx_cluster_sync();" : "__syncthreads();");
  }
  run_row_writes(kernel, row, writes, leader);
}

int scratch_bytes(const KernelText& kernel, int width, int lanes) {
  int state = 0;
  for (const Op& op : kernel.body) {
    if (op.kind != OpKind::Reduce && op.kind != OpKind::ColumnSum) continue;
    const int parts = op.kind == OpKind::Reduce ? state_size(op.reducer()) : 1;
    state = std::max(state, parts == 1 ? byte_size(op.dtype) : kLargestState);
  }
  const int one_lane = kernel.block_threads() / std::max(width, kWarp) * width * state;
  return std::max({one_lane, std::min(one_lane * lanes, kMostScratch), 8});
}

}  // namespace

std::string walk_stretches(KernelText& kernel, const Stretch& stretch, Points& points,
                           std::string& loop) {
  const int64_t span = int64_t{stretch.threads} * points.packs;
  const bool sliced = stretch.slices != 1;
  const std::string packs =
      stretch.packs_name.empty() ? kernel.count(stretch.packs) : stretch.packs_name;
  std::string start = sliced ? times("slice", span) : "";
  if (!stretch.one_step) {
    loop = cat("for (uidx start = ", sum_of({start}), "; start < ", packs,
               "; start += ", kernel.count(stretch.slices * span), ")");
    start = "start";
  }
  const std::string position =
      sum_of({start, points.packs > 1 ? times("u", stretch.threads) : "", stretch.thread});
  const bool fits = stretch.one_step
                        ? stretch.packs == stretch.slices * span
                        : kernel.assumptions.divides(static_cast<int>(span), stretch.packs);
  if (!fits || !stretch.packs_name.empty()) points.live = cat(position, " < ", packs);
  return position;
}

void write_sweeps(KernelText& kernel, Strip& row, RowWalk& walk, const Merger& merge,
                  const std::string& leader) {
  const Duties duties = duties_of(kernel, walk.strips[0].points().own_axes);
  for (Strip& strip : walk.strips) strip.enclose_in(row);
  if (std::ranges::any_of(kernel.body, &Op::sorts)) {
    const int keys = kernel.block_threads() * kernel.tiling.unroll * kernel.tiling.lanes;
    kernel.out.line("__shared__ u32 sort_slots[", keys + keys / kWarp, "];");
  }
  for (size_t sweep = 0; sweep < duties.sweeps.size(); ++sweep) {
    const std::vector<OpId> reduces =
        those_of_kind(kernel.body, duties.sweeps[sweep], OpKind::Reduce);
    if (duties.sweeps.size() > 1) kernel.out.line("// Sweep ", sweep + 1);
    for (const OpId id : reduces) {
      kernel.out.line(kernel.state_type(id), " a", id, row.bounds(row.points().packing.varies(id)),
                      ";");
      kernel.out.line("reset(a", id, ");");
    }
    if (walk.loop.empty()) {
      sweep_in_registers(kernel, walk, duties, sweep);
    } else {
      sweep_in_a_loop(kernel, walk, duties.sweeps[sweep]);
    }
    if (!reduces.empty()) merge(reduces);
    for (const OpId id : reduces) define_results(kernel, row, id);
  }
  write_row_results(kernel, row, duties.row_writes, leader);
}

void run_row_writes(const KernelText& kernel, Strip& row, const std::vector<OpId>& writes,
                    const std::string& leader) {
  std::vector<OpId> each_slice;
  std::vector<OpId> once;
  for (const OpId id : writes) {
    const bool repeats = kernel.nest.slicing == Slicing::Inner &&
                         !kernel.body[id].index[0].uses_axis(kernel.nest.rank());
    (repeats ? once : each_slice).push_back(id);
  }
  row.run(each_slice, leader);
  row.run(once, all_of({leader, "slice == 0"}));
}

void declare_column_scratch(KernelText& kernel, int width, int lanes) {
  if (width == kernel.block_threads()) return;
  kernel.out.line("__shared__ u64 scratch[", (scratch_bytes(kernel, width, lanes) + 7) / 8, "];");
}

std::string merge_columns(const KernelText& kernel, int width, int lanes,
                          const std::string& array) {
  return cat("merge_columns<", width, ", ", kernel.block_threads() / width, ", ",
             scratch_bytes(kernel, width, lanes), ">(", array, ", scratch);");
}

}  // namespace ferrite::cuda
