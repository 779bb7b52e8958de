#include "hopper.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string_view>
#include <vector>

#include "scheduler.h"

namespace emulator {
namespace {

struct BoxMap {
  char* address;
  std::array<uint64_t, 3> sizes, strides;  // strides in bytes
  std::array<uint32_t, 3> box;
  uint32_t swizzle_bytes;
  bool rounds_to_tf32;
};
constexpr uint32_t kTf32Bits = 0xffffe000;

struct PhaseBarrier {
  int32_t bytes_due;
  uint8_t stamp, arrivals, arrivals_due, parity;
};
constexpr uint8_t kBarrierStamp = 0x6d;

// A thread's asynchronous work of one kind. The last group is still open.
using Groups = std::deque<std::vector<std::function<void()>>>;
std::map<std::array<unsigned, 3>, Groups> pending;

Groups& groups_of(Queue queue) {
  const Device& device = running_device();
  return pending.try_emplace({device.block.x, device.thread.x, queue}, 1).first->second;
}

void require(bool condition, const char* message) {
  if (!condition) running_device().fail(kLaunchFailed, message);
}

char* shared_at(uint64_t offset) {
  const std::span<char> shared = dynamic_shared();
  require(offset < shared.size(), "an access past the end of shared memory");
  return &shared[offset];
}

uint64_t swizzled(uint64_t offset, unsigned bytes) {
  return offset ^ (offset / 128 % (bytes / 16) * 16);
}

void init_barrier(void* place, unsigned arrivals) {
  const auto count = static_cast<uint8_t>(arrivals);
  *reinterpret_cast<PhaseBarrier*>(shared_at(static_cast<char*>(place) - shared_at(0))) = {
      0, kBarrierStamp, count, count, 0};
}

void update_barrier(unsigned rank, void* place, int arrivals, int bytes) {
  auto& barrier = *static_cast<PhaseBarrier*>(running_device().in_block(rank, place));
  require(barrier.stamp == kBarrierStamp && barrier.arrivals_due >= arrivals,
          "an arrival that its barrier did not expect");
  barrier.arrivals_due -= arrivals;
  barrier.bytes_due += bytes;
  if (barrier.arrivals_due > 0 || barrier.bytes_due != 0) return;
  barrier.arrivals_due = barrier.arrivals;
  barrier.parity ^= 1;
}

void await_barrier(void* place, unsigned parity) {
  const auto& barrier = *static_cast<const PhaseBarrier*>(place);
  require(barrier.stamp == kBarrierStamp, "a wait at a barrier that was not set up");
  while (barrier.parity == parity) running_device().let_others_run();
}

// Gives each element's place in shared memory, and in the tensor or null.
void for_each_element(const BoxMap& map, Box box, const char* start,
                      const std::function<void(char*, char*)>& visit) {
  uint64_t offset = start - shared_at(0);
  require(offset % (uint64_t{8} * map.swizzle_bytes) == 0, "a box that its swizzle does not fit");
  for (unsigned line = 0; line < map.box[1]; ++line) {
    const uint64_t y = box.y + line;  // a negative one wraps, and so lies outside
    for (uint64_t x = box.x; x < box.x + map.box[0]; ++x, offset += map.strides[0]) {
      const bool is_inside = x < map.sizes[0] && y < map.sizes[1] && box.z < map.sizes[2];
      const uint64_t place = x * map.strides[0] + y * map.strides[1] + box.z * map.strides[2];
      visit(shared_at(swizzled(offset, map.swizzle_bytes)),
            is_inside ? map.address + place : nullptr);
    }
  }
}

void load_box(unsigned rank, char* to, Box box, void* barrier) {
  const auto& map = *static_cast<const BoxMap*>(box.map);
  const auto apart = static_cast<char*>(running_device().in_block(rank, to)) - to;
  int bytes = 0;
  for_each_element(map, box, to, [&](char* shared, const char* global) {
    static constexpr std::array<char, 8> kZeros{};
    std::memcpy(shared + apart, global != nullptr ? global : kZeros.data(), map.strides[0]);
    if (auto* const word = reinterpret_cast<uint32_t*>(shared + apart);
        map.rounds_to_tf32 && !std::isnan(std::bit_cast<float>(*word)))
      *word = (*word + ~kTf32Bits / 2 + 1) & kTf32Bits;
    bytes += static_cast<int>(map.strides[0]);
  });
  update_barrier(rank, barrier, 0, -bytes);
}

void store_box(const char* from, Box box) {
  require(static_cast<int>(box.x | box.y | box.z) >= 0, "a store that starts before its tensor");
  groups_of(kStores).back().emplace_back([=, map = *static_cast<const BoxMap*>(box.map)] {
    for_each_element(map, box, from, [&](const char* shared, char* global) {
      if (global != nullptr) std::memcpy(global, shared, map.strides[0]);
    });
  });
}

// A float of `bits` bits, of which `fraction` follow the point. Those of all ones are taken as NaN.
double decoded(uint32_t word, int bits, int fraction) {
  const uint32_t all = (1U << (bits - 1)) - 1, size = word & all;
  const int exponent = static_cast<int>(size >> fraction),
            bias = static_cast<int>(all >> fraction) / 2;
  const uint32_t digits = (size & ((1U << fraction) - 1)) | (exponent > 0 ? 1U << fraction : 0);
  const double value =
      size == all ? NAN : std::ldexp(digits, std::max(exponent, 1) - bias - fraction);
  return word > all ? -value : value;
}

struct WgmmaOperand {
  std::string_view type;
  uint64_t descriptor;
  bool is_transposed;

  int bytes() const { return type == "tf32" ? 4 : type.ends_with("16") ? 2 : 1; }

  std::array<double, 32> line(uint64_t row) const {
    require(descriptor >> 62 == 1, "a descriptor without the 128-byte swizzle");
    const auto field = [&](int first) { return (descriptor >> first & 0x3fff) * 16; };
    const uint64_t start = field(0), leading = field(16), stride = field(32);
    std::array<double, 32> values{};
    for (uint64_t k = 0; k < 32 / bytes(); ++k) {
      const uint64_t offset = is_transposed
                                  ? row / 64 * leading + row % 64 * 2 + k / 8 * stride + k % 8 * 128
                                  : row / 8 * stride + row % 8 * 128 + k * bytes();
      uint32_t word = 0;
      std::memcpy(&word, shared_at(swizzled(start + offset, 128)), bytes());
      values[k] = type == "tf32"   ? std::bit_cast<float>(word & kTf32Bits)
                  : type == "bf16" ? std::bit_cast<float>(word << 16)
                  : type == "f16"  ? decoded(word, 16, 10)
                  : type == "e4m3" ? decoded(word, 8, 3)
                  : type == "e5m2" ? decoded(word, 8, 2)
                                   : static_cast<int8_t>(word);
    }
    return values;
  }
};

// Reads the shape, the types and the transposes from the instruction's own text.
void multiply(const char* instruction, void* sums, unsigned long long a, unsigned long long b,
              bool accumulates) {
  groups_of(kProducts).back().emplace_back([=] {
    std::array<std::array<char, 8>, 3> types{};
    int columns = 0, transposes_a = 0, transposes_b = 0;
    std::sscanf(std::strstr(instruction, "m64n"), "m64n%dk%*d.%7[^.].%7[^.].%7s", &columns,
                types[0].data(), types[1].data(), types[2].data());
    std::sscanf(std::strstr(instruction, ", p"), ", p, 1, 1, %d, %d", &transposes_a, &transposes_b);
    const WgmmaOperand left{types[1].data(), a, transposes_a != 0};
    const WgmmaOperand right{types[2].data(), b, transposes_b != 0};
    const unsigned thread = running_device().thread.x % 128;
    const unsigned row = thread / 32 * 16 + thread % 32 / 4;
    const std::array rows{left.line(row), left.line(row + 8)};
    const auto add = [&]<typename Sum>(Sum& sum, double product) {
      sum = static_cast<Sum>((accumulates ? sum : 0) + product);
    };
    for (int i = 0; i < columns / 4; ++i) {
      const auto column = right.line(i / 2 * 8 + thread % 4 * 2 + i % 2);
      for (const int half : {0, 1}) {
        double product = 0;
        for (int k = 0; k < 32 / left.bytes(); ++k) product += rows[half][k] * column[k];
        const int place = i / 2 * 4 + half * 2 + i % 2;
        types[0][0] == 'f' ? add(static_cast<float*>(sums)[place], product)
                           : add(static_cast<int32_t*>(sums)[place], product);
      }
    }
  });
}

void commit(Queue queue) { groups_of(queue).emplace_back(); }

void await_groups(Queue queue, unsigned most_pending) {
  for (Groups& groups = groups_of(queue); groups.size() > most_pending + 1; groups.pop_front()) {
    for (const auto& work : groups.front()) work();
  }
}

}  // namespace

const Hopper& hopper() {
  static constexpr Hopper kHopper{[] { return shared_at(0); },
                                  init_barrier,
                                  update_barrier,
                                  await_barrier,
                                  load_box,
                                  store_box,
                                  multiply,
                                  commit,
                                  await_groups};
  return kHopper;
}

bool drop_pending_work() {
  const bool has_work = std::ranges::any_of(pending, [](const auto& entry) {
    return !std::ranges::all_of(entry.second, [](const auto& group) { return group.empty(); });
  });
  pending.clear();
  return has_work;
}

}  // namespace emulator

// Refuses what the driver's manual rules out, and all but the forms that the functions above take.
extern "C" int cuTensorMapEncodeTiled(emulator::BoxMap* map, int type, unsigned rank, char* address,
                                      const uint64_t* sizes, const uint64_t* strides,
                                      const uint32_t* box, const uint32_t* /*steps*/,
                                      int /*interleave*/, int swizzle, int /*promotion*/,
                                      int /*fill*/) {
  constexpr int kRefused = 1, kTf32 = 11;
  const bool is_tf32 = type == kTf32;
  if (is_tf32) type = 2;
  if (rank != 3 || type > 2 || swizzle < 1 || swizzle > 3) return kRefused;
  *map = {address,
          {sizes[0], sizes[1], sizes[2]},
          {1U << type, strides[0], strides[1]},
          {box[0], box[1], box[2]},
          16U << swizzle,
          is_tf32};
  const bool is_aligned = (reinterpret_cast<uint64_t>(address) | strides[0] | strides[1]) % 16 == 0;
  const bool has_box = box[0] << type == map->swizzle_bytes && box[1] - 1 < 256 && box[2] == 1;
  return is_aligned && has_box && std::ranges::count(map->sizes, 0) == 0 ? 0 : kRefused;
}
