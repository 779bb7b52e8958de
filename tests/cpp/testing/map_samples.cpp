#include <bit>

#include "support/text.h"
#include "testing/builder.h"
#include "testing/samples.h"

namespace ferrite::testing {
namespace {

using enum DType;
using K = OpKind;

LoopNest bias_gelu(DType type, const Expr& rows, const Expr& width) {
  Builder b({rows, width});
  const Value x = b.load(type, b.point()) + b.load(type, b.axis(1));
  const Value gate = b.add({.kind = K::NormalCdf,
                            .dtype = x.dtype(),
                            .args = {x.id, kNoOp, kNoOp},
                            .relaxed = is_half(type)});
  b.store(type, b.point(), x * gate * b.load(type, b.axis(0)));
  return b.finish();
}

LoopNest scalar() {
  Builder b({});
  b.store(F32, 0, b.load(F32, 0) * b.load(F32, 2));
  return b.finish();
}

// Symbols that are not extents: a stride, an offset and the bits of a float.
LoopNest strided_scale() {
  Builder b({size(0), size(1)});
  const Value bits = b.index(Expr::symbol(4));
  const Value scale = b.add({.kind = K::Bits, .dtype = F64, .args = {bits.id, kNoOp, kNoOp}});
  const Value x = b.load(F32, b.axis(0) * size(2) + b.axis(1) + size(3));
  b.store(F32, b.point(), x * scale.to(F32));
  return b.finish();
}

LoopNest in_place(const Expr& count) {
  Builder b({count});
  const Value x = b.load(F32, b.point());
  b.store(F32, b.point(), x + b.load(F16, 2 * b.point()), {.buffer = b.buffer_of(x)});
  b.store(F32, b.point(), x * b.load(F32, count - 1 - b.point()));
  return b.finish();
}

LoopNest rotary(DType type, const Expr& rows, const Expr& half) {
  Builder b({rows, 3, 2 * half});
  const Value x = b.load(type, b.point());
  const Value upper = b.inside(b.axis(2) - half);
  const int source = b.buffer_of(x);
  const Value low = b.load(type, b.point() - half, {upper, source});
  const Value high = b.load(type, b.point() + half, {apply(K::Not, upper), source});
  const Value angle = b.load(type, b.axis(0) * 2 * half + b.axis(2));
  b.store(type, b.point(), x + apply(K::Select, upper, low, apply(K::Neg, high)) * angle);
  return b.finish();
}

LoopNest pad_and_masked_store() {
  Builder b({9, 37});
  const Value within = apply(K::And, b.inside(b.axis(1) - 2), b.inside(33 - b.axis(1)));
  const Value x = b.load(F32, b.axis(0) * 32 + b.axis(1) - 2, {within});
  const Value padded = apply(K::Select, within, x, x.like(-7));
  b.store(F32, b.point(), padded);
  b.store(BF16, b.point(), padded, {b.load(Bool, b.point())});
  return b.finish();
}

// [6, 4] read as [4, 6] transposed: no refinement removes the divisions.
LoopNest divisions(const Expr& rows, const Expr& width) {
  Builder b({rows, width});
  const Expr flat = b.point();
  const Value x = b.load(F32, mod(flat, rows) * width + floor_div(flat, rows));
  const Value rolled = b.load(F32, mod(b.axis(1) - 3, width) + min(b.axis(0), 2) * width);
  b.store(F32, flat, x + rolled);
  b.store(I64, flat, b.index(floor_div(b.axis(1) - 5, 3) + max(b.axis(0) - 2, 0)));
  return b.finish();
}

LoopNest transpose_add(DType type, const Expr& batch, const Expr& rows, const Expr& width) {
  Builder b({batch, rows, width});
  const Expr turned = (b.axis(0) * width + b.axis(2)) * rows + b.axis(1);
  b.store(type, b.point(), b.load(type, b.point()) + b.load(type, turned));
  return b.finish();
}

LoopNest embedding(DType type, const Expr& count, const Expr& width, const Expr& table) {
  Builder b({count, width});
  const Expr id = b.checked(b.load(I64, b.axis(0)), table);
  b.store(type, b.point(), b.load(type, id * width + b.axis(1)));
  return b.finish();
}

LoopNest gather_elements() {
  Builder b({5, 67});
  const Expr id = b.checked(b.load(I32, b.point()), 19);
  b.store(F16, b.point(), b.load(F16, b.axis(0) * 19 + id));
  return b.finish();
}

LoopNest scatter_add(DType type, const Expr& count, const Expr& width) {
  Builder b({count, width});
  const Expr id = b.checked(b.load(I64, b.axis(0)), 7);
  b.atomic_add(id * width + b.axis(1), b.load(type, b.point()));
  b.atomic_add(b.checked(b.load(I32, b.point()), 50), b.load(I32, b.point()));
  return b.finish();
}

// Of the bits of floats, and of whole rows.
LoopNest scatter_max(const Expr& count, const Expr& width) {
  Builder b({count, width});
  const Expr id = b.checked(b.load(I64, b.axis(0)), 7);
  const Value bits =
      b.add({.kind = K::Bits, .dtype = I32, .args = {b.load(F32, b.point()).id, kNoOp, kNoOp}});
  b.add({.kind = K::AtomicMax,
         .dtype = I32,
         .args = {bits.id, kNoOp, kNoOp},
         .index = {id * width + b.axis(1)},
         .ref = 2,
         .stored = I32});
  return b.finish();
}

// Whole rows are left out, and all the rest can go a pack at a time.
LoopNest masked_scatter_add(const Expr& count) {
  Builder b({count, 24});
  const Value wanted = b.load(Bool, b.axis(0));
  const Expr id = b.checked(b.load(I64, b.axis(0)), 7);
  b.add({.kind = K::AtomicAdd,
         .args = {b.load(BF16, b.point(), {wanted}).id, kNoOp, kNoOp},
         .mask = wanted.id,
         .index = {id * 24 + b.axis(1)},
         .ref = 3});
  return b.finish();
}

LoopNest silu() {
  Builder b({500});
  const Value x = b.load(BF16, b.point());
  const Value large = x * x * x * x.like(-8);
  const Value sum = x.like(1) + apply(K::Exp, apply(K::Neg, large));
  b.store(BF16, b.point(),
          b.add({.kind = K::Div, .args = {large.id, sum.id, kNoOp}, .relaxed = true}));
  return b.finish();
}

LoopNest dropout(const Expr& rows, const Expr& width) {
  Builder b({rows, width});
  const Value seed = b.load(I64, 0);
  const Value draw = b.random(seed, 3, b.point());
  const Value keep = apply(K::Lt, draw, draw.like(0.7));
  const Value x = b.load(F32, b.point());
  b.store(F32, b.point(), apply(K::Select, keep, x, x.like(0)));
  b.store(Bool, b.point(), keep);
  b.store(F32, b.point(), b.random(seed, 4, b.axis(1) * rows + b.axis(0)));
  return b.finish();
}

LoopNest casts_from(DType from) {
  Builder b({83});
  Value x = b.load(from, b.point());
  // A float outside the integer's range has no defined result.
  if (is_float(from)) x = apply(K::Abs, x) * x.like(32);
  for (const DType to : {Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64})
    b.store(to, b.point(), x);
  return b.finish();
}

LoopNest rounding() {
  Builder b({133});
  const Value x = b.load(F32, b.point());
  for (const DType half : {F16, BF16}) b.store(F32, b.point(), b.rounded(x, half));
  return b.finish();
}

LoopNest integer_arithmetic(DType type) {
  Builder b({77});
  const Value x = b.load(type, b.point());
  const Value y = b.load(type, b.point());
  const Value divisor = b.add({.kind = K::CheckDivisor,
                               .dtype = type,
                               .args = {apply(K::Or, y, y.like(1)).id, kNoOp, kNoOp}});
  const auto keep = [&](Value value) { b.store(value.dtype(), b.point(), value); };
  for (const K kind : {K::Neg, K::Abs, K::Not}) keep(apply(kind, x));
  for (const K kind : {K::Add, K::Sub, K::Mul, K::Min, K::Max, K::Xor, K::Eq, K::Lt, K::Le}) {
    keep(apply(kind, x, y));
  }
  for (const K kind : {K::ShiftLeft, K::ShiftRight})
    keep(apply(kind, x, apply(K::And, y, y.like(7))));
  for (const K kind : {K::TruncDiv, K::TruncRem}) keep(apply(kind, x, divisor));
  return b.finish();
}

LoopNest float_arithmetic(DType type) {
  Builder b({45});
  const Value x = b.load(type, b.point());
  const Value y = b.load(type, b.point());
  const Value nan_if_negative = apply(K::Sqrt, y);
  const auto keep = [&](Value value) { b.store(value.dtype(), b.point(), value); };
  for (const K kind : {K::Min, K::Max, K::Eq, K::Ne, K::Lt, K::Le}) {
    keep(apply(kind, x, nan_if_negative));
  }
  for (int kind = static_cast<int>(K::Div); kind <= static_cast<int>(K::NormalCdf); ++kind) {
    const K function = static_cast<K>(kind);
    keep(apply(function, x, function < K::Floor ? y : Value{}, function == K::Fma ? x : Value{}));
  }
  return b.finish();
}

}  // namespace

std::vector<Sample> map_samples() {
  const std::vector<Shape> matrices{{5, 64}, {33, 197}, {300, 3}, {1, 1}, {0, 16}, {4, 0}};
  const auto half = std::bit_cast<int64_t>(0.5);
  std::vector<Sample> list{
      {"scalar", scalar()},
      {"bias_gelu_f32", bias_gelu(F32, 70, 512)},
      {"bias_gelu_bf16", bias_gelu(BF16, 9, 1024)},
      {"bias_gelu_f16_odd", bias_gelu(F16, 13, 197)},
      {"bias_gelu_f64_narrow", bias_gelu(F64, 301, 3)},
      {"bias_gelu_symbolic", bias_gelu(BF16, size(0), size(1)), matrices},
      {"strided_scale", strided_scale(), {{6, 32, 48, 16, half}, {7, 30, 31, 1, half}}},
      {"in_place", in_place(size(0)), {{4096}, {1001}, {1}, {0}}},
      {"rotary", rotary(BF16, 11, 32)},
      {"rotary_symbolic", rotary(F32, size(0), size(1)), {{4, 16}, {5, 7}, {0, 2}}},
      {"pad_and_masked_store", pad_and_masked_store()},
      {"divisions", divisions(6, 4)},
      {"divisions_symbolic", divisions(size(0), size(1)), {{16, 24}, {7, 33}, {1, 1}, {0, 3}}},
      {"transpose_add", transpose_add(BF16, 2, 128, 64)},
      {"transpose_add_odd", transpose_add(F32, 3, 45, 71)},
      {"transpose_add_symbolic", transpose_add(F32, 2, size(0), size(1)), matrices},
      {"embedding", embedding(BF16, 40, 96, 100)},
      {"embedding_symbolic", embedding(F32, size(0), size(1), size(2)), {{9, 32, 50}, {4, 7, 1}}},
      {"gather_elements", gather_elements()},
      {"scatter_add", scatter_add(F32, 50, 40)},
      {"scatter_add_symbolic", scatter_add(F64, size(0), size(1)), {{30, 9}, {0, 4}}},
      {"masked_scatter_add", masked_scatter_add(size(0)), {{900}, {3}, {0}}},
      {"scatter_max", scatter_max(41, 20)},
      {"silu", silu()},
      {"dropout", dropout(6, 64)},
      {"dropout_symbolic", dropout(size(0), size(1)), {{5, 64}, {7, 19}}},
      {"rounding", rounding()},
  };
  for (const DType type : {Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64}) {
    list.push_back({cat("casts_from_", name_of(type)), casts_from(type)});
  }
  for (const DType type : {U8, I8, I16, I32, I64}) {
    list.push_back({cat("arithmetic_", name_of(type)), integer_arithmetic(type)});
  }
  for (const DType type : {F32, F64}) {
    list.push_back({cat("arithmetic_", name_of(type)), float_arithmetic(type)});
  }
  return list;
}

}  // namespace ferrite::testing
