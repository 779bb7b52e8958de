#pragma once

#include <unordered_map>
#include <unordered_set>

#include "lower/builder.h"

namespace ferrite {

using Lowering = std::function<void(Builder&)>;

// ATen operators and their lowerings.
class Registry {
 public:
  static const Registry& instance();

  // `overloads` is a list such as "add.Tensor relu prims::iota"; a bare name is ATen's default.
  void add(std::string_view overloads, const Lowering& lowering);
  // For operators that jump, such as comparisons: their half operands are always rounded.
  void add_discontinuous(std::string_view overloads, const Lowering& lowering);
  // For an operator whose calls mostly go to a library.
  void add_seldom(std::string_view overload, const Lowering& lowering);

  // Whether passes may count on the operator becoming generated code.
  bool usually_lowers(const std::string& op) const {
    return find(op) != nullptr && !seldom_.contains(op);
  }
  const Lowering* find(const std::string& op) const;
  // The full names of the lowered operators, sorted.
  std::vector<std::string> operators() const;

 private:
  std::unordered_map<std::string, Lowering> lowerings_;
  std::unordered_set<std::string> seldom_;
};

// Each file in ops/ registers its lowerings through one of these.
void add_activations(Registry& registry);
void add_arithmetic(Registry& registry);
void add_average_pooling(Registry& registry);
void add_convolution(Registry& registry);
void add_embedding(Registry& registry);
void add_embedding_bag(Registry& registry);
void add_factories(Registry& registry);
void add_grid_sampling(Registry& registry);
void add_indexing(Registry& registry);
void add_interpolation(Registry& registry);
void add_logic(Registry& registry);
void add_max_pooling(Registry& registry);
void add_movement(Registry& registry);
void add_norms(Registry& registry);
void add_random(Registry& registry);
void add_reductions(Registry& registry);
void add_searching(Registry& registry);
void add_segment_reduce(Registry& registry);
void add_small_matmuls(Registry& registry);
void add_sorting(Registry& registry);
void add_special_functions(Registry& registry);
void add_unfolding(Registry& registry);

}  // namespace ferrite
