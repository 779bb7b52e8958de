// A bitonic sort into falling order, of a row that lies in the registers of a block's threads. Each
// merge first compares mirrored places, so that every comparison has the same direction.

//: order_within
// Orders the pairs of a thread's keys whose numbers differ by these bits.
template <int kBits, class T, int E>
__device__ inline void order_within(T (&keys)[E]) {
  UNROLL for (int e = 0; e < E; ++e) {
    if ((e ^ kBits) < e) continue;
    const T a = keys[e], b = keys[e ^ kBits];
    keys[e] = a < b ? b : a;
    keys[e ^ kBits] = a < b ? a : b;
  }
}

//: finish_merge
template <int kDistance, class T, int E>
__device__ inline void finish_merge(T (&keys)[E]) {
  if constexpr (kDistance > 0) {
    order_within<kDistance>(keys);
    finish_merge<kDistance / 2>(keys);
  }
}

//: sort_within
template <int kRun, class T, int E>
__device__ inline void sort_within(T (&keys)[E]) {
  if constexpr (kRun > 1) {
    sort_within<kRun / 2>(keys);
    order_within<kRun - 1>(keys);
    finish_merge<kRun / 4>(keys);
  }
}

//: swap_through
// Key e goes to place to(e) of `slots`, and then comes from place from(e), a word at a time.
template <class T, int E, class To, class From>
__device__ inline void swap_through(u32* slots, T (&keys)[E], To to, From from) {
  Words<T> words[E];
  UNROLL for (int e = 0; e < E; ++e) words[e].state = keys[e];
  UNROLL for (int w = 0; w < Words<T>::kCount; ++w) {
    UNROLL for (int e = 0; e < E; ++e) slots[to(e)] = words[e].word[w];
    __syncthreads();
    UNROLL for (int e = 0; e < E; ++e) words[e].word[w] = slots[from(e)];
    __syncthreads();
  }
  UNROLL for (int e = 0; e < E; ++e) keys[e] = words[e].state;
}

//: order_across
// Orders each key with one of the thread whose number differs by `bits`.
template <int kThreads, int kBlock, bool kMirrors, class T, int E>
__device__ inline void order_across(T (&keys)[E], u32 bits, u32* slots) {
  T others[E];
  UNROLL for (int e = 0; e < E; ++e) others[e] = keys[kMirrors ? E - 1 - e : e];
  const u32 partner = threadIdx.x ^ bits;
  if (kThreads > 32 && bits >= 32) {
    swap_through(
        slots, others, [&](int e) { return e * kBlock + threadIdx.x; },
        [&](int e) { return e * kBlock + partner; });
  } else {
    UNROLL for (int e = 0; e < E; ++e) {
      Words<T> other{others[e]};
      UNROLL for (int w = 0; w < other.kCount; ++w) other.word[w] =
          __shfl_xor_sync(~0u, other.word[w], bits);
      others[e] = other.state;
    }
  }
  const bool leads = threadIdx.x < partner;
  UNROLL for (int e = 0; e < E; ++e) keys[e] = (keys[e] < others[e]) == leads ? others[e] : keys[e];
}

//: sort_packs
// The packs lie as for a scan, and every count is a power of two. `slots` has 33 words for every 32
// keys of the block, all of whose threads must call this.
template <int kThreads, int kBlock, class T, int U, int N>
__device__ inline void sort_packs(Sorted<T> (&packs)[U][N], u32* slots) {
  constexpr int E = U * N;
  // A thread holds neighbouring places meanwhile, as the nearest are compared most often.
  T keys[E];
  UNROLL for (int e = 0; e < E; ++e) keys[e] = packs[e / N][e % N].first;
  sort_within<E>(keys);
#pragma unroll 1
  for (u32 run = 2; run <= kThreads; run *= 2) {
    order_across<kThreads, kBlock, true>(keys, run - 1, slots);
#pragma unroll 1
    for (u32 distance = run / 4; distance > 0; distance /= 2)
      order_across<kThreads, kBlock, false>(keys, distance, slots);
    finish_merge<E / 2>(keys);
  }
  if constexpr (U > 1 && kThreads > 1) {
    const auto padded = [](u32 place) { return place + place / 32; };
    const u32 thread = threadIdx.x % kThreads, first = (threadIdx.x - thread) * E;
    swap_through(
        slots, keys, [&](int e) { return padded(threadIdx.x * E + e); },
        [&](int e) { return padded(first + (e / N * kThreads + thread) * N + e % N); });
  }
  UNROLL for (int e = 0; e < E; ++e) packs[e / N][e % N].first = keys[e];
}
