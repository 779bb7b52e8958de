// The state of each Reducer. `merged` gives the same bits in either order, so threads that merge
// each other's states agree on the result.

//: lowest
template <class T>
__device__ inline T lowest() {
  if constexpr (is_float<T>) {
    return -infinity<T>();
  } else {
    return T(-1) < T(0) ? T(u64(1) << (8 * sizeof(T) - 1)) : T(0);
  }
}

//: highest
template <class T>
__device__ inline T highest() {
  if constexpr (is_float<T>) {
    return infinity<T>();
  } else {
    return T(~i64(lowest<T>()));
  }
}

//: Sum
template <class T>
struct Sum {
  T first;
  __device__ static Sum identity() { return {T(0)}; }
  __device__ Sum merged(Sum other) const { return {add(first, other.first)}; }
};

//: Dot
template <class T>
using Dot = Sum<T>;

//: Product
template <class T>
struct Product {
  T first;
  __device__ static Product identity() { return {T(1)}; }
  __device__ Product merged(Product other) const { return {mul(first, other.first)}; }
};

//: Max
template <class T>
struct Max {
  T first;
  __device__ static Max identity() { return {lowest<T>()}; }
  __device__ Max merged(Max other) const { return {maximum(first, other.first)}; }
};

//: Min
template <class T>
struct Min {
  T first;
  __device__ static Min identity() { return {highest<T>()}; }
  __device__ Min merged(Min other) const { return {minimum(first, other.first)}; }
};

//: LogAddExp
template <class T>
struct LogAddExp {
  T first;
  __device__ static LogAddExp identity() { return {lowest<T>()}; }
  __device__ LogAddExp merged(LogAddExp other) const {
    const T a = first, b = other.first, peak = maximum(a, b);
    // Equal infinities have no difference.
    return {peak + f_log1p(f_exp(a == b ? T(0) : minimum(a, b) - peak))};
  }
};

//: Sorted
// Not a rule for merging: see sort_packs. Places past the row's end hold the identity.
template <class T>
struct Sorted {
  T first;
  __device__ static Sorted identity() { return {lowest<T>()}; }
};

//: Affine
// Only scans merge these, and always the later into the earlier.
template <class T>
struct Affine {
  T first, second;
  __device__ static Affine identity() { return {T(0), T(1)}; }
  __device__ Affine merged(Affine later) const {
    return {fused_multiply_add(later.second, first, later.first), mul(second, later.second)};
  }
};

//: ArgMax ArgMin
template <class T, bool kGreatest>
struct Extreme {
  T first;
  i64 second;
  __device__ static Extreme identity() {
    return {kGreatest ? lowest<T>() : highest<T>(), highest<i64>()};
  }
  __device__ Extreme merged(Extreme other) const {
    const T a = first, b = other.first;
    const bool a_leads = (a != a) | (kGreatest ? a >= b : a <= b);
    const bool b_leads = (b != b) | (kGreatest ? b >= a : b <= a);
    const bool wins = a_leads & (!b_leads | (second < other.second));
    return {wins ? a : b, wins ? second : other.second};
  }
  // For positions that rise from lane to lane, and so need no comparing.
  template <int N>
  __device__ void absorb_rising(const Extreme (&lanes)[N]) {
    Extreme best = lanes[N - 1];
    UNROLL for (int l = N - 2; l >= 0; --l) {
      const T x = lanes[l].first;
      const bool wins = (x != x) | (kGreatest ? x >= best.first : x <= best.first);
      best = {wins ? x : best.first, wins ? lanes[l].second : best.second};
    }
    *this = merged(best);
  }
};
template <class T>
using ArgMax = Extreme<T, true>;
template <class T>
using ArgMin = Extreme<T, false>;

//: Welford
__device__ inline f32 inverse_count(f32 count) { return ptx_reciprocal(count); }
__device__ inline f64 inverse_count(f64 count) { return 1.0 / count; }
template <class T>
struct Welford {
  T first, second, third;  // mean, sum of squared deviations, count
  __device__ static Welford identity() { return {T(0), T(0), T(0)}; }
  __device__ Welford merged(Welford other) const {
    const bool leads = (third > other.third) | ((third == other.third) & (first < other.first));
    const Welford larger = either(leads, *this, other), smaller = either(leads, other, *this);
    return either(smaller.third == T(0), larger, larger.extended(smaller));
  }
  // Part by part, which compiles to no branch.
  __device__ static Welford either(bool test, Welford a, Welford b) {
    return {test ? a.first : b.first, test ? a.second : b.second, test ? a.third : b.third};
  }
  // `other` is not empty.
  __device__ Welford extended(Welford other) const {
    const T count = third + other.third, distance = other.first - first;
    const T step = distance * (third == T(0) ? T(1) : other.third * inverse_count(count));
    return {first + step, fused_multiply_add(step, distance * third, second + other.second), count};
  }
  template <int N>
  __device__ void absorb_values(const T (&x)[N]) {
    T sum = x[0], squares = T(0);
    UNROLL for (int l = 1; l < N; ++l) sum += x[l];
    const T mean = sum * (T(1) / N);
    UNROLL for (int l = 0; l < N; ++l) squares =
        fused_multiply_add(x[l] - mean, x[l] - mean, squares);
    *this = extended({mean, squares, T(N)});
  }
};

//: Softmax
// The terms that weigh in a sum have small exponents, where the relaxed form is as good as any.
__device__ inline f32 softmax_term(f32 x) { return f_exp_relaxed(x); }
__device__ inline f64 softmax_term(f64 x) { return exp(x); }
template <class T>
struct Softmax {
  T first, second;  // max, sum of exp(x - max)
  __device__ static Softmax identity() { return {lowest<T>(), T(0)}; }
  __device__ static T origin(T most) { return most == lowest<T>() ? T(0) : most; }
  __device__ Softmax merged(Softmax other) const {
    const T most = maximum(first, other.first), zero = origin(most);
    return {most,
            second * softmax_term(first - zero) + other.second * softmax_term(other.first - zero)};
  }
  template <int N>
  __device__ void absorb_values(const T (&x)[N]) {
    T most = first;
    UNROLL for (int l = 0; l < N; ++l) most = maximum(most, x[l]);
    const T zero = origin(most);
    T sum = softmax_term(x[0] - zero);
    UNROLL for (int l = 1; l < N; ++l) sum += softmax_term(x[l] - zero);
    *this = {most, fused_multiply_add(second, softmax_term(first - zero), sum)};
  }
};

//: absorb
// Merges pairwise, which rounds less than a chain and lets the merges overlap.
template <class State, int N>
__device__ inline void absorb(State& total, State (&parts)[N]) {
  UNROLL for (int width = 1; width < N; width *= 2) {
    UNROLL for (int l = 0; l + width < N; l += 2 * width) parts[l] =
        parts[l].merged(parts[l + width]);
  }
  total = total.merged(parts[0]);
}

//: reset
template <class State>
__device__ inline void reset(State& state) {
  state = State::identity();
}
template <class State, int N>
__device__ inline void reset(State (&states)[N]) {
  UNROLL for (int i = 0; i < N; ++i) reset(states[i]);
}
