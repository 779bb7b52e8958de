
//: ptx_tanh
// Within 2^-11 of its own value.
__device__ inline f32 ptx_tanh(f32 x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
