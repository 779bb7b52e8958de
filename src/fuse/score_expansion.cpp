#include "fuse/score_expansion.h"

#include <algorithm>
#include <bit>

#include "fuse/kernel_size.h"
#include "fuse/rounding.h"
#include "ir/layout.h"
#include "lower/views.h"

namespace ferrite {
namespace {

constexpr double kMostStoredBias = 1 << 26;  // bytes

}  // namespace

const Matmul* plain_matmul_of(const Step& step) {
  const auto* const typed = std::get_if<Typed<Matmul>>(&step.work);
  const bool is_plain = typed != nullptr && typed->operation.kind == Matmul::Kind::Plain &&
                        typed->operation.bias == kNoValue;
  return is_plain ? &typed->operation : nullptr;
}

DataFlow::DataFlow(const Program& program, const Graph& graph)
    : program(program),
      maps(map_positions(program)),
      writers(program.buffers.size(), -1),
      readers(program.buffers.size()),
      is_returned(program.buffers.size()) {
  int epoch = 0;
  for (int position = 0; position < program.steps.size(); ++position) {
    const Footprint footprint = footprint_of(program, program.steps[position]);
    for (const BufferId id : footprint.reads) readers[id].push_back(position);
    for (const BufferId id : footprint.writes) writers[id] = position;
    epochs.push_back(epoch += program.steps[position].mutates ? 1 : 0);
  }
  for (const ValueId id : references_in(program.outputs))
    is_returned[program.values[id].buffer] = true;
  for (const Node& node : graph.nodes) {
    if (node.op == "aten._softmax.default")
      softmaxes[program.values[node.results[0]].buffer] = &node;
    if (node.op == "aten.amax.default" || node.op == "aten.logsumexp.default")
      statistics.emplace(node.operand("self"), &node);
  }
}

Tensor DataFlow::batch(ValueId id) const {
  const Tensor& tensor = program.values[id];
  return unsqueezed(tensor, dims_between(0, 3 - tensor.rank()));
}

const LoopNest* DataFlow::map_of(BufferId buffer) const {
  return maps[buffer] < 0 ? nullptr : &program.steps[maps[buffer]].nest();
}

// A map that an attention nest has replaced may still have its Reads.
bool DataFlow::may_paste(const Op& read, int position) const {
  return read.kind == OpKind::Read && maps[read.ref] >= 0 &&
         epochs[maps[read.ref]] == epochs[position];
}

const Matmul* DataFlow::matmul_of(BufferId buffer) const {
  return writers[buffer] < 0 ? nullptr : plain_matmul_of(program.steps[writers[buffer]]);
}

const Op* DataFlow::source_of(BufferId buffer) const {
  const LoopNest* const map = map_of(buffer);
  if (map == nullptr) return nullptr;
  const Op* op = &map->body[writes_of(map->body).front()];
  do {
    op = &map->body[op->args[0]];
  } while ((op->kind == OpKind::Cast || op->kind == OpKind::Round) && is_float(op->dtype));
  const bool is_access = op->kind == OpKind::Read || op->kind == OpKind::Load;
  return is_access && op->mask == kNoOp && is_float(op->dtype) ? op : nullptr;
}

bool DataFlow::has_factors_of(const Matmul& matmul, DType type) const {
  return std::ranges::all_of(std::array{matmul.a, matmul.b}, [&](ValueId operand) {
    BufferId buffer = program.values[operand].buffer;
    while (program.type_of(buffer).dtype != type) {
      const Op* const read = source_of(buffer);
      if (read == nullptr || program.type_of(buffer).dtype != computed(type)) return false;
      buffer = read->ref;
    }
    return true;
  });
}

ScoreExpander::ScoreExpander(const DataFlow& flow, const Options& options, int position,
                             AttentionBuilder& builder, const std::set<BufferId>& follows_product,
                             const Expr& scores)
    : flow_(flow),
      options_(options),
      position_(position),
      builder_(builder),
      follows_product_(follows_product),
      scores_(nominal(scores)) {}

OpId ScoreExpander::expanded(OpId access) {
  Body& body = builder_.body();
  const Op read = body[access];
  if (read.kind != OpKind::Read && read.kind != OpKind::Load) return access;
  if (const auto known = expansions_.find(access); known != expansions_.end()) return known->second;
  const bool follows_product = follows_product_.contains(read.ref);
  if (const Matmul* const matmul = flow_.matmul_of(read.ref); follows_product && matmul != nullptr)
    return product_at(*matmul, read);
  const uint64_t axes = read.index.back().mentions().axes;
  const bool is_square =
      read.index.back().uses_axis(builder_.key_axis().as_atom()->id) && std::popcount(axes) > 1;
  const bool can_paste = flow_.may_paste(read, position_) && read.mask == kNoOp &&
                         body.size() <= 2 * kLargestKernel.operations;
  if (!can_paste ||
      !(follows_product || is_constant(read.ref) || (is_square && !is_better_stored(read.ref))))
    return follows_product ? kNoOp : access;
  const Step& map = flow_.program.steps[flow_.maps[read.ref]];
  const Body& definition = map.nest().body;
  origins_ = united(origins_, map.origins);
  Copier copier(definition, {read.index.begin(), read.index.end() - 1});
  for (OpId id = 0; id < definition.size(); ++id) {
    if (definition[id].writes()) continue;
    const OpId copy = expanded(body.add(copier.translate(id)));
    if (copy == kNoOp) return kNoOp;
    copier.bind(id, copy);
  }
  const OpId value = copier[definition[writes_of(definition).front()].args[0]];
  return expansions_[access] = rounded(value, read);
}

bool ScoreExpander::is_constant(BufferId map) const {
  const Body& body = flow_.map_of(map)->body;
  return body[body[writes_of(body).front()].args[0]].kind == OpKind::Constant;
}

// A bias that is slow to compute, as T5's buckets are, and that heads or batches share.
bool ScoreExpander::is_better_stored(BufferId map) const {
  const TensorType& type = flow_.program.type_of(map);
  const double elements = nominal(type.elements());
  if (elements * byte_size(type.dtype) > kMostStoredBias || elements >= scores_) return false;
  std::set<BufferId> waiting{map};
  while (!waiting.empty()) {
    const LoopNest* const source = flow_.map_of(waiting.extract(std::prev(waiting.end())).value());
    if (source == nullptr) continue;
    if (std::ranges::any_of(source->body, is_expensive, &Op::kind)) return true;
    for (const Op& op : source->body) {
      if (op.kind == OpKind::Read && std::popcount(op.index.back().mentions().axes) > 1)
        waiting.insert(op.ref);
    }
  }
  return false;
}

OpId ScoreExpander::rounded(OpId value, const Op& read) {
  const bool rounds = flow_.program.buffers[read.ref].rounds || !options_.upcast_to_fp32;
  return rounds ? as_stored(builder_.body(), value, read.stored) : value;
}

// The product must be of one query for the whole row.
OpId ScoreExpander::product_at(const Matmul& matmul, const Op& read) {
  if (read.mask != kNoOp || read.index[0].mentions().loaded) return kNoOp;
  AttentionBuilder& b = builder_;
  const Shape at = index_at(flow_.batch(matmul.result), read.index[0]);
  const auto uses_key = [&](int dim) { return at[dim].uses_axis(b.key_axis().as_atom()->id); };
  if (uses_key(0) || uses_key(1) == uses_key(2)) return kNoOp;
  // A product that is shallower than the nest is padded with zeros.
  Body& body = b.body();
  const Expr last = flow_.batch(matmul.a).sizes[2] - 1, depth = min(b.depth_axis(), last);
  const auto factor = [&](ValueId operand, const Shape& index) {
    const OpId value = b.read(flow_.batch(operand), index);
    const OpId is_inside =
        body.add({.kind = OpKind::Inside, .dtype = DType::Bool, .index = {last - b.depth_axis()}});
    return body.apply(OpKind::Select, is_inside, value, body.constant(body[value].dtype, 0));
  };
  const OpId left = factor(matmul.a, {at[0], at[1], depth});
  const OpId right = factor(matmul.b, {at[0], depth, at[2]});
  const OpId product = uses_key(2) ? b.contract(left, right) : b.contract(right, left);
  contracts_.insert(product);
  return rounded(product, read);
}

}  // namespace ferrite
