#include "support/huge_pages.h"

#include <sys/mman.h>

#include <cstddef>

namespace ferrite {

void prefer_huge_pages(void* data, int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  // Smaller blocks hold one huge page at most, and the C library mostly recycles them.
  if (bytes < 2 * kHugePage) return;
  const auto lead = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(data) % kHugePage);
  // Only advice: where it is refused, small pages serve.
  madvise(static_cast<std::byte*>(data) + lead, (bytes - lead) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

}  // namespace ferrite
