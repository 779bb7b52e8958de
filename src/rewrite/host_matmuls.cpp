#include "rewrite/host_matmuls.h"

#include <utility>

#include "rewrite/editor.h"

namespace ferrite {
namespace {

constexpr double kFewestProducts = 1 << 24;

bool is_large_host_matmul(const Node& node, const Editor& editor, const Outlook& outlook) {
  const bool has_bias = node.op == "aten.addmm.default";
  if (!has_bias && node.op != "aten.mm.default") return false;
  const std::vector<ValueId> operands = references_in(node.arguments);
  if (operands.size() != (has_bias ? 3 : 2) || !editor.has_type(node.results[0]) ||
      !std::ranges::all_of(operands, [&](ValueId id) { return editor.has_type(id); })) {
    return false;
  }
  const TensorType result = editor.type(node.results[0]);
  if (has_bias && (editor.type(operands[0]).sizes != Shape{result.sizes[1]} ||
                   node["alpha"] != Argument{Expr(1)} || node["beta"] != Argument{Expr(1)})) {
    return false;
  }
  const Expr work = result.elements() * editor.type(operands.back()).sizes[0];
  return result.device.is_host() && !outlook.has_tensor_cores(result.device) &&
         result.dtype == DType::F32 && work.is_constant() && nominal(work) >= kFewestProducts;
}

}  // namespace

int choose_host_matmuls(Graph& graph, const Outlook& outlook) {
  if (!outlook.may_time) return 0;
  Editor editor(graph);
  int count = 0;
  editor.edit([&](Node& node) {
    if (!is_large_host_matmul(node, editor, outlook)) return editor.keep(std::move(node));
    const bool has_bias = node.op == "aten.addmm.default";
    editor.call("ferrite.host_matmul.default",
                {{"a", node[has_bias ? "mat1" : "self"]},
                 {"b", node["mat2"]},
                 {"bias", has_bias ? node["self"] : Argument{}}},
                node.results[0]);
    ++count;
  });
  return count;
}

}  // namespace ferrite
