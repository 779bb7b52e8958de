// Philox4x32-10 (Salmon et al., 2011), as OpKind::Random specifies it.

//: draw_pack
// Draws number n, ..., n + N - 1, where 4 divides n and N.
template <int N>
__device__ inline Pack<f32, N> draw_pack(i64 seed, u64 n, u32 stream) {
  Pack<f32, N> draws;
  UNROLL for (int group = 0; group < N / 4; ++group) {
    const u64 counter = n / 4 + group;
    u32 c[4] = {u32(counter), u32(counter >> 32), stream, 0};
    UNROLL for (u32 step = 0; step < 10; ++step) {
      const u64 low = u64(0xD2511F53u) * c[0], high = u64(0xCD9E8D57u) * c[2];
      c[0] = u32(high >> 32) ^ c[1] ^ (u32(seed) + step * 0x9E3779B9u);
      c[2] = u32(low >> 32) ^ c[3] ^ (u32(u64(seed) >> 32) + step * 0xBB67AE85u);
      c[1] = u32(high);
      c[3] = u32(low);
    }
    UNROLL for (int w = 0; w < 4; ++w) draws.set(4 * group + w, f32(c[w] >> 8) * 0x1p-24f);
  }
  return draws;
}

//: draw_one
__device__ inline f32 draw_one(i64 seed, u64 n, u32 stream) {
  const Pack<f32, 4> four = draw_pack<4>(seed, n & ~u64(3), stream);
  return n & 2 ? (n & 1 ? four[3] : four[2]) : (n & 1 ? four[1] : four[0]);
}
