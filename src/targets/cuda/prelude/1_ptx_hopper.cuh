// Inline PTX for Hopper's copy engine (TMA), its barriers in shared memory, and the tensor core
// instructions of a warpgroup (wgmma). The emulator replaces these functions too.

//: TensorMap
struct alignas(64) TensorMap {
  u64 opaque[16];
};

//: ptx_dynamic_shared
// Aligned to the period of the widest swizzle.
__device__ inline char* ptx_dynamic_shared() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return dynamic_shared;
}

//: ptx_shared_address
__device__ inline u32 ptx_shared_address(const void* place) {
  return u32(__cvta_generic_to_shared(place));
}

//: ptx_elect
// True in one thread of a whole warp, the same each time. The compiler then knows that the copy
// engine's operands are uniform.
__device__ inline bool ptx_elect() {
  u32 is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}"
               : "=r"(is_elected));
  return is_elected != 0;
}

//: ptx_barrier_init
__device__ inline void ptx_barrier_init(u64* barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(ptx_shared_address(barrier)),
               "r"(arrivals)
               : "memory");
}

//: ptx_publish_barriers
__device__ inline void ptx_publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

//: ptx_barrier_arrive
__device__ inline void ptx_barrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(ptx_shared_address(barrier))
               : "memory");
}

//: ptx_barrier_arrive_in
// At the same barrier of one of the cluster's blocks.
__device__ inline void ptx_barrier_arrive_in(u32 block, u64* barrier) {
  asm volatile(
      "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(ptx_shared_address(barrier)),
      "r"(block)
      : "memory");
}

//: ptx_barrier_expect
// Arrives, and holds the phase open until copies have brought this many bytes.
__device__ inline void ptx_barrier_expect(u64* barrier, u32 bytes) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(ptx_shared_address(barrier)),
      "r"(bytes)
      : "memory");
}

//: ptx_barrier_wait
// Until the phase of this parity is over. The one before the first counts as odd.
__device__ inline void ptx_barrier_wait(u64* barrier, u32 parity) {
  asm volatile(
      "{.reg .pred over;\n"
#if __CUDA_ARCH__ >= 900
      "again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
#else
      "again: mbarrier.test_wait.parity.shared::cta.b64 over, [%0], %1;\n"
#endif
      "@!over bra again;}" ::"r"(ptx_shared_address(barrier)),
      "r"(parity)
      : "memory");
}

//: ptx_prefetch_map
__device__ inline void ptx_prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

//: ptx_load_box
// The box that starts at (x, y, z), with zeros for what lies outside the tensor.
__device__ inline void ptx_load_box(char* to, const TensorMap& map, int x, int y, int z,
                                    u64* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(ptx_shared_address(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(ptx_shared_address(barrier))
      : "memory");
}

//: kEvictFirst
// The second-level cache's policy for what will not be wanted again, as createpolicy gives it.
constexpr u64 kEvictFirst = 0x12f0000000000000;

//: ptx_load_box_once
__device__ inline void ptx_load_box_once(char* to, const TensorMap& map, int x, int y, int z,
                                         u64* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(ptx_shared_address(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(ptx_shared_address(barrier)), "l"(kEvictFirst)
      : "memory");
}

//: ptx_multicast_box
// Likewise to the same place, and under the same barrier, in each block of the mask.
__device__ inline void ptx_multicast_box(char* to, const TensorMap& map, int x, int y, int z,
                                         u64* barrier, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(ptx_shared_address(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(ptx_shared_address(barrier)), "h"(blocks)
      : "memory");
}

//: ptx_commit_copies
__device__ inline void ptx_commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

//: ptx_await_copy_groups
// Until all but the last `pending` of this thread's groups, 1 or 2, have landed.
__device__ inline void ptx_await_copy_groups(int pending) {
  if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
}

//: ptx_arrive_after_copies
// Once all of those that this thread has started are done.
__device__ inline void ptx_arrive_after_copies(u64* barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ptx_shared_address(barrier))
      : "memory");
}

//: ptx_prefetch_box
__device__ inline void ptx_prefetch_box(const TensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(x),
               "r"(y), "r"(z));
}

//: ptx_prefetch_near
__device__ inline void ptx_prefetch_near(const void* place) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(place));
}

//: ptx_publish_shared
// Lets the copy engine see what this thread has stored in shared memory.
__device__ inline void ptx_publish_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

//: ptx_store_box
// What lies outside the tensor is left out.
__device__ inline void ptx_store_box(const char* from, const TensorMap& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(ptx_shared_address(from))
      : "memory");
}

//: ptx_store_box_once
__device__ inline void ptx_store_box_once(const char* from, const TensorMap& map, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;" ::"l"(&map),
      "r"(x), "r"(y), "r"(z), "r"(ptx_shared_address(from)), "l"(kEvictFirst)
      : "memory");
}

//: ptx_commit_stores
__device__ inline void ptx_commit_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

//: ptx_await_store_reads
// Until all but the last `pending` groups, 0 or 1, have been read out of shared memory.
__device__ inline void ptx_await_store_reads(int pending) {
  if (pending == 0) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  if (pending == 1) asm volatile("cp.async.bulk.wait_group.read 1;" ::: "memory");
}

//: ptx_await_stores
__device__ inline void ptx_await_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

//: ptx_give_registers
// One warpgroup gives up what two others then take.
__device__ inline void ptx_give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }

//: ptx_take_registers
__device__ inline void ptx_take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
}

//: ptx_wgmma_begin
__device__ inline void ptx_wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

//: ptx_wgmma_commit
__device__ inline void ptx_wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

//: ptx_wgmma_wait
// Until all but the last `pending` groups, 0 or 1, are done.
__device__ inline void ptx_wgmma_wait(int pending) {
  if (pending == 0) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  if (pending == 1) asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

//: ptx_pin
// Keeps reads of a sum from moving above the wait for it.
__device__ inline void ptx_pin(f32& sum) { asm volatile("" : "+f"(sum)::"memory"); }
__device__ inline void ptx_pin(i32& sum) { asm volatile("" : "+r"(sum)::"memory"); }
