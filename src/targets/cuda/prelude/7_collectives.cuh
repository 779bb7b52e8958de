// Merges of reducer states across threads. Every thread of the block must make each call.

//: Words
template <class State>
union Words {
  static constexpr int kCount = (sizeof(State) + 3) / 4;
  State state;
  u32 word[kCount];
};

//: warp_merge
// Merges among the lanes whose numbers differ only in the bits from kLow up to but not kHigh.
template <int kLow, int kHigh, class State>
__device__ inline State warp_merge(State state) {
  UNROLL for (int bit = kLow; bit < kHigh; bit *= 2) {
    Words<State> other{state};
    UNROLL for (int w = 0; w < other.kCount; ++w) other.word[w] =
        __shfl_xor_sync(~0u, other.word[w], bit);
    state = state.merged(other.state);
  }
  return state;
}

//: publish
// The first half of a merge across warps: `slots` has an entry for each warp of the block.
template <class State>
__device__ inline void publish(State state, Words<State>* slots) {
  state = warp_merge<1, 32>(state);
  if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32].state = state;
}

//: collect
// The second half, after a barrier: merges the kWarps entries that start at `slots`.
template <int kWarps, class State>
__device__ inline State collect(const Words<State>* slots) {
  if constexpr (kWarps <= 4) {
    State total = slots[0].state;
    UNROLL for (int warp = 1; warp < kWarps; ++warp) total = total.merged(slots[warp].state);
    return total;
  } else {
    constexpr int kLanes = kWarps <= 8 ? 8 : kWarps <= 16 ? 16 : 32;
    State total = State::identity();
    UNROLL for (int first = 0; first < kWarps; first += kLanes) {
      const u32 warp = first + threadIdx.x % kLanes;
      if (warp < kWarps) total = first == 0 ? slots[warp].state : total.merged(slots[warp].state);
    }
    return warp_merge<1, kLanes>(total);
  }
}

//: publish_to_cluster
// As `publish`, into the slots of every block of the cluster, under that block's `barrier`.
template <int kBlocks, int kWarps, class State>
__device__ inline void publish_to_cluster(State state, Words<State>* slots, u64* barrier) {
  const Words<State> mine{warp_merge<1, 32>(state)};
  Words<State>& slot = slots[blockIdx.x % kBlocks * kWarps + threadIdx.x / 32];
  if (threadIdx.x % 32 < kBlocks) {
    UNROLL for (int w = 0; w < mine.kCount; ++w) {
      ptx_send(threadIdx.x % 32, &slot.word[w], mine.word[w], barrier);
    }
  }
}

//: await_cluster
__device__ inline void await_cluster(u64* barrier) {
  while (!ptx_has_opened(barrier)) {
  }
}

//: merge_columns
// Merges each of a thread's N states with those of the threads that have the same threadIdx.x %
// kWidth, in a block of kWidth * kHeight. `scratch` holds kBytes of shared memory.
template <int kWidth, int kHeight, int kBytes, class State, int N>
__device__ inline void merge_columns(State (&states)[N], u64* scratch) {
  constexpr int kGroup = kWidth < 32 ? 32 : kWidth;  // threads that shuffles merge to one row
  constexpr int kRows = kWidth * kHeight / kGroup;
  UNROLL for (int l = 0; l < N; ++l) {
    states[l] = warp_merge<kWidth, (kWidth * kHeight < 32 ? kWidth * kHeight : 32)>(states[l]);
  }
  if constexpr (kRows > 1) {
    constexpr int kFits = kBytes / (kRows * kWidth * sizeof(State));
    constexpr int kRound = kFits >= N ? N : kFits >= 4 ? 4 : 1;  // lanes merged at a time
    State(*const slots)[kRound][kWidth] = reinterpret_cast<State(*)[kRound][kWidth]>(scratch);
    const u32 x = threadIdx.x % kWidth, y = threadIdx.x / kWidth;
    UNROLL for (int first = 0; first < N; first += kRound) {
      if (threadIdx.x % kGroup < kWidth) {
        UNROLL for (int l = 0; l < kRound; ++l) slots[threadIdx.x / kGroup][l][x] =
            states[first + l];
      }
      __syncthreads();
      for (u32 l = y; l < kRound; l += kHeight) {
        State total = slots[0][l][x];
        UNROLL for (int row = 1; row < kRows; ++row) total = total.merged(slots[row][l][x]);
        slots[0][l][x] = total;
      }
      __syncthreads();
      UNROLL for (int l = 0; l < kRound; ++l) states[first + l] = slots[0][l][x];
      __syncthreads();
    }
  }
}
template <int kWidth, int kHeight, int kBytes, class State>
__device__ inline void merge_columns(State& state, u64* scratch) {
  State states[1] = {state};
  merge_columns<kWidth, kHeight, kBytes>(states, scratch);
  state = states[0];
}

//: scan_packs
// Replaces each state by its inclusive prefix, after `carry`, which it advances. A row has
// kThreads threads, and pack u of every thread precedes pack u + 1 of any.
template <int kThreads, class State, int U, int N>
__device__ inline void scan_packs(State (&packs)[U][N], State& carry, Words<State>* slots) {
  constexpr int kLanes = kThreads < 32 ? kThreads : 32, kWarps = (kThreads + 31) / 32;
  const auto from_lane = [](State state, u32 lane) {
    Words<State> other{state};
    UNROLL for (int w = 0; w < other.kCount; ++w) {
      if (kLanes > 1) other.word[w] = __shfl_sync(~0u, other.word[w], lane, kLanes);
    }
    return other.state;
  };
  const u32 lane = threadIdx.x % kLanes;
  UNROLL for (int u = 0; u < U; ++u) {
    UNROLL for (int l = 1; l < N; ++l) packs[u][l] = packs[u][l - 1].merged(packs[u][l]);
    State through = packs[u][N - 1];
    UNROLL for (int step = 1; step < kLanes; step *= 2) {
      const State earlier = from_lane(through, (lane - step) % kLanes);
      if (lane >= step) through = earlier.merged(through);
    }
    State before = carry;
    if constexpr (kWarps == 1) {
      carry = carry.merged(from_lane(through, kLanes - 1));
    } else {
      if (lane == 31) slots[threadIdx.x / 32].state = through;
      __syncthreads();
      UNROLL for (int warp = 0; warp < kWarps; ++warp) {
        if (warp == threadIdx.x % kThreads / 32) before = carry;
        carry = carry.merged(slots[threadIdx.x / kThreads * kWarps + warp].state);
      }
      __syncthreads();
    }
    const State earlier = from_lane(through, (lane - 1) % kLanes);
    if (lane > 0) before = before.merged(earlier);
    UNROLL for (int l = 0; l < N; ++l) packs[u][l] = before.merged(packs[u][l]);
  }
}
