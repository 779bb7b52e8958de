// Moving packs to and from memory. An access touches only the lanes in `live`, and the others
// load as zero.

//: FOR_EACH_LANE
#define FOR_EACH_LANE(lane, live) \
  for (Lanes left = live, lane; left != 0 && (lane = __builtin_ctz(left), true); left &= left - 1)

//: gather_some
template <class T, class Offset>
INLINE Pack<T> gather_some(const T* buffer, Lanes live, Offset offset) {
  Pack<T> result{};
  FOR_EACH_LANE(lane, live) result[lane] = buffer[offset(lane)];
  return result;
}

//: gather
template <class T, class Offset>
INLINE Pack<T> gather(const T* buffer, Lanes live, Offset offset) {
  if (live == 0) return Pack<T>{};
  // A lane that is not live reads a zero from here, which costs no branch.
  static constexpr T kZero = 0;
  return assemble<T>([&](idx lane) {
    const T* element = &buffer[offset(lane)];
    return *((live >> lane & 1) != 0 ? element : &kZero);
  });
}

//: scatter
template <class T, class Offset>
INLINE void scatter(T* buffer, Lanes live, Pack<T> value, Offset offset) {
  if (__builtin_constant_p(live) && live == kAllLanes) {
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) buffer[offset(lane)] = value[lane];
  } else {
    FOR_EACH_LANE(lane, live) buffer[offset(lane)] = value[lane];
  }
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

//: scatter_max
template <class T, class Offset>
INLINE void scatter_max(T* buffer, Lanes live, Pack<T> value, Offset offset) {
  FOR_EACH_LANE(lane, live) {
    T& element = buffer[offset(lane)];
    element = greater(element, T(value[lane]));
  }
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
    MASKED_MOVE(MASKED_LOAD) result = gather_some(from, live, [](idx lane) { return lane; });
  }
  return result;
}

//: load_every
// Elements a small stride apart, picked from whole packs that reach no further than they do.
template <int kStride, class T>
INLINE Pack<T> load_every(const T* from, Lanes live) {
  if (live != kAllLanes) return gather(from, live, [](idx lane) { return lane * kStride; });
  constexpr int kMagnitude = kStride < 0 ? -kStride : kStride;
  constexpr int kReach = (kLanes - 1) * kMagnitude;
  constexpr int kLowest = kStride < 0 ? -kReach : 0;
  Pack<T> result{};
#pragma GCC unroll 16
  for (int part = 0; part < kMagnitude; ++part) {
    const int start = kLowest + index_min(part * kLanes, kReach + 1 - kLanes);
    const Pack<i32> within = lane_numbers<i32>() * kStride - start;
    const Pack<T> picked = shuffle(load(from + start), within & (kLanes - 1));
    result = choose(as_bool(within >= 0), picked, result);
  }
  return result;
}

//: look_up
// Entries of a small table, of which load_part(first, lanes) gives a pack.
template <int kEntries, int kFirst = 0, class Part>
INLINE auto look_up(Pack<i32> entry, Part load_part) {
  constexpr int kNext = kFirst + kLanes;
  const Lanes part = kNext <= kEntries ? kAllLanes : first_lanes(kEntries - kFirst);
  const auto picked = shuffle(load_part(kFirst, part), entry & (kLanes - 1));
  if constexpr (kNext < kEntries) {
    return entry < kNext ? picked : look_up<kEntries, kNext>(entry, load_part);
  } else {
    return picked;
  }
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

//: store_every
// The counterpart of load_every. Only AVX-512 stores some lanes of a pack quickly.
template <int kStride, class T>
INLINE void store_every(T* to, Lanes live, Pack<T> value) {
#if defined(__AVX512F__)
#pragma GCC unroll 16
  for (int part = 0; part < kStride; ++part) {
    const Pack<i32> places = lane_numbers<i32>() + part * kLanes;
    const Pack<i32> from = places / kStride;
    const Pack<bool> wanted = as_bool(places % kStride == 0) & splat(i32(live)) >> from;
    store(to + part * kLanes, lanes_where(wanted), shuffle(value, from));
  }
#else
  scatter(to, live, value, [](idx lane) { return lane * kStride; });
#endif
}

//: stream
// Stores a whole, aligned pack past the caches, which saves reading the line that it replaces.
template <class T>
INLINE void stream(T* to, Pack<T> value) {
#if defined(__AVX__)
  if constexpr (sizeof value >= 16) {
    asm("vmovntdq %1, %0" : "=m"(*(Pack<T>*)to) : "v"(value));
    return;
  }
#endif
  store(to, kAllLanes, value);
}

//: AlignedStream
// Such stores are not ordered with others until a fence.
template <class T>
struct AlignedStream {
  INLINE void put(T* to, Lanes, Pack<T> value) { stream(to, value); }
  INLINE ~AlignedStream() {
#if defined(__AVX__)
    asm volatile("sfence" ::: "memory");
#endif
  }
};

//: Stream
// Streams runs of elements that start anywhere, by regrouping them in aligned packs. Only the ends
// of a run are stored in the usual way. `live` must be the first lanes.
template <class T>
struct Stream : AlignedStream<T> {
  T* next = nullptr;  // where the run would go on
  Pack<T> pending{};  // the aligned pack that holds `next`
  Lanes held = 0;     // its lanes that have been put
  static INLINE int lane_of(T* element) { return u64(element) / sizeof(T) % kLanes; }
  INLINE void put(T* to, Lanes live, Pack<T> value) {
    if (__builtin_expect(to != next, 0)) end_run();
    next = to + __builtin_popcount(live);
    const int shift = lane_of(to);
    value = shuffle(value, (lane_numbers<i32>() - shift) & (kLanes - 1));
    pending = choose(as_bool(lane_numbers<i32>() < shift), pending, value);
    held |= live << shift;
    if (held >> (kLanes - 1) == 0) return;
    if (__builtin_expect((held & kAllLanes) == kAllLanes, 1)) {
      stream(to - shift, pending);
    } else {
      store(to - shift, held & kAllLanes, pending);
    }
    pending = value;
    held >>= kLanes;
  }
  INLINE void end_run() {
    store(next - lane_of(next), held, pending);
    held = 0;
  }
  INLINE ~Stream() { end_run(); }
};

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

//: raise_to
template <class T>
INLINE void raise_to(T* to, Lanes live, Pack<T> value) {
  store(to, live, greater(load(to, live), value));
}

//: raise_element
template <class T>
INLINE void raise_element(T* to, Lanes live, T value) {
  if (live != 0) *to = greater(*to, value);
}

//: quads_of
// Four elements from each of the lanes `first`, `first + 4` and so on.
#if __has_builtin(__builtin_shufflevector)
template <int kCount, class T, class Offset>
INLINE auto quads_of(const T* buffer, Offset offset, int first) {
  if constexpr (kCount == 4) {
    typename Vector<T, 4>::type quad;
    __builtin_memcpy(&quad, &buffer[offset(first)], sizeof quad);
    return quad;
  } else {
    const auto a = quads_of<kCount / 2>(buffer, offset, first);
    const auto b = quads_of<kCount / 2>(buffer, offset, first + kCount / 2);
    if constexpr (kCount == 8) {
      return __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7);
    } else {
      return __builtin_shufflevector(a, b, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    }
  }
}
#endif

//: shuffle_two
// As shuffle, from the lanes of a and then those of b.
template <class V>
INLINE V shuffle_two(V a, V b, Pack<i32> from) {
#ifdef __clang__
  return by_lane<Lane<V>>(
      [&](int i) { return from[i] < kLanes ? a[from[i]] : b[from[i] - kLanes]; });
#else
  return __builtin_shuffle(a, b, __builtin_convertvector(from, decltype(a < b)));
#endif
}

//: gather_quads
// Element kMember of the four at each lane's offset. The calls for all four share their loads.
template <int kMember, class T, class Offset>
INLINE Pack<T> gather_quads(const T* buffer, Lanes live, Offset offset) {
#if __has_builtin(__builtin_shufflevector) && !defined(__clang__)  // whose shuffle_two is slow
  if (__builtin_constant_p(live) && live == kAllLanes) {
    const Pack<i32> lane = lane_numbers<i32>();
    const auto pairs = [&](int first) __attribute__((always_inline)) {
      return shuffle_two(quads_of<kLanes>(buffer, offset, first),
                         quads_of<kLanes>(buffer, offset, first + 1),
                         (lane & ~3) + (kMember & 2) + (lane >> 1 & 1) + (lane & 1) * kLanes);
    };
    return shuffle_two(pairs(0), pairs(2),
                       (lane & ~2) + (kMember & 1) * 2 + (lane >> 1 & 1) * kLanes);
  }
#endif
  return gather(buffer + kMember, live, offset);
}

//: interleave
// The lanes of half number `half` of a and of b, in turns.
template <class V>
INLINE V interleave(V a, V b, int half) {
  const Pack<i32> lanes = lane_numbers<i32>();
  return shuffle_two(a, b, half * (kLanes / 2) + (lanes >> 1) + (lanes & 1) * kLanes);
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

//: prefetch
// Any address will do: a prefetch cannot fault.
INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 3); }

//: prefetch_to_l2
INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }
