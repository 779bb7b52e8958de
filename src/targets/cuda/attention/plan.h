#pragma once

#include <map>

#include "codegen/split.h"
#include "targets/cuda/attention/operands.h"

namespace ferrite::cuda {

inline constexpr int kAttentionRows = 128;  // of an item: 64 for each of two consumers
inline constexpr int kAttentionWarps = 8;   // of the consumers, which follow the producer's

// A warpgroup of Hopper's hands its registers to the consumers. Elsewhere one warp must do.
inline int producer_warps(bool has_wgmma) { return has_wgmma ? 4 : 1; }

// All that is decided before a kernel for attention is written. See emit.h for the whole.
struct AttentionPlan {
  // A Channel of the prelude's.
  struct Channel {
    int slots = 1, bytes = 0;
    int start = 0, barriers = 0;  // offsets in shared memory
  };

  // A value that needs a load and is the same in all rows. The producer puts it in a tile's note.
  struct NotedValue {
    OpId id = kNoOp;
    bool is_for_each_key = false, is_only_for_masks = false;
    int offset = 0;
  };

  AttentionPlan(const LoopNest& nest, const Tiling& tiling, const Assumptions& assumptions,
                const TileQueue& queue = {});

  bool has_clear_tiles() const;
  bool skips_tiles() const { return tiled.nest.body[tiled.may_show].kind != OpKind::Constant; }
  // Whether a skipped tile may turn out to have weight.
  bool needs_verdicts() const;
  // The loads that these terms make for each score, whatever its products are.
  std::vector<OpId> score_loads(const std::vector<OpId>& terms) const;
  // Whether a masked tile has such loads, and each is of a word with a bit for each key.
  bool loads_only_packed_masks() const;
  int lines_of(const AttentionOperand& operand) const {
    return operand.is_streamed ? tile_keys : kAttentionRows;
  }

  TiledAttention tiled;
  AttentionOperands operands;
  bool has_wgmma;  // and the copy engine. Otherwise it takes mma.sync and cp.async.
  DType type;      // of the factors
  int tile_keys;
  int columns;  // of a sum: the width, rounded up

  // For each sum, its weight in a tile with masks and in a clear one. For a softmax they are the
  // score over `scale`, which the exponential applies for nothing.
  std::vector<OpId> masked_terms, clear_terms;
  double scale = 1;
  OpId kept = kNoOp;  // by dropout
  // Conditions on a whole tile that follow from its being shown but not clear.
  std::map<OpId, bool> known_if_masked;
  OpId tile_state = kNoOp;  // as a survey has it
  OpId ticket = kNoOp;      // takes an item from the queue, unless each block has only one

  std::vector<OpId> row_values;  // that are the same for all keys
  std::vector<NotedValue> noted;

  std::vector<Channel> channels;  // by operand
  Channel notes;
  int turns = 0, verdicts = 0;  // offsets in shared memory
  int shared_bytes = 0;         // 0 if there is not that much
  bool is_cramped = false;      // so that no values are noted, and a channel may have one slot

 private:
  void take_scale_out();
  void add_queue(const TileQueue& queue);
  void assume(OpId condition, bool holds);
  void hoist_values();
  void lay_out(const Tiling& tiling, int least_slots);
};

}  // namespace ferrite::cuda
