#include "targets/triton/dot/walk.h"

#include "targets/triton/dot/plane.h"
#include "targets/triton/emit/arithmetic.h"

namespace ferrite::triton {
namespace {

// Tiles of rows that run at about the same time, so that they share their columns in the cache.
constexpr int kBandHeight = 8;

class Walker {
 public:
  Walker(KernelText& kernel, const TiledNest& tiled)
      : kernel_(kernel), tiled_(tiled), products_(tiled.products) {
    for (int axis = 0; axis < tiled.whole.outer_rank; ++axis) {
      if (axis != products_.rows && axis != products_.columns) batch_axes_.push_back(axis);
    }
  }

  Expr write() {
    const Expr tiles = product(std::span(tiled_.nest.extents).first(tiled_.whole.outer_rank));
    const Expr persistent = min(tiles, kernel_.description.matrix.cores);
    const int limited = products_.limit.axis;
    kernel_.line("program = ", kernel_.as_index("tl.program_id(0)"));
    if (limited == products_.rows || limited == products_.columns) {
      walk_groups(kernel_.size(persistent));
      return persistent;
    }
    const bool loops = kernel_.description.family == Family::Ascend;
    if (loops) {
      open("tile", "program", kernel_.size(tiles), kernel_.size(persistent));
    } else {
      kernel_.line("tile = program");
    }
    const Expr &rows = tiled_.tiles(products_.rows), &columns = tiled_.tiles(products_.columns);
    const std::string each = kernel_.size(rows * columns);
    find_batch(cat("tile // ", each));
    find_rows_and_columns(cat("tile % ", each), kernel_.size(rows), kernel_.size(columns));
    return loops ? persistent : tiles;
  }

 private:
  void open(const char* name, const std::string& start, const std::string& end,
            const std::string& step) {
    kernel_.line("for ", name, " in range(", start, ", ", end, ", ", step, "):");
    ++kernel_.depth;
  }

  // Each program goes through every group, and takes turns with the others across them.
  void walk_groups(const std::string& programs) {
    Expr groups = 1;
    for (const int axis : batch_axes_) groups = groups * tiled_.tiles(axis);
    kernel_.line("turn = program");
    open("group", "0", kernel_.size(groups), "1");
    find_batch(kernel_.as_index("group"));
    const auto count = [&](int axis) {
      const int side = tiled_.tile[tiled_.offset_of(axis)];
      return axis == products_.limit.axis ? cat("(limit + ", side - 1, ") // ", side)
                                          : kernel_.size(tiled_.tiles(axis));
    };
    kernel_.line("rows = ", count(products_.rows));
    kernel_.line("columns = ", count(products_.columns));
    kernel_.line("start = turn");
    kernel_.line("turn = (turn + ", programs, " - rows * columns % ", programs, ") % ", programs);
    // Triton 3.6 drops the update of a variable that only gives an inner loop's bounds.
    open("visit", "0", cat("(rows * columns + ", programs, " - 1 - start) // ", programs), "1");
    kernel_.line("tile = start + visit * ", programs);
    find_rows_and_columns("tile", "rows", "columns");
  }

  void find_batch(const std::string& number) {
    Expr inside = 1;
    for (auto axis = batch_axes_.rbegin(); axis != batch_axes_.rend(); ++axis) {
      const Expr& extent = tiled_.tiles(*axis);
      if (extent == 1) continue;
      const std::string quotient = inside == 1 ? number : cat(number, " // ", kernel_.size(inside));
      kernel_.line("i", *axis, " = ", quotient, " % ", kernel_.size(extent));
      inside = inside * extent;
    }
    write_shared_scalars();
    if (const OpId length = products_.limit.length; length != kNoOp) {
      const DType type = kernel_.narrow ? DType::I32 : DType::I64;
      kernel_.line("limit = ",
                   converted(kernel_.variable(length), tiled_.nest.body[length].dtype, type));
    }
  }

  // What varies only with the batch, so that no loop loads it again.
  void write_shared_scalars() {
    const Body& body = tiled_.nest.body;
    uint64_t batch = 0;
    for (const int axis : batch_axes_) batch |= uint64_t{1} << axis;
    Plane scalars(kernel_, tiled_, "", {});
    for (OpId id = 0; id < body.size(); ++id) {
      if ((kernel_.varying[id] & ~batch) != 0 || body[id].writes()) continue;
      scalars.value(id);
      kernel_.is_shared[id] = true;
    }
  }

  void find_rows_and_columns(const std::string& number, const std::string& rows,
                             const std::string& columns) {
    if (columns == "1") {
      // Under a causal mask the last rows have the most to do, so they start first.
      return kernel_.line("i", products_.rows, " = ", rows, " - 1 - ", number);
    }
    kernel_.line("band = ", number, " // (", kBandHeight, " * ", columns, ") * ", kBandHeight);
    kernel_.line("height = tl.minimum(", rows, " - band, ", kBandHeight, ")");
    kernel_.line("place = ", number, " - band * ", columns);
    kernel_.line("i", products_.rows, " = band + place % height");
    kernel_.line("i", products_.columns, " = place // height");
  }

  KernelText& kernel_;
  const TiledNest& tiled_;
  const Products& products_;
  std::vector<int> batch_axes_;
};

}  // namespace

Expr write_walk(KernelText& kernel, const TiledNest& tiled) {
  return Walker(kernel, tiled).write();
}

}  // namespace ferrite::triton
