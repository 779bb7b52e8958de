#pragma once

#include "ir/convolution.h"
#include "ir/target_info.h"
#include "passes/editor.h"

namespace ferrite {

inline constexpr int kAlignedChannels = 8;
enum Gradient : uint8_t { kOfInput, kOfWeight, kOfBias };

// Empty for a convolution that a rule for capture names, which must stay as the program made it.
std::optional<Convolution> editable_convolution(const Node& node, const Editor& editor);

// Offers `replace` each convolution that goes to cuDNN, and keeps those that it declines.
int edit_convolutions(Graph& graph, const TargetInfo& target_info,
                      const std::function<bool(Node&, const Convolution&, Editor&)>& replace);

// Whether a convolution is over images, is not transposed, and has a static weight and settings.
bool has_static_window(const Convolution& convolution, const Editor& editor);

// Removes one gradient from a backward's results and returns it; kNoValue if it was not asked for.
ValueId take_gradient(Node& node, Gradient gradient);

// cuDNN adds a bias, and sums its gradient, in kernels of their own. Split off as operators, they
// fuse with their neighbours.
int split_convolution_biases(Graph& graph, const TargetInfo& target_info);

// PyTorch gives cuDNN a sequence with its channels apart, which cuDNN transposes and back. As an
// image of one row, it can stay channels-last.
int sequences_to_images(Graph& graph, const TargetInfo& target_info);

// Where windows do not overlap, a convolution is a matmul: at once for one pixel of a
// channels-last image, and after a copy for patches of the few channels that cuDNN is slow on.
int convolutions_to_matmuls(Graph& graph, const TargetInfo& target_info);

}  // namespace ferrite
