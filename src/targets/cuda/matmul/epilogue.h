#pragma once

#include "targets/cuda/emit/fragment.h"
#include "targets/cuda/matmul/gemm_text.h"

namespace ferrite::cuda {

// Writes what a consumer does with a tile's `sums`. Each warp works alone, through pieces of 16
// rows, and a thread evaluates the body at the points whose sums it holds. Tiled accesses go by the
// copy engine through the warp's staging, so that they reach memory in whole lines and nothing
// waits for a store. Without a copy engine, threads make all accesses themselves.
class GemmEpilogue {
 public:
  explicit GemmEpilogue(GemmText& text);

  // In the order of the kernel's text.
  void init_barriers();
  void declare();
  void start_loads();  // of a tile, before its main loop
  void write();
  void finish(bool is_last);

 private:
  void locate(const std::string& piece);
  void load_piece(const std::string& slot);
  void hoist_loads();
  void prefetch_vectors();
  void draw_together(Strip& strip, OpId id);
  void evaluate();
  void sum_rows(const Strip& strip, OpId store);
  void reduce_columns(const Strip& strip, OpId store);
  std::string barriers() const;
  void store_piece(const Strip& strip);
  Points points() const;
  std::string exists() const;
  std::string ring_box(const TiledAccess& access, int ring, const std::string& slot) const;
  std::string pair_type(const TiledAccess& access) const;

  GemmText& text_;
  KernelText& kernel_;
  SourceWriter& out_;
  const GemmNest& gemm_;
  const GemmShape& shape_;
  const SharedLayout& shared_;
  int pieces_;
  Span rows_, columns_;                  // of a piece
  std::map<OpId, std::string> hoisted_;  // the values of loads that all pieces share
};

}  // namespace ferrite::cuda
