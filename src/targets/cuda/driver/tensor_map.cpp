#include "targets/cuda/driver/tensor_map.h"

#include <bit>

#include "support/hash.h"
#include "sym/substitute.h"

namespace ferrite::cuda {
namespace {

constexpr size_t kRememberedMaps = 512;
constexpr unsigned kMapRank = 3;
constexpr int kPromoteTo128Bytes = 2;  // a CUtensorMapL2promotion
constexpr int kTf32Elements = 11;      // a CUtensorMapDataType

// All that a descriptor depends on.
struct MapArguments {
  uint64_t address = 0;
  std::array<uint64_t, kMapRank> sizes{};
  std::array<uint64_t, kMapRank - 1> strides{};  // in bytes
  std::array<unsigned, kMapRank> box{};
  unsigned element_bytes = 0;
  bool rounds_to_tf32 = false;

  bool operator==(const MapArguments&) const = default;
};

struct RememberedMap {
  Driver::EncodedMap encoded{};
  MapArguments arguments;
};

}  // namespace

Driver::EncodedMap encode(const Driver& driver, const TensorMap& map, int64_t buffer_address,
                          std::span<const int64_t> symbols) {
  MapArguments x;
  x.element_bytes = map.element_bytes;
  x.rounds_to_tf32 = map.rounds_to_tf32;
  x.address = buffer_address + evaluate(map.offset, symbols) * map.element_bytes;
  for (unsigned dim = 0; dim < kMapRank; ++dim) {
    x.sizes[dim] = evaluate(map.sizes.at(dim), symbols);
    x.box[dim] = map.box.at(dim);
    if (dim > 0) x.strides[dim - 1] = evaluate(map.strides.at(dim - 1), symbols) * x.element_bytes;
  }
  thread_local std::vector<RememberedMap> remembered(kRememberedMaps);
  RememberedMap& entry = remembered[mix(x.address, x.sizes[1] + x.box[1]) % kRememberedMaps];
  if (entry.arguments == x) return entry.encoded;

  // Other types are the unsigned ones of 1, 2 and 4 bytes, and swizzles those of 32, 64 and 128.
  const int type = x.rounds_to_tf32 ? kTf32Elements : std::countr_zero(x.element_bytes);
  const int swizzle = std::countr_zero(x.box[0] * x.element_bytes / 16);
  const std::array<unsigned, kMapRank> steps{1, 1, 1};
  Driver::EncodedMap encoded{};
  driver.check(driver.encode_tensor_map(&encoded, type, kMapRank, x.address, x.sizes.data(),
                                        x.strides.data(), x.box.data(), steps.data(), 0, swizzle,
                                        kPromoteTo128Bytes, 0),
               "describe a tensor to the copy engine");
  entry = {encoded, x};
  return encoded;
}

}  // namespace ferrite::cuda
