#pragma once

// The functions of prelude/1_ptx_hopper.cuh, for an emulated kernel. It follows device.h.
namespace emulator {

extern const char kWgmmaText[];  // follows the kernel
extern const unsigned kClusterSize;

inline unsigned own_rank() { return blockIdx.x % kClusterSize; }

}  // namespace emulator

struct TensorMap;

inline char* ptx_dynamic_shared() { return emulator::device.hopper->dynamic_shared(); }

inline unsigned ptx_shared_address(const void* place) {
  return static_cast<const char*>(place) - ptx_dynamic_shared();
}

inline bool ptx_elect() {
  __syncwarp();
  return threadIdx.x % 32 == 0;
}

inline void ptx_barrier_init(void* barrier, unsigned arrivals) {
  emulator::device.hopper->init_barrier(barrier, arrivals);
}

inline void ptx_barrier_arrive_in(unsigned block, void* barrier) {
  emulator::device.hopper->update_barrier(block, barrier, 1, 0);
}

inline void ptx_barrier_arrive(void* barrier) {
  ptx_barrier_arrive_in(emulator::own_rank(), barrier);
}

inline void ptx_barrier_expect(void* barrier, int bytes) {
  emulator::device.hopper->update_barrier(emulator::own_rank(), barrier, 1, bytes);
}

inline void ptx_barrier_wait(void* barrier, unsigned parity) {
  emulator::device.hopper->await_barrier(barrier, parity);
}

inline void ptx_multicast_box(char* to, const TensorMap& map, unsigned x, unsigned y, unsigned z,
                              void* barrier, unsigned blocks) {
  for (unsigned block = 0; blocks >> block != 0; ++block) {
    if (blocks >> block & 1) emulator::device.hopper->load_box(block, to, {&map, x, y, z}, barrier);
  }
}

inline void ptx_load_box(char* to, const TensorMap& map, unsigned x, unsigned y, unsigned z,
                         void* barrier) {
  ptx_multicast_box(to, map, x, y, z, barrier, 1 << emulator::own_rank());
}

inline void ptx_store_box(const char* from, const TensorMap& map, unsigned x, unsigned y,
                          unsigned z) {
  emulator::device.hopper->store_box(from, {&map, x, y, z});
}

inline constexpr auto& ptx_load_box_once = ptx_load_box;
inline constexpr auto& ptx_store_box_once = ptx_store_box;

inline void ptx_commit_copies() {}
inline void ptx_await_copy_groups(int) {}

inline void ptx_arrive_after_copies(void* barrier) { ptx_barrier_arrive(barrier); }

inline void ptx_commit_stores() { emulator::device.hopper->commit(emulator::kStores); }

inline void ptx_await_store_reads(int pending) {
  emulator::device.hopper->await_groups(emulator::kStores, pending);
}

inline void ptx_await_stores() { ptx_await_store_reads(0); }

inline void ptx_wgmma(void* sums, unsigned long long a, unsigned long long b, bool accumulates) {
  emulator::device.hopper->multiply(emulator::kWgmmaText, sums, a, b, accumulates);
}

inline void ptx_wgmma_commit() { emulator::device.hopper->commit(emulator::kProducts); }

// The instruction is the whole warp's.
inline void ptx_wgmma_wait(int pending) {
  emulator::device.hopper->await_groups(emulator::kProducts, pending);
  __syncwarp();
}

inline void ptx_prefetch_near(const void* place) { ptx_prefetch(place); }
inline void ptx_prefetch_box(const TensorMap&, int, int, int) {}
inline void ptx_prefetch_map(const TensorMap&) {}
inline void ptx_publish_barriers() {}
inline void ptx_publish_shared() {}
inline void ptx_give_registers() {}
inline void ptx_take_registers() {}
inline void ptx_wgmma_begin() {}
template <class T>
inline void ptx_pin(T&) {}

#include "attention_device.h"
