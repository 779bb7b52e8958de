#include <algorithm>

#include "targets/cpu/body_writer.h"
#include "targets/cpu/cost.h"
#include "targets/cpu/skeletons.h"

namespace ferrite::cpu {
namespace {

constexpr int64_t kStackBytes = 256 << 10;

class RowWriter {
 public:
  RowWriter(Scope& scope, const Tiling& tiling)
      : scope_(scope), packed_(scope.packed()), nest_(packed_.nest()), body_(scope) {
    if (tiling.resident && nest_.slicing != Slicing::Inner) declare_kept(span_of(tiling));
  }

  Expr write() {
    Grid rows(nest_, 0, nest_.outer_rank);
    const Dimension slices{nest_.rank(), nest_.slices};
    if (nest_.slicing != Slicing::Outer) {
      rows.add(slices);
      const Expr steps = open_thread_loop(scope_, rows);
      write_row();
      scope_.close();
      return steps;
    }
    Grid of_slices;
    of_slices.add(slices);
    const Expr steps = open_thread_loop(scope_, of_slices);
    clear_column_sums();
    rows.open_share(scope_, "row", cat("i", nest_.rank()), scope_.size(nest_.slices));
    write_row();
    scope_.close();
    scope_.close();
    return steps;
  }

 private:
  // Whole packs are kept, so the last may reach beyond the row.
  void declare_kept(int64_t longest_row) {
    const int64_t elements = longest_row + packed_.lanes();
    int64_t bytes = 0;
    for (const OpId id : worth_keeping(packed_)) {
      const DType type = packed_[id].dtype == DType::Bool ? DType::I32 : packed_[id].dtype;
      bytes += elements * byte_size(type);
      if (bytes > kStackBytes) return;
      scope_.line("alignas(64) ", name_of(type), " kept", id, "[", elements, "];");
      to_keep_.push_back(id);
    }
  }

  std::string kept_address(OpId id) {
    const std::vector<Expr> axes = make_axes(nest_.inner(), nest_.outer_rank);
    return cat("&kept", id, "[", scope_.index(linearize(axes, nest_.inner())), "]");
  }

  void clear_column_sums() {
    Grid columns(nest_, nest_.outer_rank, nest_.rank());
    columns.cut_in_blocks(packed_.axis(), kWholeAxis);
    columns.open(scope_, "column");
    open_packs(scope_);
    for (const OpId id : writes_of(nest_.body)) {
      if (packed_.sums_columns(id)) body_.clear_column_sum(id);
    }
    scope_.close();
    scope_.close();
  }

  void write_row() {
    for (const std::vector<OpId>& sweep : packed_.sweeps()) write_sweep(sweep);
    body_.perform(packed_.row_writes());
  }

  void write_sweep(const std::vector<OpId>& sweep) {
    body_.hoist(sweep, ~nest_.inner_mask());
    body_.declare_states(sweep);
    open_row_blocks(scope_, sweep, kBlockSteps * packed_.lanes(),
                    [&] { body_.tell_reducers(sweep, "flush"); });
    for (const OpId id : kept_) scope_.bind(id, cat("load(", kept_address(id), ")"));
    body_.hoist(sweep, ~(uint64_t{1} << packed_.axis()));
    open_packs(scope_);
    body_.perform(sweep);
    std::erase_if(to_keep_, [&](OpId id) {
      if (!scope_.knows(id)) return false;
      scope_.line("store(", kept_address(id), ", kAllLanes, ", scope_.value(id), ");");
      kept_.push_back(id);
      return true;
    });
    scope_.close();
    scope_.close();
    body_.tell_reducers(sweep, "merge_lanes");
  }

  Scope& scope_;
  const PackedNest& packed_;
  const LoopNest& nest_;
  BodyWriter body_;
  std::vector<OpId> to_keep_, kept_;  // by a sweep still to come, and by one that is written
};

}  // namespace

Expr write_rows(Scope& scope, const Tiling& tiling) { return RowWriter(scope, tiling).write(); }

}  // namespace ferrite::cpu
