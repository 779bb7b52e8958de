// Packs of consecutive elements, half types, and atomics.

//: Pack
// Small elements share 32-bit words, so that a pack takes no more registers than it has bytes.
template <class T, int N, bool kSharesWords = (sizeof(T) < 4 && sizeof(T) * N >= 4)>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T word[N];
  __device__ T operator[](int l) const { return word[l]; }
  __device__ void set(int l, T value) { word[l] = value; }
};
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack<T, N, true> {
  static constexpr int kBits = 8 * sizeof(T), kPerWord = 32 / kBits;
  static constexpr u32 kMask = (1u << kBits) - 1;
  u32 word[N / kPerWord];
  __device__ T operator[](int l) const {
    return T(word[l / kPerWord] >> l % kPerWord * kBits & kMask);
  }
  __device__ void set(int l, T value) {
    word[l / kPerWord] |= (u32(value) & kMask) << l % kPerWord * kBits;
  }
};

//: aligned_buffer
template <class T>
__device__ inline T* aligned_buffer(T* buffer) {
  return static_cast<T*>(__builtin_assume_aligned(buffer, 16));
}

//: load_pack
template <int N, class T>
__device__ inline Pack<T, N> load_pack(const T* __restrict__ from) {
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

//: load_pack_once
template <int N, class T>
__device__ inline Pack<T, N> load_pack_once(const T* __restrict__ from) {
  if constexpr (sizeof(T) * N != 8 && sizeof(T) * N != 16) {
    return load_pack<N>(from);
  } else {
    Pack<u32, sizeof(T) * N / 4> words;
    ptx_load_once(words.word, from, sizeof(T) * N / 4);
    return bit_cast<Pack<T, N>>(words);
  }
}

//: load_shifted
// An unaligned pack of an aligned buffer, cut from the aligned 16 bytes at a time that hold it.
template <int N, class T>
__device__ inline Pack<T, N> load_shifted(const T* __restrict__ buffer, idx offset) {
  constexpr int kWords = sizeof(T) * N / 4;
  const u32 skip = u32(offset) * u32(sizeof(T)) % 16;
  const u32* const aligned = reinterpret_cast<const u32*>(buffer + (offset & -idx(16 / sizeof(T))));
  u32 word[kWords + 4];
  UNROLL for (int w = 0; w <= kWords; w += 4) {
    const Pack<u32, 4> four = load_pack<4>(aligned + (w == kWords && skip == 0 ? w - 4 : w));
    UNROLL for (int i = 0; i < 4; ++i) word[w + i] = four[i];
  }
  UNROLL for (int w = 0; w < kWords + 2; ++w) word[w] = skip & 8 ? word[w + 2] : word[w];
  UNROLL for (int w = 0; w < kWords + 1; ++w) word[w] = skip & 4 ? word[w + 1] : word[w];
  Pack<u32, kWords> pack;
  UNROLL for (int w = 0; w < kWords; ++w) {
    pack.set(w, __funnelshift_r(word[w], word[w + 1], skip * 8));
  }
  return bit_cast<Pack<T, N>>(pack);
}

//: lane_of_two
template <class T, int N>
__device__ inline T lane_of_two(const Pack<T, N>& first, const Pack<T, N>& second, int lane) {
  return lane < N ? first[lane % N] : second[lane % N];
}

//: store_pack
template <class T, int N>
__device__ inline void store_pack(T* to, Pack<T, N> pack) {
  *reinterpret_cast<Pack<T, N>*>(to) = pack;
}

//: store_run
// A thread's run of packs, which the next thread's follows. A whole warp deals them out through
// shared memory, so that each instruction writes whole sectors.
template <int kThreads, class T, int N, int kPacks>
__device__ inline void store_run(T* to, const Pack<T, N> (&packs)[kPacks], bool is_whole_warp) {
  if (!is_whole_warp) {
    UNROLL for (int w = 0; w < kPacks; ++w) store_pack(to + w * N, packs[w]);
    return;
  }
  __shared__ Pack<T, N> runs[kThreads][kPacks | 1];  // an odd length spreads them over the banks
  const int lane = threadIdx.x % 32, first = threadIdx.x - lane;
  UNROLL for (int w = 0; w < kPacks; ++w) runs[threadIdx.x][w] = packs[w];
  __syncwarp();
  UNROLL for (int w = 0; w < kPacks; ++w) {
    const int place = w * 32 + lane;
    store_pack(to + (place - lane * kPacks) * N, runs[first + place / kPacks][place % kPacks]);
  }
  __syncwarp();
}

//: pack_of
template <class T, int N>
__device__ inline Pack<T, N> pack_of(const T (&values)[N]) {
  Pack<T, N> pack = {};
  UNROLL for (int l = 0; l < N; ++l) pack.set(l, values[l]);
  return pack;
}

//: conceal
// Makes the optimiser derive values from the pack anew, rather than hold them in more registers.
template <class T, int N>
__device__ inline void conceal(Pack<T, N>& pack, bool firm) {
  UNROLL for (auto& word : pack.word) {
    if constexpr (sizeof(word) == 4)
      word = bit_cast<decltype(+word)>(ptx_opaque(bit_cast<u32>(word), firm));
  }
}

//: widen_f16
__device__ inline f32 widen_f16(f16 x) { return ptx_widen_f16(x); }

//: widen_bf16
__device__ inline f32 widen_bf16(bf16 x) { return bit_cast<f32>(u32(x) << 16); }

//: widen_e5m2
__device__ inline f32 widen_e5m2(e5m2 x) { return ptx_widen_f16(f16(u32(x) << 8)); }

//: widen_e4m3
__device__ inline f32 widen_e4m3(e4m3 x) {
#if __CUDA_ARCH__ >= 890
  return ptx_widen_f16(ptx_e4m3_to_f16(x));
#else
  // As an f16 it is 256 times too small. Only its NaN carries into the exponent's top bit.
  const u32 bits = u32(x) << 7 & 0xbf80;
  return ptx_widen_f16(f16(bits | ((bits + 0x80) & 0x4000))) * 256.0f;
#endif
}

//: narrow_f16
__device__ inline f16 narrow_f16(f32 x) { return f16(ptx_narrow_f16x2(x, 0.0f)); }
template <int N>
__device__ inline Pack<f16, N> narrow_f16(const f32 (&x)[N]) {
  Pack<f16, N> pack;
  UNROLL for (int w = 0; w < N / 2; ++w) pack.word[w] = ptx_narrow_f16x2(x[2 * w], x[2 * w + 1]);
  return pack;
}

//: narrow_bf16
__device__ inline bf16 narrow_bf16(f32 x) { return bf16(ptx_narrow_bf16x2(x, 0.0f)); }
template <int N>
__device__ inline Pack<bf16, N> narrow_bf16(const f32 (&x)[N]) {
  Pack<bf16, N> pack;
  UNROLL for (int w = 0; w < N / 2; ++w) pack.word[w] = ptx_narrow_bf16x2(x[2 * w], x[2 * w + 1]);
  return pack;
}

//: round_f16
__device__ inline f32 round_f16(f32 x) { return ptx_widen_f16(u16(ptx_narrow_f16x2(x, 0.0f))); }

//: round_bf16
__device__ inline f32 round_bf16(f32 x) { return bit_cast<f32>(ptx_narrow_bf16x2(0.0f, x)); }

//: any_nonzero
template <int N>
__device__ inline bool any_nonzero(const f32 (&x)[N]) {
  bool any = false;
  UNROLL for (int l = 0; l < N; ++l) any |= x[l] != 0;
  return any;
}

//: atomic_add_pack
template <int N>
__device__ inline void atomic_add_pack(f32* place, Pack<f32, N> x) {
  UNROLL for (int l = 0; l < N; l += 4) ptx_add_four(place + l, x[l], x[l + 1], x[l + 2], x[l + 3]);
}

//: atomic_add
template <class T>
__device__ inline T atomic_add(T* place, T value) {
  if constexpr (sizeof(T) < 4) {
    // The narrowest compare-and-swap is of 16 bits.
    u16* const pair = reinterpret_cast<u16*>(u64(place) & ~u64(1));
    const u32 shift = u64(place) % 2 * 8, mask = ((1u << 8 * sizeof(T)) - 1) << shift;
    for (u16 seen = *pair;;) {
      const u32 sum = (seen + (u32(value) << shift)) & mask;
      const u16 found = atomicCAS(pair, seen, u16((seen & ~mask) | sum));
      if (found == seen) return T(seen >> shift);
      seen = found;
    }
  } else {
    return atomicAdd(place, value);
  }
}
__device__ inline i64 atomic_add(i64* place, i64 value) {
  return i64(atomicAdd(reinterpret_cast<u64*>(place), u64(value)));
}

//: atomic_max
template <class T>
__device__ inline T atomic_max(T* place, T value) {
  return atomicMax(place, value);
}

//: ArgumentTable
template <int kRows, int kWidth>
struct ArgumentTable {
  i64 report_faults;
  i64 first_block[kRows];
  i64 words[kRows][kWidth];
  // A search of a fixed depth, so that tuning on one row sees its whole cost.
  __device__ u32 row_of(u32 block) const {
    u32 row = 0;
    UNROLL for (int count = kRows; count > 1; count -= count / 2) {
      if (u32(first_block[row + count / 2]) <= block) row += count / 2;
    }
    return row;
  }
};

//: TableWord
struct TableWord {
  i64 word;
  __device__ operator i64() const { return word; }
  template <class T>
  __device__ operator T*() const {
    T* const pointer = reinterpret_cast<T*>(word);
#ifdef __CUDACC_RTC__
    __builtin_assume(__isGlobal(pointer));  // or every access would be a generic one
#endif
    return pointer;
  }
};
