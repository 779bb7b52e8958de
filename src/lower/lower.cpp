#include "lower/lower.h"

#include <algorithm>
#include <array>

#include "lower/index_checks.h"
#include "lower/registry.h"
#include "passes/packed_weights.h"
#include "support/interrupt.h"
#include "support/text.h"

namespace ferrite {
namespace {

// Other work that PyTorch hands to its matrix and attention libraries.
bool is_library_call(const Node& node) {
  static constexpr std::array<std::string_view, 7> kNames{"addmm", "addmm_", "baddbmm", "addbmm",
                                                          "mv",    "addmv",  "dot"};
  const std::string_view name = node.short_name();
  if (node.op.starts_with("ferrite.") || reads_packed_weight(node)) return true;
  return node.op.starts_with("aten.") && (std::ranges::count(kNames, name) > 0 ||
                                          name.find("_attention") != std::string_view::npos);
}

// Eager does next to no arithmetic on fp8, and must raise for the rest.
bool has_fp8_beyond_copying(const Node& node, const Graph& graph) {
  static constexpr std::array<std::string_view, 5> kCopies{"_to_copy", "convert_element_type",
                                                           "clone", "copy", "copy_"};
  const auto holds_fp8 = [&](ValueId id) {
    return id != kNoValue && graph.values[id].type && is_fp8(graph.type_of(id).dtype);
  };
  return std::ranges::count(kCopies, node.short_name()) == 0 &&
         (std::ranges::any_of(node.results, holds_fp8) ||
          std::ranges::any_of(references_in(node.arguments), holds_fp8));
}

class Lowerer {
 public:
  Lowerer(const Graph& graph, const Options& options, const std::vector<Device>& devices,
          const ReasonToDecline& reason_to_decline)
      : state_{graph, options, reason_to_decline}, devices_(devices) {}

  Lowered run() {
    const Graph& graph = state_.graph;
    Program& program = state_.program;
    program.symbol_count = graph.symbol_count;
    program.values.resize(graph.values.size());
    for (const Input& input : graph.inputs) program.inputs.push_back(receive(input.value));
    std::vector<std::string> reasons(graph.nodes.size());
    for (int origin = 0; origin < graph.nodes.size(); ++origin) {
      check_interrupt();
      const Node& node = graph.nodes[origin];
      program.operators.push_back(node.op);
      if (node.kind == NodeKind::View) {
        view(node);
      } else if (const std::optional<std::string> reason = try_lowering(origin)) {
        reasons[origin] = *reason;
        call(origin);
      }
    }
    program.outputs = graph.outputs;
    add_standby_checks(program);
    remove_dead_work(program);
    return {std::move(program), std::move(reasons)};
  }

 private:
  // Makes the buffer for a value that comes from outside.
  BufferId receive(ValueId id) {
    const Value& value = state_.graph.values[id];
    Program& program = state_.program;
    Buffer buffer{.type = value.type, .bindings = value.bindings};
    if (value.aliased != kNoValue) {
      buffer.storage = program.buffers[program.values[value.aliased].buffer].storage;
    }
    program.values[id] = state_.add_buffer(std::move(buffer));
    return program.values[id].buffer;
  }

  void view(const Node& node) {
    std::vector<Tensor>& values = state_.program.values;
    for (const ValueId id : node.results) {
      const Value& value = state_.graph.values[id];
      const Tensor& base = values[value.aliased];
      values[id] = {value.type.value_or(TensorType{}), base.buffer};
      values[id].offset = values[id].offset + base.offset;
    }
  }

  // Returns the reason if the node cannot be lowered, and then leaves no trace.
  std::optional<std::string> try_lowering(int origin) {
    const Node& node = state_.graph.nodes[origin];
    const Lowering* lowering = Registry::instance().find(node.op);
    if (!node.declined.empty()) return node.declined;
    if (lowering == nullptr) return "it has no lowering";
    if (node.kind != NodeKind::Operator) return "its result's size depends on data";
    if (!state_.options.allows(node.short_name())) return "its lowering is disabled";
    if (has_fp8_beyond_copying(node, state_.graph)) return "kernels only cast and copy fp8";
    const size_t steps = state_.program.steps.size();
    const size_t seeds = state_.seeds.size();
    try {
      Builder builder(state_, origin);
      if (std::find(devices_.begin(), devices_.end(), builder.device()) == devices_.end()) {
        return cat("there is no target for device ", builder.device().type);
      }
      if (const auto reason = builder.attempt([&] { (*lowering)(builder); }))
        throw Unsupported(*reason);
      builder.commit_size_checks();
      return std::nullopt;
    } catch (const std::runtime_error& error) {  // Unsupported, or a size that overflows
      state_.program.steps.resize(steps);
      state_.seeds.resize(seeds);
      return error.what();
    }
  }

  void call(int origin) {
    const Node& node = state_.graph.nodes[origin];
    for (const ValueId id : node.results) {
      if (id != kNoValue) receive(id);
    }
    Step step{.origins = {origin}, .mutates = !node.mutated.empty()};
    const Graph& graph = state_.graph;
    if (const std::optional<Matmul> matmul = Matmul::of(node, graph)) {
      make_typed(step, node, *matmul, matmul->result);
    } else if (const std::optional<Convolution> convolution = Convolution::of(node, graph)) {
      make_typed(step, node, *convolution, convolution->output);
    } else if (const std::optional<Attention> attention = attention_of(node);
               attention && has_only_plain_operands(node)) {
      make_typed(step, node, *attention, attention->query);
    } else if (std::optional<Invocation> invocation = Invocation::of(node)) {
      step.work = Invoke{{node}, std::move(*invocation)};
    } else if (node.kind == NodeKind::Arithmetic) {
      step.work = Call{node, CallKind::Bookkeeping};
    } else {
      step.work = Call{node, is_library_call(node) ? CallKind::Library : CallKind::Fallback};
    }
    state_.program.steps.push_back(std::move(step));
  }

  bool has_only_plain_operands(const Node& node) const {
    return std::ranges::all_of(references_in(node.arguments), [&](ValueId id) {
      return state_.graph.values[id].type.has_value();
    });
  }

  template <typename Operation>
  void make_typed(Step& step, const Node& node, const Operation& operation, ValueId result) const {
    auto& typed = step.work.emplace<Typed<Operation>>();
    typed.node = node;
    typed.kind = CallKind::Library;
    typed.operation = operation;
    step.device = state_.program.values[result].device;
  }

  LoweringState state_;
  const std::vector<Device>& devices_;
};

}  // namespace

Lowered lower(const Graph& graph, const Options& options, const std::vector<Device>& devices,
              const ReasonToDecline& reason_to_decline) {
  return Lowerer(graph, options, devices, reason_to_decline).run();
}

}  // namespace ferrite
