#include "lower/registry.h"

#include <algorithm>

#include "support/error.h"

namespace ferrite {
namespace {

std::string full_name(std::string_view name) {
  const char* overload = name.find('.') == std::string_view::npos ? ".default" : "";
  const size_t colons = name.find("::");
  if (colons == std::string_view::npos) return cat("aten.", name, overload);
  return cat(name.substr(0, colons), ".", name.substr(colons + 2), overload);
}

}  // namespace

const Registry& Registry::instance() {
  static const Registry kRegistry = [] {
    Registry registry;
    for (const auto add :
         {add_activations,       add_arithmetic,     add_average_pooling, add_convolution,
          add_embedding,         add_embedding_bag,  add_factories,       add_grid_sampling,
          add_indexing,          add_interpolation,  add_logic,           add_max_pooling,
          add_movement,          add_norms,          add_random,          add_reductions,
          add_searching,         add_segment_reduce, add_small_matmuls,   add_sorting,
          add_special_functions, add_unfolding}) {
      add(registry);
    }
    return registry;
  }();
  return kRegistry;
}

void Registry::add(std::string_view overloads, const Lowering& lowering) {
  while (!overloads.empty()) {
    const std::string_view name = overloads.substr(0, overloads.find(' '));
    overloads.remove_prefix(std::min(name.size() + 1, overloads.size()));
    const bool is_new = lowerings_.emplace(full_name(name), lowering).second;
    FERRITE_ASSERT(is_new, name);
  }
}

void Registry::add_discontinuous(std::string_view overloads, const Lowering& lowering) {
  add(overloads, [lowering](Builder& b) {
    for (const std::string& name : b.node().names) {
      if (b.is_tensor(name)) b.keep_rounding(b.tensor(name));
    }
    lowering(b);
  });
}

void Registry::add_seldom(std::string_view overload, const Lowering& lowering) {
  add(overload, lowering);
  seldom_.insert(full_name(overload));
}

const Lowering* Registry::find(const std::string& op) const {
  const auto found = lowerings_.find(op);
  return found == lowerings_.end() ? nullptr : &found->second;
}

std::vector<std::string> Registry::operators() const {
  std::vector<std::string> names;
  names.reserve(lowerings_.size());
  for (const auto& [name, lowering] : lowerings_) names.push_back(name);
  std::sort(names.begin(), names.end());
  return names;
}

}  // namespace ferrite
