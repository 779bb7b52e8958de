#include "targets/cuda/emit/kernel_text.h"

#include <algorithm>
#include <numeric>

namespace ferrite::cuda {
namespace {

std::vector<Placement> place_with_whole_writes(const LoopNest& nest) {
  std::vector<Placement> placements = place(nest);
  for (OpId id = 0; id < nest.body.size(); ++id) {
    Placement& here = placements[id];
    const Op& op = nest.body[id];
    if (here.level == Level::Column || op.kind == OpKind::Reduce || op.multiplies_matrices())
      continue;
    for (const OpId input : op.inputs()) here.axes |= placements[input].axes;
    if (!op.writes()) continue;
    here.axes |= nest.outer_mask() | (here.level == Level::Element ? nest.inner_mask() : 0);
  }
  return placements;
}

std::string join_present(Lines parts, std::string_view separator) {
  std::erase(parts, "");
  return join(parts, separator);
}

}  // namespace

KernelText::KernelText(const Phase& phase, const Assumptions& assumptions)
    : nest(phase.nest),
      body(phase.nest.body),
      tiling(phase.tiling),
      assumptions(assumptions),
      placements(place_with_whole_writes(phase.nest)),
      indices(assumptions.narrow_indices) {}

void KernelText::await_earlier_kernels(bool decodes) {
  // Blocks that start beside a long kernel's last ones end up unevenly spread.
  constexpr int kFewBlocks = 128;
  out.line("if (!ptx_await_earlier_kernels()) return;");
  out.line("ptx_start_next_kernel(", decodes ? "" : cat(kFewBlocks), ");");
}

void KernelText::write_part(const Phase& phase, const std::function<void(KernelText&)>& write) {
  KernelText part(phase, assumptions);
  part.indices = std::move(indices);
  part.out = std::move(out);
  write(part);
  indices = std::move(part.indices);
  out = std::move(part.out);
}

std::string KernelText::count(const Expr& size) {
  return size.is_constant() ? indices.size(size) : cat("uidx(", indices.wide_size(size), ")");
}

Lines KernelText::coordinates(const std::string& position, std::span<const int> ids,
                              std::span<const Expr> extents, int last_step) {
  Lines lines;
  std::string rest = position;
  for (size_t i = ids.size(); i-- > 0;) {
    const std::string value = i == 0 ? cat("idx(", rest, ")") : indices.remainder(rest, extents[i]);
    lines.push_back(
        cat("const idx i", ids[i], " = ", times(value, i + 1 == ids.size() ? last_step : 1), ";"));
    if (i == 0) break;
    const std::string quotient = indices.quotient(rest, extents[i]);
    rest = i == 1 ? quotient : cat("above_i", ids[i]);
    if (i > 1) lines.push_back(cat("const idx ", rest, " = ", quotient, ";"));
  }
  return lines;
}

void KernelText::write(const Lines& lines) {
  for (const std::string& line : lines) out.line(line);
}

std::string KernelText::state_type(OpId id) const {
  const Op& op = body[id];
  const Reducer reducer = op.kind == OpKind::ColumnSum ? Reducer::Sum : op.reducer();
  return cat(name_of(reducer), "<", name_of(body[op.args[0]].dtype), ">");
}

bool KernelText::overwrites_input(OpId id) const {
  return body[id].writes() && std::any_of(body.begin(), body.end(), [&](const Op& op) {
           return op.kind == OpKind::Load && op.ref == body[id].ref;
         });
}

std::vector<int> axis_range(int first, int end) {
  std::vector<int> ids(std::max(end - first, 0));
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

std::string sum_of(const Lines& terms) {
  const std::string sum = join_present(terms, " + ");
  return sum.empty() ? "0" : sum;
}

std::string all_of(const Lines& conditions) { return join_present(conditions, " && "); }

std::string times(const std::string& name, int64_t factor) {
  return factor == 1 ? name : cat(name, " * ", factor);
}

}  // namespace ferrite::cuda
