"""Prints docs/operators.md, from the lowerings and the decompositions."""

import textwrap

from ferrite import _core
from ferrite._frontend import decompositions

PAGE = """\
# Operators

These ATen operators run in generated kernels. So do views, and whatever PyTorch itself traces as
them, such as `interpolate`, `instance_norm` and `cross_entropy`. Matmuls, convolutions and
attention [mostly](architecture.md#steps-and-candidates) go to libraries. Any other runs through
PyTorch and is listed in `report.fallbacks`, as is a call whose arguments a lowering does not take.

`python tests/operator_table.py > docs/operators.md` writes this page.

## Complex tensors

Arithmetic on `complex64` and `complex128` is done on pairs of reals, and fuses like any other:
`add`, `sub`, `mul`, `div`, `reciprocal`, `square`, `exp`, `sgn`, `abs`, `angle`, `conj`, `polar`,
`complex`, casts to a complex type, views, `cat`, `where`, gathers, `sum`, `mean` and `cumsum`.
Other operators, such as matmuls and Fourier transforms, run through PyTorch. So does the change of
view where a complex tensor meets one of those, or is an input or a result. That copies nothing, but
is listed as a fallback.

## Windows

A depthwise `convolution` is generated, forward and backward, for a sequence with at most 32 taps
and for an image that is not channels-last. On CUDA it also is with strides, and for a channels-last
image with at most 49 taps. Unless an image is channels-last, CUDA treats groups of up to 4 channels
as depthwise too, and a grey image with up to 64 results of at most 25 taps.

Wide pools and `interpolate` of fixed sizes go one dimension at a time. Their gradients are gathers,
as are `fold` and the gradient of `unfold`; only a max pool with over 27 windows on an element
scatters. `grid_sampler_2d` is generated unless it is bicubic or reflects, and on CUDA its gradient.

## Small matmuls

A large `mm`, `addmm`, `mv` or `bmm` is a map if each result has at most 4 terms, or 8 where the
result has at most 8 rows or columns. With at most 4 rows and 4 columns it is a reduction. On CUDA
so is one of at most 4 columns, or a weight's gradient of at most 4 rows; in a half type, of one.
So batches of small transforms fuse like elementwise work, and never round to TF32.

## Sorting

`sort` and `argsort` are generated for rows of a fixed length of up to 128. On CUDA, for types of at
most 32 bits, so are:

- `sort`, `argsort`, `kthvalue` and `median` along a dimension, for a fixed length of up to 8,192;
- `topk` of up to 32 of 4,096 elements, and of more than 32, sorted, from such a fixed length.

There they join the kernel that computes their rows. Ties come out as they do from PyTorch's kernels
for CUDA, whose longer or stable sorts put a NaN with a sign below all numbers. Among ties for a
median, where PyTorch's choice varies, the position is a stable sort's. The CPU's kernels order ties
otherwise, so there a sort is generated only if it is stable. Naming `topk` or `sort` in the option
`enable` lifts that. Ranks, `x.argsort().argsort()`, take one sort and a scatter.

## Scans

`associative_scan` is one scan, which fuses like `cumsum`, where each result of its function is a
sum, a product, a maximum, a minimum, a `logaddexp` or a linear recurrence, `(a1 * a2, a2 * b1 +
b2)`. Any other function of a fixed length is applied in a tree of maps. The gradient of `cumprod`
is such a recurrence too, and divides by nothing.

## Segments

`embedding_bag` with `sum` or `mean` is generated, forward and backward, except for a sparse or
scaled gradient, and on the CPU with offsets, where PyTorch's forward is faster. A bag's members are
gathered, up to twice the mean length. Only the rest of a longer bag [takes
atomics](numerics.md#order-of-sums). `segment_reduce` along the first dimension is done likewise,
except for `prod` and the gradient of an extreme. Lengths that do not cover the data are then an
error like an index out of range.

`scatter_reduce` is generated except for `prod`, and `index_reduce` for `amax` and `amin`. A
`scatter` or `scatter_add` with at most 4 indices for each row is a map, and fuses like one. Large
sums of slices, by `index_add`, an expanded `scatter_add` or the gradient of `x[ids]`, are gathered
too: in a half type, or on a GPU where an id has 32 or more slices on average. Where very many terms
meet in a small result, as in a histogram, a GPU adds them to many copies of it and sums the copies.

## Many small tensors

On CUDA, 12 or more independent kernels that differ only in their tensors, and in their length if
they are flat, share a launch. It takes a table of up to 256 sets of pointers as its argument, and
needs a driver for CUDA 12.1. This serves foreach operators, gradient clipping, optimisers, loops
over parameters, and a long `cat` or `stack`. Tensors that are unaligned, or of odd sizes, get a
launch apart.

## Nested regions and control flow

A function under `torch.compiler.nested_compile_region` is compiled once, however often it is
called, and so is each branch of `torch.cond` and the body of a `while_loop` or a `scan`. A loop
runs in C++. Nothing is fused across such a boundary. A
[report](debugging.md) lists it as a graph of its own, so its kernels, calls and times count once.
A float that only the region reads is a constant, so another value means a recompilation.

These run through PyTorch:

- a region that writes to an operand, or whose result's size depends on data;
- a `cond` with a result that is no tensor;
- a loop that writes to an operand, gives a broadcast, or takes other than tensors and integers.

A region that is given a symbolic float is compiled in place at each call, as if it were not
marked. In training, so are these:

- one with several results that have gradients;
- one with an operand that the graph writes to;
- one that lies within a checkpoint or another region.

Under [capture](capture.md), a region is replayed only if all of it can be. `cond` and loops
never are.

## Lowered

{lowered}

## Traced as simpler operators

{decomposed}"""


def listed(operators):
    names = sorted({str(op).split(".")[1] for op in operators}, key=lambda x: (x.strip("_"), x))
    return textwrap.fill(", ".join(f"`{name}`" for name in names), 100)


def page():
    return PAGE.format(
        lowered=listed(_core.lowered_operators()), decomposed=listed(decompositions.table())
    )


if __name__ == "__main__":
    print(page())
