// Moving packs to and from memory. An access touches only the lanes in `live`, and the others
// load as zero.

//: FOR_EACH_LANE
#define FOR_EACH_LANE(lane, live) \
  for (Lanes left = live, lane; left != 0 && (lane = __builtin_ctz(left), true); left &= left - 1)

//: gather
template <class T, class Offset>
INLINE Pack<T> gather(const T* buffer, Lanes live, Offset offset) {
  Pack<T> result{};
  FOR_EACH_LANE(lane, live) result[lane] = buffer[offset(lane)];
  return result;
}

//: scatter
template <class T, class Offset>
INLINE void scatter(T* buffer, Lanes live, Pack<T> value, Offset offset) {
  FOR_EACH_LANE(lane, live) buffer[offset(lane)] = value[lane];
}

//: scatter_add
template <class T, class Offset>
INLINE Pack<T> scatter_add(T* buffer, Lanes live, Pack<T> value, Offset offset) {
  Pack<T> before{};
  FOR_EACH_LANE(lane, live) {
    T& element = buffer[offset(lane)];
    before[lane] = element;
    element += value[lane];
  }
  return before;
}

//: MASKED_MOVE
// Runs move(suffix) if the processor can mask the lanes of a Pack<T>.
#if defined(__AVX512F__)
#define MASKED_MOVE(move)                            \
  if constexpr (sizeof(Pack<T>) >= 16) {             \
    if constexpr (sizeof(T) == 1) move("vmovdqu8");  \
    if constexpr (sizeof(T) == 2) move("vmovdqu16"); \
    if constexpr (sizeof(T) == 4) move("vmovdqu32"); \
    if constexpr (sizeof(T) == 8) move("vmovdqu64"); \
  } else
#define MASKED_LOAD(move) \
  asm(move " %1, %0%{%2%}%{z%}" : "=v"(result) : "m"(*(const T(*)[kLanes])from), "Yk"(u16(live)))
#define MASKED_STORE(move) \
  asm(move " %1, %0%{%2%}" : "+m"(*(T(*)[kLanes])to) : "v"(value), "Yk"(u16(live)))
#elif defined(__AVX2__)
#define MASKED_MOVE(move)                             \
  if constexpr (sizeof(T) >= 4) {                     \
    if constexpr (sizeof(T) == 4) move("vpmaskmovd"); \
    if constexpr (sizeof(T) == 8) move("vpmaskmovq"); \
  } else
#define MASKED_LOAD(move) \
  asm(move " %1, %2, %0"  \
      : "=x"(result)      \
      : "m"(*(const T(*)[kLanes])from), "x"(lane_mask<Pack<T>>(live)))
#define MASKED_STORE(move) \
  asm(move " %1, %2, %0" : "+m"(*(T(*)[kLanes])to) : "x"(value), "x"(lane_mask<Pack<T>>(live)))
#else
#define MASKED_MOVE(move)
#endif

//: load
template <class T>
INLINE Pack<T> load(const T* from, Lanes live = kAllLanes) {
  Pack<T> result{};
  if (__builtin_expect(live == kAllLanes, 1)) {
    __builtin_memcpy(&result, from, sizeof result);
  } else if (live != 0) {
    MASKED_MOVE(MASKED_LOAD) result = gather(from, live, [](idx lane) { return lane; });
  }
  return result;
}

//: store
template <class T>
INLINE void store(T* to, Lanes live, Pack<T> value) {
  if (__builtin_expect(live == kAllLanes, 1)) {
    __builtin_memcpy(to, &value, sizeof value);
  } else if (live != 0) {
    MASKED_MOVE(MASKED_STORE) scatter(to, live, value, [](idx lane) { return lane; });
  }
}

//: add_to
// Returns what was there before.
template <class T>
INLINE Pack<T> add_to(T* to, Lanes live, Pack<T> value) {
  const Pack<T> before = load(to, live);
  store(to, live, before + value);
  return before;
}

//: add_to_element
template <class T>
INLINE T add_to_element(T* to, Lanes live, T value) {
  if (live == 0) return 0;
  const T before = *to;
  *to += value;
  return before;
}

//: interleave
// The lanes of half number `half` of a and of b, in turns.
template <class V>
INLINE V interleave(V a, V b, int half) {
  const Pack<i32> lanes = lane_numbers<i32>();
  const Pack<i32> from = half * (kLanes / 2) + (lanes >> 1) + (lanes & 1) * kLanes;
#ifdef __clang__
  return by_lane<Lane<V>>([&](int i) { return i % 2 == 0 ? a[from[i]] : b[from[i] - kLanes]; });
#else
  return __builtin_shuffle(a, b, __builtin_convertvector(from, decltype(a < b)));
#endif
}

//: transpose
// `from` has `rows` rows of `columns` elements.
template <class T>
void transpose(T* to, idx to_stride, const T* from, idx from_stride, idx rows, idx columns) {
  const idx whole_rows = rows & -kLanes, whole_columns = columns & -kLanes;
  for (idx row = 0; row < whole_rows; row += kLanes) {
    for (idx column = 0; column < whole_columns; column += kLanes) {
      Pack<T> square[kLanes], next[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = load(from + (row + i) * from_stride + column);
      // Each perfect shuffle rotates the bits of an element's position by one.
#pragma GCC unroll 4
      for (int done = 1; done < kLanes; done *= 2) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          next[i] = interleave(square[i / 2], square[i / 2 + kLanes / 2], i % 2);
        }
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = next[i];
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        store(to + (column + i) * to_stride + row, kAllLanes, square[i]);
    }
  }
  for (idx row = 0; row < rows; ++row) {
    for (idx column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      to[column * to_stride + row] = from[row * from_stride + column];
    }
  }
}
