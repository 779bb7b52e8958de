#pragma once

#include "rewrite/rewrite.h"

namespace ferrite {

// PyTorch has two matrix libraries for the CPU, and which is faster depends on the chip and the
// shape. Large static fp32 matmuls go to an operator that times both. Returns how many.
int choose_host_matmuls(Graph& graph, const Outlook& outlook);

// oneDNN rearranges a convolution's weight in every call. Where that is far larger than the
// image's windows, these are copied instead, for one of those matmuls. Returns how many.
int unfold_small_images(Graph& graph, const Outlook& outlook);

}  // namespace ferrite
