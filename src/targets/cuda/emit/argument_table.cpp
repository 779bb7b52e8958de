#include "targets/cuda/emit/argument_table.h"

#include <algorithm>

namespace ferrite::cuda {

TableText table_text(const Lines& declarations, int batch) {
  constexpr int kMostWords = 4000;  // a kernel's arguments have just under 32 KiB
  const auto width = static_cast<int>(declarations.size());
  const int rows = std::min(batch, kMostWords / (1 + width));
  SourceWriter out(1);
  out.line("const u32 table_row = table.row_of(blockIdx.x);");
  out.line("const u32 ", kBlockOfTableRow, " = blockIdx.x - u32(table.first_block[table_row]);");
  out.line("const i64 report_faults = table.report_faults;");
  for (int i = 0; i < width; ++i)
    out.line(declarations[i], " = TableWord{table.words[table_row][", i, "]};");
  return {rows, cat("const __grid_constant__ ArgumentTable<", rows, ", ", width, "> table"),
          out.text()};
}

}  // namespace ferrite::cuda
