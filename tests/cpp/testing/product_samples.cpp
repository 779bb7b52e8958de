#include <cmath>

#include "ir/attention_nest.h"
#include "testing/builder.h"
#include "testing/samples.h"

namespace ferrite::testing {
namespace {

using enum DType;

// The weights of these samples are exact in a half type, so rounding them changes nothing.
Value dot(Builder& b, DType type, Value terms) {
  return b.add({.kind = OpKind::Reduce,
                .args = {terms.id, kNoOp, kNoOp},
                .ref = static_cast<int>(Reducer::Dot),
                .stored = type});
}

LoopNest gated(DType type, bool is_along_k, const Expr& rows, const Expr& columns, const Expr& k) {
  Builder b({2, rows, columns}, {k});
  const Expr place = is_along_k ? b.axis(2) * k + b.axis(3) : b.axis(3) * columns + b.axis(2);
  const Value x = b.load(type, (b.axis(0) * rows + b.axis(1)) * k + b.axis(3));
  const Value gate = dot(b, type, x * b.load(type, place + b.axis(0) * columns * k));
  const Value up = dot(b, type, x * b.load(U8, place).to(F32));
  b.store(F32, b.row(), up / (apply(OpKind::Abs, gate) + b.load(F32, b.row()) + gate.like(9)));
  return b.finish();
}

// Two weights in a byte, a zero point for each group, and a sum into the result.
LoopNest packed(const Expr& rows, int64_t columns, int64_t groups) {
  constexpr int64_t kBytes = 32;
  Builder b({rows, columns}, {groups, kBytes});
  const Expr k = b.column() * 2, group = b.axis(1) * groups + b.axis(2);
  const Value byte = b.load(U8, group * kBytes + b.axis(3)), zero = b.load(I8, group).to(F32);
  const Value even = b.load(BF16, b.axis(0) * groups * kBytes * 2 + k);
  const Value odd =
      b.load(BF16, b.axis(0) * groups * kBytes * 2 + k + 1, {.buffer = b.buffer_of(even)});
  const Value low = apply(OpKind::And, byte, byte.like(15)).to(F32) - zero.like(3);
  const Value high = apply(OpKind::ShiftRight, byte, byte.like(4)).to(F32) - zero;
  const Value before = b.load(F32, b.row());
  b.store(F32, b.row(), before + dot(b, BF16, even * low + odd * high),
          {.buffer = b.buffer_of(before)});
  return b.finish();
}

// Two weights side by side, after a "norm" that is exact: it halves a row that is mostly positive.
LoopNest normed(int64_t rows, int64_t k) {
  constexpr int64_t kFirst = 64, kSecond = 21;
  Builder b({rows, kFirst + kSecond}, {k});
  const Expr past = b.axis(1) - kFirst;
  const Value x = b.load(BF16, b.axis(0) * k + b.axis(2));
  const Value positives = b.reduce(Reducer::Sum, apply(OpKind::Lt, x.like(0), x).to(F32));
  const Value scale =
      apply(OpKind::Select, apply(OpKind::Lt, x.like(0.5 * static_cast<double>(k)), positives),
            x.like(0.5), x.like(1));
  const Value is_first = b.inside(-past - 1), is_second = b.inside(past);
  const Value first = b.load(BF16, b.axis(1) * k + b.axis(2), {.mask = is_first});
  const Value second = b.load(BF16, past * k + b.axis(2), {.mask = is_second});
  const Value sum = dot(b, BF16, x * scale * apply(OpKind::Select, is_first, first, second));
  b.store(F32, b.axis(0) * kFirst + b.axis(1), sum, {.mask = is_first});
  b.store(F32, b.axis(0) * kSecond + past, sum + sum, {.mask = is_second});
  return b.finish();
}

// Row i sees the keys from 9 * i to 70 past that, and the last few. `fill` hides the others.
LoopNest attention(DType type, const Expr& rows, const Expr& keys, int depth, int width,
                   double fill) {
  Builder b({2, rows, width}, {keys, depth});
  const Expr head = b.axis(0), row = b.axis(1), key = b.axis(3), at = head * keys + key;
  const Value query = b.load(type, (head * rows + row) * depth + b.axis(4));
  const Value product = b.add({.kind = OpKind::Contract,
                               .args = {query.id, b.load(type, at * depth + b.axis(4)).id, kNoOp},
                               .stored = type});
  const Value near = apply(OpKind::And, b.inside(key - row * 9), b.inside(row * 9 + 70 - key));
  const Value seen = apply(OpKind::Or, near, b.inside(key - max(keys - 3, 90)));
  const Value score =
      apply(OpKind::Select, seen, product / product.like(depth), product.like(fill));
  const Value value = b.load(type, at * width + b.axis(2));
  const Value sum =
      b.add({.kind = OpKind::Attend, .args = {score.id, value.id, product.id}, .stored = type});
  b.store(BF16, b.row(), sum / b.part(sum, kDivisor, F32));
  b.store(F32, head * rows + row,
          b.part(sum, kGreatestScore, F32) + apply(OpKind::Log, b.part(sum, kSumOfWeights, F32)));
  return b.finish();
}

}  // namespace

std::vector<Sample> product_samples() {
  const Expr m = size(0), n = size(1), keys = Expr::symbol(1, 1);
  return {
      {"few_rows", gated(BF16, true, m, 21, n), {{3, 200}, {18, 37}, {1, 0}}},
      {"few_rows_along_columns", gated(F16, false, 5, m, 72), {{80}, {13}}},
      {"few_rows_fp32", gated(F32, true, 6, 9, 100)},
      {"few_rows_packed", packed(11, 24, 3)},
      {"few_rows_split", packed(1, 8, 140)},
      {"few_rows_normed", normed(3, 264)},
      {"few_queries", attention(BF16, 3, 2200, 8, 8, -HUGE_VAL)},
      {"few_queries_ragged",
       attention(F16, Expr::symbol(0, 1, 16), keys, 9, 3, -3.3e38),
       {{11, 77}, {16, 20}}},
      {"tiled_attention", attention(F16, m, keys, 5, 3, -3.3e38), {{11, 77}, {19, 20}}},
  };
}

}  // namespace ferrite::testing
