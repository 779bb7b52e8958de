#include "testing/trial.h"

#include <cmath>
#include <cstring>
#include <deque>
#include <sstream>

#include "support/error.h"
#include "support/hash.h"
#include "testing/interpreter.h"
#include "testing/scalars.h"

namespace ferrite::testing {
namespace {

constexpr int kVectorAlignment = 64;

// Floats lie in [-1, 3), so that sums do not cancel and a tolerance can be relative.
Scalar random_element(const BufferFootprint& footprint, uint64_t bits) {
  if (footprint.index_bound > 0)
    return {.integer = static_cast<int64_t>(bits % footprint.index_bound)};
  if (is_float(footprint.dtype))
    return {.real = std::ldexp(static_cast<double>(bits >> 11), -51) - 1};
  return {.integer = static_cast<int64_t>(footprint.dtype == DType::Bool ? bits % 2 : bits)};
}

// One unit in the last place for a half type, whose rounding may go either way, plus an allowance
// for the order of sums and for approximate functions, relative to the buffer's typical magnitude.
double tolerance(DType type, double expected, double typical) {
  double rounding = 0;
  if (type == DType::F16) rounding = std::max(std::abs(expected) * 0x1p-10, 0x1p-24);
  if (type == DType::BF16) rounding = std::abs(expected) * 0x1p-7;
  return rounding + (type == DType::F64 ? 1e-13 : 1e-5) * (std::abs(expected) + typical);
}

double typical_magnitude(DType type, const void* data, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    const double value = read_element(type, data, i).real;
    if (std::isfinite(value)) sum += std::abs(value);
  }
  return sum / static_cast<double>(count);
}

std::string first_difference(DType type, const void* actual, const void* expected, int64_t count) {
  if (count == 0 || std::memcmp(actual, expected, count * byte_size(type)) == 0) return {};
  const double typical = typical_magnitude(type, expected, count);
  for (int64_t i = 0; i < count; ++i) {
    const Scalar got = read_element(type, actual, i);
    const Scalar wanted = read_element(type, expected, i);
    const bool same = got.real == wanted.real || (std::isnan(got.real) && std::isnan(wanted.real));
    const bool close = std::isfinite(wanted.real) &&
                       std::abs(got.real - wanted.real) <= tolerance(type, wanted.real, typical);
    if (got.integer == wanted.integer && (same || close)) continue;
    if (!is_float(type)) return cat("element ", i, " is ", got.integer, ", not ", wanted.integer);
    std::ostringstream text;
    text.precision(type == DType::F64 ? 17 : 9);
    text << "element " << i << " is " << got.real << ", not " << wanted.real;
    return text.str();
  }
  return {};
}

}  // namespace

Trial::Trial(const LoopNest& nest, Shape shape)
    : shape_(std::move(shape)), footprints_(footprints_of(nest, shape_)) {
  for (const BufferFootprint& footprint : footprints_) {
    const uint64_t seed = mix(1, before_.size());
    const int64_t count = footprint.offsets.high + 1;
    Bytes& bytes = before_.emplace_back(count * byte_size(footprint.dtype));
    for (int64_t i = 0; i < count; ++i) {
      write_element(footprint.dtype, bytes.data(), i, random_element(footprint, mix(seed, i)));
    }
  }
  after_ = before_;
  std::vector<void*> buffers;
  for (Bytes& bytes : after_) buffers.push_back(bytes.data());
  const std::vector<int64_t> reach = interpret(nest, shape_, buffers);
  for (size_t i = 0; i < reach.size(); ++i) {
    FERRITE_ASSERT(reach[i] <= footprints_[i].offsets.high + 1, "buffer ", i);
    before_[i].resize(reach[i] * byte_size(footprints_[i].dtype));
    after_[i].resize(before_[i].size());
  }
}

std::vector<int64_t> Trial::bytes() const {
  std::vector<int64_t> sizes;
  for (const Bytes& buffer : before_) sizes.push_back(std::ssize(buffer));
  return sizes;
}

std::string Trial::mismatch(const Run& run, bool aligned) const {
  std::deque<GuardedMemory> memories;
  std::vector<void*> buffers;
  for (size_t i = 0; i < before_.size(); ++i) {
    // An unaligned buffer ends at the unreadable page, or one element short if that would align it.
    const int element = byte_size(footprints_[i].dtype);
    const int64_t bytes = std::ssize(before_[i]);
    const int slack = !aligned && bytes % 16 == 0 ? element : 0;
    buffers.push_back(
        memories.emplace_back(bytes + slack, aligned ? kVectorAlignment : element).data());
    std::copy(before_[i].begin(), before_[i].end(), static_cast<std::byte*>(buffers.back()));
  }
  TestHost host;
  run(buffers, host);
  if (!host.guards_intact) return "a write went outside a workspace";
  for (size_t i = 0; i < after_.size(); ++i) {
    if (!memories[i].guards_intact()) return cat("a write went outside buffer ", i);
    const DType type = footprints_[i].dtype;
    const std::string difference = first_difference(type, buffers[i], after_[i].data(),
                                                    std::ssize(after_[i]) / byte_size(type));
    if (!difference.empty()) return cat("in buffer ", i, ", ", difference);
  }
  return {};
}

}  // namespace ferrite::testing
