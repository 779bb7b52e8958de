#pragma once

#include "rewrite/editor.h"
#include "rewrite/rewrite.h"

namespace ferrite {

// A convolution or its backward, of plain tensors.
bool is_convolution(const Node& node, const Editor& editor);

// cuDNN adds a bias, and sums its gradient, in passes of their own. As operators they fuse.
// Returns how many convolutions it changed, as does the next.
int split_convolution_biases(Graph& graph, const Outlook& outlook);

// Where windows do not overlap, a convolution is a matmul: at once for one pixel of a
// channels-last image, and after a copy for patches of the few channels that cuDNN is slow on.
int convolutions_to_matmuls(Graph& graph, const Outlook& outlook);

}  // namespace ferrite
