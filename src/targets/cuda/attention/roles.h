#pragma once

#include "targets/cuda/attention/attention_text.h"

// The parts of the kernel that emit.h describes.
namespace ferrite::cuda {

void write_attention_producer(const AttentionText& text);
void write_attention_consumer(const AttentionText& text);

// Performs the nest's writes for an item, from the arrays sums<n> and the `softmax`.
void write_attention_results(const AttentionText& text);

}  // namespace ferrite::cuda
