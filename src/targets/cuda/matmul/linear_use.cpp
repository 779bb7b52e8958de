#include "targets/cuda/matmul/linear_use.h"

#include <cmath>

namespace ferrite::cuda {
namespace {

// How much of each of the two values a sum holds.
struct Shares {
  double first = 0, second = 0;

  Shares operator+(Shares other) const { return {first + other.first, second + other.second}; }
  Shares operator*(double factor) const { return {first * factor, second * factor}; }
};

// Empty unless the operation is linear in its arguments.
std::optional<Shares> shares_after(const Body& body, const Op& op, const std::vector<Shares>& of) {
  const auto [a, b, c] = op.args;
  if (op.kind == OpKind::Add) return of[a] + of[b];
  if (op.kind == OpKind::Sub) return of[a] + of[b] * -1;
  if (op.kind != OpKind::Mul && op.kind != OpKind::Fma) return std::nullopt;
  for (const auto& [factor, value] : {std::pair{a, b}, {b, a}}) {
    const double real = body[factor].real;
    if (body[factor].kind == OpKind::Constant && std::isnormal(real))
      return of[value] * real + (c == kNoOp ? Shares{} : of[c]);
  }
  return std::nullopt;
}

}  // namespace

std::optional<double> factor_of_second(const Body& body, OpId first, OpId second) {
  std::vector<Shares> shares(body.size());
  shares[first] = {1, 0};
  shares[second] = {0, 1};
  std::optional<double> factor;
  for (OpId id = 0; id < body.size(); ++id) {
    if (const std::optional<Shares> own = shares_after(body, body[id], shares)) {
      shares[id] = *own;
      continue;
    }
    for (const OpId input : body[id].inputs()) {
      const Shares& used = shares[input];
      if (used.first == 0 && used.second == 0) continue;
      const double ratio = used.second / used.first;
      // Any other share of the first could overflow where the program's own sum does not.
      if (std::abs(used.first) != 1 || factor.value_or(ratio) != ratio) return std::nullopt;
      factor = ratio;
    }
  }
  return factor;
}

}  // namespace ferrite::cuda
