#include "targets/cuda/emit/fragment.h"

#include <algorithm>

namespace ferrite::cuda {

AxisGroup::AxisGroup(const LoopNest& nest, uint64_t mask) {
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (((mask >> axis) & 1) == 0) continue;
    axes.push_back(axis);
    extents.push_back(nest.extents[axis]);
  }
}

Lines Span::coordinates(KernelText& kernel, const std::string& offset, int lanes) const {
  if (group.axes.empty()) return {};
  const std::string name = cat("at", group.axes[0]);
  // A signed sum cannot wrap, so the packs' addresses differ by immediate offsets.
  const std::string position = fits(kernel)
                                   ? sum_of({first.empty() ? "" : cat("idx(", first, ")"), offset})
                                   : cat("position_min(", sum_of({first, offset}), ", ",
                                         kernel.count(group.points() - lanes), ")");
  Lines lines = kernel.coordinates(name, group.axes, group.extents);
  lines.insert(lines.begin(), cat("const idx ", name, " = ", position, ";"));
  return lines;
}

std::string Span::holds(KernelText& kernel, const std::string& offset) const {
  return fits(kernel) ? "" : cat(sum_of({first, offset}), " < ", kernel.count(group.points()));
}

Fragment::Fragment(KernelText& kernel, const std::string& suffix, Span rows, Span depth,
                   FragmentShape shape, bool is_streamed)
    : kernel_(kernel),
      rows_(std::move(rows)),
      depth_(std::move(depth)),
      shape_(shape),
      strip_(kernel, points(suffix, is_streamed)) {}

std::string Fragment::depth_offset(const std::string& element) const {
  return cat("(", element, " / ", shape_.run, " * ", kMembers, " + member) * ", shape_.run, " + ",
             element, " % ", shape_.run);
}

Points Fragment::points(const std::string& suffix, bool is_streamed) const {
  const bool is_across = shape_.row_lanes > 0;
  const int across = std::max(shape_.row_lanes, 1), along = is_across ? 1 : shape_.run;
  const int each = shape_.run * shape_.runs / along;  // packs along K
  Points points{.packing = Packing(kernel_.nest, kernel_.assumptions,
                                   (is_across ? rows_ : depth_).group.axes.back(), across * along),
                .packs = shape_.slots / across * each,
                .suffix = suffix,
                .interleaves = true,
                .is_streamed = is_streamed};
  const std::string u = points.packs > 1 ? "u" : "0";
  points.coordinates = rows_.coordinates(
      kernel_, times(cat("(", u, " / ", each, " * ", kQuads, " + quad)"), across), across);
  const std::string element = times(cat(u, " % ", each), along);
  for (std::string& line : depth_.coordinates(kernel_, depth_offset(element), along))
    points.coordinates.push_back(std::move(line));
  return points;
}

void Fragment::prefetch_if(const std::string& condition, const std::vector<OpId>& operands) const {
  const std::vector<bool> needed = needed_by(kernel_.body, operands);
  std::vector<OpId> loads;
  for (OpId id = 0; id < kernel_.body.size(); ++id) {
    const Op& op = kernel_.body[id];
    if (needed[id] && op.kind == OpKind::Load && op.inputs().empty() && !op.index[0].is_size())
      loads.push_back(id);
  }
  strip_.prefetch_if(condition, loads);
}

void Fragment::fill(const std::string& name, std::vector<OpId> terms, DType type) {
  for (OpId& term : terms) {
    const Op& op = kernel_.body[term];
    if (op.kind == OpKind::Round && op.stored == type) term = op.args[0];
  }
  strip_.run(terms);
  const bool is_raw = std::ranges::all_of(terms, [&](OpId id) {
    return kernel_.body[id].kind == OpKind::Load && kernel_.body[id].stored == type;
  });
  Lines values;
  for (const OpId id : terms) values.push_back(is_raw ? strip_.raw_value(id) : strip_.value(id));
  const int elements = shape_.run * shape_.runs;
  const std::string element_type(name_of(is_raw ? type : DType::F32));
  const std::string exists = depth_.holds(kernel_, depth_offset("k"));

  SourceWriter& out = kernel_.out;
  out.line("u32 ", name, "[", shape_.slots, "][", elements * terms.size() / 2, "];");
  out.open("fill_fragment<", cores_for(type), ">(", name, ", [&](int slot, int e) -> ",
           element_type);
  out.line("const int k = e / ", terms.size(), ";");
  if (shape_.row_lanes > 0) {
    out.line("const int u = slot / ", shape_.row_lanes, " * ", elements, " + k, l = slot % ",
             shape_.row_lanes, ";");
  } else {
    out.line("const int u = slot * ", shape_.runs, " + k / ", shape_.run, ", l = k % ", shape_.run,
             ";");
  }
  out.line("const ", element_type, " terms[] = {", join(values), "};");
  out.line("return ", exists.empty() ? "" : cat("!(", exists, ") ? 0 : "), "terms[e % ",
           terms.size(), "];");
  out.close(");");
}

void finish_issuing(KernelText& kernel, const std::string& step,
                    const std::vector<const Fragment*>& fragments) {
  kernel.out.open("if (ptx_never(", step, "))");
  kernel.out.line("u32 all = 0;");
  for (const Fragment* fragment : fragments) {
    for (const std::string& name : fragment->strip().staged_loads())
      kernel.out.line("all += first_words(", name, ");");
  }
  kernel.out.line("ptx_need(all);");
  kernel.out.line("return;");
  kernel.out.close();
}

std::string cores_for(DType type) { return type == DType::BF16 ? "Bf16Cores" : "F16Cores"; }

void declare_thread_roles(KernelText& kernel) {
  kernel.out.line("const int member = threadIdx.x % ", kMembers, ", quad = threadIdx.x % ", kWarp,
                  " / ", kMembers, ", warp = threadIdx.x / ", kWarp, ";");
}

void declare_block_numbers(KernelText& kernel,
                           const std::vector<std::pair<std::string, Expr>>& counts) {
  std::string rest = "blockIdx.x";
  for (const auto& [name, count] : counts) {
    const bool is_last = &name == &counts.back().first;
    const std::string number = is_last ? rest : kernel.indices.remainder(rest, count);
    kernel.out.line("const uidx ", name, " = ", count == 1 ? "0" : number, ";");
    if (!is_last && count != 1) rest = kernel.indices.quotient(rest, count);
  }
}

}  // namespace ferrite::cuda
