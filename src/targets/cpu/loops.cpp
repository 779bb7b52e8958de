#include "targets/cpu/loops.h"

#include <algorithm>

#include "sym/bounds.h"

namespace ferrite::cpu {
namespace {

constexpr int kLongestUnrolledBody = 24;

std::string digit_of(const Dimension& dimension) {
  return cat(dimension.block == 0 ? "i" : "block", dimension.axis);
}

void declare_position(Scope& scope, const Dimension& dimension) {
  const int axis = dimension.axis;
  const bool single = dimension.steps() == 1;
  if (dimension.block == 0) {
    if (single) scope.line("const idx i", axis, " = 0;");
    return;
  }
  const std::string extent = scope.size(dimension.extent);
  if (single) return scope.line("const idx first", axis, " = 0, last", axis, " = ", extent, ";");
  const std::string next = cat("first", axis, " + ", dimension.block);
  const bool whole_blocks = mod(dimension.extent, dimension.block) == 0;
  scope.line("const idx first", axis, " = block", axis, " * ", dimension.block, ", last", axis,
             " = ", whole_blocks ? next : cat("index_min(", next, ", ", extent, ")"), ";");
}

}  // namespace

Expr Dimension::steps() const {
  if (block == 0) return extent;
  return block == kWholeAxis || is_at_most(extent, block) ? 1 : ceil_div(extent, block);
}

Grid::Grid(const LoopNest& nest, int first, int last) {
  for (int axis = first; axis < last; ++axis) add({axis, nest.extents[axis]});
}

void Grid::cut_in_blocks(int axis, int64_t block) {
  for (Dimension& dimension : dimensions_) {
    if (dimension.axis == axis) dimension.block = block;
  }
}

Grid Grid::take(int axis) {
  Grid taken;
  const auto found = std::ranges::find(dimensions_, axis, &Dimension::axis);
  taken.add(*found);
  dimensions_.erase(found);
  return taken;
}

Expr Grid::steps() const {
  Expr steps = 1;
  for (const Dimension& dimension : dimensions_) steps = steps * dimension.steps();
  return steps;
}

void Grid::open(Scope& scope, std::string_view name) const {
  open_range(scope, name, "0", scope.size(steps()));
}

void Grid::open_share(Scope& scope, std::string_view name, std::string_view share,
                      std::string_view shares) const {
  const auto start_of = [&](std::string_view which) {
    return cat("share_begin(", scope.size(steps()), ", ", which, ", ", shares, ")");
  };
  open_range(scope, name, start_of(share), start_of(cat(share, " + 1")));
}

// The coordinates are the digits of the step number: divided out once, then counted up.
void Grid::open_range(Scope& scope, std::string_view name, const std::string& begin,
                      const std::string& end) const {
  std::vector<const Dimension*> digits;  // the fastest first
  for (auto dimension = dimensions_.rbegin(); dimension != dimensions_.rend(); ++dimension) {
    if (dimension->steps() != 1) digits.push_back(&*dimension);
  }
  std::vector<std::string> starts{cat(name, " = ", name, "_begin")};
  std::vector<std::string> counts;
  if (digits.size() > 1) starts.push_back(cat("rest = ", name));
  for (const Dimension* dimension : digits) {
    const std::string digit = digit_of(*dimension);
    if (dimension == digits.back()) {
      starts.push_back(cat(digit, " = ", digits.size() > 1 ? "rest" : name));
      counts.push_back(cat("++", digit));
    } else {
      const std::string radix = scope.size(dimension->steps());
      starts.push_back(cat(digit, " = take_digit(rest, ", radix, ")"));
      counts.push_back(cat("carries(", digit, ", ", radix, ")"));
    }
  }
  scope.line("for (idx ", name, "_begin = ", begin, ", ", name, "_end = ", end, ",");
  scope.line("     ", join(starts), ";");
  scope.open("     ", name, " < ", name, "_end; ++", name, counts.empty() ? "" : ", ",
             join(counts, " && "), ")");
  for (const Dimension& dimension : dimensions_) declare_position(scope, dimension);
}

void open_points(Scope& scope, int axis) {
  scope.open("for (idx i", axis, " = first", axis, "; i", axis, " < last", axis, "; ++i", axis,
             ")");
}

void for_each_pack(Scope& scope, const std::function<void()>& write_body, int64_t slots) {
  const PackedNest& packed = scope.packed();
  const Expr& extent = packed.nest().extents[packed.axis()];
  const bool has_slots = slots > 0;
  const std::string at = cat("i", packed.axis());
  const std::string first = cat("first", packed.axis());
  const std::string last = cat("last", packed.axis());
  if (!is_at_most(extent, packed.lanes() - 1)) {
    // Unrolled, a short axis's masks become constants, and a tile's states stay in registers.
    const bool has_few_masks = extent.is_constant() && packed.body().has(OpKind::Inside) &&
                               extent.constant() <= kFewPacks * packed.lanes();
    const int64_t packs = has_slots ? slots : has_few_masks ? kFewPacks : kNoUpperBound;
    if (packs <= kFewPacks && packed.body().size() <= kLongestUnrolledBody) {
      scope.line("#pragma GCC unroll ", packs);
      scope.open("for (idx slot = 0; slot < ", packs, "; ++slot)");
      scope.line("const idx ", at, " = ", first, " + slot * kLanes;");
      scope.line("if (", at, " > ", last, " - kLanes) break;");
    } else {
      scope.open("for (idx ", at, " = ", first, has_slots ? ", slot = 0; " : "; ", at, " <= ", last,
                 " - kLanes; ", at, " += kLanes", has_slots ? ", ++slot)" : ")");
    }
    scope.line("const Lanes live = kAllLanes;");
    write_body();
    scope.close();
  }
  if (scope.assumptions().divides(packed.lanes(), extent)) return;
  // Blocks are whole packs, so only the axis's end cuts one short.
  const std::string end = scope.size(extent);
  scope.open("if (const idx ", at, " = ", end, " & -kLanes; ", at, " < ", last, ")");
  scope.line("const Lanes live = first_lanes(", end, " - ", at, ");");
  if (has_slots)
    scope.line("const idx slot = ", slots == 1 ? "0" : cat("(", at, " - ", first, ") / kLanes"),
               ";");
  write_body();
  scope.close();
}

}  // namespace ferrite::cpu
