#include "ir/body.h"

#include <algorithm>
#include <cstdio>

#include "ir/integer_bounds.h"
#include "support/error.h"
#include "sym/bounds.h"

namespace ferrite {
namespace {

int64_t wrapped(DType type, int64_t value) {
  switch (type) {
    case DType::Bool: return value != 0 ? 1 : 0;
    case DType::U8: return static_cast<uint8_t>(value);
    case DType::I8: return static_cast<int8_t>(value);
    case DType::I16: return static_cast<int16_t>(value);
    case DType::I32: return static_cast<int32_t>(value);
    default: return value;
  }
}

// What an operation on two integers gives, before it wraps.
std::optional<int64_t> folded(OpKind kind, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a), y = static_cast<uint64_t>(b);
  switch (kind) {
    case OpKind::Add: return x + y;
    case OpKind::Sub: return x - y;
    case OpKind::Mul: return x * y;
    case OpKind::Eq: return a == b;
    case OpKind::Ne: return a != b;
    case OpKind::Lt: return a < b;
    case OpKind::Le: return a <= b;
    default: return std::nullopt;
  }
}

// Whether a half type holds each value of this operation exactly, as it does a quantised weight's.
bool is_exact_in(DType half, const Body& body, const Op& op) {
  if (op.kind != OpKind::Cast || is_float(body[op.args[0]].dtype)) return false;
  const int64_t most = half == DType::BF16 ? 1 << 8 : 1 << 11;
  return encloses({-most, most}, bounds_of(body, op.args[0]));
}

}  // namespace

OpId Body::add(Op op) {
  if (op.mask != kNoOp && ops_[op.mask].kind == OpKind::Constant && ops_[op.mask].integer != 0) {
    op.mask = kNoOp;
  }
  if (const OpId simpler = simplified(op); simpler != kNoOp) return simpler;
  const uint64_t hash = hash_of(op);
  const auto [first, last] = by_hash_.equal_range(hash);
  for (auto it = first; it != last && !op.writes(); ++it) {
    if (ops_[it->second] == op) return it->second;
  }
  by_hash_.emplace(hash, size());
  ops_.push_back(std::move(op));
  return size() - 1;
}

OpId Body::simplified(const Op& op) {
  const auto [a, b, c] = op.args;
  const auto is_constant = [&](OpId id) { return ops_[id].kind == OpKind::Constant; };
  const auto is_one = [&](OpId id) {
    return is_constant(id) && (is_float(op.dtype) ? ops_[id].real == 1 : ops_[id].integer == 1);
  };
  if (b != kNoOp && is_constant(a) && is_constant(b) && is_integer(ops_[a].dtype)) {
    if (const auto value = folded(op.kind, ops_[a].integer, ops_[b].integer))
      return integer(op.dtype, *value);
  }
  switch (op.kind) {
    case OpKind::Lt: {  // such as the test for a negative index
      if (!is_integer(ops_[a].dtype) || !is_constant(b)) return kNoOp;
      return bounds_of(*this, a).low >= ops_[b].integer ? integer(DType::Bool, 0) : kNoOp;
    }
    case OpKind::Round:
      return is_half(op.stored) && is_exact_in(op.stored, *this, ops_[a]) ? a : kNoOp;
    case OpKind::Index:
      return op.index[0].is_constant() ? integer(DType::I64, op.index[0].constant()) : kNoOp;
    case OpKind::Inside:
      if (is_nonnegative(op.index[0])) return integer(DType::Bool, 1);
      return is_at_most(op.index[0], -1) ? integer(DType::Bool, 0) : kNoOp;
    case OpKind::Cast:
      if (ops_[a].dtype == op.dtype) return a;
      if (!is_constant(a)) return kNoOp;
      if (!is_float(ops_[a].dtype)) return integer(op.dtype, ops_[a].integer);
      return is_float(op.dtype) ? constant(op.dtype, ops_[a].real) : kNoOp;
    case OpKind::Select:
      if (b == c) return b;
      if (!is_constant(a)) return kNoOp;
      return ops_[a].integer != 0 ? b : c;
    case OpKind::Not:
      return op.dtype == DType::Bool && is_constant(a) ? integer(DType::Bool, 1 - ops_[a].integer)
                                                       : kNoOp;
    case OpKind::And:
      if (op.dtype != DType::Bool) return kNoOp;
      if (is_constant(a)) return ops_[a].integer != 0 ? b : a;
      if (is_constant(b)) return ops_[b].integer != 0 ? a : b;
      return a == b ? a : kNoOp;
    case OpKind::Or:
      if (op.dtype != DType::Bool) return kNoOp;
      if (is_constant(a)) return ops_[a].integer != 0 ? a : b;
      if (is_constant(b)) return ops_[b].integer != 0 ? b : a;
      return kNoOp;
    case OpKind::Mul:
      if (is_one(a)) return b;
      return is_one(b) ? a : kNoOp;
    case OpKind::Div: return is_one(b) ? a : kNoOp;
    case OpKind::CheckDivisor: return is_constant(a) && ops_[a].integer != 0 ? a : kNoOp;
    default: return kNoOp;
  }
}

OpId Body::constant(DType type, double value) {
  if (!is_float(type)) return integer(type, static_cast<int64_t>(value));
  const double real = type == DType::F32 ? static_cast<float>(value) : value;
  return add({.kind = OpKind::Constant, .dtype = type, .real = real});
}

OpId Body::integer(DType type, int64_t value) {
  if (type == DType::F32) return constant(type, static_cast<float>(value));
  if (type == DType::F64) return constant(type, static_cast<double>(value));
  return add({.kind = OpKind::Constant, .dtype = type, .integer = wrapped(type, value)});
}

OpId Body::apply(OpKind kind, OpId a, OpId b, OpId c) {
  const DType operand = ops_[kind == OpKind::Select ? b : a].dtype;
  for (const OpId other : {b, c}) {
    FERRITE_ASSERT(other == kNoOp || ops_[other].dtype == operand, name_of(kind));
  }
  const bool compares = kind >= OpKind::Eq && kind <= OpKind::Le;
  return add({.kind = kind, .dtype = compares ? DType::Bool : operand, .args = {a, b, c}});
}

OpId Body::cast(OpId value, DType type) {
  return add({.kind = OpKind::Cast, .dtype = type, .args = {value, kNoOp, kNoOp}});
}

OpId Body::both(OpId a, OpId b) {
  if (a == kNoOp || b == kNoOp) return std::max(a, b);
  return apply(OpKind::And, a, b);
}

bool Body::has(OpKind kind) const {
  return std::any_of(begin(), end(), [&](const Op& op) { return op.kind == kind; });
}

bool Body::has_atomics() const { return std::ranges::any_of(ops_, &Op::is_atomic); }

Copier::Copier(const Body& from, std::vector<Expr> axes,
               const std::unordered_map<int, Expr>* symbols)
    : from_(from),
      axes_(std::move(axes)),
      copies_(from.size(), kNoOp),
      substitution_([this, symbols](const AtomNode& leaf) -> std::optional<Expr> {
        if (leaf.kind == AtomKind::Axis) return axes_.at(leaf.id);
        if (leaf.kind == AtomKind::Loaded) {
          if (indices_.contains(leaf.id)) return indices_.at(leaf.id);
          return Expr::loaded(copies_[leaf.id], substitution_(leaf.b));
        }
        if (symbols != nullptr) return symbols->at(leaf.id);
        return std::nullopt;
      }) {}

Op Copier::translate(OpId id) {
  Op op = from_[id];
  for (OpId& arg : op.args) arg = (*this)[arg];
  op.mask = (*this)[op.mask];
  for (Expr& expr : op.index) expr = substitution_(expr);
  return op;
}

OpId Copier::copy(OpId id, Body& to) {
  if (copies_[id] != kNoOp) return copies_[id];
  const auto bound = [&](OpId other) { return copies_[other] != kNoOp; };
  const std::vector<bool> needed = needed_by(from_, {id}, bound);
  for (OpId next = 0; next <= id; ++next) {
    if (needed[next] && !bound(next)) bind(next, to.add(translate(next)));
  }
  return copies_[id];
}

void Copier::copy_all(Body& to) {
  for (OpId id = 0; id < from_.size(); ++id) bind(id, to.add(translate(id)));
}

std::vector<bool> needed_by(const Body& body, const std::vector<OpId>& roots,
                            const std::function<bool(OpId)>& stop) {
  std::vector<bool> needed(body.size());
  for (const OpId root : roots) needed[root] = true;
  for (OpId id = body.size(); id-- > 0;) {
    if (!needed[id] || (stop && stop(id))) continue;
    for (const OpId input : body[id].inputs()) needed[input] = true;
  }
  return needed;
}

std::vector<OpId> writes_of(const Body& body) {
  std::vector<OpId> writes;
  for (OpId id = 0; id < body.size(); ++id) {
    if (body[id].writes()) writes.push_back(id);
  }
  return writes;
}

void append(std::string& out, const Body& body) {
  for (OpId id = 0; id < body.size(); ++id) {
    const Op& op = body[id];
    std::vector<std::string> operands;
    if (op.kind == OpKind::Constant) {
      std::array<char, 32> real{};
      std::snprintf(real.data(), real.size(), "%.17g", op.real);
      operands.push_back(is_float(op.dtype) ? std::string(real.data()) : cat(op.integer));
    }
    if (op.accesses_memory()) operands.push_back(cat("b", op.ref, ": ", name_of(op.stored)));
    if (op.kind == OpKind::Round || op.multiplies_matrices())
      operands.emplace_back(name_of(op.stored));
    if (op.kind == OpKind::Read || op.kind == OpKind::Part) operands.push_back(cat(op.ref));
    if (op.kind == OpKind::Random) operands.push_back(cat("stream ", op.integer));
    if (op.kind == OpKind::Reduce || op.kind == OpKind::Scan || op.kind == OpKind::ReduceColumns) {
      operands.emplace_back(name_of(op.reducer()));
    }
    if (!op.index.empty()) operands.push_back(cat("[", join(op.index), "]"));
    for (const OpId arg : op.args) {
      if (arg != kNoOp) operands.push_back(cat("%", arg));
    }
    out += cat("  %", id, ": ", name_of(op.dtype), " = ", op.relaxed ? "~" : "", name_of(op.kind),
               "(", join(operands), ")", op.mask != kNoOp ? cat(" if %", op.mask) : "", "\n");
  }
}

}  // namespace ferrite
