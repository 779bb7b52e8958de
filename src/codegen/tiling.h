#pragma once

#include <string>
#include <vector>

#include "support/options.h"
#include "sym/expr.h"

namespace ferrite {

// What the shared analyses need to know about a chip.
struct Chip {
  std::string name;
  int cores = 1;
  int64_t on_chip_bytes = 0;       // fast memory that one core has to itself
  int vector_bytes = 16;           // the widest access, and the alignment it wants
  int64_t shared_cache_bytes = 0;  // where tilings differ for data that outgrows it
  int vector_registers = 16;       // of a CPU's core
};

// Which axis a pack of consecutive elements runs along.
enum class Skeleton : uint8_t {
  Map,     // no inner axes; the last outer axis
  Row,     // the last inner axis
  Column,  // the last outer axis, while looping over the inner ones
};

// How one nest is run. The schedule stage acts on the first group of fields; the rest describe
// the target's own thread mapping, and a target leaves alone those it has no use for.
struct Tiling {
  Skeleton skeleton = Skeleton::Map;
  // Above 1: the row's reductions are split in this many slices, or, with `column_sums`, the
  // rows are. An expression, so that the grid follows the real size at each launch.
  Expr slices = 1;
  int scan_chunk =
      0;  // if positive, the length for chunk_scan; every launch then has its own tiling
  bool persistent = false;   // a persistent reduction: the row stays on chip between sweeps
  bool column_sums = false;  // ColumnSums accumulate beside the rows, not in a kernel of their own
  bool flat = false;         // the axes that packs run along are merged into one
  bool last_axis_last = false;  // see slice_by_last_axis; every launch then has a tiling of its own
  bool packs_operands = false;  // see operand_packing.h
  bool tile_queue = false;      // attention's tiles are taken from a queue: see tile_queue.h
  bool stages_on_chip = false;  // a matmul's norm is a Prologue, and not a launch of its own
  bool unrolls_rows = false;    // see with_rows_unrolled, of whose result the rest speaks
  std::vector<int> neighbours{};  // for with_neighbours_jammed, of whose result the rest speaks
  std::vector<int> jam{};         // by axis, the factors for `unrolled`
  int last_outer_axis = -1;       // the one that goes after the others, once they are unrolled
  int summed_rows = 0;            // if positive, the rows of a block for sum_by_row_blocks
  int depth_slices = 1;           // of a matmul's K: see split_k.h

  int lanes = 1;            // elements in a pack
  int unroll = 1;           // packs that a thread has in flight
  int outer_threads = 1;    // threads of a block along the outer axes
  int inner_threads = 1;    // and along the inner ones
  int cluster = 1;          // blocks that share a row
  int tile_axis = -1;       // the outer axis that a thread's packs (Map) or rows (Row) run along
  int rows_each = 1;        // rows that a thread takes along it
  int blocks_per_core = 0;  // that must fit at once, and share its registers; 0 for no demand

  std::vector<int> tile{};      // for a target that computes on whole tiles: each axis's extent
  std::vector<int> programs{};  // and the most programs that each outer axis is dealt out among
  int warps = 0;
  int stages = 0;        // of shared memory, that a matmul's operands pass through
  int shared_bytes = 0;  // the most of it that a block may take

  int prefetch = 0;        // how many bytes ahead memory is asked for
  bool streaming = false;  // large results are stored past the caches

  bool operator==(const Tiling&) const = default;
};

void append(std::string& out, const Tiling& tiling);

// What generated code may take for granted. Each is checked at every launch.
struct Assumptions {
  bool aligned_pointers = false;  // to Chip::vector_bytes
  bool narrow_indices = false;    // all index arithmetic fits 32 bits
  int modulus = 1;
  std::vector<Expr> multiples{};  // sizes that `modulus` divides
  int batch = 1;                  // the most sets of arguments that one launch is given

  // Whether `factor` divides the size or index at every point.
  bool divides(int factor, const Expr& expr) const;
};

// The shapes that a tiling is asked for. It must be right at any size, and fast at these.
struct Workload {
  std::vector<int64_t> symbols;  // of a representative shape
  int64_t longest_row = 0;       // no row is longer; kNoUpperBound in an open bucket
  Assumptions assumptions;
  Search search = Search::None;
  bool allows_clusters = true;
};

}  // namespace ferrite
