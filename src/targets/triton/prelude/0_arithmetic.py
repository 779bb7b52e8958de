# Helpers for generated kernels. A line `#: name` starts the section that defines that name.
import triton
import triton.language as tl


#: greatest_of
@triton.jit
def greatest_of(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


#: least_of
@triton.jit
def least_of(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


#: product_of
@triton.jit
def product_of(a, b):
    return a * b


#: log_add_exp
@triton.jit
def log_add_exp(a, b):
    peak = greatest_of(a, b)
    share = tl.exp(tl.where(a == b, 0.0, least_of(a, b) - peak))
    # The quotient puts back what rounding took from the sum.
    total = 1.0 + share
    return peak + (tl.log(total) + (share - (total - 1.0)) / total)


#: safe_divisor
@triton.jit
def safe_divisor(b):
    # Neither a / 0 nor lowest / -1 may reach the hardware.
    wide = b.to(tl.int64)
    return tl.where((wide == 0) | (wide == -1), 1, b)


#: trunc_div
@triton.jit
def trunc_div(a, b):
    return tl.where(b.to(tl.int64) == -1, -a, a // safe_divisor(b))


#: trunc_rem
@triton.jit
def trunc_rem(a, b):
    return a % safe_divisor(b)


#: floor_mod
@triton.jit
def floor_mod(a, b):
    rest = a % b
    return tl.where(rest < 0, rest + b, rest)


#: floor_div
@triton.jit
def floor_div(a, b):
    return (a - floor_mod(a, b)) // b


#: normal_cdf
@triton.jit
def normal_cdf(a):
    return 0.5 * (1.0 + tl.erf(a * 0.7071067811865476))


#: normal_cdf_relaxed
@triton.jit
def normal_cdf_relaxed(a):
    # A minimax fit of the logarithm of the tail: the relative error is 3e-6 to |a| = 3, 7e-5 to 5.
    t = tl.abs(a)
    p = tl.fma(t, -1.46589593e-06, 5.51309356e-05)
    p = tl.fma(p, t, -8.8701593e-04)
    p = tl.fma(p, t, 8.36554076e-03)
    p = tl.fma(p, t, -5.37236081e-02)
    p = tl.fma(p, t, -0.458652988)
    p = tl.fma(p, t, -1.15119071)
    tail = tl.exp2(tl.fma(p, t, -1.0))
    return tl.where(a > 0.0, 1.0 - tail, tail)


#: tanh_relaxed
@triton.jit
def tanh_relaxed(a):
    return tl.where(tl.abs(a) < 0.0078125, a, 1.0 - 2.0 / (tl.exp2(a * 2.88539008) + 1.0))


#: draw
@triton.jit
def draw(seed, number, stream: tl.constexpr):
    low = (number >> 2).to(tl.uint32)
    zero = low * 0
    w0, w1, w2, w3 = tl.philox(seed, low, (number >> 34).to(tl.uint32), zero + stream, zero)
    place = number.to(tl.int32) & 3
    word = tl.where(place < 2, tl.where(place == 0, w0, w1), tl.where(place == 2, w2, w3))
    return (word >> 8).to(tl.int32).to(tl.float32) * 5.9604644775390625e-08
