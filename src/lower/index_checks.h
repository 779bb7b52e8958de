#pragma once

#include "loop/body.h"

namespace ferrite {

// `value`, made to depend on each check in `coordinates` that neither it nor `offset` needs. An
// index into a broadcast or constant tensor changes no result, but must still be in range.
OpId after_checks(Body& body, OpId value, std::span<const Expr> coordinates,
                  const Expr& offset = 0);

}  // namespace ferrite
