#include "passes/accumulation.h"

#include "ir/layout.h"
#include "ir/matmul.h"
#include "passes/editor.h"
#include "sym/substitute.h"

namespace ferrite {
namespace {

// A smaller sum is copied too quickly to be worth a step that nothing can move across.
constexpr double kFewestAccumulated = 1 << 20;

}  // namespace

int accumulate_matmuls_in_place(Graph& graph, const TargetInfo& /*target_info*/) {
  std::vector<int> uses(graph.values.size());
  std::vector<bool> is_product(graph.values.size());
  for (const ValueId id : references_in(graph.outputs)) ++uses[id];
  for (const Node& node : graph.nodes) {
    for (const ValueId id : references_in(node.arguments)) ++uses[id];
  }
  return replace_nodes(graph, [&](Node& node, Editor& editor) {
    const std::optional<Matmul> matmul = Matmul::of(node, graph);
    if (!matmul) return false;
    const ValueId sum = matmul->bias, result = matmul->result;
    is_product[result] = true;
    if (node.op != "aten.addmm.default" || !is_product[sum] || uses[sum] > 1) return false;
    const TensorType type = editor.type(result);
    if (!same_layout(editor.type(sum), type) || nominal(type.elements()) < kFewestAccumulated ||
        editor.is_mutated(result)) {
      return false;
    }
    node.op = "aten.addmm_.default";
    node.callee = -1;
    node.schema.clear();
    node.mutated = {sum};
    node.results = {kNoValue};
    editor.keep(std::move(node));
    editor.view(sum, result);
    return true;
  });
}

}  // namespace ferrite
