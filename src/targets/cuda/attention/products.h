#pragma once

#include "targets/cuda/attention/attention_text.h"

namespace ferrite::cuda {

// Defines the two forms of wgmma that the kernel uses. They cannot be templates of the prelude's,
// because the instruction names each of its registers.
std::string product_definitions(const AttentionPlan& plan);

// Starts each Contract of this `step`, into products<n>, once its operands have come.
void issue_contracts(const AttentionText& text);

// Starts adding weights<n> times the values of that step to sums<n>.
void issue_sums(const AttentionText& text, const std::string& step);

// Until those are done. `pending` is 1 if sums were issued after the Contracts.
void await_contracts(const AttentionText& text, int pending);
void await_sums(const AttentionText& text);

}  // namespace ferrite::cuda
