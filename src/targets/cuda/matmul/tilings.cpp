#include "targets/cuda/matmul/tilings.h"

#include <algorithm>
#include <cmath>

#include "codegen/split_k.h"
#include "ir/contraction.h"
#include "ir/footprint.h"
#include "support/integer.h"
#include "targets/cuda/matmul/gemm_layout.h"
#include "targets/cuda/matmul/mma_loop.h"
#include "targets/cuda/matmul/row_gather.h"

namespace ferrite::cuda {
namespace {

constexpr int kMostStages = 8, kMostMmaStages = 4, kFewestStages = 3;

struct TileForm {
  int rows, columns, consumer_rows;
  double slowness;  // of its main loop, beside the tensor cores' peak on Hopper
  bool has_wgmma = true;
};

constexpr std::array kTileForms{
    TileForm{128, 256, 64, 1.0},         TileForm{128, 192, 64, 1.025},
    TileForm{128, 128, 128, 1.045},      TileForm{256, 128, 128, 1.02},
    TileForm{128, 128, 64, 1.1},         TileForm{64, 256, 64, 1.065},
    TileForm{64, 128, 64, 1.4},          TileForm{256, 128, 128, 2.0, false},
    TileForm{128, 128, 128, 2.4, false}, TileForm{128, 128, 64, 2.5, false},
};
constexpr double kSlownessWithoutCluster = 1.02;

// Estimates are in a multiprocessor's cycles.
constexpr double kSumsPerCycle = 32;  // that advance by a step
constexpr double kCyclesPerByte = 1. / 48, kCyclesPerInstruction = 1. / 128;
constexpr double kCyclesPerLaunch = 4000, kMergedBytesPerCycle = 16;

// What the estimates need to know of one matmul.
struct GemmWork {
  GemmWork(const GemmPart& part, const Workload& workload) : products(std::ssize(part.gemm.dots)) {
    const auto& [nest, gemm] = part;
    for (const Expr& extent : nest.extents)
      sizes.push_back(std::max<int64_t>(evaluate(extent, workload.symbols), 1));
    // Groups are taken to be alike, but for a last tile that is half full.
    if (gemm.groups)
      sizes[gemm.groups->axis] = ceil_quotient(sizes[gemm.groups->axis], sizes[kBatchAxis]);
    steps = ceil_quotient(sizes[kDepthAxis] * gemm.element_bytes, kLineBytes);
    if (gemm.addend) {
      const int64_t depth = evaluate(gemm.addend->operands.depth, workload.symbols);
      steps += ceil_quotient(depth * gemm.element_bytes, kLineBytes);
    }
    for (const Op& op : nest.body) {
      const bool is_tile = op.accesses_memory() && op.index[0].uses_axis(kRowAxis) &&
                           op.index[0].uses_axis(kColumnAxis) &&
                           !(op.writes() && nest.body[op.args[0]].kind == OpKind::ReduceColumns);
      if (is_tile) cycles_per_result += kCyclesPerByte * byte_size(op.stored);
    }
    cycles_per_result += kCyclesPerInstruction * gemm.epilogue_instructions(nest.body);
    is_grouped = gemm.is_grouped_along(kRowAxis);
  }

  double tiles(const GemmShape& shape) const {
    const double down = static_cast<double>(sizes[kRowAxis]) / (shape.rows * shape.cluster);
    const int64_t across = ceil_quotient(sizes[kColumnAxis], shape.columns / products);
    return (is_grouped ? std::max(down + 0.5, 1.0) : std::ceil(down)) * shape.cluster *
           static_cast<double>(sizes[kBatchAxis] * across);
  }

  int64_t products, steps = 1;
  std::vector<int64_t> sizes;
  double cycles_per_result = 0;
  bool is_grouped = false;
};

double cycles_of(std::span<const GemmWork> works, const GemmShape& shape, double slowness) {
  const double sums = shape.rows * shape.columns;
  double tiles = 0, epilogue = 0;
  for (const GemmWork& work : works) {
    tiles += work.tiles(shape);
    epilogue +=
        work.tiles(shape) * sums / static_cast<double>(work.products) * work.cycles_per_result;
  }
  epilogue /= tiles;
  const double waves = std::ceil(tiles / shape.blocks);
  const double main_loop = static_cast<double>(works[0].steps) * sums / kSumsPerCycle * slowness;
  if (!shape.takes_turns()) return waves * (main_loop + epilogue);
  // Half as many warps run the epilogue.
  return (waves - 1) * std::max(main_loop, (main_loop + 2 * epilogue) / 2) + main_loop +
         2 * epilogue;
}

bool can_run(const GemmPart& part, const GemmShape& shape, const Hardware& hardware) {
  const auto& [nest, gemm] = part;
  const int width = shape.columns / static_cast<int>(gemm.dots.size());
  // Consumers that take turns must know how many steps the other takes.
  const bool may_take_turns = !gemm.promotes && !gemm.is_grouped_along(kDepthAxis);
  if ((!gemm.operands.b[0].is_k_major() && width * gemm.element_bytes % kLineBytes != 0) ||
      (gemm.gather && shape.rows > kMostGatheredRows) || (gemm.scales && width != kScaleBlock) ||
      sum_registers(gemm, shape) > kMostHeldRegisters || (shape.takes_turns() && !may_take_turns) ||
      width % shape.piece_columns != 0) {
    return false;
  }
  const auto shared = SharedLayout::of(nest.body, gemm, shape);
  return shared && shared->bytes <= hardware.most_shared_bytes() &&
         (!shape.has_wgmma || gemm.loads.empty() ||
          shared->load_slots >= std::min(2, piece_count(gemm, shape)));
}

// The shape with the most stages and the widest pieces that shared memory holds.
std::optional<GemmShape> filled_out(GemmShape shape, std::span<const GemmPart> parts,
                                    const Hardware& hardware) {
  const auto takes = [&](const GemmPart& part) { return can_run(part, shape, hardware); };
  for (shape.stages = shape.has_wgmma ? kMostStages : kMostMmaStages; shape.stages >= kFewestStages;
       --shape.stages) {
    for (const int columns : {64, 32}) {
      shape.piece_columns = columns;
      if (std::ranges::all_of(parts, takes)) return shape;
    }
  }
  return std::nullopt;
}

// Whether what the epilogue loads and stores would keep driving the operands out of the cache.
bool outgrows_cache(const GemmPart& part, const Workload& workload) {
  constexpr int64_t kFewestStreamedBytes = 256 << 20;
  const auto& [nest, gemm] = part;
  if (gemm.loads.empty() || gemm.groups) return false;
  int bytes = 0;
  for (const auto* accesses : {&gemm.loads, &gemm.stores}) {
    for (const TiledAccess& access : *accesses) bytes += byte_size(nest.body[access.id].stored);
  }
  return evaluate(product(nest.outer()), workload.symbols) * bytes >= kFewestStreamedBytes;
}

struct RankedGemm {
  double cycles;
  GemmShape shape;
  int depth_slices = 1;
};

std::vector<RankedGemm> shapes_for(std::span<const GemmPart> parts, const Workload& workload,
                                   const Hardware& hardware) {
  std::vector<GemmWork> works;
  for (const GemmPart& part : parts) works.emplace_back(part, workload);
  const int cores = hardware.chip.cores;
  std::vector<RankedGemm> ranked;
  for (const auto& [rows, columns, consumer_rows, slowness, has_wgmma] : kTileForms) {
    if (has_wgmma ? !hardware.has_wgmma : !suits_mma_loop(parts)) continue;
    for (const int cluster : {2, 1}) {
      if (cluster > 1 && (!has_wgmma || !workload.allows_clusters || cores < cluster)) continue;
      const auto shape = filled_out(
          {rows, columns, consumer_rows, cluster, 0, 0, cores / cluster * cluster, has_wgmma},
          parts, hardware);
      const double penalty = cluster > 1 ? 1 : kSlownessWithoutCluster;
      if (shape) ranked.push_back({cycles_of(works, *shape, slowness * penalty), *shape});
    }
  }
  return ranked;
}

// The best way to split K, where the tiles would leave cores idle.
std::optional<RankedGemm> best_split(const GemmPart& whole, const Workload& workload,
                                     const Hardware& hardware) {
  constexpr int64_t kResultsOfACore = int64_t{128} * 256;
  constexpr int kFewestSteps = 2;
  const auto& [nest, gemm] = whole;
  const int64_t results = evaluate(product(nest.outer()), workload.symbols) * std::ssize(gemm.dots);
  if (nest.extents[kBatchAxis] != 1 || !nest.extents[kDepthAxis].is_constant() ||
      !gemm.is_plain() || nest.body.has(OpKind::SumOverRows) ||
      nest.body.has(OpKind::ReduceColumns) || results >= kResultsOfACore * hardware.chip.cores) {
    return std::nullopt;
  }
  const int64_t bytes = nest.extents[kDepthAxis].constant() * gemm.element_bytes;
  std::optional<RankedGemm> best;
  for (const int slices : {2, 3, 4, 6, 8, 12, 16}) {
    if (bytes % (int64_t{slices} * kLineBytes) != 0 ||
        bytes / slices < int64_t{kFewestSteps} * kLineBytes)
      continue;
    Workspaces workspaces(buffer_count(nest));
    const std::vector<GemmPart> parts =
        gemm_parts(split_k(nest, slices, workspaces).partial, workload.assumptions);
    if (parts.empty()) continue;
    const double merge =
        kCyclesPerLaunch + static_cast<double>(results * slices * byte_size(DType::F32)) /
                               (kMergedBytesPerCycle * hardware.chip.cores);
    for (const RankedGemm& each : shapes_for(parts, workload, hardware)) {
      if (!best || each.cycles + merge < best->cycles)
        best = {each.cycles + merge, each.shape, slices};
    }
  }
  return best;
}

}  // namespace

std::vector<Tiling> gemm_tilings(const LoopNest& nest, const Workload& workload,
                                 const Hardware& hardware) {
  const std::vector<GemmPart> parts = gemm_parts(nest, workload.assumptions);
  if (parts.empty() || hardware.architecture < 80) return {};
  std::vector<RankedGemm> ranked = shapes_for(parts, workload, hardware);
  if (const auto split =
          parts.size() == 1 ? best_split(parts[0], workload, hardware) : std::nullopt)
    ranked.push_back(*split);
  std::ranges::stable_sort(ranked, {}, &RankedGemm::cycles);
  // Each takes a second to build, and timing the runner-up too has gained 1% at most.
  if (workload.search != Search::Wide && !ranked.empty()) ranked.resize(1);
  std::vector<Tiling> tilings;
  for (const auto& [cycles, shape, slices] : ranked) {
    Tiling& tiling = tilings.emplace_back(shape.tiling());
    tiling.summed_rows = nest.body.has(OpKind::SumOverRows) ? kWarpRows : 0;
    tiling.depth_slices = slices;
    tiling.streaming = shape.has_wgmma && slices == 1 && outgrows_cache(parts[0], workload);
  }
  return tilings;
}

}  // namespace ferrite::cuda
