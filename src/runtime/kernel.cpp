#include "runtime/kernel.h"

#include <algorithm>

#include "support/error.h"

namespace ferrite {
namespace {

constexpr int kSlotsPerBucket = 2 * Facts::kCombinations;

}  // namespace

std::string label_of(const Buckets& buckets, Slot slot) {
  return cat(buckets[slot.bucket], ", ", slot.facts, slot.allows_clusters ? "" : ", no clusters");
}

Kernel::Kernel(const KernelCode& code, std::shared_ptr<const Backend> backend)
    : backend_(std::move(backend)),
      code_(code),
      guards_(code.guards),
      table_(static_cast<size_t>(code.buckets.size()) * kSlotsPerBucket) {
  code_.variants.clear();
  for (const auto& [slot, recipe] : code.variants) {
    std::vector<std::shared_ptr<const LoadedKernel>> loaded;
    loaded.reserve(recipe.sources.size());
    for (size_t i = 0; i < recipe.sources.size(); ++i)
      loaded.push_back(backend_->load(recipe.sources[i], recipe.binaries.at(i)));
    add(slot, std::make_shared<const Variant>(recipe, std::move(loaded)));
  }
}

KernelCode Kernel::code() const {
  KernelCode code = code_;
  const std::scoped_lock lock(mutex_);
  for (const auto& [slot, variant] : variants_) code.variants.emplace_back(slot, variant->recipe());
  return code;
}

std::vector<Choice> Kernel::choices() const {
  const std::scoped_lock lock(mutex_);
  std::vector<Choice> choices;
  choices.reserve(variants_.size());
  for (const auto& [slot, variant] : variants_) {
    choices.push_back(
        {label_of(code_.buckets, slot), variant->recipe().tiling, variant->recipe().text()});
  }
  return choices;
}

std::string Kernel::source() const {
  const std::scoped_lock lock(mutex_);
  return variants_.empty() ? "" : variants_.back().second->recipe().text();
}

int Kernel::launches() const {
  const std::scoped_lock lock(mutex_);
  size_t most = 0;
  for (const auto& [slot, variant] : variants_)
    most = std::max(most, variant->recipe().sources.size());
  return static_cast<int>(most);
}

bool Kernel::is_prepared(std::span<const int64_t> symbols, std::span<void* const> buffers) const {
  return find(slot_of(symbols, buffers)) != nullptr;
}

bool Kernel::holds_variant(std::span<const int64_t> symbols, std::span<void* const> buffers,
                           void* stream) const {
  const Variant* const found = find(slot_of(symbols, buffers));
  return found != nullptr && found->fits(stream);
}

void Kernel::launch(std::span<const int64_t> symbols, std::span<void* const> buffers, void* stream,
                    Host& host) {
  FERRITE_ASSERT(buffers.size() >= code_.buffer_count, name());
  variant_for(slot_of(symbols, buffers), symbols, stream, host)
      .launch(symbols, buffers, stream, host);
}

void Kernel::launch(std::span<const KernelArguments> batch, void* stream, Host& host) {
  struct Group {
    Slot slot;  // a later bucket's variant serves an earlier one's shapes
    std::span<const int64_t> largest;
    std::vector<KernelArguments> members;
  };
  std::array<Group, Facts::kCombinations> groups;
  for (const KernelArguments& member : batch) {
    const Slot slot = slot_of(member.symbols, member.buffers);
    Group& group = groups[slot.facts.ordinal()];
    if (group.members.empty() || slot.bucket > group.slot.bucket) {
      group.slot = slot;
      group.largest = member.symbols;
    }
    group.members.push_back(member);
  }
  for (const auto& [slot, largest, members] : groups) {
    if (!members.empty()) variant_for(slot, largest, stream, host).launch(members, stream, host);
  }
}

const Variant& Kernel::variant_for(Slot slot, std::span<const int64_t> symbols, void* stream,
                                   Host& host) {
  const auto variant_for_slot = [&] {
    const Variant* const found = find(slot);
    return found != nullptr ? found : &variant_for_missing(slot, symbols, stream, host);
  };
  const Variant* variant = variant_for_slot();
  if (!variant->fits(stream)) {
    slot.allows_clusters = false;
    variant = variant_for_slot();
  }
  return *variant;
}

const Variant& Kernel::variant_for_missing(Slot slot, std::span<const int64_t> /*symbols*/,
                                           void* /*stream*/, Host& /*host*/) {
  const auto [pointers, sizes, narrow] = slot.facts;
  for (const Facts facts : {Facts{pointers, false, narrow}, Facts{pointers, sizes, false},
                            Facts{pointers, false, false}, Facts{}}) {
    if (const Variant* found = find({slot.bucket, facts, slot.allows_clusters})) return *found;
  }
  // Of its bucket, a variant assumes only that no row is longer, and later buckets' rows are
  // longer.
  for (int bucket = slot.bucket; bucket < code_.buckets.size(); ++bucket) {
    if (const Variant* found = find({bucket, {}, slot.allows_clusters})) return *found;
    if (const Variant* found = find({bucket, {}, false})) return *found;
  }
  throw UserError(cat("the executable holds no variant of kernel ", name(), " for ",
                      label_of(code_.buckets, slot), ", and has no compiler to make one"));
}

Slot Kernel::slot_of(std::span<const int64_t> symbols, std::span<void* const> buffers) const {
  FERRITE_ASSERT(symbols.size() >= code_.symbol_count, name());
  return {code_.buckets.index_of(symbols), guards_.check(symbols, buffers)};
}

int Kernel::index_of(Slot slot) {
  return slot.bucket * kSlotsPerBucket + 2 * slot.facts.ordinal() + (slot.allows_clusters ? 0 : 1);
}

void Kernel::add(Slot slot, std::shared_ptr<const Variant> variant, bool is_provisional) {
  const std::scoped_lock lock(mutex_);
  Entry& entry = table_.at(index_of(slot));
  (is_provisional ? entry.provisional : entry.tuned) = variant.get();
  variants_.emplace_back(slot, std::move(variant));
}

}  // namespace ferrite
