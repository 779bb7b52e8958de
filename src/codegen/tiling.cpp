#include "codegen/tiling.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "support/text.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

bool divides_size(const Assumptions& known, int64_t factor, const Expr& size) {
  if (size.is_constant() || factor == 1) return size.constant() % factor == 0;
  const int64_t gained = std::gcd<int64_t>(factor, known.modulus);
  for (const Expr& multiple : known.multiples) {
    if (gained == 1) break;
    const std::optional<Expr> rest = exact_quotient(size, multiple);
    if (rest && divides_size(known, factor / gained, *rest)) return true;
  }
  const auto terms = size.terms();
  if (size.constant() == 0 && terms.size() == 1) return terms[0].coefficient % factor == 0;
  return size.constant() % factor == 0 &&
         std::all_of(terms.begin(), terms.end(), [&](const Term& term) {
           return divides_size(known, factor, Expr(0, {term}));
         });
}

}  // namespace

bool Assumptions::divides(int factor, const Expr& expr) const {
  const Decomposition parts = decompose(expr);
  return divides_size(*this, factor, parts.offset) &&
         std::all_of(parts.summands.begin(), parts.summands.end(), [&](const Summand& summand) {
           return divides_size(*this, factor, summand.coefficient);
         });
}

void append(std::string& out, const Tiling& tiling) {
  static constexpr std::array kSkeletons{"map", "row", "column"};
  out += kSkeletons[static_cast<size_t>(tiling.skeleton)];
  const auto flag = [&](const char* name, bool set) { out += set ? cat(" ", name) : ""; };
  const auto number = [&](const char* name, const Expr& value, int64_t usual) {
    out += value == usual ? "" : cat(" ", name, "=", value);
  };
  flag("persistent", tiling.persistent);
  flag("column_sums", tiling.column_sums);
  flag("flat", tiling.flat);
  flag("last_axis_last", tiling.last_axis_last);
  flag("unrolls_rows", tiling.unrolls_rows);
  flag("tile_queue", tiling.tile_queue);
  flag("stages_on_chip", tiling.stages_on_chip);
  flag("packs_operands", tiling.packs_operands);
  flag("streaming", tiling.streaming);
  const auto list = [&](const char* name, const std::vector<int>& values) {
    out += values.empty() ? "" : cat(" ", name, "=[", join(values), "]");
  };
  list("neighbours", tiling.neighbours);
  list("jam", tiling.jam);
  number("last_outer_axis", tiling.last_outer_axis, -1);
  number("summed_rows", tiling.summed_rows, 0);
  number("depth_slices", tiling.depth_slices, 1);
  list("tile", tiling.tile);
  list("programs", tiling.programs);
  number("warps", tiling.warps, 0);
  number("stages", tiling.stages, 0);
  number("shared_bytes", tiling.shared_bytes, 0);
  number("scan_chunk", tiling.scan_chunk, 0);
  number("lanes", tiling.lanes, 1);
  number("unroll", tiling.unroll, 1);
  number("outer_threads", tiling.outer_threads, 1);
  number("inner_threads", tiling.inner_threads, 1);
  number("cluster", tiling.cluster, 1);
  number("tile_axis", tiling.tile_axis, -1);
  number("rows_each", tiling.rows_each, 1);
  number("prefetch", tiling.prefetch, 0);
  number("blocks_per_core", tiling.blocks_per_core, 0);
  number("slices", tiling.slices, 1);
}

}  // namespace ferrite
