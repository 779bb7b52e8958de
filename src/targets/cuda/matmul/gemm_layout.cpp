#include "targets/cuda/matmul/gemm_layout.h"

#include <algorithm>

#include "support/integer.h"

namespace ferrite::cuda {
namespace {

constexpr int kMostDynamicBytes = 227 << 10;
constexpr int kBarrierBytes = 3 << 10;  // room for all of them
constexpr int kSwizzlePeriod = 1 << 10;

}  // namespace

GemmShape GemmShape::of(const Tiling& tiling) {
  return {tiling.tile.at(0), tiling.tile.at(1), tiling.rows_each,      tiling.cluster,
          tiling.stages,     tiling.lanes,      tiling.programs.at(0), tiling.warps == 0};
}

Tiling GemmShape::tiling() const {
  return {.skeleton = Skeleton::Row,
          .lanes = piece_columns,
          .inner_threads = threads(),
          .cluster = cluster,
          .rows_each = consumer_rows,
          .blocks_per_core = 1,
          .tile = {rows, columns},
          .programs = {blocks},
          .warps = has_wgmma ? 0 : threads() / kWarp,
          .stages = stages};
}

int sum_registers(const GemmNest& gemm, const GemmShape& shape) {
  const bool scales_columns = gemm.scales && gemm.scales->is_by_column;
  return (shape.row_blocks() + (gemm.promotes ? 1 : 0) + (scales_columns ? 1 : 0)) * shape.columns /
         2;
}

int box_bytes(const Op& access, const GemmShape& shape) {
  return kWarpRows * shape.piece_columns * byte_size(access.stored);
}

int pieces_across(const GemmNest& gemm, const GemmShape& shape) {
  return shape.columns / static_cast<int>(gemm.dots.size()) / shape.piece_columns;
}

int piece_count(const GemmNest& gemm, const GemmShape& shape) {
  return shape.row_blocks() * pieces_across(gemm, shape);
}

std::optional<SharedLayout> SharedLayout::of(const Body& body, const GemmNest& gemm,
                                             const GemmShape& shape) {
  SharedLayout layout;
  layout.staging = shape.stages * shape.stage_bytes();
  layout.bytes = layout.staging;
  if (!shape.has_wgmma) return layout;
  const int spare = kMostDynamicBytes - kBarrierBytes - layout.staging;
  if (spare < 0) return std::nullopt;
  layout.warp_bytes = spare / kConsumerWarps / kSwizzlePeriod * kSwizzlePeriod;
  layout.barriers = layout.staging + kConsumerWarps * layout.warp_bytes;
  layout.bytes = layout.barriers + kBarrierBytes;
  layout.group_tables = layout.bytes - 2 * kMostSortedGroups * byte_size(DType::I32);
  const auto fits = [&](int load_slots, int store_slots) {
    int end = 0;
    bool has_boxes = true;
    const auto place_rings = [&](const std::vector<TiledAccess>& accesses, int slots) {
      std::vector<int> offsets;
      for (const TiledAccess& access : accesses) {
        const int box = box_bytes(body[access.id], shape);
        has_boxes &= box <= kWarpRows * kLineBytes && access.run % shape.piece_columns == 0;
        // A box is swizzled by its address, with a period of half its size.
        offsets.push_back(static_cast<int>(ceil_quotient(end, box / 2)) * (box / 2));
        end = offsets.back() + slots * box;
      }
      return offsets;
    };
    layout.loads = place_rings(gemm.loads, layout.load_slots = load_slots);
    layout.stores = place_rings(gemm.stores, layout.store_slots = store_slots);
    return has_boxes && end <= layout.warp_bytes;
  };
  // A load has far longer to wait than a store has, so its ring comes first.
  const int most = gemm.loads.empty() ? 1 : std::min(piece_count(gemm, shape), kMostLoadSlots);
  for (int load_slots = most; load_slots > 0; --load_slots) {
    if (fits(load_slots, 2) || fits(load_slots, 1)) return layout;
  }
  return std::nullopt;
}

}  // namespace ferrite::cuda
