#pragma once

#include "targets/triton/emit/kernel_text.h"

namespace ferrite::triton {

// Writes the outline's statement at this position, which computes neither a reduction nor a scan.
void write_operation(KernelText& kernel, size_t position);

// Whether the kernel asserts, and so takes `report_faults` as its last argument.
bool can_fault(const Outline& outline);

}  // namespace ferrite::triton
