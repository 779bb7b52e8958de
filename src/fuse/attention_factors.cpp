#include "fuse/attention_factors.h"

#include "ir/attention_nest.h"
#include "ir/axes.h"
#include "ir/layout.h"
#include "sym/interval.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

constexpr int kAlignedLineElements = 8;

struct StreamedFactor {
  DType type;
  int line_axis, element_axis;
  int64_t length;
};

std::map<OpId, StreamedFactor> streamed_factors(const LoopNest& nest) {
  const int width = nest.outer_rank - 1, keys = nest.outer_rank, depth = keys + 1;
  std::map<OpId, StreamedFactor> factors;
  for (const Op& op : nest.body) {
    const auto note = [&](int side, int line_axis, int element_axis) {
      const auto [id, length] = unpadded_factor(nest, op.args[side], element_axis);
      factors[id] = {op.stored, line_axis, element_axis, length};
    };
    if (op.kind == OpKind::Contract) note(0, width - 1, depth);
    if (op.multiplies_matrices()) note(1, keys, op.kind == OpKind::Contract ? depth : width);
  }
  return factors;
}

// A mask or a bias that is read far faster once it has been copied along the keys: one whose heads
// lie innermost, or one of bytes in a kernel whose rows are keys.
bool is_scattered_matrix(const Program& program, const LoopNest& nest, const Op& op) {
  const int rows = nest.outer_rank - 2, keys = nest.outer_rank;
  if (op.kind != OpKind::Load || !op.inputs().empty() || !op.index[0].uses_axis(rows) ||
      !nest.extents[keys].is_constant())
    return false;
  const auto is_strided = [&](int axis) {
    const std::optional<Expr> stride = stride_of(op.index[0], axis);
    return stride && nominal(*stride) > 1;
  };
  const double points = nominal(points_of(nest, op.index[0].mentions().axes));
  return is_strided(keys) && (is_strided(rows) || byte_size(op.stored) == 1) &&
         points <= nominal(program.type_of(op.ref).elements());
}

bool is_streamable(const Op& op, const StreamedFactor& factor) {
  if (op.kind != OpKind::Load || op.stored != factor.type || !op.inputs().empty()) return false;
  const Expr element = Expr::axis(factor.element_axis, factor.length);
  const Expr line = substitute_axis(op.index[0], factor.element_axis, element) - element;
  return !line.uses_axis(factor.element_axis) && stride_of(line, factor.line_axis) &&
         exact_quotient(line, kAlignedLineElements);
}

// The map that stores a factor in a new buffer, and the load from that.
std::pair<LoopNest, Op> copy_of_factor(Program& program, const Step& step, OpId id,
                                       const StreamedFactor& factor) {
  const LoopNest& nest = step.nest();
  const uint64_t varying = place(nest)[id].axes;
  LoopNest map;
  Shape in_map(nest.rank() + 1), in_nest;
  const auto keep = [&](int axis, const Expr& extent) {
    in_map[axis] = Expr::axis(map.outer_rank++, extent);
    map.extents.push_back(extent);
    in_nest.push_back(min(nest.axes()[axis], extent - 1));
  };
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (axis != factor.element_axis && ((varying >> axis) & 1) != 0) keep(axis, nest.extents[axis]);
  }
  keep(factor.element_axis, factor.length);
  Shape sizes = map.extents;
  sizes.back() = ceil_div(factor.length, kAlignedLineElements) * kAlignedLineElements;
  const TensorType type{factor.type, step.device, sizes, contiguous_strides(sizes)};
  const auto buffer = static_cast<BufferId>(program.buffers.size());
  program.buffers.push_back({.type = type, .storage = buffer, .computed = true});
  Op access{.kind = OpKind::Store,
            .dtype = nest.body[id].dtype,
            .args = {Copier(nest.body, in_map).copy(id, map.body), kNoOp, kNoOp},
            .index = {offset_of(type, make_axes(map.extents))},
            .ref = buffer,
            .stored = factor.type};
  map.body.add(access);
  Op load{.kind = OpKind::Load,
          .dtype = nest.body[id].dtype,
          .index = {offset_of(type, in_nest)},
          .ref = buffer,
          .stored = factor.type};
  return {std::move(map), std::move(load)};
}

// Whether the access walks lines of a matrix, each of which lies together in memory.
bool walks_lines(const LoopNest& nest, const Op& access) {
  const Expr& offset = access.index.back();
  const int width = nest.outer_rank - 1, depth = nest.rank() - 1;
  // A shallow product's depth is clamped, so the first step must stand for all.
  const auto step_along = [&](int axis) {
    return substitute_axis(offset, axis, 1) - substitute_axis(offset, axis, 0);
  };
  return stride_of(offset, width - 1) && stride_of(offset, nest.outer_rank) &&
         step_along(offset.uses_axis(width) ? width : depth) == 1;
}

// The earliest buffer of `type` that the read is an exact copy of, or else the read itself.
Op stored_source(const DataFlow& flow, int position, const LoopNest& nest, Op read, DType type) {
  Op best = read;
  while (read.stored == type || read.stored == computed(type)) {
    if (read.stored == type && (best.stored != type || walks_lines(nest, read))) {
      best = read;
      best.kind = OpKind::Load;
      best.index = {read.index.back()};
    }
    if (!flow.may_paste(read, position)) break;
    const Op* const source = flow.source_of(read.ref);
    if (source == nullptr || !source->inputs().empty()) break;
    const Body& copy = flow.map_of(read.ref)->body;
    read = Copier(copy, {read.index.begin(), read.index.end() - 1})
               .translate(static_cast<OpId>(source - &copy[0]));
  }
  return best;
}

}  // namespace

LoopNest with_stored_factors(const DataFlow& flow, int position, const LoopNest& nest) {
  const Body& body = nest.body;
  const std::map<OpId, StreamedFactor> factors = streamed_factors(nest);
  LoopNest result{nest.extents, nest.outer_rank, {}};
  Copier copier(body, nest.axes());
  for (OpId id = 0; id < body.size(); ++id) {
    Op op = copier.translate(id);
    if (op.kind == OpKind::Read && op.inputs().empty() && factors.contains(id))
      op = stored_source(flow, position, nest, std::move(op), factors.at(id).type);
    copier.bind(id, result.body.add(std::move(op)));
  }
  return result;
}

std::vector<Step> copy_irregular_factors(Program& program, Step& step) {
  const LoopNest& nest = step.nest();
  const std::map<OpId, StreamedFactor> factors = streamed_factors(nest);
  std::vector<Step> copies;
  LoopNest result{nest.extents, nest.outer_rank, {}};
  Copier copier(nest.body, nest.axes());
  for (OpId id = 0; id < nest.body.size(); ++id) {
    Op op = copier.translate(id);
    std::optional<StreamedFactor> copied;
    if (factors.contains(id)) {
      if (!is_streamable(op, factors.at(id))) copied = factors.at(id);
    } else if (is_scattered_matrix(program, nest, op)) {
      const int keys = nest.outer_rank;
      copied = {op.stored, keys - 2, keys, nest.extents[keys].constant()};
    }
    if (copied) {
      auto [map, load] = copy_of_factor(program, step, id, *copied);
      copies.push_back({std::move(map), step.device, step.origins});
      op = std::move(load);
    }
    copier.bind(id, result.body.add(std::move(op)));
  }
  step.nest() = pruned(std::move(result));
  return copies;
}

}  // namespace ferrite
