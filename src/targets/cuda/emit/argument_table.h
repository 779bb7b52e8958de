#pragma once

#include "targets/cuda/emit/kernel_text.h"

// A kernel that takes its arguments from a table, as runtime/batch.h lays it out.
namespace ferrite::cuda {

// The variable that counts the blocks of a row of the table.
inline constexpr const char* kBlockOfTableRow = "block";

struct TableText {
  int rows = 0;
  std::string argument;
  std::string prologue;  // finds the block's row, and declares what that holds
};

// `declarations` are those of the arguments that the kernel would otherwise take.
TableText table_text(const Lines& declarations, int batch);

}  // namespace ferrite::cuda
