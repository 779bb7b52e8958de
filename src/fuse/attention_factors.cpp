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

// Whether it loads an element of its own for each pair of a row and a key.
bool loads_a_matrix(const Program& program, const LoopNest& nest, const Op& op) {
  if (op.kind != OpKind::Load || !op.inputs().empty()) return false;
  const Expr& offset = op.index[0];
  return offset.uses_axis(nest.outer_rank - 2) && offset.uses_axis(nest.outer_rank) &&
         nominal(points_of(nest, offset.mentions().axes)) <=
             nominal(program.type_of(op.ref).elements());
}

// As a bias whose heads lie innermost is.
bool is_scattered(const LoopNest& nest, const Op& load) {
  return std::ranges::all_of(std::array{nest.outer_rank - 2, nest.outer_rank}, [&](int axis) {
    const std::optional<Expr> stride = stride_of(load.index[0], axis);
    return stride && nominal(*stride) > 1;
  });
}

bool is_streamable(const Op& op, const StreamedFactor& factor) {
  if (op.kind != OpKind::Load || op.stored != factor.type || !op.inputs().empty()) return false;
  const Expr element = Expr::axis(factor.element_axis, factor.length);
  const Expr line = substitute_axis(op.index[0], factor.element_axis, element) - element;
  return !line.uses_axis(factor.element_axis) && stride_of(line, factor.line_axis) &&
         exact_quotient(line, kAlignedLineElements);
}

// A nest over the axes that an operation varies with, and the buffer that it is to fill.
struct LinesCopy {
  LoopNest nest;
  Shape places;   // of the attention's axes, in the copy's
  Shape element;  // of the buffer, in the attention's axes, but for the last dimension
  TensorType type;
  BufferId buffer = kNoBuffer;

  // `line_axis` comes last, with `length` points, and in the buffer with room for `room`.
  LinesCopy(Program& program, const Step& step, OpId id, int line_axis, const Expr& length,
            const Expr& room, DType dtype)
      : places(step.nest().rank() + 1) {
    const LoopNest& from = step.nest();
    const uint64_t varying = place(from)[id].axes;
    for (int axis = 0; axis < from.rank(); ++axis) {
      if (axis == line_axis || ((varying >> axis) & 1) == 0) continue;
      places[axis] = Expr::axis(nest.outer_rank++, from.extents[axis]);
      nest.extents.push_back(from.extents[axis]);
      element.push_back(from.axes()[axis]);
    }
    Shape sizes = nest.extents;
    sizes.push_back(room);
    places[line_axis] = Expr::axis(nest.outer_rank++, length);
    nest.extents.push_back(length);
    type = {dtype, step.device, sizes, contiguous_strides(sizes)};
    buffer = static_cast<BufferId>(program.buffers.size());
    program.buffers.push_back({.type = type, .storage = buffer, .computed = true});
  }

  void store(OpId value) {
    Shape axes = make_axes(nest.extents);
    axes.resize(nest.outer_rank);
    nest.body.add({.kind = OpKind::Store,
                   .dtype = computed(type.dtype),
                   .args = {value, kNoOp, kNoOp},
                   .index = {offset_of(type, axes)},
                   .ref = buffer,
                   .stored = type.dtype});
  }

  OpId load(Body& body, const Expr& place_in_line) const {
    Shape index = element;
    index.push_back(place_in_line);
    return body.add({.kind = OpKind::Load,
                     .dtype = computed(type.dtype),
                     .index = {offset_of(type, index)},
                     .ref = buffer,
                     .stored = type.dtype});
  }
};

// Gives the nest that stores the operation in aligned lines, and adds the load from those to `to`.
std::pair<LoopNest, OpId> copy_in_lines(Program& program, const Step& step, OpId id, int line_axis,
                                        const Expr& length, DType type, Body& to) {
  const Expr room = ceil_div(length, kAlignedLineElements) * kAlignedLineElements;
  LinesCopy copy(program, step, id, line_axis, length, room, type);
  copy.store(Copier(step.nest().body, copy.places).copy(id, copy.nest.body));
  return {copy.nest, copy.load(to, min(step.nest().axes()[line_axis], length - 1))};
}

// Likewise with a bit for each key of a boolean mask, so that a thread loads a few words for a
// tile.
std::pair<LoopNest, OpId> copy_in_bits(Program& program, const Step& step, OpId id, Body& to) {
  constexpr int kBits = 32;
  const LoopNest& nest = step.nest();
  const int key_axis = nest.outer_rank;
  const Expr keys = nest.extents[key_axis], words = ceil_div(keys, kBits);
  LinesCopy copy(program, step, id, key_axis, words, words, DType::I32);
  const auto shifted = [](Body& body, OpKind kind, OpId word, const Expr& count) {
    const OpId index = body.add({.kind = OpKind::Index, .dtype = DType::I64, .index = {count}});
    return body.apply(kind, word, body.cast(index, DType::I32));
  };
  const Expr bit = Expr::axis(copy.nest.rank(), kBits), key = nest.axes()[key_axis];
  copy.nest.extents.emplace_back(kBits);
  copy.places[key_axis] = min(copy.places[key_axis] * kBits + bit, keys - 1);
  Body& body = copy.nest.body;
  const OpId flag = body.cast(Copier(nest.body, copy.places).copy(id, body), DType::I32);
  copy.store(body.add({.kind = OpKind::Reduce,
                       .dtype = DType::I32,
                       .args = {shifted(body, OpKind::ShiftLeft, flag, bit), kNoOp, kNoOp},
                       .ref = static_cast<int>(Reducer::Sum)}));
  const OpId rest =
      shifted(to, OpKind::ShiftRight, copy.load(to, floor_div(key, kBits)), mod(key, kBits));
  return {copy.nest, to.cast(to.apply(OpKind::And, rest, to.integer(DType::I32, 1)), DType::Bool)};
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
    std::optional<std::pair<LoopNest, OpId>> copy;
    const int keys = nest.outer_rank;
    if (const auto found = factors.find(id); found != factors.end()) {
      const StreamedFactor& factor = found->second;
      if (!is_streamable(op, factor))
        copy = copy_in_lines(program, step, id, factor.element_axis, factor.length, factor.type,
                             result.body);
    } else if (loads_a_matrix(program, nest, op)) {
      if (op.stored == DType::Bool) {
        copy = copy_in_bits(program, step, id, result.body);
      } else if (is_scattered(nest, op)) {
        copy = copy_in_lines(program, step, id, keys, nest.extents[keys], op.stored, result.body);
      }
    }
    if (copy) copies.push_back({std::move(copy->first), step.device, step.origins});
    copier.bind(id, copy ? copy->second : result.body.add(std::move(op)));
  }
  step.nest() = pruned(std::move(result));
  return copies;
}

}  // namespace ferrite
