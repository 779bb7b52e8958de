#pragma once

#include "targets/cuda/emit/strip.h"
#include "targets/cuda/matmul/gemm_layout.h"

namespace ferrite::cuda {

// A matmul as it is being written, and what its main loop and its epilogue both know. In
// the text, the tile in hand starts at `batch`, `first_row` and `first_column`, and tensor map n
// is m<n>. In a grouped matmul, the divided axis counts from `group_start`, and
// `group_length` of it exists.
struct GemmText {
  // `kernel` is the part's own text, and `launch` that of the kernel which it may share.
  GemmText(KernelText& kernel, KernelText& launch, const GemmNest& gemm, int part = 0);

  // The columns of a tile for each product.
  int width() const { return shape.columns / static_cast<int>(gemm.dots.size()); }

  // The elements in an operand's line: a step along K.
  int line() const { return kLineBytes / gemm.element_bytes; }

  // How long the access's matrix is along one of its axes, where K is `depth`.
  Expr size(const TiledAccess& access, GemmAxis axis, const Expr& depth) const;
  // Where a place along one of the nest's axes lies along the matrix's.
  std::string coordinate(const TiledAccess& access, GemmAxis axis, const std::string& place) const;

  // Gives the kernel the access's tensor map, for boxes of `lines` lines of `length` elements. An
  // operand ends at `depth` along K.
  void add_map(const TiledAccess& access, int length, int lines, const Expr& depth = 0);

  // Tells the strip the bounds of the group in hand, if there are groups.
  void define_group(Strip& strip) const;

  // The arguments that name the box at these places of the access's two axes.
  std::string box(const TiledAccess& access, const std::string& along,
                  const std::string& across) const;

  KernelText& kernel;
  SourceWriter& out;
  GemmNest gemm;
  GemmShape shape;
  SharedLayout shared;
  int part = 0;

 private:
  int map_number(const TiledAccess& access) const { return access.id * kMostGemmParts + part; }
  bool stops_with_group(const TiledAccess& access) const;

  std::map<OpId, TensorMap>& maps_;
};

}  // namespace ferrite::cuda
