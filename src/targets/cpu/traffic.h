#pragma once

#include "targets/cpu/scope.h"

namespace ferrite::cpu {

// Keeps memory busy. The processor's own prefetcher stops at each page, cannot follow an index,
// and sits idle while a row in the cache is swept again.
class Traffic {
 public:
  Traffic(Scope& scope, const Tiling& tiling);

  // The Stores that are to go past the caches. They are not prefetched.
  const std::vector<OpId>& streamed() const { return streamed_; }

  // Before a loop over packs: finds the rows that `effects` will gather once `axis` has gone on.
  void look_ahead(const std::vector<OpId>& effects, int axis, const Expr& elements);

  // The rest are called in a loop over packs, before `effects` are performed.

  // Asks for what they will touch once `axis` has gone on by the tiling's distance, if each of its
  // steps covers `elements`.
  void prefetch_along(const std::vector<OpId>& effects, int axis, const Expr& elements);

  // Asks for this sweep's part of a later row, so that all sweeps share the traffic. Returns false,
  // having written nothing, if rows of up to `longest_row` do not suit.
  bool prefetch_later_row(int sweep, int64_t longest_row);

  // Asks for the same place in the next of the square tiles that transpose along `across`.
  void prefetch_next_tile(int across, int64_t width);

  // Asks for the rows that `look_ahead` found.
  void prefetch_gathers();

 private:
  bool runs_through_once(OpId id) const;
  bool can_stream(OpId id, const Tiling& tiling) const;
  std::vector<OpId> runs_among(const std::vector<bool>& marked) const;
  std::vector<bool> touched_by(const std::vector<OpId>& effects) const;
  OpId load_behind(OpId index) const;
  Expr steps_ahead(const Op& access, const Expr& elements) const;

  Scope& scope_;
  const PackedNest& packed_;
  const LoopNest& nest_;
  int64_t distance_;  // in bytes
  std::vector<OpId> streamed_;
  std::vector<std::string> later_rows_;  // their addresses
};

}  // namespace ferrite::cpu
