#include "testing/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "support/error.h"
#include "support/integer.h"

namespace ferrite::testing {
namespace {

constexpr unsigned char kGuardByte = 0xa5;
constexpr int kWidestAlignment = 256;

int64_t page_size() { return sysconf(_SC_PAGESIZE); }

}  // namespace

GuardedMemory::GuardedMemory(int64_t bytes, int alignment) {
  const int64_t usable = (ceil_quotient(bytes, page_size()) + 1) * page_size();
  void* pages = mmap(nullptr, usable + page_size(), PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  first_ = static_cast<unsigned char*>(pages);
  end_ = first_ + usable;
  data_ = end_ - ceil_quotient(bytes, alignment) * alignment;
  data_end_ = data_ + bytes;
  mprotect(end_, page_size(), PROT_NONE);
  std::fill(first_, end_, kGuardByte);
  std::fill(data_, data_end_, 0xff);
}

GuardedMemory::~GuardedMemory() { munmap(first_, end_ - first_ + page_size()); }

bool GuardedMemory::guards_intact() const {
  const auto intact = [](unsigned char byte) { return byte == kGuardByte; };
  return std::all_of(first_, data_, intact) && std::all_of(data_end_, end_, intact);
}

std::shared_ptr<void> TestHost::allocate(int64_t bytes) {
  if (bytes > memory_limit) throw UserError("out of memory");
  largest_allocation = std::max(largest_allocation, bytes);
  auto memory = std::make_shared<GuardedMemory>(bytes, kWidestAlignment);
  return {memory->data(), [this, memory](void*) { guards_intact &= memory->guards_intact(); }};
}

}  // namespace ferrite::testing
