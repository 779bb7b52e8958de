#include "targets/triton/description.h"

#include <algorithm>

#include "support/text.h"

namespace ferrite::triton {
namespace {

constexpr int64_t kLeastDataCacheBytes = 32 << 10;

bool is_indirect(const Op& op) {
  return op.is_atomic() || op.faults_everywhere() ||
         (op.accesses_memory() && op.index[0].mentions().loaded);
}

const char* missing_on_ascend(const Body& body, const Op& op) {
  if (op.dtype == DType::F64) return "has no float64";
  if (op.is_atomic() && op.dtype == DType::I64) return "has no int64 atomics";
  for (const OpId input : op.inputs()) {
    if (body[input].kind == OpKind::AtomicAdd) return "has no atomics that return a value";
  }
  if (op.kind == OpKind::Random) return "has no vector arithmetic for a random generator";
  if (op.kind == OpKind::Scan && op.reducer() == Reducer::LogAddExp) return "has no such scan";
  if (op.kind == OpKind::Erfc) return "has no erfc in its Triton";
  return nullptr;
}

}  // namespace

int64_t Description::tile_budget(const LoopNest& nest) const {
  const bool needs_cache = fuses_gathers && std::ranges::any_of(nest.body, is_indirect);
  return (chip.on_chip_bytes - (needs_cache ? kLeastDataCacheBytes : 0)) / 2;
}

std::optional<std::string> reason_to_decline_nest(const LoopNest& nest,
                                                  const Description& description) {
  if (std::ranges::any_of(nest.body, is_fp8, &Op::stored)) return "the Triton target has no fp8";
  const auto is_special_scan = [](const Op& op) {
    return op.sorts() || (op.kind == OpKind::Scan && op.reducer() == Reducer::Affine);
  };
  if (std::ranges::any_of(nest.body, is_special_scan)) return "the Triton target has no such scan";
  if (description.family != Family::Ascend) return {};
  const LoopNest needed = pruned(nest);
  for (const Op& op : needed.body) {
    if (const char* lack = missing_on_ascend(needed.body, op))
      return cat(description.chip.name, " ", lack);
  }
  return {};
}

std::optional<std::string> reason_to_avoid_nest(const LoopNest& nest,
                                                const Description& description) {
  if (description.fuses_gathers || std::ranges::none_of(pruned(nest).body, is_indirect)) return {};
  return cat(description.chip.name, " does not fuse gathers or scatters");
}

}  // namespace ferrite::triton
