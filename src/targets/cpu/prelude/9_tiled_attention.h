// Attention with an online softmax. A block of queries meets one tile of keys after another, a
// strip of rows at a time, so that a strip's scores never leave the first-level cache. A gradient
// is the same, with weights that need no softmax and may be made from two products.

//: for_packs INLINED
#define INLINED __attribute__((always_inline))
template <class Function>
INLINE void for_packs(idx count, Function take) {
  idx first = 0;
#pragma GCC unroll 2
  for (; first <= count - kLanes; first += kLanes) take(first, kAllLanes);
  if (first < count) take(first, first_lanes(count - first));
}

//: transpose_square
// Each step swaps one bit of the row's number with that bit of the lane's.
template <int kBit = 1, class V>
INLINE void transpose_square(V (&rows)[kLanes]) {
  const Pack<i32> lanes = lane_numbers<i32>();
  const Pack<i32> low = (lanes & kBit) != 0 ? lanes - kBit + kLanes : lanes;
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if ((row & kBit) != 0) continue;
    const V a = rows[row], b = rows[row + kBit];
    rows[row] = shuffle_two(a, b, low);
    rows[row + kBit] = shuffle_two(a, b, low + kBit);
  }
  if constexpr (2 * kBit < kLanes) transpose_square<2 * kBit>(rows);
}

//: sum_each
// Lane i of the result is the sum of the lanes of packs[i].
template <int kBit = 1, class V>
INLINE V sum_each(V (&packs)[kLanes]) {
  const Pack<i32> lanes = lane_numbers<i32>();
  const Pack<i32> low = (lanes & kBit) != 0 ? lanes - kBit + kLanes : lanes;
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; i += 2 * kBit)
    packs[i] = shuffle_two(packs[i], packs[i + kBit], low) +
               shuffle_two(packs[i], packs[i + kBit], low + kBit);
  if constexpr (2 * kBit < kLanes) return sum_each<2 * kBit>(packs);
  return packs[0];
}

//: multiply_strip
// Calls take(row, column, sums) for each pack of a @ b, which is kRows by kColumns.
template <int kRows, int kColumns, int kRegisters, int kFirst = 0, class T, int kA, int kB,
          class Take>
INLINE void multiply_strip(const T (*a)[kA], const T (*b)[kB], idx depth, Take take) {
  constexpr int kLeft = (kColumns - kFirst) / kLanes, kFit = (kRegisters - 2) / (kRows + 1);
  constexpr int kParts = (kLeft + kFit - 1) / kFit, kPacks = (kLeft + kParts - 1) / kParts;
  constexpr int kEnd = kFirst + kLeft / kPacks * kPacks * kLanes;
#pragma GCC unroll 1
  for (idx first = kFirst; first < kEnd; first += kPacks * kLanes) {
    Pack<T> sums[kRows][kPacks] = {};
#pragma GCC unroll 2
    for (idx i = 0; i < depth; ++i) {
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 16
        for (int pack = 0; pack < kPacks; ++pack) {
          Pack<T>& sum = sums[row][pack];
          sum = mul_add(splat(a[row][i]), load(&b[i][first + pack * kLanes]), sum);
        }
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 16
      for (int pack = 0; pack < kPacks; ++pack) take(row, first + pack * kLanes, sums[row][pack]);
    }
  }
  if constexpr (kEnd < kColumns)
    multiply_strip<kRows, kColumns, kRegisters, kEnd>(a, b, depth, take);
}

//: softmax_weight
// exp(x) for x <= 0, or 0 where that is subnormal: multiplying by such a number is very slow.
template <class V>
INLINE V softmax_weight(V x) {
  if constexpr (Same<Lane<V>, f64>) {
    return f_exp(x);
  } else {
    V n;
    const V power = exp_of_small(split_exponent(x, n));
    return x < -87 ? V{} : power * reinterpret<f32>((convert<i32>(n) + 127) << 23);
  }
}

//: load_transposed
// Fills the first columns of `to` from load_column(column, elements), a square at a time.
template <class T, int kRows, int kColumns, class Load>
INLINE void load_transposed(T (&to)[kRows][kColumns], idx columns, Load load_column) {
  alignas(64) T some[kLanes][kRows] = {};
  for (idx left = 0; left < kColumns; left += kLanes) {
    for (idx i = left; i < index_min(left + kLanes, columns); ++i) load_column(i, some[i - left]);
    for (idx top = 0; top < kRows; top += kLanes) {
      Pack<T> square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = load(&some[i][top]);
      transpose_square(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) store(&to[top + i][left], kAllLanes, square[i]);
    }
  }
}

//: Attention AttentionForm
struct AttentionForm {
  int depth, width, products;
  int block, strip;  // in rows
  int registers;
  bool has_softmax, is_mask_exact, are_keys_transposed[2], are_values_transposed;
};

// Each function takes (arguments, fault, batch, row, tile, a key or a count of keys, a row of T).
// One that loads a transposed operand has the element in the row's place.
template <class T, AttentionForm kForm, auto query, auto key, auto value, auto sees, auto score,
          auto finish, auto second_query = query, auto second_key = key>
struct Attention {
  using V = Pack<T>;
  static constexpr int kTile = 64, kStrip = kForm.strip;
  static constexpr int kPaddedDepth = (kForm.depth + kLanes - 1) & -kLanes;
  static constexpr int kPaddedWidth = (kForm.width + kLanes - 1) & -kLanes;
  // A few rows do not repay transposing the keys: each takes its dot products with them instead.
  static constexpr bool kTakesDots =
      kForm.has_softmax && kForm.block <= 4 && !kForm.are_keys_transposed[0];
  static constexpr T kNothing = -infinity<T>();
  static constexpr T kNearlyMasked = sizeof(T) == 4 ? -1e36 : -1e306;

  const i64* arguments;
  Fault* fault;
  idx batch, first, rows;  // of the block
  // A careful pass takes every key, keeps subnormal weights, and scales them all by `scale`.
  bool is_careful;
  T scale;
  alignas(64) T queries[kForm.products][kForm.block][kPaddedDepth], sums[kForm.block][kPaddedWidth];
  alignas(64) T keys[kForm.products][kPaddedDepth][kTile], values[kTile][kPaddedWidth];
  alignas(64) T scores[kStrip][kForm.products * kTile];
  V weights[kForm.block];  // their sums
  T greatest[kForm.block];

  // Blocks are dealt out to and fro, as under a causal mask each has more work than the last.
  static INLINE void run(const i64* arguments, Fault& fault, idx batches, idx rows, idx keys,
                         idx share, idx shares) {
    // A thread's stack may be too small for it.
    auto* const self = (Attention*)__builtin_aligned_alloc(64, sizeof(Attention));
    if (self == nullptr) return void(fault.kind = Fault::kMemory);
    self->arguments = arguments, self->fault = &fault;
    if (kTakesDots) __builtin_memset(self->scores, 0, sizeof self->scores);
    if (kForm.are_keys_transposed[0] || kForm.are_keys_transposed[1])
      __builtin_memset(self->keys, 0, sizeof self->keys);
    if (kTakesDots) __builtin_memset(self->queries, 0, sizeof self->queries);
    if (kForm.width < kPaddedWidth) __builtin_memset(self->values, 0, sizeof self->values);
    const idx blocks = (rows + kForm.block - 1) / kForm.block;
    for (idx round = 0;; ++round) {
      const idx task = round * shares + (round % 2 == 0 ? share : shares - 1 - share);
      if (task >= batches * blocks) break;
      self->batch = task / blocks, self->first = task % blocks * kForm.block;
      self->rows = index_min(rows - self->first, kForm.block);
      self->run_block(keys);
    }
    __builtin_free(self);
  }

  void run_block(idx all_keys) {
    const idx padded_rows = (rows + kStrip - 1) / kStrip * kStrip;
    for (idx row = 0; row < rows; ++row) {
      query(arguments, fault, batch, first + row, 0, 0, queries[0][row]);
      if constexpr (kForm.products > 1)
        second_query(arguments, fault, batch, first + row, 0, 0, queries[1][row]);
    }
    for (auto& each : queries)
      __builtin_memset(each + rows, 0, sizeof each[0] * (padded_rows - rows));
    for (is_careful = false, scale = 1;; is_careful = true) {
      __builtin_memset(sums, 0, sizeof sums[0] * padded_rows);
      for (idx row = 0; row < rows; ++row) weights[row] = V{}, greatest[row] = kNothing;
      bool has_skipped = false;
      for (idx tile = 0; tile * kTile < all_keys; ++tile)
        has_skipped |= meet(tile, index_min(all_keys - tile * kTile, kTile));
      if (!kForm.has_softmax || is_careful || !needs_care(has_skipped)) break;
      while (scale * all_keys > 1) scale /= 2;
    }
    for (idx row = 0; row < rows; ++row) {
      const T total = fold_lanes<Dot<T>>(weights[row])[0];
      T result[3 + kForm.width];
      result[0] = total, result[1] = total / scale, result[2] = greatest[row];
      __builtin_memcpy(result + 3, sums[row], sizeof(T) * kForm.width);
      finish(arguments, fault, batch, first + row, 0, 0, result + 3);
    }
  }

  // Under a finite mask, a row with no visible key spreads its weight over the others. A sum that
  // is not finite may come of adding up before dividing, or of a weight that was taken for 0.
  INLINE bool needs_care(bool has_skipped) const {
    V zeros{};
    for (idx row = 0; row < rows; ++row) {
      if (!kForm.is_mask_exact && has_skipped && greatest[row] < kNearlyMasked) return true;
      for (idx i = 0; i < kPaddedWidth; i += kLanes) zeros += load(&sums[row][i]) * 0;
    }
    return lanes_where(as_bool(zeros != 0)) != 0;
  }

  // Returns whether it skipped a strip.
  INLINE bool meet(idx tile, idx count) {
    bool is_loaded = false, has_skipped = false;
    for (idx top = 0; top < rows; top += kStrip) {
      const idx strip = index_min(rows - top, kStrip);
      T is_seen = is_careful ? 1 : 0;
      for (idx row = strip; row-- > 0 && is_seen == 0;)
        sees(arguments, fault, batch, first + top + row, tile, count, &is_seen);
      has_skipped |= is_seen == 0;
      if (is_seen == 0) continue;
      if (!is_loaded) load_tile(tile, count);
      is_loaded = true;
      if constexpr (kTakesDots) {
        take_dots(tile, count);
      } else {
#pragma GCC unroll 1
        for (int n = 0; n < kForm.products; ++n) {
          multiply_strip<kStrip, kTile, kForm.registers>(
              queries[n] + top, keys[n], kForm.depth, [&](int row, idx column, V sum) INLINED {
                store(&scores[row][n * kTile + column], kAllLanes, sum);
              });
        }
      }
      T shrinking[kStrip] = {};
      for (idx row = 0; row < strip; ++row) {
        score(arguments, fault, batch, first + top + row, tile, count, scores[row]);
        for (idx column = count; column < kTile; ++column) scores[row][column] = kNothing;
      }
      for (idx row = 0; row < strip; ++row) {
        if constexpr (kForm.has_softmax) {
          shrinking[row] = is_careful ? weigh<true>(scores[row], top + row)
                                      : weigh<false>(scores[row], top + row);
        } else {
          shrinking[row] = 1;
          flush_subnormals(scores[row]);
        }
      }
      multiply_strip<kStrip, kPaddedWidth, kForm.registers>(
          scores, values, count, [&](int row, idx column, V sum) INLINED {
            T* const total = &sums[top + row][column];
            store(total, kAllLanes, mul_add(load(total), splat(shrinking[row]), sum));
          });
    }
    return has_skipped;
  }

  INLINE void take_dots(idx tile, idx count) {
    alignas(64) T some[kLanes][kPaddedDepth] = {};
    for (idx left = 0; left < count; left += kLanes) {
      for (idx i = left; i < index_min(left + kLanes, count); ++i)
        key(arguments, fault, batch, 0, tile, i, some[i - left]);
      for (idx row = 0; row < rows; ++row) {
        V dots[kLanes] = {};
        for (idx at = 0; at < kPaddedDepth; at += kLanes) {
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i)
            dots[i] = mul_add(load(&queries[0][row][at]), load(&some[i][at]), dots[i]);
        }
        store(&scores[row][left], kAllLanes, sum_each(dots));
      }
    }
  }

  template <int kProduct, auto load_key>
  INLINE void load_keys(idx tile, idx count) {
    if constexpr (kForm.are_keys_transposed[kProduct]) {
      for (idx i = 0; i < kForm.depth; ++i)
        load_key(arguments, fault, batch, i, tile, count, keys[kProduct][i]);
    } else if constexpr (!kTakesDots) {
      load_transposed(keys[kProduct], count, [&](idx i, T* to) INLINED {
        load_key(arguments, fault, batch, 0, tile, i, to);
      });
    }
  }

  void load_tile(idx tile, idx count) {
    load_keys<0, key>(tile, count);
    if constexpr (kForm.products > 1) load_keys<1, second_key>(tile, count);
    if constexpr (kForm.are_values_transposed) {
      load_transposed(values, kForm.width, [&](idx i, T* to) INLINED {
        value(arguments, fault, batch, i, tile, count, to);
      });
    } else {
      for (idx i = 0; i < count; ++i) value(arguments, fault, batch, 0, tile, i, values[i]);
    }
  }

  // Multiplying by them is very slow.
  INLINE void flush_subnormals(T* row_weights) {
    constexpr T kLeast = sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022;
    for (idx column = 0; column < kTile; column += kLanes) {
      const V weight = load(row_weights + column);
      store(row_weights + column, kAllLanes, weight > -kLeast && weight < kLeast ? V{} : weight);
    }
  }

  // Turns a row's scores into weights. Returns what its earlier sums must be multiplied by.
  template <bool kIsCareful>
  INLINE T weigh(T* row_scores, idx row) {
    const auto exp = [](V x) INLINED { return kIsCareful ? f_exp(x) : softmax_weight(x); };
    Max<T> found;
    found.value = splat(greatest[row]);
    for (idx column = 0; column < kTile; column += kLanes)
      found.take(kAllLanes, load(row_scores + column));
    found.merge_lanes();
    const T before = greatest[row], most = maximum(before, found.value[0]);
    const V shift = splat(most == kNothing ? 0 : most);
    const V shrinking = exp(before - shift);
    V total{};
    for (idx column = 0; column < kTile; column += kLanes) {
      const V weight = exp(load(row_scores + column) - shift) * (kIsCareful ? scale : 1);
      store(row_scores + column, kAllLanes, weight);
      total += weight;
    }
    greatest[row] = most;
    weights[row] = mul_add(weights[row], shrinking, total);
    return shrinking[0];
  }
};
