#pragma once

#include <functional>
#include <unordered_map>

#include "sym/expr.h"

namespace ferrite {

// Replaces leaves (symbols, axes, loaded indices) all at once and simplifies the result. The rule
// returns nothing for a leaf that stays.
class Substitution {
 public:
  using Rule = std::function<std::optional<Expr>(const AtomNode& leaf)>;

  explicit Substitution(Rule rule) : rule_(std::move(rule)) {}
  Expr operator()(const Expr& expr);

 private:
  Expr replace(const Atom& atom);

  Rule rule_;
  std::unordered_map<Expr, Expr, ExprHash> done_;
};

Expr substitute_axis(const Expr& expr, int axis, const Expr& value);

// Calls `visit` on every atom, nested ones and those in the leaves' bounds included.
void for_each_atom(const Expr& expr, const std::function<void(const AtomNode&)>& visit);

// `symbols` is indexed by symbol id.
int64_t evaluate(const Expr& size, std::span<const int64_t> symbols);

// The size at a typical value of each symbol. Decisions rest on this, never on an example input,
// so that the compiled code does not depend on which shape came first.
double nominal(const Expr& size);

// The row-major position of `coordinates` in a box of `extents`, and the inverse.
Expr linearize(std::span<const Expr> coordinates, std::span<const Expr> extents);
std::vector<Expr> delinearize(const Expr& position, std::span<const Expr> extents);

// Axes first_id, first_id + 1, ... with these extents.
std::vector<Expr> make_axes(std::span<const Expr> extents, int first_id = 0);

}  // namespace ferrite
