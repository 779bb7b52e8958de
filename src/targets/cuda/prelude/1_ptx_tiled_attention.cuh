
//: ptx_tanh
// Within 2^-11 of its own value.
__device__ inline f32 ptx_tanh(f32 x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

//: ptx_copy_async
// Starts copying `bytes` of 16 into shared memory, and zeros for the rest.
__device__ inline void ptx_copy_async(void* to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(ptx_shared_address(to)),
               "l"(from), "r"(bytes)
               : "memory");
}

//: ptx_hold_for_copies
// Holds the barrier's phase open until this thread's copies have landed.
__device__ inline void ptx_hold_for_copies(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(ptx_shared_address(barrier))
               : "memory");
}

//: ptx_await_copies
__device__ inline void ptx_await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

//: ptx_load_matrices
// Four matrices of 8 x 8 halves. Lane n names line n % 8 of matrix n / 8.
__device__ inline void ptx_load_matrices(u32 (&to)[4], const void* line, bool transposes) {
  if (transposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(ptx_shared_address(line)));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(ptx_shared_address(line)));
  }
}

//: ptx_transpose_matrix
// Of 8 x 8 halves, in which each quad holds a line.
__device__ inline u32 ptx_transpose_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}
