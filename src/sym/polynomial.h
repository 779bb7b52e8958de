#pragma once

#include "sym/expr.h"

namespace ferrite {

// coefficient * variable, where the coefficient is a size and the variable a product of atoms
// that are not.
struct Summand {
  Expr coefficient, variable;
};

struct Decomposition {
  std::vector<Summand> summands;
  Expr offset;  // a size
};

Decomposition decompose(const Expr& expr);

// The polynomial q with q * divisor == dividend, if there is one.
std::optional<Expr> exact_quotient(const Expr& dividend, const Expr& divisor);

// A common factor of two sizes: the greatest when both are single terms, else possibly 1.
Expr common_factor(const Expr& a, const Expr& b);

// The size c with expr == c * axis + (terms without the axis). Empty if the axis also appears
// under a division or in a product.
std::optional<Expr> stride_of(const Expr& expr, int axis);

}  // namespace ferrite
