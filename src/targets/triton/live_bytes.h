#pragma once

#include "targets/triton/outline.h"

namespace ferrite::triton {

// The most that a program keeps in an Ascend core's buffer at once: the tiles that it loads and
// stores, its values, and what the vector unit needs beside them. Rows pad to the chip's alignment.
int64_t live_bytes(const Outline& outline);

}  // namespace ferrite::triton
