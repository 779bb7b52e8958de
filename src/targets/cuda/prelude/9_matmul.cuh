// The parts of a matmul that do not depend on its nest. See matmul/emit.h for the whole.

//: TilePlace place_tile
struct TilePlace {
  u32 batch, row, column;  // in tiles
};

// Tiles go down a band of rows before they go across, so that those which run at the same time
// share their operands in the second-level cache.
template <u32 kBand>
__device__ inline TilePlace place_tile(u32 tile, u32 down, u32 across) {
  const u32 batch = tile / (down * across), in_batch = tile % (down * across);
  const u32 top = in_batch / (kBand * across) * kBand, in_band = in_batch % (kBand * across);
  const u32 height = down - top < kBand ? down - top : kBand;
  return {batch, top + in_band % height, in_band / height};
}

//: back_and_forth
// Reverses every second whole wave of tiles.
__device__ inline u32 back_and_forth(u32 tile, u32 wave, u32 tiles) {
  const u32 start = tile / wave * wave;
  return tile / wave % 2 == 1 && start + wave <= tiles ? start + wave - 1 - tile % wave : tile;
}

//: order_longest_first
// Each of the block's first `count` threads has stored a length, and finds the place of its own.
__device__ inline void order_longest_first(u32* order, const u32* lengths, u32 count) {
  __syncthreads();
  if (const u32 own = threadIdx.x; own < count) {
    u32 place = 0;
    for (u32 i = 0; i < count; ++i)
      place += lengths[i] > lengths[own] || (lengths[i] == lengths[own] && i < own);
    order[place] = own;
  }
  __syncthreads();
}

//: Ring
// A position in slots that are used round and round, and the parity of the round.
template <u32 kSlots>
struct Ring {
  u32 slot = 0, parity = 0;

  __device__ void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
  __device__ void skip(u32 count) {
    parity ^= (slot + count) / kSlots % 2;
    slot = (slot + count) % kSlots;
  }
};

//: Pipeline
// Stages of shared memory that a producer fills and consumers drain. A stage is free once every
// warp that reads it in the cluster has released it, since each block's copies reach them all.
template <u32 kStages, u32 kStageBytes, u32 kCluster>
struct Pipeline {
  char* stages;
  u64* barriers;  // for each stage whether it is full, then for each whether it is free
  Ring<kStages> ring = {};

  // Beside the copy engine, `copying_threads` may each fill part of a stage.
  __device__ void init(u32 reading_warps, u32 copying_threads = 0) const {
    for (u32 slot = 0; slot < kStages; ++slot) {
      ptx_barrier_init(barriers + slot, 1 + copying_threads);
      ptx_barrier_init(barriers + kStages + slot, reading_warps * kCluster);
    }
  }
  __device__ char* stage() const { return stages + ring.slot * kStageBytes; }
  __device__ u64* full() const { return barriers + ring.slot; }
  __device__ void await_free() const {
    ptx_barrier_wait(barriers + kStages + ring.slot, ring.parity ^ 1);
  }
  __device__ void await_full() const { ptx_barrier_wait(full(), ring.parity); }
  __device__ void release(u32 slot) const {
    const u32 lane = threadIdx.x % 32;
    if (kCluster == 1 && lane == 0) ptx_barrier_arrive(barriers + kStages + slot);
    if (kCluster > 1 && lane < kCluster) ptx_barrier_arrive_in(lane, barriers + kStages + slot);
  }
};

//: describe_operand
// The wgmma descriptor of lines of 128 bytes under the 128-byte swizzle. Eight lines lie 1024 bytes
// after the eight before. Where the lines run across K, `slab_bytes` lead to their continuations.
// An offset in bytes over 16 can be added to it.
__device__ inline u64 describe_operand(const char* start, u32 slab_bytes) {
  const u32 low = (ptx_shared_address(start) & 0x3ffff) >> 4 | slab_bytes >> 4 << 16;
  return u64(1024 >> 4 | 1 << 30) << 32 | low;
}

//: pin_sums
template <class T, int kBlocks, int kSums>
__device__ inline void pin_sums(T (&sums)[kBlocks][kSums]) {
  UNROLL for (auto& block : sums) { UNROLL for (T& sum : block) ptx_pin(sum); }
}

//: scale_sums
template <int kBlocks, int kSums>
__device__ inline void scale_sums(f32 (&sums)[kBlocks][kSums], f32 factor) {
  UNROLL for (auto& block : sums) { UNROLL for (f32& sum : block) sum *= factor; }
  pin_sums(sums);
}

//: gather_lines
// A warpgroup copies 128 bytes of each row of a tile, from element `first` on, swizzled as the copy
// engine would. This thread's rows lie 16 apart. Those with a negative start give zeros, as does
// all from element `end` on.
template <class T, int kRows>
__device__ inline void gather_lines(char* to, const T* from, const idx (&starts)[kRows], u32 first,
                                    u32 end) {
  const u32 line = threadIdx.x / 8, part = threadIdx.x % 8;
  const u32 element = first + part * (16 / sizeof(T));
  UNROLL for (int u = 0; u < kRows; ++u) {
    const bool exists = starts[u] >= 0 && element < end;
    ptx_copy_async(to + (line + 16 * u) * 128 + (part ^ line % 8) * 16,
                     from + (exists ? u32(starts[u]) + element : 0), exists ? 16 : 0);
  }
}

//: copy_box
// A block's threads do what the copy engine would: they copy lines of 128 bytes from (x, y) on,
// swizzled, with zeros for what lies outside the matrix.
template <u32 kLines, u32 kThreads, class T>
__device__ inline void copy_box(char* to, const T* from, u32 stride, u32 x, u32 y, u32 width,
                                u32 height) {
  const u32 part = threadIdx.x % 8, element = x + part * (16 / sizeof(T));
  const u32 rest = element < width ? (width - element) * sizeof(T) : 0;
  UNROLL for (u32 u = 0; u < kLines / (kThreads / 8); ++u) {
    const u32 line = threadIdx.x / 8 + u * (kThreads / 8);
    const u32 bytes = y + line >= height ? 0 : rest < 16 ? rest : 16;
    ptx_copy_async(to + line * 128 + (part ^ threadIdx.x / 8 % 8) * 16,
                   from + (bytes > 0 ? (y + line) * stride + element : 0), bytes);
  }
}

//: load_operand
// Of a stage's operand, this lane's share of 16 rows from `first` on, and 16 terms from 16 * k on.
// `row` and `term`, 0 or 1, say which quarter of those the lane points to.
template <bool kTransposed>
__device__ inline void load_operand(u32 (&to)[4], const char* operand, u32 first, u32 k, u32 row,
                                    u32 term) {
  const u32 own = threadIdx.x % 8;
  const u32 line = kTransposed ? first / 64 * 64 + 16 * k + 8 * term : first + 8 * row;
  const u32 part = kTransposed ? first % 64 / 8 + row : 2 * k + term;
  ptx_load_matrices(to, operand + (line + own) * 128 + (part ^ own) * 16, kTransposed);
}

//: multiply_stage
// What wgmma does with a stage, by mma.sync.
template <class Cores, bool kTransposesA, bool kTransposesB, int kBlocks, int kSums>
__device__ inline void multiply_stage(f32 (&sums)[kBlocks][kSums], const char* a, const char* b) {
  const u32 odd = threadIdx.x / 8 % 2, upper = threadIdx.x / 16 % 2, rows = threadIdx.x / 32 % 4 * 16;
  UNROLL for (u32 k = 0; k < 4; ++k) {
    u32 left[kBlocks][4];
    UNROLL for (int block = 0; block < kBlocks; ++block) {
      load_operand<kTransposesA>(left[block], a + block * 64 * 128, rows, k, odd, upper);
    }
    UNROLL for (int n = 0; n < kSums / 8; ++n) {
      u32 right[4];
      load_operand<kTransposesB>(right, b, 16 * n, k, upper, odd);
      UNROLL for (int i = 0; i < 2 * kBlocks; ++i) {
        f32* const own = &sums[i / 2][8 * n + i % 2 * 4];
        Cores::multiply(own, own + 2, left[i / 2], right + i % 2 * 2);
      }
    }
  }
}

//: take_piece
// Copies out the sums of one piece of the tile, for each product. Registers cannot be indexed, so
// this branches to a copy for each piece.
template <int kFirst = 0, int kCount = 0, class T, int kProducts, int kEach, int kBlocks, int kSums>
__device__ inline void take_piece(T (&to)[kProducts][kEach], T (&sums)[kBlocks][kSums], u32 piece) {
  constexpr int kAcross = kSums / kProducts / kEach;
  if constexpr (kCount == 0) {
    take_piece<0, kBlocks * kAcross>(to, sums, piece);
  } else if constexpr (kCount == 1) {
    UNROLL for (int product = 0; product < kProducts; ++product) {
      UNROLL for (int i = 0; i < kEach; ++i) {
        to[product][i] = sums[kFirst / kAcross][(product * kAcross + kFirst % kAcross) * kEach + i];
        ptx_pin(to[product][i]);
      }
    }
  } else if (piece < kFirst + kCount / 2) {
    take_piece<kFirst, kCount / 2>(to, sums, piece);
  } else {
    take_piece<kFirst + kCount / 2, kCount - kCount / 2>(to, sums, piece);
  }
}

//: staged_pair
// Pair u of this thread in a box of 16 rows of kWidth elements, which is swizzled as widely as a
// row is long. wgmma gives a thread two neighbours of every 8 columns, in two rows 8 apart.
template <class T, int kWidth>
__device__ inline Pack<T, 2>& staged_pair(char* box, int u) {
  constexpr u32 kRowBytes = kWidth * sizeof(T);
  const u32 row = threadIdx.x % 32 / 4 * kRowBytes;
  const u32 own = row + threadIdx.x % 4 * 2 * sizeof(T) ^ row / 128 % (kRowBytes / 16) * 16;
  return *reinterpret_cast<Pack<T, 2>*>(box + (own ^ u / 2 * 8 * sizeof(T)) +
                                        u % 2 * 8 * kRowBytes);
}

//: sum_over_quads
// Adds up each value over the warp's quads. A quad is left with an eighth of the sums, the first
// quad with the first, in its first places.
template <int kCount>
__device__ inline void sum_over_quads(f32 (&values)[kCount]) {
  UNROLL for (int bit = 16, kept = kCount / 2; bit >= 4; bit /= 2, kept /= 2) {
    const bool keeps_upper = threadIdx.x & bit;
    UNROLL for (int i = 0; i < kept; ++i) {
      const f32 lower = values[i], upper = values[i + kept];
      const u32 other = __shfl_xor_sync(~0u, bit_cast<u32>(keeps_upper ? lower : upper), bit);
      values[i] = (keeps_upper ? upper : lower) + bit_cast<f32>(other);
    }
  }
}

//: merge_over_lanes
// Leaves each of this many neighbouring lanes with the merge of each value over them.
template <int kLanes, int kCount, class Merge>
__device__ inline void merge_over_lanes(f32 (&values)[kCount], Merge merge) {
  UNROLL for (int bit = 1; bit < kLanes; bit *= 2) {
    UNROLL for (f32& value : values) {
      value = merge(value, bit_cast<f32>(__shfl_xor_sync(~0u, bit_cast<u32>(value), bit)));
    }
  }
}

//: share_draws
// An even member has drawn for four columns of the upper row, and the odd one after it for those
// of the lower. Each is left with its own two columns of both.
__device__ inline void share_draws(f32 (&upper)[2], f32 (&lower)[2], Pack<f32, 4> four) {
  const bool is_odd = threadIdx.x % 2;
  UNROLL for (int l = 0; l < 2; ++l) {
    const f32 given = is_odd ? four[l] : four[2 + l];
    const f32 taken = bit_cast<f32>(__shfl_xor_sync(~0u, bit_cast<u32>(given), 1));
    upper[l] = is_odd ? taken : four[l];
    lower[l] = is_odd ? four[2 + l] : taken;
  }
}
