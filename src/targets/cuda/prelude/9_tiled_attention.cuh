
//: Channel
// The parts of tiled attention that do not depend on its nest: see attention/emit.h.
//
// Slots of shared memory that the producer fills and the consumers' warps read, one in each step.
template <u32 kSlots, u32 kBytes>
struct Channel {
  char* slots;
  u64* barriers;  // for each slot whether it is full, then for each whether it is free

  __device__ void init(u32 reading_warps) const {
    for (u32 slot = 0; slot < kSlots; ++slot) {
      ptx_barrier_init(barriers + slot, 1);
      ptx_barrier_init(barriers + kSlots + slot, reading_warps);
    }
  }
  __device__ char* at(u32 step) const { return slots + step % kSlots * kBytes; }
  __device__ u64* full(u32 step) const { return barriers + step % kSlots; }
  __device__ void await_full(u32 step) const { ptx_barrier_wait(full(step), step / kSlots % 2); }
  __device__ void await_free(u32 step) const {
    ptx_barrier_wait(full(step) + kSlots, step / kSlots % 2 ^ 1);
  }
  // After the warp's own stores to the slot.
  __device__ void publish(u32 step) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx_barrier_arrive(full(step));
  }
  __device__ void release(u32 step) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx_barrier_arrive(full(step) + kSlots);
  }
};

//: TileCode kNoItem kIsMasked kIsLast kIsHidden kTileUnit
// A tile of keys as the producer announces it: its number times kTileUnit, plus flags.
using TileCode = u32;
constexpr TileCode kIsMasked = 1, kIsLast = 2, kIsHidden = 4, kTileUnit = 8;
constexpr u32 kNoItem = ~0u;

//: TileWalk
// The tiles of keys that an item visits. Each lane of the producer judges one of the next 32.
struct TileWalk {
  u32 tiles, end = 0, due = 0, masked = 0;
  bool has_skipped = false;

  // `judge` gives a tile's state: bit 0 if it is shown, and bit 1 if it is clear.
  template <class Judge>
  __device__ bool has_more(const Judge& judge) {
    for (; due == 0 && end < tiles; end += 32) {
      const u32 own = end + threadIdx.x % 32, state = judge(own < tiles ? own : tiles - 1);
      due = __ballot_sync(~0u, own < tiles && (state & 1) != 0);
      masked = __ballot_sync(~0u, (state & 2) == 0);
      has_skipped |= due != __ballot_sync(~0u, own < tiles);
    }
    return due != 0;
  }
  // An item that shows nothing takes its first tile, so that consumers need no case for it.
  __device__ TileCode take() {
    if (due == 0) return kIsMasked | kIsHidden;
    const u32 lane = __ffs(due) - 1;
    due &= due - 1;
    return (end - 32 + lane) * kTileUnit + (masked >> lane & 1) * kIsMasked;
  }
};

//: Verdicts
// A finite fill has weight in a row that has no score far above it. The consumers tell the producer
// of such a row, which then has them do that item again with every key.
template <u32 kWarps>
struct Verdicts {
  u64 barriers[2];
  u32 words[2][kWarps];

  __device__ void init() {
    for (u64& barrier : barriers) ptx_barrier_init(&barrier, kWarps);
  }
  __device__ void give(u32 round, u32 warp, bool needs_every_key) {
    const u32 word = __ballot_sync(~0u, needs_every_key);
    if (threadIdx.x % 32 != 0) return;
    words[round % 2][warp] = word;
    ptx_barrier_arrive(barriers + round % 2);
  }
  __device__ bool needs_every_key(u32 round) {
    ptx_barrier_wait(barriers + round % 2, round / 2 % 2);
    return __ballot_sync(~0u, words[round % 2][threadIdx.x % kWarps] != 0) != 0;
  }
};

//: swizzled_half
// Where the copy engine would put an element of a tile of `lines` lines.
__device__ inline u16& swizzled_half(char* tile, u32 lines, u32 line, u32 element) {
  const u32 in_line = element % 64 * 2 ^ line % 8 * 16;
  return *reinterpret_cast<u16*>(tile + (element / 64 * lines + line) * 128 + in_line);
}

//: copy_lines
// A warp starts copying a tile whose lines are `length` halves, of which `present` exist.
template <u32 kLines, u32 kSlabs>
__device__ inline void copy_lines(char* tile, const u16* from, idx stride, u32 length, idx present) {
  const u32 first_line = threadIdx.x % 32 / 8, first = threadIdx.x % 8 * 8;
  _Pragma("unroll 4") for (u32 line = first_line; line < kLines; line += 4) {
    UNROLL for (u32 slab = 0; slab < kSlabs; ++slab) {
      const u32 element = slab * 64 + first;
      const bool exists = idx(line) < present && element < length;
      const u32 bytes = length - element < 8 ? (length - element) * 2 : 16;
      ptx_copy_async(&swizzled_half(tile, kLines, line, element),
                     from + (exists ? idx(line) * stride + idx(element) : 0), exists ? bytes : 0);
    }
  }
}

//: contract_by_warp
// What wgmma does for a Contract, through mma.sync: the warp's 16 rows of `left` times each line of
// `right`. The sums lie in the same registers.
template <int kDepth, u32 kRows, auto multiply, int kCount>
__device__ inline void contract_by_warp(f32 (&sums)[kCount], char* left, u32 first_row, char* right) {
  const u32 lane = threadIdx.x % 32;
  UNROLL for (f32& sum : sums) sum = 0.0f;
  UNROLL for (int k = 0; k < kDepth; k += 16) {
    u32 a[4], b[4];
    ptx_load_matrices(a, &swizzled_half(left, kRows, first_row + lane % 16, k + lane / 16 * 8), false);
    UNROLL for (int e = 0; e < kCount; e += 8) {
      const u32 line = 2 * e + lane / 16 * 8 + lane % 8;
      ptx_load_matrices(b, &swizzled_half(right, 2 * kCount, line, k + lane / 8 % 2 * 8), false);
      multiply(sums + e, sums + e + 2, a, b);
      multiply(sums + e + 4, sums + e + 6, a, b + 2);
    }
  }
}

//: weigh_by_warp
// Likewise adds the weights times the values.
template <auto multiply, int kCount, int kWords>
__device__ inline void weigh_by_warp(f32 (&sums)[kCount], const u32 (&weights)[kWords], char* values) {
  const u32 lane = threadIdx.x % 32;
  UNROLL for (int w = 0; w < kWords; w += 4) {
    const u32 a[4] = {weights[w], weights[w + 1], weights[w + 2], weights[w + 3]};
    UNROLL for (int e = 0; e < kCount; e += 8) {
      u32 b[4];
      ptx_load_matrices(b, &swizzled_half(values, 4 * kWords, 4 * w + lane % 16, 2 * e + lane / 16 * 8), true);
      multiply(sums + e, sums + e + 2, a, b);
      multiply(sums + e + 4, sums + e + 6, a, b + 2);
    }
  }
}

//: pin_all
// Keeps work on the registers from moving past the start of a wgmma, or the wait for one.
template <int kCount>
__device__ inline void pin_all(f32 (&values)[kCount]) {
  UNROLL for (f32& value : values) ptx_pin(value);
}
template <int kCount>
__device__ inline void pin_all(u32 (&words)[kCount]) {
  UNROLL for (u32& word : words) word = ptx_opaque(word, false);
}

//: keep_columns
// Replaces a thread's elements in all but the first `columns` of a tile.
template <int kCount>
__device__ inline void keep_columns(f32 (&values)[kCount], int columns, f32 otherwise) {
  const int own = columns - int(threadIdx.x % 4 * 2);
  UNROLL for (int e = 0; e < kCount; ++e) values[e] = e / 4 * 8 + e % 2 < own ? values[e] : otherwise;
}

//: RowSoftmax
// The online softmax of a thread's two rows. Element e of an array is in row e / 2 % 2, as wgmma
// leaves it. Weights are halved kHalvings times, so that their sum with the values cannot overflow.
template <int kHalvings>
struct RowSoftmax {
  f32 peak[2] = {-infinity<f32>(), -infinity<f32>()}, total[2] = {}, decay[2] = {};

  // Turns scores into weights. `factor` is positive, and takes a score to its exponent of two.
  template <int kCount>
  __device__ void weigh(f32 (&scores)[kCount], f32 factor) {
    f32 tops[4] = {peak[0], peak[0], peak[1], peak[1]}, bases[2];
    UNROLL for (int e = 0; e < kCount; ++e) tops[e % 4] = ptx_max(tops[e % 4], scores[e]);
    UNROLL for (int row = 0; row < 2; ++row) {
      f32 top = ptx_max(tops[2 * row], tops[2 * row + 1]);
      top = ptx_max(top, across_quad(top, 1));
      top = ptx_max(top, across_quad(top, 2));
      bases[row] = top == -infinity<f32>() ? 0.0f : top;
      decay[row] = ptx_exp2((peak[row] - bases[row]) * factor);
      peak[row] = top;
      total[row] *= decay[row];
    }
    UNROLL for (int e = 0; e < kCount; ++e) {
      scores[e] = ptx_exp2(fmaf(scores[e] - bases[e / 2 % 2], factor, f32(-kHalvings)));
      total[e / 2 % 2] += scores[e];
    }
  }
  template <int kCount>
  __device__ void rescale(f32 (&sums)[kCount]) const {
    UNROLL for (int e = 0; e < kCount; ++e) sums[e] *= decay[e / 2 % 2];
  }
  // Leaves the weighted means.
  template <int kCount>
  __device__ void finish(f32 (&sums)[kCount]) {
    UNROLL for (int row = 0; row < 2; ++row) {
      total[row] += across_quad(total[row], 1);
      total[row] += across_quad(total[row], 2);
      decay[row] = ptx_reciprocal(total[row]);
      total[row] *= f32(1ull << kHalvings);
    }
    rescale(sums);
  }
  __device__ static f32 across_quad(f32 value, u32 bit) {
    return bit_cast<f32>(__shfl_xor_sync(~0u, bit_cast<u32>(value), bit));
  }
};

//: transposed_in_quad
// Member m of a quad gets word m of each member, and with that 16 bytes that lie side by side.
__device__ inline Pack<u32, 4> transposed_in_quad(Pack<u32, 4> own) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool is_upper = threadIdx.x & bit;
    UNROLL for (int w = 0; w < 4; ++w) {
      if (w & bit) continue;
      const u32 got = __shfl_xor_sync(~0u, is_upper ? own.word[w] : own.word[w + bit], bit);
      own.word[w] = is_upper ? got : own.word[w];
      own.word[w + bit] = is_upper ? own.word[w + bit] : got;
    }
  }
  return own;
}
