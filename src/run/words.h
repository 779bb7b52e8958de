#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace ferrite {

// Room for a launch's words, on the stack unless there are very many.
class Words {
 public:
  explicit Words(size_t count) : count_(count), heap_(count > kOnStack ? count : 0) {}
  std::span<int64_t> span() { return {heap_.empty() ? stack_.data() : heap_.data(), count_}; }

 private:
  static constexpr size_t kOnStack = 128;
  size_t count_;
  std::array<int64_t, kOnStack> stack_;
  std::vector<int64_t> heap_;
};

}  // namespace ferrite
