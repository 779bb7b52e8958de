#pragma once

#include "codegen/access.h"
#include "targets/cuda/emit/packing.h"
#include "targets/cuda/tilings/tilings.h"

namespace ferrite::cuda {

inline constexpr int kSmallBlock = 128;  // a warp for each of a multiprocessor's schedulers
inline constexpr int kUsualBlock = 256;
inline constexpr int kLargestBlock = 1024;
inline constexpr int kMostSharedBytes = 48 << 10;  // that a kernel may declare

inline constexpr int kAmpere = 80;  // brought mma.sync for both half types

// Threads that keep one multiprocessor's share of the memory system busy, with a few packs each.
inline constexpr int kBusyThreads = 1024;

// Registers that a thread spends on loads in flight. One that ends after a single step does best
// with few: a multiprocessor then holds as many threads as it can, and starts new ones smoothly.
inline constexpr int kFewWords = 8;
inline constexpr int kUsualWords = 16;
inline constexpr int kManyWords = 32;

// A nest at its representative shape, summed up for choosing tilings.
struct Problem {
  Problem(const LoopNest& nest, const Workload& workload, const Hardware& hardware);

  int64_t value(const Expr& size) const;  // at least 1
  int64_t busy_threads() const { return int64_t{chip.cores} * kBusyThreads; }

  // The most lanes, up to `most`, that are known to divide the extent.
  int lanes_dividing(const Expr& extent, int most) const;

  // The registers that one pack's loads take, leaving out those that all rows share.
  int words_per_pack(int lanes) const;

  // The loads at known offsets that are made for each lane. Each touches as many cache lines as its
  // warp's packs span.
  int narrow_loads(const Packing& packing) const;

  // Whether a row that does not stay on chip has to be read more than once.
  bool rereads() const;

  // How many packs fit in this many registers, short of making the kernel slow to build.
  int packs_in(int words, int lanes) const;

  // How many blocks a multiprocessor should hold, if a thread keeps data in this many registers.
  // Not more than keep it busy, and 0 if not even one fits.
  int blocks_per_core(int threads, int64_t words) const;

  const LoopNest& nest;
  const Workload& workload;
  const Assumptions& assumptions;
  const Chip& chip;
  int most_cluster;  // blocks
  Skeleton skeleton;
  int axis;  // that packs run along
  std::vector<Placement> placements;
  int64_t rows, row_length;
  int lanes = 1;  // the most that pay
};

using Tilings = std::vector<Tiling>;

// Each gives the best guess first, then the guesses most unlike it, then the rest.
Tilings map_tilings(const Problem& problem);
Tilings row_tilings(const Problem& problem);
Tilings column_tilings(const Problem& problem);
Tilings scan_tilings(const Problem& problem);
Tilings loop_tilings(const Problem& problem);  // whichever of those the nest takes
Tilings few_row_tilings(const Problem& problem, const Contraction& contraction,
                        const Hardware& hardware);
Tilings few_query_tilings(const Problem& problem);

// Each of these is empty unless its change of the loops should pay.
// Several rows of a reduction over pairs for each thread.
Tilings shared_row_tilings(const Problem& problem, const Hardware& hardware);
// A thread for several whole rows, where those are too short to share.
Tilings short_row_tilings(const Problem& problem, const Hardware& hardware);
// See codegen/neighbours.h.
Tilings neighbour_tilings(const Problem& problem, const Hardware& hardware);
// All of a short axis for each thread, in a transposition that has too little of it for a tile.
Tilings narrow_transposition_tilings(const Problem& problem, const Hardware& hardware);
// A whole small matrix or vector for each thread, where its components differ in their work.
Tilings component_tilings(const Problem& problem);
// A point of each piece of a cat for each thread, which then tests for none.
Tilings cat_tilings(const Problem& problem, const Hardware& hardware);
// More of a row for each thread, in a map that may have nothing to do for most of its rows.
Tilings skipping_tilings(const Problem& problem, const Hardware& hardware);
// For a transposition whose stores cannot be wide: threads side by side then store side by side.
Tilings exchanged_tilings(const Problem& problem, const Hardware& hardware);

// Whether a reduction has many times more points than any operand has elements, as over all pairs
// of two sets. Its cost is then in the caches' traffic and in arithmetic.
bool is_over_pairs(const LoopNest& nest);

// Threads for a row: a power of two within a warp, else whole warps.
int row_threads(int64_t wanted);

}  // namespace ferrite::cuda
