#include "support/error.h"
#include "targets/cpu/body_writer.h"
#include "targets/cpu/skeletons.h"
#include "targets/cpu/traffic.h"

namespace ferrite::cpu {
namespace {

class TileWriter {
 public:
  TileWriter(Scope& scope, const Tiling& tiling)
      : scope_(scope),
        packed_(scope.packed()),
        nest_(packed_.nest()),
        body_(scope),
        traffic_(scope, tiling),
        width_(span_of(tiling)),
        across_(tiling.tile_axis),
        tiling_(tiling) {
    FERRITE_ASSERT(nest_.slicing != Slicing::Outer && width_ % packed_.lanes() == 0);
    for (const OpId id : traffic_.streamed()) body_.stream(id);
  }

  Expr write() {
    Grid tiles(nest_, 0, packed_.axis());
    tiles.cut_in_blocks(across_, width_);
    tiles.add({nest_.rank(), nest_.slices});
    tiles.add({packed_.axis(), nest_.extents[packed_.axis()], width_});
    if (interleaves(tiling_)) tiles.move_last(packed_.axis() - 1);
    const int parting = nest_.body.has_atomics() ? parting_axis(nest_) : -1;
    if (parting < 0) {
      const Expr steps = open_thread_loop(scope_, tiles);
      write_step();
      return steps;
    }
    // Each element is added to by one thread, in the order of the points.
    const Grid parts = tiles.take(parting);
    parts.open_share(scope_, "part", "share", "shares");
    tiles.open(scope_, "step");
    write_step();
    scope_.close();
    return parts.steps();
  }

 private:
  void write_step() {
    if (across_ >= 0) {
      write_transposing();
    } else {
      write_tile();
    }
    scope_.close();
  }

  uint64_t unpacked_axes() const { return ~(uint64_t{1} << packed_.axis()); }
  Expr run() const { return min(nest_.extents[packed_.axis()], width_); }
  int64_t slots() const { return width_ / packed_.lanes(); }

  void for_each_slot(const std::function<void()>& write_body) {
    for_each_pack(scope_, write_body, slots());
  }

  void write_tile() {
    for (const std::vector<OpId>& sweep : packed_.sweeps()) write_sweep(sweep);
    const std::vector<OpId>& writes = packed_.row_writes();
    if (writes.empty()) return;
    body_.hoist(writes, unpacked_axes());
    if (!packed_.sweeps().empty()) return for_each_slot([&] { body_.perform(writes); });
    traffic_.look_ahead(writes, packed_.axis() - 1, run());
    for_each_pack(scope_, [&] {
      if (across_ >= 0) {
        traffic_.prefetch_next_tile(across_, width_);
      } else {
        traffic_.prefetch_along(writes, packed_.axis(), 1);
      }
      traffic_.prefetch_gathers();
      body_.perform(writes);
    });
  }

  // The tile is the innermost loop, so that memory is read in long runs.
  void write_sweep(const std::vector<OpId>& sweep) {
    body_.hoist(sweep, unpacked_axes() & ~nest_.inner_mask());
    keep_row_values(sweep);
    body_.declare_states(sweep, slots());
    for_each_slot([&] { body_.reset_states(); });
    open_row_blocks(scope_, sweep, tiling_.persistent ? kBlockSteps : kNoUpperBound,
                    [&] { for_each_slot([&] { body_.tell_reducers(sweep, "flush"); }); });
    if (nest_.has_inner()) open_points(scope_, nest_.rank() - 1);
    body_.hoist(sweep, unpacked_axes());
    const int last = nest_.rank() - 1;
    traffic_.look_ahead(sweep, last, run());
    for_each_slot([&] {
      traffic_.prefetch_along(sweep, last, run());
      traffic_.prefetch_gathers();
      body_.perform(sweep);
    });
    if (nest_.has_inner()) scope_.close();
    scope_.close();
  }

  // Computes once, for the whole tile, the values of each row that the sweep takes.
  void keep_row_values(const std::vector<OpId>& sweep) {
    const auto is_row_value = [&](OpId id) { return !packed_.is_per_element(id); };
    const std::vector<bool> taken = packed_.operands_of(sweep, is_row_value);
    const std::vector<bool> needed = packed_.operands_of(sweep);
    std::vector<OpId> values;
    for (OpId id = 0; id < taken.size(); ++id) {
      const bool once_only = needed[id] && packed_[id].writes();
      if ((taken[id] || once_only) && is_row_value(id) && !scope_.knows(id)) values.push_back(id);
    }
    if (values.empty()) return;
    for (const OpId id : values) scope_.line(scope_.type_of(id), " kept", id, "[", slots(), "];");
    for_each_slot([&] {
      for (const OpId id : values) {
        body_.compute(id);
        scope_.line("kept", id, "[slot] = ", scope_.value(id), ";");
      }
    });
    for (const OpId id : values) scope_.bind(id, cat("kept", id, "[slot]"));
  }

  // Transposed accesses go through a square copy on the stack, where they are contiguous.
  void write_transposing() {
    FERRITE_ASSERT(!nest_.has_inner() && across_ < packed_.axis());
    const int along = packed_.axis();
    for (OpId id = 0; id < nest_.body.size(); ++id) {
      if (!packed_.is_transposed(id, across_)) continue;
      scope_.line("alignas(64) ", element_type(packed_[id].stored), " tile", id, "[",
                  width_ * width_, "];");
      body_.redirect(id, cat("&tile", id, "[(i", across_, " - first", across_, ") * ", width_,
                             " + (i", along, " - first", along, ")]"));
    }
    transpose_all(OpKind::Load);
    open_points(scope_, across_);
    write_tile();
    scope_.close();
    transpose_all(OpKind::Store);
  }

  void transpose_all(OpKind kind) {
    const int along = packed_.axis();
    const auto length = [](int axis) { return cat("last", axis, " - first", axis); };
    for (OpId id = 0; id < nest_.body.size(); ++id) {
      const Op& op = packed_[id];
      if (op.kind != kind || !packed_.is_transposed(id, across_)) continue;
      const std::string tile = cat("tile", id, ", ", width_);
      const std::string memory = cat("&b", op.ref, "[", scope_.index(op.index[0]), "], ",
                                     scope_.size(*packed_.stride(op.index[0], along)));
      scope_.open();
      scope_.line("const idx i", across_, " = first", across_, ", i", along, " = first", along,
                  ";");
      if (kind == OpKind::Load) {
        scope_.line("transpose(", tile, ", ", memory, ", ", length(along), ", ", length(across_),
                    ");");
      } else {
        scope_.line("transpose(", memory, ", ", tile, ", ", length(across_), ", ", length(along),
                    ");");
      }
      scope_.close();
    }
  }

  Scope& scope_;
  const PackedNest& packed_;
  const LoopNest& nest_;
  BodyWriter body_;
  Traffic traffic_;
  int64_t width_;
  int across_;  // the other axis of a transposing tile, or -1
  const Tiling& tiling_;
};

}  // namespace

Expr write_tiles(Scope& scope, const Tiling& tiling) { return TileWriter(scope, tiling).write(); }

}  // namespace ferrite::cpu
