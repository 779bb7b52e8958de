#include "lower/index_checks.h"

namespace ferrite {
namespace {

std::vector<OpId> checks_in(std::span<const Expr> coordinates) {
  return Op{.index = {coordinates.begin(), coordinates.end()}}.inputs();
}

}  // namespace

OpId after_checks(Body& body, OpId value, std::span<const Expr> coordinates, const Expr& offset) {
  const std::vector<OpId> checks = checks_in(coordinates);
  if (checks.empty()) return value;
  std::vector<OpId> roots = checks_in({&offset, 1});
  roots.push_back(value);
  const std::vector<bool> needed = needed_by(body, roots);
  for (const OpId check : checks) {
    if (needed[check]) continue;
    const OpId passed = body.apply(OpKind::Le, body.integer(DType::I64, 0), check);
    // Any constant but `value` itself, with which the selection would fold away.
    const OpId zero = body.integer(body[value].dtype, 0);
    const OpId never = value == zero ? body.integer(body[value].dtype, 1) : zero;
    value = body.apply(OpKind::Select, passed, value, never);
  }
  return value;
}

}  // namespace ferrite
