#include "ir/op.h"

#include <bit>

#include "support/hash.h"
#include "sym/substitute.h"

namespace ferrite {

std::vector<OpId> Op::inputs() const {
  std::vector<OpId> ids;
  for (const OpId id : {args[0], args[1], args[2], mask}) {
    if (id != kNoOp) ids.push_back(id);
  }
  for (const Expr& expr : index) {
    if (!expr.mentions().loaded) continue;
    for_each_atom(expr, [&](const AtomNode& atom) {
      if (atom.kind == AtomKind::Loaded) ids.push_back(atom.id);
    });
  }
  return ids;
}

bool operator==(const Op& a, const Op& b) {
  // Bits, so that NaN equals itself and -0.0 differs from 0.0.
  return a.kind == b.kind && a.dtype == b.dtype && a.args == b.args && a.mask == b.mask &&
         a.ref == b.ref && a.stored == b.stored && a.integer == b.integer &&
         std::bit_cast<uint64_t>(a.real) == std::bit_cast<uint64_t>(b.real) &&
         a.relaxed == b.relaxed && a.index == b.index;
}

uint64_t hash_of(const Op& op) {
  uint64_t hash = mix(static_cast<uint64_t>(op.kind) + 1, static_cast<uint64_t>(op.dtype));
  for (const int value : {op.args[0], op.args[1], op.args[2], op.mask, op.ref}) {
    hash = mix(hash, value);
  }
  for (const Expr& expr : op.index) hash = mix(hash, expr.hash());
  return mix(mix(hash, op.integer), std::bit_cast<uint64_t>(op.real));
}

std::string_view name_of(OpKind kind) {
#define FERRITE_NAME(kind, name) name,
  static constexpr std::array kNames{"constant",
                                     "index",
                                     "inside",
                                     "bits",
                                     "cast",
                                     "round",
                                     "read",
                                     "load",
                                     "random",
                                     "check_index",
                                     "check_divisor",
                                     "check_probability",
                                     "reduce",
                                     "part",
                                     "scan",
                                     "column_sum",
                                     "sum_over_rows",
                                     "reduce_columns",
                                     "contract",
                                     "attend",
                                     "weigh",
                                     "store",
                                     "atomic_add",
                                     "atomic_max",
                                     FERRITE_ARITHMETIC(FERRITE_NAME)};
#undef FERRITE_NAME
  static_assert(kNames.size() == static_cast<size_t>(OpKind::NormalCdf) + 1);
  return kNames[static_cast<size_t>(kind)];
}

std::string_view name_of(Reducer reducer) {
  static constexpr std::array kNames{"Sum",    "Dot",       "Product", "Max",
                                     "Min",    "LogAddExp", "Sorted",  "Affine",
                                     "ArgMax", "ArgMin",    "Welford", "Softmax"};
  return kNames[static_cast<size_t>(reducer)];
}

int state_size(Reducer reducer) {
  if (reducer == Reducer::Welford) return 3;
  return reducer >= Reducer::Affine ? 2 : 1;
}

bool is_expensive(OpKind kind) {
  return kind >= OpKind::Exp || kind == OpKind::Random || kind == OpKind::Pow ||
         kind == OpKind::Atan2 || kind == OpKind::Fmod;
}

}  // namespace ferrite
