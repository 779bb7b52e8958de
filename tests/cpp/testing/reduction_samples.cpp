#include <cmath>

#include "testing/builder.h"
#include "testing/samples.h"

namespace ferrite::testing {
namespace {

using enum DType;
using K = OpKind;
using Extents = std::vector<Expr>;

// Whether a row's elements are neighbours in memory, or the rows are.
enum Layout : uint8_t { kRows, kColumns };

Expr offset_of(const Builder& b, Layout layout, const Extents& outer) {
  return layout == kRows ? b.point() : b.column() * product(outer) + b.row();
}

// Rows 1, 2, 3 and 4 hold -inf only, one +inf, one NaN, and -inf in their first 40 places.
Value with_specials(Builder& b, Value x) {
  const auto at = [&](const Expr& position, int64_t wanted) {
    return apply(K::Eq, b.index(position), b.index(wanted));
  };
  const auto put = [&](Value where, double special) {
    x = apply(K::Select, where, x.like(special), x);
  };
  put(at(b.row(), 1), -INFINITY);
  put(apply(K::And, at(b.row(), 2), at(b.column(), 5)), INFINITY);
  put(apply(K::And, at(b.row(), 3), at(b.column(), 17)), NAN);
  put(apply(K::And, at(b.row(), 4), b.inside(39 - b.column())), -INFINITY);
  return x;
}

LoopNest sum(DType type, Layout layout, const Extents& outer, const Extents& inner) {
  Builder b(outer, inner);
  b.store(type, b.row(), b.reduce(Reducer::Sum, b.load(type, offset_of(b, layout, outer))));
  return b.finish();
}

// Ties, NaN and infinities included.
LoopNest extremes(DType type, Layout layout, const Extents& outer, const Extents& inner) {
  Builder b(outer, inner);
  Value x = b.load(type, offset_of(b, layout, outer));
  if (is_float(type)) x = with_specials(b, apply(K::Floor, x * x.like(8)));
  for (const Reducer reducer : {Reducer::Max, Reducer::Min})
    b.store(type, b.row(), b.reduce(reducer, x));
  for (const Reducer reducer : {Reducer::ArgMax, Reducer::ArgMin}) {
    const Value best = b.reduce(reducer, x, b.index(b.column()));
    b.store(type, b.row(), best);
    b.store(I64, b.row(), b.part(best, 1, I64));
  }
  return b.finish();
}

LoopNest products_and_tests(Layout layout) {
  Builder b({21}, {45});
  const Value x = b.load(F64, offset_of(b, layout, {21}));
  b.store(F64, b.row(), b.reduce(Reducer::Product, x));
  b.store(I64, b.row(),
          b.reduce(Reducer::Product, (x * x.like(2)).to(I64) * b.index(2) + b.index(1)));
  b.store(Bool, b.row(), b.reduce(Reducer::Max, apply(K::Lt, x, x.like(-0.94))));
  b.store(Bool, b.row(), b.reduce(Reducer::Min, apply(K::Lt, x, x.like(2.94))));
  b.store(F64, b.row(), b.reduce(Reducer::Sum, b.load(F64, b.row())));
  return b.finish();
}

LoopNest softmax(DType type, Layout layout, const Extents& outer, const Extents& inner) {
  Builder b(outer, inner);
  const Expr offset = offset_of(b, layout, outer);
  const Value x = with_specials(b, b.load(type, offset));
  const Value term = apply(K::Exp, x - b.reduce(Reducer::Max, x));
  b.store(type, offset, term / b.reduce(Reducer::Sum, term));
  return b.finish();
}

LoopNest logsumexp(const Extents& outer, const Extents& inner) {
  Builder b(outer, inner);
  const Value x = with_specials(b, b.load(F32, b.point()));
  const Value peak = b.reduce(Reducer::Max, x);
  const Value infinite = apply(K::Eq, apply(K::Abs, peak), x.like(INFINITY));
  const Value shift = apply(K::Select, infinite, x.like(0), peak);
  b.store(F32, b.row(), apply(K::Log, b.reduce(Reducer::Sum, apply(K::Exp, x - shift))) + shift);
  b.store(F32, b.row(), peak);
  return b.finish();
}

LoopNest cross_entropy(const Expr& rows, const Expr& width) {
  Builder b({rows}, {width});
  const Value x = b.load(BF16, b.point());
  const Value peak = b.reduce(Reducer::Max, x);
  const Value total = apply(K::Log, b.reduce(Reducer::Sum, apply(K::Exp, x - peak)));
  const Expr label = b.checked(b.load(I64, b.row()), width);
  const Value chosen = b.load(BF16, b.row() * width + label, {.buffer = b.buffer_of(x)});
  b.store(F32, b.row(), total + peak - chosen);
  return b.finish();
}

// The mean is far from 0, which a sum of squares would not survive.
LoopNest variance(DType type, Layout layout, const Extents& outer, const Extents& inner) {
  Builder b(outer, inner);
  Value x = b.load(type, offset_of(b, layout, outer));
  x = x + x.like(20);
  const Value deviation = x - b.mean(x);
  b.store(computed(type), b.row(), b.mean(deviation * deviation));
  return b.finish();
}

LoopNest add_layer_norm(DType type, const Expr& rows, const Expr& width) {
  Builder b({rows}, {width});
  const Value skip = b.load(type, b.point());
  const Value x = b.load(type, b.point()) + skip;
  b.store(type, b.point(), x, {.buffer = b.buffer_of(skip)});
  const Value mean = b.mean(x);
  const Value scale = apply(K::Rsqrt, b.mean((x - mean) * (x - mean)) + x.like(1e-5));
  b.store(type, b.point(), (x - mean) * scale * b.load(type, b.column()));
  b.store(F32, b.row(), mean);
  b.store(F32, b.row(), scale);
  return b.finish();
}

// A row is a channel, and its running mean is updated in place and also read by its elements.
LoopNest batch_norm(const Expr& batch, const Expr& channels, const Expr& pixels, bool last) {
  Builder b({channels}, {batch, pixels});
  const Expr offset = last ? b.column() * channels + b.axis(0)
                           : (b.axis(1) * channels + b.axis(0)) * pixels + b.axis(2);
  const Value x = b.load(F32, offset);
  const Value mean = b.mean(x);
  const Value running = b.load(F32, b.row());
  b.store(F32, b.row(), running + mean, {.buffer = b.buffer_of(running)});
  const Value scale = apply(K::Rsqrt, b.mean((x - mean) * (x - mean)) + x.like(1e-5));
  b.store(F32, offset, (x - mean) * scale + running);
  return b.finish();
}

// Three sweeps that no one-pass reducer covers, and a reduction's result used as an index.
LoopNest three_passes(const Expr& rows, const Expr& width) {
  Builder b({rows}, {width});
  const Value x = b.load(F32, b.point());
  const Value best = b.reduce(Reducer::ArgMax, x, b.index(b.column()));
  const Value picked = b.load(F32, b.checked(b.part(best, 1, I64), width));
  const Value spread = b.reduce(Reducer::Sum, apply(K::Abs, x - best));
  b.store(F32, b.row(), b.reduce(Reducer::Max, x / (spread + x.like(1)) + picked));
  b.store(F32, b.row(), best);
  b.store(F32, b.point(), x * spread);
  return b.finish();
}

LoopNest group_norm(const Expr& batch, const Expr& pixels) {
  Builder b({batch, 4}, {5, pixels});
  const Value x = b.load(BF16, b.point());
  const Value deviation = x - b.mean(x);
  const Value scale = apply(K::Rsqrt, b.mean(deviation * deviation) + x.like(1e-5));
  b.store(BF16, b.point(), deviation * scale * b.load(BF16, b.axis(1) * 5 + b.axis(2)));
  return b.finish();
}

LoopNest group_norm_channels_last(const Expr& batch, const Expr& pixels) {
  Builder b({batch, 4}, {pixels, 10});
  const Expr channel = b.axis(1) * 10 + b.axis(3);
  const Expr offset = (b.axis(0) * pixels + b.axis(2)) * 40 + channel;
  const Value x = b.load(BF16, offset);
  const Value deviation = x - b.mean(x);
  const Value scale = apply(K::Rsqrt, b.mean(deviation * deviation) + x.like(1e-5));
  b.store(BF16, offset, deviation * scale * b.load(BF16, channel));
  b.store(F32, b.row(), scale);
  return b.finish();
}

LoopNest two_view_softmax(const Expr& batch, int64_t queries) {
  Builder b({batch, 8, queries}, {61});
  const Value bias = b.load(F32, (b.axis(2) * 61 + b.axis(3)) * 8 + b.axis(1));
  const Value x = b.load(F32, b.point()) + bias;
  const Value term = apply(K::Exp, x - b.reduce(Reducer::Max, x));
  b.store(F32, b.point(), term / b.reduce(Reducer::Sum, term));
  return b.finish();
}

LoopNest middle_sum(const Expr& batch, const Expr& length, const Expr& width) {
  Builder b({batch, width}, {length});
  const Value x = b.load(F32, (b.axis(0) * length + b.axis(2)) * width + b.axis(1));
  b.store(F32, b.row(), b.reduce(Reducer::Sum, x));
  return b.finish();
}

LoopNest embedding_sum(const Expr& bags, const Expr& bag, const Expr& width) {
  Builder b({bags, width}, {bag});
  const Expr id = b.checked(b.load(I64, b.axis(0) * bag + b.axis(2)), 200);
  b.store(BF16, b.row(), b.reduce(Reducer::Sum, b.load(BF16, id * width + b.axis(1))));
  return b.finish();
}

LoopNest max_pool() {
  Builder b({3, 7, 19}, {3, 3});
  const Expr y = 2 * b.axis(1) + b.axis(3) - 1;
  const Expr x = 2 * b.axis(2) + b.axis(4) - 1;
  const Value within = apply(K::And, b.inside(y), b.inside(x));
  const Value pixel = b.load(F32, (b.axis(0) * 14 + y) * 38 + x, {within});
  const Value padded = apply(K::Select, within, pixel, pixel.like(-INFINITY));
  const Value best = b.reduce(Reducer::ArgMax, padded, b.index(y * 38 + x));
  b.store(F32, b.row(), best);
  b.store(I64, b.row(), b.part(best, 1, I64));
  return b.finish();
}

// With `recompute`, the column sums need one of the row's reductions.
LoopNest norm_backward(DType type, const Extents& outer, const Extents& inner, bool in_place,
                       bool recompute) {
  Builder b(outer, inner);
  const Value gradient = b.load(type, b.point());
  const Value x = b.load(type, b.point());
  const Value scale = recompute ? apply(K::Rsqrt, b.mean(x * x) + x.like(1)) : b.load(F32, b.row());
  const Value unit = x * scale;
  const Value weighted = gradient * b.load(type, b.column());
  b.store(type, b.point(), (weighted - unit * b.mean(weighted * unit)) * scale,
          {.buffer = in_place ? b.buffer_of(gradient) : -1});
  b.store(type, b.column(), b.column_sum(gradient * unit) * x.like(0.5));
  const Value earlier = b.load(F32, b.column());
  b.store(F32, b.column(), b.column_sum(gradient) + earlier, {.buffer = b.buffer_of(earlier)});
  return b.finish();
}

LoopNest bias_backward(const Expr& rows, const Expr& width) {
  Builder b({rows}, {width});
  const Value gradient = b.load(F32, b.point()) * b.load(F32, b.point());
  b.store(F32, b.point(), gradient);
  b.store(F32, b.column(), b.column_sum(gradient));
  return b.finish();
}

LoopNest scans(Layout layout, const Extents& outer, const Extents& inner) {
  Builder b(outer, inner);
  const Expr offset = offset_of(b, layout, outer);
  const Value x = b.load(F32, offset);
  b.store(F32, offset, b.scan(Reducer::Sum, x));
  b.store(F32, offset, b.scan(Reducer::Max, x));
  b.store(I64, offset, b.scan(Reducer::Sum, b.load(Bool, offset).to(I64)));
  return b.finish();
}

// Alone in its nest, and in place.
LoopNest cumulative(Reducer reducer, DType type, Layout layout, const Expr& rows,
                    const Expr& length) {
  Builder b({rows}, {length});
  const Expr offset = offset_of(b, layout, {rows});
  const Value x = b.load(type, offset);
  b.store(type, offset, b.scan(reducer, x * b.load(type, b.row())), {.buffer = b.buffer_of(x)});
  return b.finish();
}

// Rows that share their weights, and so can be jammed.
LoopNest weighted_colours() {
  Builder b({600, 3}, {38});
  const Expr position = b.axis(0) * 38 + b.axis(2);
  const Value term = b.load(F32, position) * b.load(F32, position * 3 + b.axis(1));
  b.store(F32, b.row(), b.reduce(Reducer::Sum, term));
  return b.finish();
}

LoopNest scan_between_reductions() {
  Builder b({5}, {300});
  const Value x = apply(K::Abs, b.load(F32, b.point()));
  const Value share = b.scan(Reducer::Sum, x / b.reduce(Reducer::Sum, x));
  b.store(F32, b.point(), share);
  b.store(F32, b.row(), b.reduce(Reducer::Sum, share));
  return b.finish();
}

}  // namespace

std::vector<Sample> reduction_samples() {
  const Expr m = size(0);
  const Expr n = size(1);
  const std::vector<Shape> filled{{37, 64}, {6, 197}, {5, 9001}, {700, 3}, {1, 1}, {0, 16}};
  std::vector<Shape> any = filled;
  any.push_back({4, 0});
  return {
      {"row_sum", sum(F32, kRows, {19}, {1024})},
      {"row_sum_i64", sum(I64, kRows, {3, 5}, {77})},
      {"row_sum_short", sum(F16, kRows, {500}, {4})},
      {"row_sum_symbolic", sum(BF16, kRows, {m}, {n}), any},
      {"full_sum", sum(F32, kRows, {}, {150001})},
      {"column_sum", sum(BF16, kColumns, {64}, {2100})},
      {"column_sum_odd", sum(F64, kColumns, {37}, {5, 41})},
      {"column_sum_symbolic", sum(F32, kColumns, {m}, {n}), any},
      {"middle_sum", middle_sum(m, 60, n), {{3, 48}, {2, 13}, {0, 8}}},
      {"row_extremes", extremes(F32, kRows, {7}, {333})},
      {"row_extremes_i32", extremes(I32, kRows, {3}, {9, 50})},
      {"row_extremes_symbolic", extremes(F16, kRows, {m}, {n}), filled},
      {"column_extremes", extremes(F32, kColumns, {43}, {900})},
      {"column_extremes_u8", extremes(U8, kColumns, {48}, {70})},
      {"row_products_and_tests", products_and_tests(kRows)},
      {"column_products_and_tests", products_and_tests(kColumns)},
      {"softmax", softmax(BF16, kRows, {9}, {4096})},
      {"softmax_odd", softmax(F16, kRows, {41}, {197})},
      {"softmax_long", softmax(F32, kRows, {6}, {40000})},
      {"softmax_f64", softmax(F64, kRows, {2, 3}, {50})},
      {"softmax_symbolic", softmax(F32, kRows, {m}, {n}), any},
      {"column_softmax", softmax(F32, kColumns, {24}, {130})},
      {"two_view_softmax", two_view_softmax(2, 6)},
      {"two_view_softmax_batched", two_view_softmax(m, 9), {{21}, {2}, {0}}},
      {"logsumexp", logsumexp({m}, {n}), any},
      {"cross_entropy", cross_entropy(5, 5027)},
      {"variance", variance(BF16, kRows, {}, {100000})},
      {"variance_symbolic", variance(F32, kRows, {m}, {n}), any},
      {"column_variance", variance(F32, kColumns, {20}, {1500})},
      {"add_layer_norm", add_layer_norm(BF16, 21, 768)},
      {"add_layer_norm_odd", add_layer_norm(BF16, 9, 1029)},
      {"add_layer_norm_symbolic", add_layer_norm(F32, m, n), any},
      {"batch_norm", batch_norm(9, 6, 49, false)},
      {"batch_norm_symbolic", batch_norm(m, 3, n, false), {{8, 1024}, {3, 17}}},
      {"batch_norm_channels_last", batch_norm(9, 24, 49, true)},
      {"group_norm", group_norm(m, n), {{2, 256}, {3, 49}}},
      {"group_norm_channels_last", group_norm_channels_last(m, n), {{2, 300}, {3, 1}, {0, 5}}},
      {"three_passes", three_passes(m, n), filled},
      {"embedding_sum", embedding_sum(11, 50, 128)},
      {"embedding_sum_symbolic",
       embedding_sum(m, n, size(2)),
       {{4, 600, 32}, {9, 3, 21}, {2, 0, 8}}},
      {"max_pool", max_pool()},
      {"norm_backward", norm_backward(BF16, {150}, {256}, false, false)},
      {"norm_backward_in_place", norm_backward(F32, {7, 9}, {3, 33}, true, false)},
      {"norm_backward_recomputed", norm_backward(F32, {45}, {100}, true, true)},
      {"norm_backward_symbolic", norm_backward(F32, {m}, {n}, false, true), any},
      {"bias_backward", bias_backward(m, n), any},
      {"scans", scans(kRows, {m}, {n}), any},
      {"scans_strided", scans(kColumns, {10}, {7, 30})},
      {"cumsum_long",
       cumulative(Reducer::Sum, I32, kRows, m, n),
       {{1, 70001}, {2, 40960}, {2, 5}, {3, 0}}},
      {"cumsum_whole_chunks", cumulative(Reducer::Sum, F32, kRows, 1, 65536)},
      {"cummax_strided", cumulative(Reducer::Max, F32, kColumns, 70, 1001)},
      {"weighted_colours", weighted_colours()},
      {"log_cumulative", cumulative(Reducer::LogAddExp, F32, kColumns, 19, 70)},
      {"scan_between_reductions", scan_between_reductions()},
  };
}

}  // namespace ferrite::testing
