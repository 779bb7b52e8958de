#include <algorithm>

#include "support/error.h"
#include "support/integer.h"
#include "sym/bounds.h"
#include "sym/polynomial.h"
#include "targets/cuda/emit/row_merge.h"
#include "targets/cuda/emit/skeletons.h"
#include "targets/cuda/emit/sweeps.h"

namespace ferrite::cuda {
namespace {

// A row is a body of aligned packs between a head and a tail of single elements, which together are
// its edge. The threads of a row may go on to further rows, along the *looped* axes: all outer axes
// for column sums, else the tile axis. Loads that do not vary with those are then issued only once.
class RowWriter {
 public:
  explicit RowWriter(KernelText& kernel)
      : kernel_(kernel),
        nest_(kernel.nest),
        tiling_(kernel.tiling),
        out_(kernel.out),
        is_map_(!nest_.has_inner()),
        outer_rank_(is_map_ ? nest_.rank() - 1 : nest_.outer_rank),
        last_(nest_.rank() - 1),
        threads_(tiling_.inner_threads * tiling_.cluster),
        merge_(kernel) {
    const bool sums_columns = nest_.slicing == Slicing::Outer;
    (sums_columns ? looped_ : fixed_).abreast = tiling_.outer_threads;
    for (int axis = 0; axis < outer_rank_; ++axis) {
      Box& box = sums_columns || axis == tiling_.tile_axis ? looped_ : fixed_;
      box.axes.push_back(axis);
      box.extents.push_back(nest_.extents[axis]);
    }
    loops_ = sums_columns || tiling_.tile_axis >= 0;
    if (sums_columns) {
      slices_ = nest_.slices;
    } else if (loops_) {
      slices_ = ceil_div(looped_.points(), tiling_.rows_each);
    } else if (is_map_) {
      const int span = threads_ * tiling_.unroll;
      slices_ = max(ceil_div(floor_div(nest_.extents[last_], tiling_.lanes), span), 1);
    } else {
      slices_ = nest_.slices;
    }
    choose_anchor();
  }

  Expr write() {
    if (threads_ > 1) {
      const std::string block = cat(kernel_.block, " % ", tiling_.cluster);
      out_.line("const uidx thread = ",
                sum_of({tiling_.cluster > 1 ? times(block, tiling_.inner_threads) : "",
                        cat("threadIdx.x % ", tiling_.inner_threads)}),
                ";");
    }
    if (tiling_.outer_threads > 1) {
      out_.line("const uidx row_in_block = threadIdx.x / ", tiling_.inner_threads, ";");
    }
    return loops_ ? write_row_loop() : write_one_row();
  }

 private:
  struct Box {
    std::vector<int> axes;
    std::vector<Expr> extents;
    int abreast = 1;  // points that a block takes side by side
    Expr points() const { return product(extents); }
    Expr groups() const { return ceil_div(points(), abreast); }
  };

  std::string thread() const { return threads_ > 1 ? "thread" : ""; }
  std::string row_in_block() const { return tiling_.outer_threads > 1 ? "row_in_block" : ""; }

  void choose_anchor() {
    if (last_ != outer_rank_ || nest_.body.has(OpKind::Scan) || nest_.slicing == Slicing::Outer)
      return;
    anchor_ = best_anchor(nest_, kernel_.assumptions, tiling_.lanes);
    if (anchor_ && loops_) {
      // All the rows of a thread must have the same head.
      const std::optional<Expr> stride = stride_of(*anchor_, tiling_.tile_axis);
      if (!stride || !kernel_.assumptions.divides(tiling_.lanes, *stride)) anchor_.reset();
    }
    // The margin lengthens the edge, which costs nothing only where threads are many.
    if (!anchor_ || threads_ < kWarp) return;
    const Packing packing(nest_, kernel_.assumptions, last_, tiling_.lanes, anchor_);
    for (OpId id = 0; id < nest_.body.size(); ++id) {
      if (packing.is_shifted(id)) margin_ = tiling_.lanes - 1;
    }
  }

  void define_slice(const std::string& value) {
    out_.line("const uidx slice = ", value, ";");
    if (nest_.slicing != Slicing::None) out_.line("const idx i", nest_.rank(), " = slice;");
  }

  // Defines `name` and the box's axes for this thread, and gives the test that they are in range.
  std::string enter(const Box& box, const std::string& name, const std::string& group) {
    out_.line("const uidx ", name, " = ",
              sum_of({times(cat("uidx(", group, ")"), box.abreast),
                      box.abreast > 1 ? "row_in_block" : ""}),
              ";");
    kernel_.write(kernel_.coordinates(name, box.axes, box.extents));
    const bool fits = kernel_.assumptions.divides(box.abreast, box.points());
    return fits ? "" : cat(name, " < ", kernel_.count(box.points()));
  }

  Expr write_one_row() {
    std::string group =
        tiling_.cluster > 1 ? cat(kernel_.block, " / ", tiling_.cluster) : kernel_.block;
    if (slices_ != 1 || nest_.slicing != Slicing::None) {
      define_slice(kernel_.indices.remainder(group, slices_));
      group = kernel_.indices.quotient(group, slices_);
    }
    const std::string present = enter(fixed_, "row", group);
    RowWalk walk = walk_row(slices_);
    write_row(walk, present);
    return fixed_.groups() * slices_ * tiling_.cluster;
  }

  Expr write_row_loop() {
    FERRITE_ASSERT(tiling_.cluster == 1 && tiling_.persistent && nest_.slicing != Slicing::Inner,
                   tiling_);
    define_slice(kernel_.indices.quotient(kernel_.block, fixed_.groups()));
    const std::string present =
        enter(fixed_, "row", kernel_.indices.remainder(kernel_.block, fixed_.groups()));
    RowWalk walk = walk_row(1);
    const std::string turns = kernel_.count(looped_.groups());
    const std::string any_turn = is_nonnegative(looped_.points() - 1) ? "" : cat(turns, " > 0");
    for (Strip& strip : walk.strips) {
      strip.fetch_if(all_of({present, any_turn}), plain_loads(true, false));
    }
    Strip columns = walk.strips[0];
    declare_column_sums(columns);

    out_.line("#pragma unroll 1");
    out_.open("for (uidx turn = slice; turn < ", turns, "; turn += ", kernel_.count(slices_), ")");
    if (nest_.slicing == Slicing::Outer)
      prefetch_turn(walk.strips[0], present, cat("turn + ", kernel_.count(slices_)));
    write_row(walk, all_of({present, enter(looped_, "looped_row", "turn")}));
    merge_.end_row();
    out_.close();

    store_column_sums(columns);
    return fixed_.groups() * slices_;
  }

  // Column sums leave room for few threads, and memory would idle while those work on their rows.
  void prefetch_turn(const Strip& body, const std::string& present, const std::string& turn) {
    out_.open("if (", turn, " < ", kernel_.count(looped_.groups()), ")");
    const std::string exists = all_of({present, enter(looped_, "next_row", turn)});
    body.prefetch_if(exists, plain_loads(true, true));
    row_strip("").prefetch_if(exists, plain_loads(false, true));
    out_.close();
  }

  Strip row_strip(const std::string& present) const {
    return {kernel_,
            {.packing = Packing(nest_, kernel_.assumptions, last_, 1),
             .suffix = "_row",
             .present = present}};
  }

  void write_row(RowWalk& walk, const std::string& present) {
    Strip row = row_strip(present);
    const Merger merge = [&](const std::vector<OpId>& reduces) { merge_.merge(reduces); };
    write_sweeps(kernel_, row, walk, merge, threads_ > 1 ? "thread == 0" : "");
  }

  RowWalk walk_row(const Expr& slices) {
    const int lanes = tiling_.lanes;
    const Expr& length = nest_.extents[last_];
    const bool has_edge = anchor_ || !kernel_.assumptions.divides(lanes, length);
    FERRITE_ASSERT(!has_edge || last_ == outer_rank_, tiling_);
    std::vector<Expr> extents(nest_.extents.begin() + outer_rank_, nest_.extents.end());
    extents.back() = floor_div(length, lanes);
    if (anchor_) define_head();

    Points body{.packing = Packing(nest_, kernel_.assumptions, last_, lanes, anchor_),
                .packs = tiling_.unroll,
                .own_axes = own_axes(),
                .reloads_shared = tiling_.persistent && !loops_ && tiling_.unroll > 2,
                .has_margin = margin_ > 0};
    const Stretch stretch{.threads = threads_,
                          .thread = thread(),
                          .packs = product(extents),
                          .packs_name = anchor_ ? "packs" : "",
                          .one_step = tiling_.persistent || is_map_,
                          .slices = slices};
    RowWalk walk;
    const std::string position = walk_stretches(kernel_, stretch, body, walk.loop);
    body.coordinates =
        anchor_
            ? Lines{cat("const idx i", last_, " = head + (", position, ") * ", lanes, ";")}
            : kernel_.coordinates(position, axis_range(outer_rank_, nest_.rank()), extents, lanes);
    walk.strips.emplace_back(kernel_, std::move(body));
    if (has_edge) walk.strips.emplace_back(kernel_, edge(slices));
    return walk;
  }

  uint64_t own_axes() const { return is_map_ ? uint64_t{1} << last_ : nest_.inner_mask(); }

  void define_head() {
    const std::string start =
        kernel_.indices.print(substitute_axis(*anchor_, last_, 0), [&](const AtomNode& axis) {
          return axis.id == tiling_.tile_axis ? "0" : cat("i", axis.id);
        });
    const std::string length = kernel_.indices.size(nest_.extents[last_]);
    out_.line("const uidx head = index_min(-uidx(", start, ") % ", tiling_.lanes, ", ", length,
              ");");
    const std::string rest = cat(length, " - head");
    out_.line("const uidx packs = uidx(",
              margin_ > 0 ? cat("index_max(", rest, " - ", margin_, ", 0)") : rest, ") / ",
              tiling_.lanes, ";");
  }

  Points edge(const Expr& slices) {
    const int lanes = tiling_.lanes;
    const Expr& length = nest_.extents[last_];
    // Head and tail are each shorter than a pack, but for the margin, and together as long as the
    // row, modulo lanes.
    int64_t most = anchor_ ? 2 * lanes - 2 + margin_ : lanes - 1;
    while (length.is_constant() && most > 1 && (most - length.constant()) % lanes != 0) --most;

    Points points{.packing = Packing(nest_, kernel_.assumptions, last_, 1),
                  .packs = static_cast<int>(ceil_quotient(most, threads_)),
                  .suffix = "_edge",
                  .present = slices != 1 ? "slice == 0" : "",
                  .own_axes = own_axes()};
    const std::string position = sum_of({points.packs > 1 ? times("u", threads_) : "", thread()});
    const std::string in_tail =
        cat(position, " + ",
            anchor_ ? times("packs", lanes) : kernel_.count(floor_div(length, lanes) * lanes));
    points.live = cat(in_tail, " < ", kernel_.count(length));
    points.coordinates = {cat("const idx i", last_, " = ",
                              anchor_ ? cat(position, " < head ? ", position, " : ") : "", in_tail,
                              ";")};
    return points;
  }

  // The loads that need no other operation, by whether they vary along a row and with the turn.
  std::vector<OpId> plain_loads(bool along_row, bool with_turn) const {
    uint64_t looped_axes = 0;
    for (const int axis : looped_.axes) looped_axes |= uint64_t{1} << axis;
    std::vector<OpId> loads;
    for (OpId id = 0; id < nest_.body.size(); ++id) {
      const uint64_t axes = kernel_.placements[id].axes;
      if (nest_.body[id].kind == OpKind::Load && nest_.body[id].inputs().empty() &&
          ((axes & own_axes()) != 0) == along_row && ((axes & looped_axes) != 0) == with_turn &&
          kernel_.placements[id].level != Level::Column) {
        loads.push_back(id);
      }
    }
    return loads;
  }

  void declare_column_sums(const Strip& columns) {
    if (!nest_.body.has(OpKind::ColumnSum)) return;
    FERRITE_ASSERT(kernel_.assumptions.divides(tiling_.lanes, nest_.extents[last_]), tiling_);
    declare_column_scratch(kernel_, tiling_.inner_threads, tiling_.lanes);
    for (OpId id = 0; id < nest_.body.size(); ++id) {
      if (nest_.body[id].kind != OpKind::ColumnSum) continue;
      out_.line(kernel_.state_type(id), " a", id, columns.bounds(tiling_.lanes > 1), ";");
      out_.line("reset(a", id, ");");
    }
  }

  void store_column_sums(Strip& columns) {
    std::vector<OpId> stores;
    for (OpId id = 0; id < nest_.body.size(); ++id) {
      const Op& op = nest_.body[id];
      if (op.writes() && kernel_.placements[id].level == Level::Column) stores.push_back(id);
      if (op.kind != OpKind::ColumnSum) continue;
      columns.define(id, cat("a", id, columns.subscripts(tiling_.lanes > 1), ".first"));
      if (tiling_.outer_threads == 1) continue;
      out_.line(
          tiling_.unroll > 1 ? cat("UNROLL for (int u = 0; u < ", tiling_.unroll, "; ++u) ") : "",
          merge_columns(kernel_, tiling_.inner_threads, tiling_.lanes,
                        cat("a", id, columns.subscripts(false))));
    }
    columns.run(stores, tiling_.outer_threads > 1 ? "row_in_block == 0" : "");
  }

  KernelText& kernel_;
  const LoopNest& nest_;
  const Tiling& tiling_;
  SourceWriter& out_;
  bool is_map_;
  int outer_rank_, last_;
  int threads_;  // of a row
  RowMerge merge_;
  Box fixed_, looped_;
  bool loops_ = false;
  Expr slices_;  // blocks that take turns, at the looped axes if there are any, else along the row
  std::optional<Expr> anchor_;
  int margin_ = 0;  // elements left to the tail, so that loads may reach past the last pack
};

}  // namespace

Expr write_rows(KernelText& kernel) { return RowWriter(kernel).write(); }

}  // namespace ferrite::cuda
