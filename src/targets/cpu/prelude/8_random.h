// Philox4x32-10 (Salmon and others, 2011).

//: philox
// Each word sits in the low half of 64 bits, as the multiplier wants it.
template <class V>
INLINE V wide_product(V word, u32 factor) {
#if defined(__AVX2__)
  if constexpr (Packed<V>) {
    asm("vpmuludq %2, %1, %0" : "=v"(word) : "v"(word), "v"(V{} + factor));
    return word;
  }
#endif
  return (word & 0xffffffff) * factor;
}
template <class V>
INLINE void philox(V (&words)[4], u64 seed, V counter, u32 stream) {
  V a = counter, b = counter >> 32, c = V{} + stream, d{};
  u32 key_low = u32(seed), key_high = u32(seed >> 32);
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round) {
    const V first = wide_product(a, 0xd2511f53), second = wide_product(c, 0xcd9e8d57);
    a = second >> 32 ^ b ^ key_low;
    c = first >> 32 ^ d ^ key_high;
    b = second;
    d = first;
    key_low += 0x9e3779b9;
    key_high += 0xbb67ae85;
  }
  words[0] = a, words[1] = b, words[2] = c, words[3] = d;
}

//: to_uniform
template <class V>
INLINE Like<f32, V> to_uniform(V word) {
  return convert<f32>(reinterpret<i32>(word >> 8)) * 0x1p-24f;
}

//: draw
inline f32 draw(i64 seed, u32 stream, idx number) {
  u64 words[4];
  philox(words, seed, u64(number) / 4, stream);
  return to_uniform(u32(words[number & 3]));
}

//: draw_run
// Draws `first`, `first` + 1, ... These need at most half as many counters as there are lanes.
template <class Seed>
INLINE Pack<f32> draw_run(Seed seed, u32 stream, idx first) {
  if constexpr (kLanes < 4) {
    return by_lane<f32>([&](int lane) { return draw(seed, stream, first + lane); });
  } else {
    using Counters = typename Vector<u64, kLanes / 2 + 0 * sizeof(Seed)>::type;
    const Pack<u64> numbers = lane_numbers<u64>();
    Counters counters, words[4];
    __builtin_memcpy(&counters, &numbers, sizeof counters);
    philox(words, seed, counters + u64(first >> 2), stream);
    // Lanes 2i and 2i + 1 hold words 0 and 1 of counter i in `low`, and words 2 and 3 in `high`.
    const auto low = Pack<u32>((words[0] & 0xffffffff) | words[1] << 32);
    const auto high = Pack<u32>((words[2] & 0xffffffff) | words[3] << 32);
    const Pack<i32> number = lane_numbers<i32>() + i32(first & 3);
    const Pack<i32> lane = (number >> 2) * 2 + (number & 1);
    return to_uniform((number & 2) == 0 ? shuffle(low, lane) : shuffle(high, lane));
  }
}
