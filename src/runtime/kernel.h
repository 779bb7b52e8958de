#pragma once

#include <atomic>
#include <mutex>

#include "runtime/variant.h"

namespace ferrite {

// "row 17..32, breadth 529.., aligned"
std::string label_of(const Buckets& buckets, Slot slot);

// What a kernel runs for some shapes.
struct Choice {
  std::string bucket;  // and its guards
  std::string tiling, source;
};

// A generated kernel, ready to run. Each launch picks the variant for its sizes and pointers. Safe
// to use from several threads.
class Kernel {
 public:
  // Loads the code's variants.
  Kernel(const KernelCode& code, std::shared_ptr<const Backend> backend);
  virtual ~Kernel() = default;

  const std::string& name() const { return code_.name; }

  // With the variants made so far.
  KernelCode code() const;

  // Of each variant made so far, the oldest first.
  std::vector<Choice> choices() const;

  // The text of the variant most recently made or loaded; empty before the first.
  std::string source() const;

  // The most launches that any variant made so far takes.
  int launches() const;

  // Whether a launch would find its variant made. With no buffers, they are taken to be aligned.
  bool is_prepared(std::span<const int64_t> symbols, std::span<void* const> buffers) const;

  // Whether it would find one that assumes all that it may, and that the stream can run.
  bool holds_variant(std::span<const int64_t> symbols, std::span<void* const> buffers,
                     void* stream) const;

  bool passes_guards(std::span<const int64_t> symbols, std::span<void* const> buffers) const {
    return guards_.check(symbols, buffers) == Facts{true, true, true};
  }

  void launch(std::span<const int64_t> symbols, std::span<void* const> buffers, void* stream,
              Host& host);
  // Members that pass the same guards share the variant of the largest of them.
  void launch(std::span<const KernelArguments> batch, void* stream, Host& host);

 protected:
  // For a slot with no variant of its own. With no compiler, that is one which assumes less.
  virtual const Variant& variant_for_missing(Slot slot, std::span<const int64_t> symbols,
                                             void* stream, Host& host);

  const Buckets& buckets() const { return code_.buckets; }
  const GuardCheck& guards() const { return guards_; }
  Slot slot_of(std::span<const int64_t> symbols, std::span<void* const> buffers) const;
  static int index_of(Slot slot);

  // A provisional variant was made on a stream that cannot be timed, and serves only such.
  const Variant* find(Slot slot) const { return table_[index_of(slot)].tuned; }
  const Variant* find_provisional(Slot slot) const { return table_[index_of(slot)].provisional; }
  void add(Slot slot, std::shared_ptr<const Variant> variant, bool is_provisional = false);

 private:
  struct Entry {
    std::atomic<const Variant*> tuned = nullptr, provisional = nullptr;
  };

  const Variant& variant_for(Slot slot, std::span<const int64_t> symbols, void* stream, Host& host);

  const std::shared_ptr<const Backend> backend_;
  KernelCode code_;  // without variants
  const GuardCheck guards_;

  // Launches read this without a lock. A variant is never dropped: a recorded graph may use it.
  std::vector<Entry> table_;
  mutable std::mutex mutex_;
  std::vector<std::pair<Slot, std::shared_ptr<const Variant>>> variants_;
};

}  // namespace ferrite
