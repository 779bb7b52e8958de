// Attention for a few queries. Keys and values are the left operands of 8_fragments.cuh, so that
// eight queries fill the right one. Each warp of a block takes its own tiles of keys.

//: softmax_origin
__device__ inline f32 softmax_origin(f32 greatest) {
  return greatest == -infinity<f32>() ? 0.0f : greatest;
}

//: Attended
struct Attended {
  f32 mean, greatest, weights;
};

//: WarpResults
// What the warps of a block have found, in shared memory.
template <int kWarps, int kRows, int kColumns>
struct WarpResults {
  f32 greatest[kWarps][kRows], weights[kWarps][kRows], sums[kWarps][kRows][kColumns];

  __device__ f32 greatest_of(u32 row) const {
    f32 most = greatest[0][row];
    UNROLL for (int warp = 1; warp < kWarps; ++warp) most = ptx_max(most, greatest[warp][row]);
    return most;
  }

  // Under a finite mask, a row with no visible key spreads its weight over the others.
  __device__ bool has_hidden_row() const {
    return threadIdx.x < kRows && greatest_of(threadIdx.x) < -1e36f;
  }

  // Each warp's sum is divided before it is added, as their total could overflow.
  __device__ Attended merged(u32 row, u32 column, f32 scale) const {
    Attended all{0.0f, greatest_of(row), 0.0f};
    f32 shares[kWarps];
    UNROLL for (int warp = 0; warp < kWarps; ++warp) {
      shares[warp] = f_exp(greatest[warp][row] - softmax_origin(all.greatest));
      all.weights += shares[warp] * weights[warp][row];
    }
    const f32 inverse = 1.0f / (all.weights * scale);
    UNROLL for (int warp = 0; warp < kWarps; ++warp) {
      all.mean += shares[warp] * inverse * sums[warp][row][column];
    }
    return all;
  }
};

//: ClusterResults
// What the blocks of a cluster have found at the kPoints points that this one finishes.
template <int kBlocks, int kRows, int kPoints>
struct ClusterResults {
  u32 means[kBlocks][kPoints], greatest[kBlocks][kPoints], weights[kBlocks][kPoints];
  u32 peaks[kBlocks][kRows];
  u64 barrier, peaks_barrier;

  // ptx_cluster_wait must come between this and the rest.
  __device__ void open() {
    if (threadIdx.x == 0) {
      ptx_expect_bytes(&barrier, 3 * sizeof means);
      ptx_expect_bytes(&peaks_barrier, sizeof peaks);
    }
    ptx_cluster_arrive();
  }

  // As WarpResults' own, but over all the blocks. It may be called once.
  template <int kThreads, class Results>
  __device__ bool has_hidden_row(const Results& own) {
    for (u32 at = threadIdx.x; at < kBlocks * kRows; at += kThreads) {
      ptx_send(at / kRows, &peaks[blockIdx.x % kBlocks][at % kRows],
               bit_cast<u32>(own.greatest_of(at % kRows)), &peaks_barrier);
    }
    await_cluster(&peaks_barrier);
    bool is_hidden = threadIdx.x < kRows;
    UNROLL for (int block = 0; block < kBlocks; ++block) {
      is_hidden = is_hidden && bit_cast<f32>(peaks[block][threadIdx.x]) < -1e36f;
    }
    return is_hidden;
  }

  // No block can finish before all that was sent to it has arrived, so none is sent to once gone.
  template <int kColumns, int kThreads, class Results>
  __device__ void exchange(const Results& own, f32 scale) {
    const u32 rank = blockIdx.x % kBlocks;
#pragma unroll 2
    for (u32 point = threadIdx.x; point < kBlocks * kPoints; point += kThreads) {
      const Attended found = own.merged(point / kColumns, point % kColumns, scale);
      const u32 owner = point / kPoints, at = point % kPoints;
      const f32 mean = found.weights == 0.0f ? 0.0f : found.mean;
      ptx_send(owner, &means[rank][at], bit_cast<u32>(mean), &barrier);
      ptx_send(owner, &greatest[rank][at], bit_cast<u32>(found.greatest), &barrier);
      ptx_send(owner, &weights[rank][at], bit_cast<u32>(found.weights), &barrier);
    }
    await_cluster(&barrier);
  }

  __device__ Attended merged(u32 at) const {
    Attended all{0.0f, bit_cast<f32>(greatest[0][at]), 0.0f};
    UNROLL for (int block = 1; block < kBlocks; ++block) {
      all.greatest = ptx_max(all.greatest, bit_cast<f32>(greatest[block][at]));
    }
    f32 shares[kBlocks];
    UNROLL for (int block = 0; block < kBlocks; ++block) {
      shares[block] = f_exp(bit_cast<f32>(greatest[block][at]) - softmax_origin(all.greatest)) *
                      bit_cast<f32>(weights[block][at]);
      all.weights += shares[block];
    }
    const f32 inverse = 1.0f / all.weights;
    UNROLL for (int block = 0; block < kBlocks; ++block) {
      all.mean += shares[block] * inverse * bit_cast<f32>(means[block][at]);
    }
    return all;
  }
};

//: OnlineSoftmax
// The values' weights are multiplied by `scale`, so that a careful pass can keep their sum finite.
template <class Cores, int kSlots, int kGroups>
struct OnlineSoftmax {
  f32 greatest[kGroups][2], weights[kGroups][2], sums[kSlots][kGroups][2];

  __device__ void start() {
    UNROLL for (int j = 0; j < 2 * kGroups; ++j) {
      greatest[j / 2][j % 2] = -infinity<f32>();
      weights[j / 2][j % 2] = 0.0f;
      UNROLL for (int i = 0; i < kSlots; ++i) sums[i][j / 2][j % 2] = 0.0f;
    }
  }

  // Turns a tile's scores into the right operand of the product with its values.
  template <int kKeys>
  __device__ void weigh(f32 (&scores)[kKeys][kGroups][2], u32 (&words)[kGroups][kKeys],
                        f32 scale) {
    UNROLL for (int group = 0; group < kGroups; ++group) {
      UNROLL for (int row = 0; row < 2; ++row) {
        Max<f32> most{greatest[group][row]};
        UNROLL for (int k = 0; k < kKeys; ++k) most = most.merged({scores[k][group][row]});
        most = warp_merge<4, 32>(most);
        const f32 origin = softmax_origin(most.first);
        const f32 shrinking = f_exp(greatest[group][row] - origin);
        greatest[group][row] = most.first;
        weights[group][row] *= shrinking;
        UNROLL for (int i = 0; i < kSlots; ++i) sums[i][group][row] *= shrinking;
        UNROLL for (int k = 0; k < kKeys; ++k) {
          scores[k][group][row] = f_exp(scores[k][group][row] - origin);
          weights[group][row] += scores[k][group][row];
        }
      }
      UNROLL for (int k = 0; k < kKeys; ++k) {
        words[group][k] =
            ptx_transpose(Cores::pair(scores[k][group][0] * scale, scores[k][group][1] * scale));
      }
    }
  }

  // A sum that is not finite may come of adding up before dividing.
  __device__ bool has_overflowed() const {
    f32 zero = 0.0f;
    UNROLL for (int i = 0; i < kSlots; ++i) {
      UNROLL for (int j = 0; j < 2 * kGroups; ++j) {
        zero = fused_multiply_add(sums[i][j / 2][j % 2], 0.0f, zero);
      }
    }
    return zero != 0.0f;
  }

  template <int kLanes, int kWarps, int kRows, int kColumns>
  __device__ void share(WarpResults<kWarps, kRows, kColumns>& results) const {
    const u32 warp = threadIdx.x / 32;
    share_sums<kLanes>(sums, results.sums[warp], 0);
    UNROLL for (int j = 0; j < 2 * kGroups; ++j) {
      const f32 total = warp_merge<4, 32>(Sum<f32>{weights[j / 2][j % 2]}).first;
      const u32 row = j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2;
      if (threadIdx.x % 32 < 4 && row < kRows) {
        results.greatest[warp][row] = greatest[j / 2][j % 2];
        results.weights[warp][row] = total;
      }
    }
  }
};
