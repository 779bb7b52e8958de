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

void Variant::launch(std::span<const int64_t> symbols, std::span<void* const> buffers, void* stream,
                     Host& host, bool report_faults) const {
  // All workspaces share one allocation: asking the host costs as much as a launch.
  Words<int64_t> workspace_words(recipe_.workspaces.size());
  const std::span<int64_t> starts = workspace_words.span();
  int64_t bytes = 0;
  for (size_t i = 0; i < starts.size(); ++i) {
    const auto& [dtype, elements] = recipe_.workspaces[i];
    starts[i] = ceil_quotient(bytes, kWorkspaceAlignment) * kWorkspaceAlignment;
    bytes = starts[i] + evaluate(elements, symbols) * byte_size(dtype);
  }
  const std::shared_ptr<void> memory = bytes > 0 ? host.allocate(bytes) : nullptr;
  const auto address_of = [&](int buffer) {
    if (buffer < recipe_.first_workspace) return reinterpret_cast<int64_t>(buffers[buffer]);
    return reinterpret_cast<int64_t>(memory.get()) + starts[buffer - recipe_.first_workspace];
  };

  for (size_t phase = 0; phase < kernels_.size(); ++phase) {
    const KernelSource& source = recipe_.sources[phase];
    const int64_t tasks = evaluate(source.tasks, symbols);
    if (tasks <= 0) continue;
    Words<int64_t> words(source.buffers.size() + source.parameters.size());
    int64_t* next = words.span().data();
    for (const int buffer : source.buffers) *next++ = address_of(buffer);
    for (const Parameter& parameter : source.parameters) *next++ = parameter.evaluate(symbols);
    kernels_[phase]->launch({words.span(), tasks, stream, report_faults, symbols});
  }
}

}  // namespace ferrite
