#pragma once

// The instructions of src/targets/cuda/attention/products.h, for an emulated kernel.
namespace emulator {

// The text that Hopper::multiply reads a shape from.
template <int kColumns, bool kIsBf16>
inline const char* wgmma_text() {
  static char bf16[] = "m64n000k16.f32.bf16.bf16 , p, 1, 1, 0, 0";
  static char f16[] = "m64n000k16.f32.f16.f16 , p, 1, 1, 0, 0";
  char* const text = kIsBf16 ? bf16 : f16;
  for (int place = 6, rest = kColumns; place > 3; --place, rest /= 10)
    text[place] = '0' + rest % 10;
  return text;
}

// A is in the warp's registers, and B in lines that run across K. It is done at once.
inline void multiply_from_registers(float* sums, int count, const unsigned* a, unsigned long long b,
                                    float (*widen)(unsigned short)) {
  const Words* const lanes = device.exchange({a[0], a[1], a[2], a[3]});
  const unsigned lane = device.thread.x % 32;
  float left[2][16];
  for (int i = 0; i < 32; ++i) {
    const int row = i / 16, k = i % 16;
    left[row][k] = widen(half_of(lanes[lane / 4 * 4 + k % 8 / 2].at[row + k / 8 * 2], k % 2));
  }
  const unsigned start = (b & 0x3fff) * 16, slab = (b >> 16 & 0x3fff) * 16;
  const char* const shared = ptx_dynamic_shared();
  for (int e = 0; e < count; ++e) {
    const unsigned column = e / 4 * 8 + lane % 4 * 2 + e % 2;
    double exact = sums[e];
    for (unsigned k = 0; k < 16; ++k) {
      const unsigned offset = start + column / 64 * slab + column % 64 * 2 + k * 128;
      const auto* const right =
          reinterpret_cast<const unsigned short*>(shared + (offset ^ offset / 128 % 8 * 16));
      exact += static_cast<double>(left[e / 2 % 2][k]) * widen(*right);
    }
    sums[e] = static_cast<float>(exact);
  }
}

}  // namespace emulator

template <int kCount>
inline void ptx_contract_bf16(float (&sums)[kCount], unsigned long long a, unsigned long long b,
                              bool accumulates) {
  emulator::device.hopper->multiply(emulator::wgmma_text<2 * kCount, true>(), sums, a, b,
                                    accumulates);
}

template <int kCount>
inline void ptx_contract_f16(float (&sums)[kCount], unsigned long long a, unsigned long long b,
                             bool accumulates) {
  emulator::device.hopper->multiply(emulator::wgmma_text<2 * kCount, false>(), sums, a, b,
                                    accumulates);
}

template <int kCount>
inline void ptx_weigh_bf16(float (&sums)[kCount], const unsigned* a, unsigned long long b) {
  emulator::multiply_from_registers(sums, kCount, a, b, [](unsigned short x) {
    return emulator::cast<float>(unsigned{x} << 16);
  });
}

template <int kCount>
inline void ptx_weigh_f16(float (&sums)[kCount], const unsigned* a, unsigned long long b) {
  emulator::multiply_from_registers(sums, kCount, a, b, ptx_widen_f16);
}

inline void ptx_copy_async(void* to, const void* from, unsigned bytes) {
  if (reinterpret_cast<unsigned long>(from) % 16 != 0)
    emulator::device.fail(emulator::kMisalignedAddress, "misaligned address");
  for (unsigned i = 0; i < 16; ++i)
    static_cast<char*>(to)[i] = i < bytes ? static_cast<const char*>(from)[i] : '\0';
}

inline void ptx_hold_for_copies(void*) {}
inline void ptx_await_copies() {}

inline void ptx_load_matrices(unsigned (&to)[4], const void* line, bool transposes) {
  const emulator::Words* const lanes = emulator::device.exchange({ptx_shared_address(line)});
  const unsigned quad = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
  for (unsigned matrix = 0; matrix < 4; ++matrix) {
    const auto at = [&](unsigned row, unsigned column) -> unsigned {
      const char* const start = ptx_dynamic_shared() + lanes[matrix * 8 + row].at[0];
      return reinterpret_cast<const unsigned short*>(start)[column];
    };
    to[matrix] = transposes ? at(pair, quad) | at(pair + 1, quad) << 16
                            : at(quad, pair) | at(quad, pair + 1) << 16;
  }
}

inline unsigned ptx_transpose_matrix(unsigned pair) {
  const emulator::Words* const lanes = emulator::device.exchange({pair});
  const unsigned column = threadIdx.x % 32 / 4, row = threadIdx.x % 4 * 2;
  const auto at = [&](unsigned line) -> unsigned {
    return emulator::half_of(lanes[line * 4 + column / 2].at[0], column % 2);
  };
  return at(row) | at(row + 1) << 16;
}

extern "C" float tanhf(float);
inline float ptx_tanh(float x) { return tanhf(x); }
