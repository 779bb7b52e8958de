#include "lower/builder.h"

#include <algorithm>

#include "ir/layout.h"
#include "support/error.h"

namespace ferrite {
namespace {

constexpr const char* kDrawSeed = "ferrite.draw_seed";

template <typename T>
const T& expect(const Argument& argument, std::string_view name) {
  const T* content = argument.as<T>();
  if (content == nullptr) throw Unsupported(cat("`", name, "` is ", argument));
  return *content;
}

int64_t constant_of(const Expr& size, std::string_view name) {
  if (!size.is_constant()) throw Unsupported(cat("`", name, "` is symbolic"));
  return size.constant();
}

}  // namespace

Tensor LoweringState::add_buffer(Buffer buffer) {
  const auto id = static_cast<BufferId>(program.buffers.size());
  if (buffer.storage == kNoBuffer) buffer.storage = id;
  if (buffer.type) buffer.type->offset = 0;
  Tensor whole{buffer.type.value_or(TensorType{}), id};
  program.buffers.push_back(std::move(buffer));
  defined.push_back(false);
  return whole;
}

Builder::Builder(LoweringState& state, int origin)
    : state_(state), node_(state.graph.nodes[origin]), origin_(origin) {
  for (int result = static_cast<int>(node_.results.size()); result-- > 0;) {
    if (!wants(result)) continue;
    device_ = result_type(result).device;
    relaxed_ = is_half(result_type(result).dtype) && options().upcast_to_fp32;
  }
}

bool Builder::is_tensor(std::string_view name) const {
  return node_[name].as<Argument::Reference>() != nullptr;
}

Tensor Builder::tensor(const Argument& argument) const {
  const Tensor& value = state_.program.values[expect<Argument::Reference>(argument, "tensor").id];
  if (!state_.program.buffers[value.buffer].type) {
    throw Unsupported("an operand's type or layout has no kernels");
  }
  return value;
}

const Node* Builder::producer(std::string_view name) const {
  const Graph& graph = state_.graph;
  const ValueId id = node_.operand(name);
  for (int earlier = origin_; earlier-- > 0;) {
    const Node& node = graph.nodes[earlier];
    const auto shares_storage = [&](ValueId other) {
      return graph.root_of(other) == graph.root_of(id);
    };
    if (std::ranges::any_of(node.mutated, shares_storage)) break;
    if (std::ranges::count(node.results, id) > 0) return &node;
  }
  return nullptr;
}

const Argument::List& Builder::list(std::string_view name) const {
  return expect<Argument::List>(node_[name], name);
}

Expr Builder::size(std::string_view name) const { return expect<Expr>(node_[name], name); }

Shape Builder::sizes(std::string_view name) const {
  if (!has(name)) return {};
  if (node_[name].as<Expr>() != nullptr) return {size(name)};
  Shape sizes;
  for (const Argument& item : list(name)) sizes.push_back(expect<Expr>(item, name));
  return sizes;
}

int64_t Builder::integer(std::string_view name) const { return constant_of(size(name), name); }

std::vector<int64_t> Builder::integers(std::string_view name) const {
  std::vector<int64_t> integers;
  for (const Expr& item : sizes(name)) integers.push_back(constant_of(item, name));
  return integers;
}

bool Builder::flag(std::string_view name) const {
  if (node_[name].as<Expr>() != nullptr) return integer(name) != 0;
  return has(name) && expect<bool>(node_[name], name);
}

std::string Builder::text(std::string_view name) const {
  return has(name) ? expect<std::string>(node_[name], name) : "";
}

int wrapped_dim(int64_t dim, int rank) {
  rank = std::max(rank, 1);
  if (dim < -rank || dim >= rank) throw Unsupported("a dimension is out of range");
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

int Builder::dim(std::string_view name, int rank) const { return wrapped_dim(integer(name), rank); }

void Builder::require(SizeCheck check) {
  if (check.always_passes()) return;
  if (check.always_fails()) throw Unsupported(cat(check.subject, " is invalid"));
  check.subject = cat(node_.short_name(), ": ", check.subject);
  size_checks_.push_back(std::move(check));
}

void Builder::require_shape(std::string_view name, const Shape& sizes, const Shape& expected) {
  if (sizes.size() != expected.size()) throw Unsupported(cat("`", name, "` has the wrong rank"));
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    require({cat("dimension ", dim, " of `", name, "`"), sizes[dim], expected[dim], expected[dim]});
  }
}

void Builder::require_broadcast(const Tensor& tensor, const Shape& sizes) {
  if (sizes.size() < tensor.sizes.size()) throw Unsupported("an operand has too many dimensions");
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    const Expr& size = tensor.sizes[dim];
    const Expr& extent = sizes[sizes.size() - tensor.rank() + dim];
    if (size != extent && size != 1) require({describe(tensor, dim), size, extent, extent, true});
  }
}

// Each goes with the last buffer that binds one of its symbols.
void Builder::commit_size_checks() {
  for (SizeCheck& check : size_checks_) {
    const std::vector<int> symbols = symbols_of({{check.size, check.low, check.high}, 0, {}});
    const auto is_needed = [&](const Binding& binding) {
      return std::ranges::find(symbols, binding.symbol) != symbols.end();
    };
    std::vector<Buffer>& buffers = state_.program.buffers;
    const auto last = std::find_if(buffers.rbegin(), buffers.rend(), [&](const Buffer& buffer) {
      return std::ranges::any_of(buffer.bindings, is_needed);
    });
    FERRITE_ASSERT(last != buffers.rend());
    last->size_checks.push_back(std::move(check));
  }
}

bool Builder::wants(int result) const {
  return result < node_.results.size() && node_.results[result] != kNoValue;
}

const TensorType& Builder::result_type(int result) const {
  const std::optional<TensorType>& type = state_.graph.values[node_.results[result]].type;
  if (!type) throw Unsupported("a result's type or layout has no kernels");
  return *type;
}

void Builder::set_result(int result, const Tensor& tensor) {
  state_.program.values[node_.results[result]] = tensor;
}

Tensor Builder::define(int result, const Formula& formula) {
  if (!wants(result)) return {};
  Tensor tensor = map(result_type(result), formula);
  set_result(result, tensor);
  return tensor;
}

Tensor Builder::allocate(const TensorType& type) {
  return state_.add_buffer({.type = type, .computed = true, .rounds = !options().upcast_to_fp32});
}

Tensor Builder::allocate(DType dtype, const Shape& sizes) {
  return allocate({dtype, device_, sizes, contiguous_strides(sizes)});
}

Tensor Builder::allocate_for_pieces(const TensorType& type) {
  Tensor tensor = allocate(type);
  state_.program.buffers[tensor.buffer].in_pieces = true;
  return tensor;
}

Tensor Builder::initial(const TensorType& type, const Formula& formula) {
  Tensor tensor = allocate(type);
  loop(type.sizes, {}, [&](Point& p) { p.store(tensor, p.index(), formula(p)); });
  return tensor;
}

Tensor Builder::map(const TensorType& type, const Formula& formula) {
  Tensor tensor = initial(type, formula);
  if (type.elements() != 0 && is_dense(type)) {
    state_.program.steps.back().defines = tensor.buffer;
    state_.defined[tensor.buffer] = true;
    double elements = 0;
    for (const BufferId id : footprint_of(state_.program, state_.program.steps.back()).reads)
      elements += source_elements(id);
    state_.sources[tensor.buffer] = std::min(elements, nominal(type.elements()));
  }
  return tensor;
}

Tensor Builder::map(DType dtype, const Shape& sizes, const Formula& formula) {
  return map({dtype, device_, sizes, contiguous_strides(sizes)}, formula);
}

Step* Builder::loop(const Shape& sizes, const std::vector<int>& inner,
                    const std::function<void(Point&)>& body) {
  std::vector<int> order;
  for (int dim = 0; dim < sizes.size(); ++dim) {
    if (std::find(inner.begin(), inner.end(), dim) != inner.end()) continue;
    if (sizes[dim] == 0) return nullptr;
    order.push_back(dim);
  }
  LoopNest nest{{}, static_cast<int>(order.size()), {}};
  order.insert(order.end(), inner.begin(), inner.end());
  Shape index(sizes.size());
  for (const int dim : order) {
    index[dim] = Expr::axis(nest.rank(), sizes[dim]);
    nest.extents.push_back(sizes[dim]);
  }
  Formulas formulas{.relaxed = relaxed_};
  Point point(*this, formulas, std::move(index), sizes);
  body(point);
  nest.body = std::move(formulas.body);
  return &state_.program.steps.emplace_back(
      Step{.work = std::move(nest), .device = device_, .origins = {origin_}});
}

Step* Builder::scatter(const Shape& sizes, const std::function<void(Point&)>& body) {
  Step* const step = loop(sizes, {}, body);
  if (step != nullptr) step->scatters = true;
  return step;
}

std::optional<std::string> Builder::attempt(const std::function<void()>& add_steps) {
  std::vector<Step>& steps = state_.program.steps;
  const size_t before = steps.size();
  add_steps();
  for (const Step& step : std::span(steps).subspan(before)) {
    if (!state_.reason_to_decline || !step.is_nest()) continue;
    if (std::optional<std::string> reason = state_.reason_to_decline(step)) {
      steps.resize(before);
      return reason;
    }
  }
  return std::nullopt;
}

Expr Builder::hidden(const Expr& size, int64_t least) {
  if (!size.is_constant()) return size;
  Program& program = state_.program;
  program.fixed_symbols.emplace_back(program.symbol_count++, size.constant());
  return Expr::symbol(program.fixed_symbols.back().first, least);
}

double Builder::source_elements(BufferId buffer) const {
  const auto found = state_.sources.find(buffer);
  return found != state_.sources.end() ? found->second
                                       : nominal(state_.program.type_of(buffer).elements());
}

void Builder::keep_rounding(const Tensor& tensor) {
  if (tensor.buffer != kNoBuffer) state_.program.buffers[tensor.buffer].rounds = true;
}

Tensor Builder::bookkeeping_call(const std::string& op, std::vector<Argument> arguments,
                                 Buffer result) {
  Program& program = state_.program;
  program.values.push_back(state_.add_buffer(std::move(result)));
  Node node{.op = op,
            .arguments = std::move(arguments),
            .results = {static_cast<ValueId>(program.values.size()) - 1},
            .may_draw = op == kDrawSeed};
  if (node.may_draw) {
    node.names = {"device"};
    node.keywords = 1;
  }
  program.steps.push_back({.work = Call{std::move(node), CallKind::Bookkeeping}});
  return program.values.back();
}

Formula Builder::uniform_draws(int result) {
  auto seed = std::find_if(state_.seeds.begin(), state_.seeds.end(),
                           [&](const Tensor& known) { return known.device == device_; });
  if (seed == state_.seeds.end()) {
    const Buffer buffer{.type = TensorType{DType::I64, device_}};
    state_.seeds.push_back(bookkeeping_call(kDrawSeed, {{device_}}, buffer));
    seed = state_.seeds.end() - 1;
  }
  TensorType type = result_type(result);
  type.offset = 0;
  Program& program = state_.program;
  if (streams_ == 0) {
    program.fixed_symbols.emplace_back(program.symbol_count++, std::ssize(program.fixed_symbols));
  }
  const Expr own_key = Expr::symbol(program.fixed_symbols.back().first);
  return [type, seed = *seed, own_key, stream = streams_++](Point& p) {
    return p.add({.kind = OpKind::Random,
                  .args = {(p(seed) + p.value_of(own_key)).id(), kNoOp, kNoOp},
                  .index = {offset_of(type, p.index())},
                  .integer = stream});
  };
}

const TensorType* Builder::layout_if_defined(BufferId buffer) const {
  return state_.defined[buffer] ? &state_.program.type_of(buffer) : nullptr;
}

// PyTorch's own formulas use the unsafe operators where an index cannot be out of range.
int64_t Builder::new_check_tag() {
  return node_.short_name().starts_with("_unsafe_") ? 0 : ++state_.check_tags;
}

std::string Builder::describe(const Tensor& tensor, int dim) const {
  for (const std::string& name : node_.names) {
    const auto* value = node_[name].as<Argument::Reference>();
    if (value == nullptr) continue;
    const Tensor& given = state_.program.values[value->id];
    if (given.buffer == tensor.buffer && given.sizes == tensor.sizes) {
      return cat("dimension ", dim, " of `", name, "`");
    }
  }
  return "a dimension of an operand";
}

Argument Builder::item_of(const Tensor& host_scalar) {
  if (!host_scalar.device.is_host() || host_scalar.rank() != 0) {
    throw Unsupported("its operands are on different devices");
  }
  Argument& item = items_[{host_scalar.buffer, cat(host_scalar.offset)}];
  if (!item.is_none()) return item;
  Program& program = state_.program;
  const bool real = is_float(host_scalar.dtype);
  const Binding binding{program.symbol_count++,
                        real ? Binding::Source::FloatBits : Binding::Source::Integer};
  program.values.push_back(host_scalar);
  const Argument operand{Argument::Reference{static_cast<ValueId>(program.values.size()) - 1}};
  bookkeeping_call("ferrite.item", {operand}, {.bindings = {binding}});
  const Expr symbol = Expr::symbol(binding.symbol);
  item = real ? Argument{Argument::FloatBits{symbol}} : Argument{symbol};
  return item;
}

}  // namespace ferrite
