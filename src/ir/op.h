#pragma once

#include <array>
#include <string_view>
#include <vector>

#include "support/dtype.h"
#include "sym/expr.h"

namespace ferrite {

using OpId = int;
inline constexpr OpId kNoOp = -1;

// Operands have the result's type unless noted. Integers wrap. Each name is also that of the
// helper function that generated source calls.
// clang-format off
#define FERRITE_ARITHMETIC(X)                                                                   \
  /* any number */                                                                              \
  X(Neg, "neg") X(Abs, "absolute") X(Add, "add") X(Sub, "sub") X(Mul, "mul")                    \
  /* any type, propagating NaN */                                                               \
  X(Min, "minimum") X(Max, "maximum")                                                           \
  /* any type, giving bool */                                                                   \
  X(Eq, "eq") X(Ne, "ne") X(Lt, "lt") X(Le, "le")                                               \
  /* (bool, any, any) */                                                                        \
  X(Select, "choose")                                                                           \
  /* bool and integers */                                                                       \
  X(Not, "bit_not") X(And, "bit_and") X(Or, "bit_or") X(Xor, "bit_xor")                         \
  /* integers: a shift count lies in [0, bits); x / 0 and lowest / -1 must not trap */          \
  X(ShiftLeft, "shift_left") X(ShiftRight, "shift_right")                                       \
  X(TruncDiv, "trunc_div") X(TruncRem, "trunc_rem")                                             \
  /* floats */                                                                                  \
  X(Div, "divide") X(Fma, "fused_multiply_add") X(Fmod, "f_fmod") X(Pow, "f_pow")               \
  X(Atan2, "f_atan2") X(CopySign, "f_copysign") X(Hypot, "f_hypot")                             \
  X(Floor, "f_floor") X(Ceil, "f_ceil") X(Trunc, "f_trunc") X(Rint, "f_rint")                   \
  X(Sqrt, "f_sqrt") X(Rsqrt, "f_rsqrt") X(Exp, "f_exp") X(Exp2, "f_exp2") X(Expm1, "f_expm1")   \
  X(Log, "f_log") X(Log2, "f_log2") X(Log10, "f_log10") X(Log1p, "f_log1p")                     \
  X(Sin, "f_sin") X(Cos, "f_cos") X(Tan, "f_tan") X(Asin, "f_asin") X(Acos, "f_acos")           \
  X(Atan, "f_atan") X(Sinh, "f_sinh") X(Cosh, "f_cosh") X(Tanh, "f_tanh")                       \
  X(Asinh, "f_asinh") X(Acosh, "f_acosh") X(Atanh, "f_atanh")                                   \
  X(Erf, "f_erf") X(Erfc, "f_erfc") X(Lgamma, "f_lgamma")                                       \
  /* (1 + erf(x / sqrt 2)) / 2, the heart of GELU */                                            \
  X(NormalCdf, "f_normal_cdf")
// clang-format on

enum class OpKind : uint8_t {
  Constant,  // `real` for floats, else `integer`
  Index,     // index[0] as an i64
  Inside,    // index[0] >= 0
  Bits,      // the bits of args[0], a float or an integer, as the other type of its width
  Cast,      // args[0] converted as in C++; to bool is != 0
  Round,     // the f32 args[0] rounded to the narrow float `stored`

  Read,  // element index[...] of stage `ref`; only before stages become loop nests
  Load,  // buffer `ref` of type `stored` at offset index[0]; unspecified where masked off
  // Draw number n = index[0] of stream `integer` under the i64 seed args[0], an f32 in [0, 1): the
  // top 24 bits of word n % 4 of Philox4x32-10, with key seed and counter (n / 4 as 64 bits,
  // stream, 0).
  Random,

  // Until inlining is done, a check's `integer` may hold a tag: see lower/index_checks.h.
  CheckIndex,    // the i64 args[0], which must lie in [0, index[0]); 0 after a fault or masked off
  CheckDivisor,  // the integer args[0], which must not be 0 where eager would raise
  CheckProbability,  // the float args[0], which must lie in [0, 1]

  Reduce,     // component 0 of reducer `ref` over the inner axes; args hold one element's state
  Part,       // component `ref` of the Reduce or Attend args[0]
  Scan,       // as Reduce, but of the inclusive prefix at each point of the inner axes
  ColumnSum,  // the sum of args[0] over the outer axes
  // In a matmul's nest, the sum of args[0] over the batches and the rows, axes 0 and 1. If
  // `integer` is positive, only over the block of that many rows in which the point lies.
  SumOverRows,
  // Likewise the Sum or Max `ref` of args[0] over the block of `integer` columns, along axis 2, and
  // of index[0] rows, in which the point lies.
  ReduceColumns,

  // These make a nest attention, which has no other reduction: see attention_nest.h. The factors of
  // each may be rounded to `stored`, as the program's own were.
  Contract,  // the sum of args[0] * args[1] over the last axis
  // The sum over the keys of exp(args[0] - its greatest) * args[1]. args[2] is the Contract.
  // Where `mask` is false, as under dropout, a key counts only in the sum of the weights.
  Attend,
  // In place of an Attend, in a backward: the sum over the keys of args[0] * args[1]. args[0] may
  // be a function of several Contracts.
  Weigh,

  Store,  // args[0] into buffer `ref` of type `stored` at offset index[0]
  // As Store, but adds; offsets may repeat. Never of a half type or bool. An integer one yields
  // what the element held before.
  AtomicAdd,
  AtomicMax,  // likewise keeps the greater, of an i32 or an i64, and yields nothing

#define FERRITE_ENUMERATOR(kind, name) kind,
  FERRITE_ARITHMETIC(FERRITE_ENUMERATOR)
#undef FERRITE_ENUMERATOR
};

// A reducer merges states. An element enters as a state of its own, so partial results merge by
// the same rule.
enum class Reducer : uint8_t {
  Sum,
  // A matmul's Sum: see contraction.h. Its products need not be rounded, and their factors may be,
  // to the operation's `stored`. A relaxed one of fp8 may sum in the tensor cores' own precision,
  // and one of f32 may round its factors to TF32.
  Dot,
  Product,
  Max,  // propagates NaN; "any" on bool
  Min,
  LogAddExp,  // only in a Scan
  // Only in a Scan of integers along a row of a fixed length, where it stands for no prefix: the
  // n-th point gets the n-th greatest element.
  Sorted,
  // Only in a Scan. (b, a) is the function h -> a * h + b, and these compose. So the first
  // component follows the recurrence h[n] = a[n] * h[n - 1] + b[n], from 0.
  Affine,
  ArgMax,   // (value, i64 position): NaN is greatest, and the lowest position wins a tie
  ArgMin,   // likewise, NaN is least
  Welford,  // (mean, sum of squared deviations, count); an element is (x, 0, 1)
  Softmax,  // (max, sum of exp(x - max)); an element is (x, 1). The sum is 0 if max is -inf.
};

// One scalar operation of a loop body.
struct Op {
  OpKind kind = OpKind::Constant;
  DType dtype = DType::F32;  // never a half type
  std::array<OpId, 3> args{kNoOp, kNoOp, kNoOp};
  OpId mask = kNoOp;  // where this bool is false, an access or a check does nothing
  std::vector<Expr> index{};
  int ref = 0;
  DType stored = DType::F32;
  double real = 0;
  int64_t integer = 0;
  bool relaxed = false;  // the result ends in a half type, so about 1e-5 of error is harmless

  bool is_atomic() const { return kind == OpKind::AtomicAdd || kind == OpKind::AtomicMax; }
  bool writes() const { return kind == OpKind::Store || is_atomic(); }
  bool accesses_memory() const { return kind == OpKind::Load || writes(); }
  bool is_check() const { return kind >= OpKind::CheckIndex && kind <= OpKind::CheckProbability; }
  // Only on the CPU does eager check a divisor.
  bool faults_everywhere() const { return is_check() && kind != OpKind::CheckDivisor; }
  bool is_arithmetic() const { return kind > OpKind::AtomicMax; }
  Reducer reducer() const { return static_cast<Reducer>(ref); }
  bool sorts() const { return kind == OpKind::Scan && reducer() == Reducer::Sorted; }
  bool multiplies_matrices() const {
    return kind == OpKind::Contract || kind == OpKind::Attend || kind == OpKind::Weigh ||
           (kind == OpKind::Reduce && reducer() == Reducer::Dot);
  }

  // Every operation whose value this one needs: arguments, mask and loaded indices.
  std::vector<OpId> inputs() const;
};

bool operator==(const Op& a, const Op& b);
uint64_t hash_of(const Op& op);

std::string_view name_of(OpKind kind);
std::string_view name_of(Reducer reducer);
int state_size(Reducer reducer);

// Whether an operation costs far more than an addition, so that its value is better kept than
// computed again.
bool is_expensive(OpKind kind);

}  // namespace ferrite
