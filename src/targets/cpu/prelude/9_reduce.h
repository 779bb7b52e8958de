// Reducers, with a state in each lane. `take` absorbs one state a lane. A loop calls `flush`
// between blocks of a few dozen, so that rounding errors do not pile up. `merge_lanes` leaves the
// state of all lanes together in lane 0, and `part<i>` is component i of the result.

//: lowest highest
template <class T>
constexpr T highest() {
  if constexpr (Same<T, bool>) return true;
  if constexpr (is_real<T>) return infinity<T>();
  return T(-1) > 0 ? T(-1) : T((1ull << (8 * sizeof(T) - 1)) - 1);
}
template <class T>
constexpr T lowest() {
  if constexpr (is_real<T>) return -infinity<T>();
  return T(-1) > 0 ? T(0) : T(-highest<T>() - 1);
}

//: Slots
// An array that starts out unset, for a tile may use few of its states.
template <class State, int kCount>
union Slots {
  State states[kCount];
  INLINE Slots() {}
  INLINE State& operator[](uidx slot) { return states[slot]; }
};

//: halve_lanes
// Calls merge(partners) for each step of a tree, where lane i is to absorb lane partners[i].
template <int kDistance = kLanes / 2, class Merge>
INLINE void halve_lanes(Merge merge) {
  merge(lane_numbers<i32>() ^ kDistance);
  if constexpr (kDistance > 1) halve_lanes<kDistance / 2>(merge);
}

//: fold_lanes
// Every lane becomes the combination of all.
template <class Rule, int kDistance = kLanes / 2, class V>
INLINE V fold_lanes(V x) {
  x = Rule::combine(x, shuffle(x, lane_numbers<i32>() ^ kDistance));
  if constexpr (kDistance > 1) x = fold_lanes<Rule, kDistance / 2>(x);
  return x;
}

//: Fold
// A reducer whose state is one value, merged by Rule::combine.
template <class T, class Rule>
struct Fold {
  Pack<T> value = splat(Rule::kIdentity);
  INLINE void take(Lanes live, Pack<T> x) {
    value = Rule::combine(value, live_or(live, x, Rule::kIdentity));
  }
  INLINE void flush() {}
  INLINE void merge_lanes() { value = fold_lanes<Rule>(value); }
  template <int>
  INLINE Pack<T> part() const {
    return value;
  }
};

//: Product
template <class T>
struct Product : Fold<T, Product<T>> {
  static constexpr T kIdentity = 1;
  static INLINE Pack<T> combine(Pack<T> a, Pack<T> b) { return a * b; }
};

//: LogAddExp
template <class T>
struct LogAddExp : Fold<T, LogAddExp<T>> {
  using V = Pack<T>;
  static constexpr T kIdentity = lowest<T>();
  static INLINE V combine(V a, V b) {
    const V peak = maximum(a, b);
    // Equal infinities have no difference.
    return peak + f_log1p(f_exp(a == b ? V{} : minimum(a, b) - peak));
  }
};

//: Extreme Max Min
// NaNs are noted on the side, so that each step waits for one instruction only.
template <class T, bool kMax>
struct Extreme {
  using V = Pack<T>;
  static constexpr T kIdentity = kMax ? lowest<T>() : highest<T>();
  static INLINE V combine(V a, V b) { return kMax ? maximum(a, b) : minimum(a, b); }
  struct IgnoringNan {
    static INLINE V combine(V a, V b) { return kMax ? greater(b, a) : lesser(b, a); }
  };
  V value = splat(kIdentity);
  V nan{};
  INLINE void take(Lanes live, V x) {
    x = live_or(live, x, kIdentity);
    value = IgnoringNan::combine(value, x);
    nan = x != x ? x : nan;
  }
  INLINE void flush() {}
  INLINE void merge_lanes() {
    value = fold_lanes<IgnoringNan>(value);
    if constexpr (is_real<T>) {
      if (__builtin_expect(lanes_where(as_bool(nan != nan)) != 0, 0)) {
        value = splat(not_a_number<T>());
      }
      nan = V{};
    }
  }
  template <int>
  INLINE V part() const {
    return nan != nan ? nan : value;
  }
};
template <class T>
using Max = Extreme<T, true>;
template <class T>
using Min = Extreme<T, false>;

//: Sum
// Plain additions within a block, and compensated ones between blocks.
template <class T>
struct Sum {
  using V = Pack<T>;
  static constexpr T kIdentity = 0;
  static INLINE V combine(V a, V b) { return a + b; }
  V block{}, total{}, lost{};
  INLINE void take(Lanes live, V x) { block += live_or(live, x, 0); }
  INLINE void flush() {
    const V sum = total + block;
    const V taken = sum - total;
    lost += (total - (sum - taken)) + (block - taken);
    total = sum;
    block = V{};
  }
  INLINE void merge_lanes() { *this = {fold_lanes<Sum>(part<0>())}; }
  template <int>
  INLINE V part() const {
    return total + (block + (lost == lost ? lost : V{}));  // an infinite total makes `lost` NaN
  }
};

//: Dot
// Blocks are added without compensation, which is still closer than a library's GEMM comes.
template <class T>
struct Dot {
  using V = Pack<T>;
  static INLINE V combine(V a, V b) { return a + b; }
  V block{}, total{};
  INLINE void take(Lanes live, V x) { block += live_or(live, x, 0); }
  INLINE void take(Lanes live, V a, V b) {
    block = mul_add(live_or(live, a, 0), live_or(live, b, 0), block);
  }
  INLINE void flush() { *this = {V{}, total + block}; }
  INLINE void merge_lanes() { *this = {V{}, fold_lanes<Dot>(total + block)}; }
  template <int>
  INLINE V part() const {
    return total + block;
  }
};

//: ArgExtreme ArgMax ArgMin
template <class T, class P, bool kMax>
struct ArgExtreme {
  static constexpr T kWorst = kMax ? lowest<T>() : highest<T>();
  Pack<T> value = splat(kWorst);
  Pack<P> position = splat(highest<P>());
  INLINE void take(Lanes live, Pack<T> x, Pack<P> at) {
    x = live_or(live, x, kWorst);
    at = live_or(live, at, highest<P>());
    const auto is_nan = x != x, was_nan = value != value;
    const auto better = (kMax ? x > value : x < value) | (is_nan & ~was_nan);
    const auto ties = (x == value) | (is_nan & was_nan);
    // Neither half of the state waits for the other.
    using Wide = decltype(at < position);
    const Pack<P> kept = __builtin_convertvector(ties, Wide) ? lesser(at, position) : position;
    position = __builtin_convertvector(better, Wide) ? at : kept;
    value = kMax ? maximum(value, x) : minimum(value, x);
  }
  INLINE void flush() {}
  INLINE void merge_lanes() {
    halve_lanes(
        [&](Pack<i32> other) { take(kAllLanes, shuffle(value, other), shuffle(position, other)); });
  }
  template <int kPart>
  INLINE auto part() const {
    if constexpr (kPart == 0) {
      return value;
    } else {
      return position;
    }
  }
};
template <class T, class P>
using ArgMax = ArgExtreme<T, P, true>;
template <class T, class P>
using ArgMin = ArgExtreme<T, P, false>;

//: Welford
// A block sums deviations from one of its own values, which needs no division and cancels little.
template <class T>
struct Welford {
  using V = Pack<T>;
  V origin{}, deviations{}, squares{}, taken{};
  V mean{}, spread{}, count{};
  INLINE void take(Lanes live, V x, V x_spread, V x_count) {
    x_count = live_or(live, x_count, 0);
    origin = taken == 0 ? live_or(live, x, 0) : origin;
    const V deviation = live_or(live, x - origin, 0);
    deviations += deviation * x_count;
    squares += mul_add(deviation * x_count, deviation, live_or(live, x_spread, 0));
    taken += x_count;
  }
  // The pairwise update of Chan, Golub and LeVeque.
  INLINE void merge(V x, V x_spread, V x_count) {
    const V share = x_count / greater(count + x_count, fill<V>(1));
    const V deviation = x - mean;
    mean += deviation * share;
    spread += x_spread + (deviation * share) * (deviation * count);
    count += x_count;
  }
  INLINE void flush() {
    const V shift = deviations / greater(taken, fill<V>(1));
    merge(origin + shift, greater(V{}, squares - deviations * shift), taken);
    deviations = squares = taken = V{};
  }
  INLINE void merge_lanes() {
    flush();
    halve_lanes([&](Pack<i32> other) {
      merge(shuffle(mean, other), shuffle(spread, other), shuffle(count, other));
    });
  }
  template <int kPart>
  INLINE V part() const {
    Welford all = *this;
    all.flush();
    return kPart == 0 ? all.mean : kPart == 1 ? all.spread : all.count;
  }
};

//: Softmax
template <class T>
struct Softmax {
  using V = Pack<T>;
  V most = splat(lowest<T>());
  Sum<T> sum;
  // What a sum under the maximum `from` is multiplied by to stand under `most`.
  INLINE V factor(V from) const { return from == lowest<T>() ? V{} : f_exp(from - most); }
  INLINE void raise(V to) {
    const V before = most;
    most = maximum(most, to);
    const V scale = factor(before);
    sum = {sum.block * scale, sum.total * scale, sum.lost * scale};
  }
  INLINE void take(Lanes live, V x, V x_sum) {
    x = live_or(live, x, lowest<T>());
    // A new maximum soon becomes rare.
    if (lanes_where(as_bool(x <= most)) != kAllLanes) raise(x);
    sum.take(live, factor(x) * x_sum);
  }
  INLINE void flush() { sum.flush(); }
  INLINE void merge_lanes() {
    raise(fold_lanes<Max<T>>(most));
    sum.merge_lanes();
  }
  template <int kPart>
  INLINE V part() const {
    return kPart == 0 ? most : sum.template part<0>();
  }
};

//: Recurrence
// The scan of h -> a * h + b.
template <class T>
struct Recurrence {
  using V = Pack<T>;
  V carry{};
  INLINE V in_each_lane(V b, V a) { return carry = a * carry + b; }
  INLINE V across_lanes(Lanes live, V b, V a) {
    b = prefixes(live_or(live, b, 0), live_or(live, a, 1));
    carry = shuffle(b, splat(kLanes - 1));
    return b;
  }
  template <int kDistance = 1>
  INLINE V prefixes(V b, V a) const {
    const auto earlier = (lane_numbers<i32>() - kDistance) & (kLanes - 1);
    b = b + live_or(kAllLanes << kDistance, a * shuffle(b, earlier), 0);
    a = a * live_or(kAllLanes << kDistance, shuffle(a, earlier), 1);
    if constexpr (2 * kDistance < kLanes) {
      return prefixes<2 * kDistance>(b, a);
    } else {
      return a * carry + b;
    }
  }
};

//: Scan
// Running combinations under the rule of a one-value reducer.
template <class T, template <class> class Reducer>
struct Scan {
  using Rule = Reducer<T>;
  Pack<T> carry = splat(Rule::kIdentity);
  // Each lane is a scan of its own.
  INLINE Pack<T> in_each_lane(Pack<T> x) { return carry = Rule::combine(carry, x); }
  INLINE Pack<T> across_lanes(Lanes live, Pack<T> x) {
    x = Rule::combine(carry, prefixes(live_or(live, x, Rule::kIdentity)));
    carry = shuffle(x, splat(kLanes - 1));
    return x;
  }
  template <int kDistance = 1>
  static INLINE Pack<T> prefixes(Pack<T> x) {
    const Pack<T> earlier = shuffle(x, (lane_numbers<i32>() - kDistance) & (kLanes - 1));
    x = Rule::combine(live_or(kAllLanes << kDistance, earlier, Rule::kIdentity), x);
    if constexpr (2 * kDistance < kLanes) x = prefixes<2 * kDistance>(x);
    return x;
  }
};
