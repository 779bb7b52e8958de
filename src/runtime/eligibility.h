#pragma once

#include "sym/expr.h"

namespace ferrite {

// When a fused kernel may run in place of its unfused parts.
struct Eligibility {
  Expr surplus = 0;           // only while this size is not negative
  bool needs_guards = false;  // only in launches that pass all the kernel's guards
  bool is_timed = true;       // only if it is the faster

  static Eligibility never() { return {.surplus = -1}; }
};

}  // namespace ferrite
