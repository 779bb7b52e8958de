// All inline PTX. The emulator in the tests replaces each of these functions with its own.

//: ptx_widen_f16
__device__ inline f32 ptx_widen_f16(u16 x) {
  f32 y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x));
  return y;
}

//: ptx_e4m3_to_f16
__device__ inline u16 ptx_e4m3_to_f16(u8 x) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(u16(x)));
  return u16(pair);
}

//: ptx_narrow_f16x2
__device__ inline u32 ptx_narrow_f16x2(f32 low, f32 high) {
  u32 y;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(y) : "f"(low), "f"(high));
#else
  asm("{.reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
      : "=r"(y)
      : "f"(low), "f"(high));
#endif
  return y;
}

//: ptx_narrow_bf16x2
__device__ inline u32 ptx_narrow_bf16x2(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 y;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(y) : "f"(low), "f"(high));
  return y;
#else
  const auto narrow = [](f32 x) {
    const u32 bits = bit_cast<u32>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return narrow(low) | narrow(high) << 16;
#endif
}

//: ptx_max
// Propagates NaN.
__device__ inline f32 ptx_max(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || b != b ? a + b : fmaxf(a, b);
#endif
}

//: ptx_min
__device__ inline f32 ptx_min(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || b != b ? a + b : fminf(a, b);
#endif
}

//: ptx_exp2
__device__ inline f32 ptx_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

//: ptx_reciprocal
__device__ inline f32 ptx_reciprocal(f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

//: ptx_divide
// Within 2 ulp over the whole range.
__device__ inline f32 ptx_divide(f32 a, f32 b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

//: ptx_opaque
// Hides from the optimiser that the word is one it has seen. The assembler can still tell, unless
// `firm` spends an instruction on adding a zero that it does not know.
__device__ inline u32 ptx_opaque(u32 word, bool firm) {
  asm volatile("" : "+r"(word));
  return firm ? word + (gridDim.y - 1) : word;
}

//: ptx_prefetch
__device__ inline void ptx_prefetch(const void* place) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(place));
}

//: ptx_add_four
__device__ inline void ptx_add_four(f32* place, f32 a, f32 b, f32 c, f32 d) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(place), "f"(a), "f"(b), "f"(c),
               "f"(d));
}

//: ptx_await_earlier_kernels
// Under programmatic dependent launch (PDL) a kernel starts while the one before it drains, and
// must call this before it touches memory. The result is always true. The caller's branch on it
// keeps the compiler from hoisting loads of read-only buffers, which no memory clobber holds back.
__device__ inline bool ptx_await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  return blockIdx.y == 0;
}

//: ptx_start_next_kernel
// Lets the next kernel's blocks start once all of this one's have. They still wait for its end.
__device__ inline void ptx_start_next_kernel(u32 most_blocks = ~0u) {
#if __CUDA_ARCH__ >= 900
  if (gridDim.x <= most_blocks) asm volatile("griddepcontrol.launch_dependents;");
#endif
}

//: ptx_load_once
// Loads 2 or 4 words, and leaves the first-level cache to data that will be read again.
__device__ inline void ptx_load_once(u32* to, const void* from, int words) {
  if (words == 4) {
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from));
  } else {
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "l"(from));
  }
}

//: ptx_mma_bf16
// A warp adds the product of a 16 x 16 and a 16 x 8 matrix to its sums: see 8_fragments.cuh.
__device__ inline void ptx_mma_bf16(f32* top, f32* bottom, const u32 (&a)[4], const u32* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

//: ptx_mma_f16
__device__ inline void ptx_mma_f16(f32* top, f32* bottom, const u32 (&a)[4], const u32* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

//: ptx_transpose
// Of an 8 x 8 matrix of halves, of which each thread of the warp has two, in row-major order.
__device__ inline u32 ptx_transpose(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

//: ptx_finish_issuing
// A branch that is never taken. Without it the assembler puts off the last loads until the first
// have arrived and been used, which doubles the wait.
__device__ inline void ptx_finish_issuing() {
  if (blockIdx.z != 0) __trap();
}

//: ptx_never
// False, but not so that a compiler can tell, or hoist the test out of the loop that `step` counts.
__device__ inline bool ptx_never(u32 step) { return blockIdx.z > step; }

//: ptx_need
// Keeps the word from being computed any later. For a branch that is never taken.
__device__ inline void ptx_need(u32 word) {
  asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 1; @p trap;}" ::"r"(word));
}

//: ptx_in_register
// An instruction has room for one constant only.
__device__ inline u32 ptx_in_register(u32 constant) { return constant - 1 + gridDim.y; }

//: ptx_cluster_arrive
__device__ inline void ptx_cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

//: ptx_cluster_wait
__device__ inline void ptx_cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

//: ptx_cluster_sync
__device__ inline void ptx_cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

//: ptx_expect_bytes
// Sets up a barrier in shared memory that opens once this many bytes have been sent under it.
__device__ inline void ptx_expect_bytes(u64* barrier, u32 bytes) {
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1;"
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
      "fence.mbarrier_init.release.cluster;" ::"r"(u32(__cvta_generic_to_shared(barrier))),
      "r"(bytes)
      : "memory");
}

//: ptx_send
// Writes a word of the shared memory of another block of the cluster, under that block's barrier.
__device__ inline void ptx_send(u32 block, u32* place, u32 word, u64* barrier) {
  asm volatile(
      "{.reg .b32 place, barrier;"
      "mapa.shared::cluster.u32 place, %1, %0;"
      "mapa.shared::cluster.u32 barrier, %3, %0;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [place], %2, [barrier];}" ::
          "r"(block),
      "r"(u32(__cvta_generic_to_shared(place))), "r"(word),
      "r"(u32(__cvta_generic_to_shared(barrier)))
      : "memory");
}

//: ptx_has_opened
__device__ inline bool ptx_has_opened(u64* barrier) {
  u32 open;
  asm volatile(
      "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.b32 %0, 1, 0, p;}"
      : "=r"(open)
      : "r"(u32(__cvta_generic_to_shared(barrier)))
      : "memory");
  return open != 0;
}
