# Reducers with several components: `merge_` joins two states, and `reduce_` those along a
# dimension. They use only simple reductions, which every Triton has.
import triton
import triton.language as tl


#: merge_softmax
@triton.jit
def merge_softmax(peak_a, sum_a, peak_b, sum_b):
    # Only the side with the lower peak is scaled, so one exponential serves.
    peak = greatest_of(peak_a, peak_b)
    scale = tl.exp(least_of(peak_a, peak_b) - tl.where(peak == float("-inf"), 0.0, peak))
    return peak, tl.where(peak_a < peak_b, sum_a * scale + sum_b, sum_b * scale + sum_a)


#: reduce_softmax
@triton.jit
def reduce_softmax(peaks, sums, dim: tl.constexpr, keep: tl.constexpr):
    peak = tl.reduce(peaks, dim, greatest_of, keep_dims=keep)
    scales = tl.exp(peaks - tl.where(peak == float("-inf"), 0.0, peak))
    return peak, tl.sum(sums * scales, dim, keep_dims=keep)


#: merge_welford
@triton.jit
def merge_welford(mean_a, squares_a, count_a, mean_b, squares_b, count_b):
    count = count_a + count_b
    gap = mean_b - mean_a
    step = gap * (count_b / tl.maximum(count, 1.0))
    return mean_a + step, squares_a + squares_b + gap * count_a * step, count


#: reduce_welford
@triton.jit
def reduce_welford(means, squares, counts, dim: tl.constexpr, keep: tl.constexpr):
    count = tl.sum(counts, dim, keep_dims=keep)
    mean = tl.sum(means * counts, dim, keep_dims=keep) / tl.maximum(count, 1.0)
    gaps = means - mean
    return mean, tl.sum(squares + gaps * counts * gaps, dim, keep_dims=keep), count


#: first_holding
@triton.jit
def first_holding(best, values, positions):
    # A NaN, if there is one, is the best.
    return tl.where((values == best) | (values != values), positions, 9223372036854775807)


#: merge_argmax
@triton.jit
def merge_argmax(a, at_a, b, at_b):
    best = greatest_of(a, b)
    return best, tl.minimum(first_holding(best, a, at_a), first_holding(best, b, at_b))


#: reduce_argmax
@triton.jit
def reduce_argmax(values, positions, dim: tl.constexpr, keep: tl.constexpr):
    best = tl.reduce(values, dim, greatest_of, keep_dims=keep)
    return best, tl.min(first_holding(best, values, positions), dim, keep_dims=keep)


#: merge_argmin
@triton.jit
def merge_argmin(a, at_a, b, at_b):
    best = least_of(a, b)
    return best, tl.minimum(first_holding(best, a, at_a), first_holding(best, b, at_b))


#: reduce_argmin
@triton.jit
def reduce_argmin(values, positions, dim: tl.constexpr, keep: tl.constexpr):
    best = tl.reduce(values, dim, least_of, keep_dims=keep)
    return best, tl.min(first_holding(best, values, positions), dim, keep_dims=keep)
