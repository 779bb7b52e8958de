#include "autotune/scratch.h"

#include "codegen/recipe.h"
#include "support/integer.h"

namespace ferrite {
namespace {

constexpr int64_t kAlignedElements = 256;
constexpr int64_t kMostElements = int64_t{1} << 48;
constexpr int64_t kTypicalElements = int64_t{1} << 22;
constexpr int kDrawBits = 24;

// Symbol 0 is the count, 1 the seed, and 2 the bound on integers.
LoopNest filler(DType stored) {
  LoopNest nest{{Expr::symbol(0, 1)}, 1, {}};
  Body& body = nest.body;
  const Expr position = nest.axes()[0];
  const auto symbol = [&](int id) {
    return body.add({.kind = OpKind::Index, .dtype = DType::I64, .index = {Expr::symbol(id)}});
  };
  OpId value =
      body.add({.kind = OpKind::Random, .args = {symbol(1), kNoOp, kNoOp}, .index = {position}});
  if (is_float(stored)) {
    const OpId half = body.constant(DType::F32, 0.5);
    value = body.apply(OpKind::Add, body.apply(OpKind::Mul, value, half), half);
  } else {
    // In integers, as not every chip has doubles.
    value = body.apply(OpKind::Mul, value, body.constant(DType::F32, 1 << kDrawBits));
    value = body.apply(OpKind::Mul, body.cast(value, DType::I64), symbol(2));
    value = body.apply(OpKind::ShiftRight, value, body.integer(DType::I64, kDrawBits));
  }
  body.add({.kind = OpKind::Store,
            .dtype = computed(stored),
            .args = {body.cast(value, computed(stored)), kNoOp, kNoOp},
            .index = {position},
            .stored = stored});
  return nest;
}

// The elements before offset 0, which only masked accesses name. Offset 0 stays aligned.
int64_t lead_of(const BufferFootprint& footprint) {
  return ceil_quotient(-footprint.offsets.low, kAlignedElements) * kAlignedElements;
}

int64_t elements_of(const BufferFootprint& footprint) {
  return lead_of(footprint) + footprint.offsets.high + 1;
}

}  // namespace

Scratch::Scratch(const LoopNest& nest, std::span<const int64_t> symbols, const Target& target)
    : target_(target), footprints_(footprints_of(nest, symbols)) {
  for (BufferFootprint& footprint : footprints_) {
    if (is_fp8(footprint.dtype)) footprint.dtype = DType::U8;  // which any target can store
  }
}

int64_t Scratch::bytes() const {
  int64_t total = 0;
  for (const BufferFootprint& footprint : footprints_) {
    const auto [low, high] = footprint.offsets;
    if (low < -kMostElements || high > kMostElements) return kNoUpperBound;
    total += elements_of(footprint) * byte_size(footprint.dtype);
  }
  return total;
}

void Scratch::add_to(BuildBatch& batch) {
  // The same for every size, so that there is one filler a type to build.
  const Workload workload{{kTypicalElements, 0, 2}, 1, {.aligned_pointers = true}};
  for (const BufferFootprint& footprint : footprints_) {
    if (fillers_.contains(footprint.dtype)) continue;
    const LoopNest nest = filler(footprint.dtype);
    const Tiling tiling = target_.tilings(nest, workload).at(0);
    fillers_[footprint.dtype] = make_recipe("fill_scratch", nest, tiling, workload, target_);
    batch.add(fillers_[footprint.dtype], target_);
  }
}

Scratch::Buffers Scratch::fill(BuildBatch& batch, void* stream, Host& host) const {
  Buffers buffers;
  for (const BufferFootprint& footprint : footprints_) {
    const int element = byte_size(footprint.dtype);
    void* const start =
        buffers.memory.emplace_back(host.allocate(elements_of(footprint) * element)).get();
    const std::array<int64_t, 3> symbols{elements_of(footprint), std::ssize(buffers.memory),
                                         footprint.index_bound > 0 ? footprint.index_bound : 2};
    batch.variant(fillers_.at(footprint.dtype), target_)
        ->launch(symbols, {&start, 1}, stream, host);
    buffers.pointers.push_back(static_cast<std::byte*>(start) + lead_of(footprint) * element);
  }
  return buffers;
}

}  // namespace ferrite
