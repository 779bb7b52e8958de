#include "runtime/variant.h"

#include <algorithm>

#include "runtime/words.h"
#include "support/integer.h"
#include "sym/substitute.h"

namespace ferrite {
namespace {

constexpr int64_t kWorkspaceAlignment = 256;

}  // namespace

bool Variant::fits(void* stream) const {
  return std::ranges::all_of(kernels_, [&](const auto& one) { return one->fits(stream); });
}

void Variant::launch(std::span<const KernelArguments> batch, void* stream, Host& host,
                     bool report_faults) const {
  // All workspaces share one allocation: asking the host costs as much as a launch.
  const size_t workspaces = recipe_.workspaces.size();
  Words<int64_t> workspace_words(batch.size() * workspaces);
  const std::span<int64_t> starts = workspace_words.span();
  int64_t bytes = 0;
  for (size_t i = 0; i < starts.size(); ++i) {
    const auto& [dtype, elements] = recipe_.workspaces[i % workspaces];
    starts[i] = ceil_quotient(bytes, kWorkspaceAlignment) * kWorkspaceAlignment;
    bytes = starts[i] + evaluate(elements, batch[i / workspaces].symbols) * byte_size(dtype);
  }
  const std::shared_ptr<void> memory = bytes > 0 ? host.allocate(bytes) : nullptr;
  const auto fill = [&](const KernelSource& source, size_t member, std::span<int64_t> words) {
    const auto& [symbols, buffers] = batch[member];
    int64_t* next = words.data();
    for (const int buffer : source.buffers) {
      const int workspace = buffer - recipe_.first_workspace;
      *next++ = workspace < 0 ? reinterpret_cast<int64_t>(buffers[buffer])
                              : reinterpret_cast<int64_t>(memory.get()) +
                                    starts[member * workspaces + workspace];
    }
    for (const Parameter& parameter : source.parameters) *next++ = parameter.evaluate(symbols);
  };

  for (size_t phase = 0; phase < kernels_.size(); ++phase) {
    const KernelSource& source = recipe_.sources[phase];
    std::optional<ArgumentTable> table;
    if (source.table_rows > 0) table.emplace(source, *kernels_[phase], stream, report_faults);
    for (size_t member = 0; member < batch.size(); ++member) {
      const int64_t tasks = evaluate(source.tasks, batch[member].symbols);
      if (tasks <= 0) continue;
      if (table) {
        fill(source, member, table->add_row(tasks));
        continue;
      }
      Words<int64_t> words(source.buffers.size() + source.parameters.size());
      fill(source, member, words.span());
      kernels_[phase]->launch({words.span(), tasks, stream, report_faults, batch[member].symbols});
    }
    if (table) table->flush();
  }
}

}  // namespace ferrite
