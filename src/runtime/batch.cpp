#include "runtime/batch.h"

#include <algorithm>
#include <limits>

namespace ferrite {

ArgumentTable::ArgumentTable(const KernelSource& source, const LoadedKernel& kernel, void* stream,
                             bool report_faults)
    : kernel_(kernel),
      stream_(stream),
      capacity_(source.table_rows),
      width_(source.buffers.size() + source.parameters.size()),
      words_(1 + capacity_ * (1 + width_)) {
  words_[0] = report_faults ? 1 : 0;
}

std::span<int64_t> ArgumentTable::add_row(int64_t tasks) {
  if (rows_ == capacity_ || tasks_ + tasks > std::numeric_limits<int32_t>::max()) flush();
  words_[1 + rows_] = tasks_;
  tasks_ += tasks;
  return std::span(words_).subspan(1 + capacity_ + width_ * rows_++, width_);
}

void ArgumentTable::flush() {
  if (rows_ == 0) return;
  std::ranges::fill(std::span(words_).subspan(1 + rows_, capacity_ - rows_), tasks_);
  // The driver reads the whole table from its first word on.
  kernel_.launch({.arguments = {words_.data(), 1}, .tasks = tasks_, .stream = stream_});
  rows_ = 0;
  tasks_ = 0;
}

}  // namespace ferrite
