#pragma once

#include "runtime/backend.h"

// One launch of a kernel for many sets of arguments, as an optimiser's updates are.
//
// The kernel's one argument is a table of eight-byte words. The first says whether to report
// faults. Then comes the first task of each row, and then each row's usual arguments. A row that
// is not in use starts past the last task.
namespace ferrite {

// What one run of a nest is given.
struct KernelArguments {
  std::span<const int64_t> symbols;
  std::span<void* const> buffers;
};

// Collects rows, and launches the kernel whenever its table is full.
class ArgumentTable {
 public:
  ArgumentTable(const KernelSource& source, const LoadedKernel& kernel, void* stream,
                bool report_faults);

  // Gives the words of a new row, for the caller to fill.
  std::span<int64_t> add_row(int64_t tasks);
  void flush();

 private:
  const LoadedKernel& kernel_;
  void* stream_;
  size_t capacity_, width_, rows_ = 0;
  int64_t tasks_ = 0;
  std::vector<int64_t> words_;
};

}  // namespace ferrite
