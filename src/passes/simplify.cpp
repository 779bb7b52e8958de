#include "passes/simplify.h"

#include <unordered_map>

#include "ir/layout.h"
#include "passes/editor.h"
#include "support/text.h"

namespace ferrite {

int drop_redundant_copies(Graph& graph, const TargetInfo& /*target_info*/) {
  return replace_nodes(graph, [](const Node& node, Editor& editor) {
    if (node.op == "aten.copy.default") return editor.reuse(node, {node.operand("src")});
    return (node.op == "aten.clone.default" || node.op == "aten.lift_fresh_copy.default") &&
           editor.reuse(node, {node.operand("self")});
  });
}

int drop_cast_round_trips(Graph& graph, const TargetInfo& /*target_info*/) {
  return replace_nodes(graph, [](const Node& node, Editor& editor) {
    if (node.op != "aten._to_copy.default" || !editor.has_type(node.operand("self"))) return false;
    const Node* first = editor.producer(node.operand("self"));
    if (first == nullptr || first->op != node.op) return false;
    const ValueId original = first->operand("self");
    if (!editor.has_type(original)) return false;
    const DType narrow = editor.type(original).dtype, wide = editor.type(first->results[0]).dtype;
    return is_float(narrow) == is_float(wide) && promote(narrow, wide) == wide &&
           editor.reuse(node, {original});
  });
}

int make_temporaries_dense(Graph& graph, const TargetInfo& target_info) {
  std::vector<bool> needs_layout(graph.values.size());
  for (const Value& value : graph.values) {
    if (value.aliased != kNoValue) needs_layout[value.aliased] = true;
  }
  for (const Node& node : graph.nodes) {
    if (target_info.is_lowered(node)) continue;
    for (const ValueId id : references_in(node.arguments)) needs_layout[id] = true;
  }
  const Editor editor(graph);
  int count = 0;
  for (const Node& node : graph.nodes) {
    if (node.op != "aten.copy.default" && !node.short_name().ends_with("_scatter")) continue;
    const ValueId id = node.results[0];
    if (!editor.has_type(id) || needs_layout[id] || is_dense(graph.type_of(id)) ||
        !target_info.is_lowered(node) || !editor.is_removable(node)) {
      continue;
    }
    graph.values[id].type = dense_in_order(graph.type_of(id), memory_order(graph.type_of(id)));
    ++count;
  }
  return count;
}

int share_common_subexpressions(Graph& graph, const TargetInfo& /*target_info*/) {
  std::unordered_map<std::string, std::vector<ValueId>> seen;
  int views = 0;
  const int shared = replace_nodes(graph, [&](const Node& node, Editor& editor) {
    // A custom operator need not say that it is random.
    if (!node.op.starts_with("aten.") || !editor.is_removable(node)) return false;
    std::string key = cat(node.op, "(", join(node.arguments), ")");
    // The views that passes add say where they lie in their types alone.
    if (node.kind == NodeKind::View && !node.results.empty())
      key += cat(editor.type(node.results[0]).offset);
    const auto [known, is_new] = seen.emplace(std::move(key), node.results);
    if (is_new || !editor.reuse(node, known->second)) return false;
    if (node.kind == NodeKind::View) ++views;
    return true;
  });
  return shared - views;
}

}  // namespace ferrite
