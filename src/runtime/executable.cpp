#include "runtime/executable.h"

#include "runtime/archive.h"
#include "runtime/parts.h"
#include "sym/substitute.h"

namespace ferrite {
namespace archive {

template <>
inline constexpr int kMembers<Parameter> = 2;
template <>
inline constexpr int kMembers<TensorMap> = 7;
template <>
inline constexpr int kMembers<KernelSource> = 10;
template <>
inline constexpr int kMembers<Workspace> = 2;
template <>
inline constexpr int kMembers<Recipe> = 5;
template <>
inline constexpr int kMembers<Facts> = 3;
template <>
inline constexpr int kMembers<Slot> = 3;
template <>
inline constexpr int kMembers<Stretch> = 3;
template <>
inline constexpr int kMembers<Bucket> = 2;
template <>
inline constexpr int kMembers<Buckets> = 4;
template <>
inline constexpr int kMembers<Guards> = 5;
template <>
inline constexpr int kMembers<KernelCode> = 7;
template <>
inline constexpr int kMembers<KernelCall> = 4;
template <>
inline constexpr int kMembers<Operator> = 4;
template <>
inline constexpr int kMembers<ExternCall> = 3;
template <>
inline constexpr int kMembers<MatmulCall::Epilogue> = 2;
template <>
inline constexpr int kMembers<MatmulCall> = 11;
template <>
inline constexpr int kMembers<ConvolutionCall> = 8;
template <>
inline constexpr int kMembers<Control> = 3;
template <>
inline constexpr int kMembers<InvokeCall> = 5;
template <>
inline constexpr int kMembers<Eligibility> = 3;
template <>
inline constexpr int kMembers<FusedCall> = 4;
template <>
inline constexpr int kMembers<Allocation> = 2;
template <>
inline constexpr int kMembers<Instruction> = 4;
template <>
inline constexpr int kMembers<Segment::Input> = 2;
template <>
inline constexpr int kMembers<Segment::Cut> = 2;
template <>
inline constexpr int kMembers<Segment> = 12;
template <>
inline constexpr int kMembers<SizeCheck> = 5;
template <>
inline constexpr int kMembers<BufferInfo> = 5;
template <>
inline constexpr int kMembers<GuardCode> = 4;
template <>
inline constexpr int kMembers<Attention::ScoreStep> = 5;
template <>
inline constexpr int kMembers<Attention::Scores> = 9;
template <>
inline constexpr int kMembers<Attention> = 14;
template <>
inline constexpr int kMembers<OutputAlias> = 3;
template <>
inline constexpr int kMembers<Executable> = 16;

}  // namespace archive

namespace {

// Reaches every part that the archive stores, so that a new kind of step needs nothing here.
class PartWalker {
 public:
  explicit PartWalker(const PartVisitor& visitor) : visitor_(visitor) {}

  template <typename... Parts>
  void operator()(Parts&... parts) {
    (walk(parts), ...);
  }

 private:
  template <typename T>
  void walk(T& part) {
    if constexpr (archive::Record<T>) {
      offer(visitor_.device, part);
      offer(visitor_.instruction, part);
      offer(visitor_.call, part);
      offer(visitor_.source, part);
      archive::with_members(part, *this);
    }
  }
  template <typename T>
  void walk(std::vector<T>& items) {
    for (T& item : items) walk(item);
  }
  template <typename Key, typename T>
  void walk(std::map<Key, T>& items) {
    for (auto& entry : items) walk(entry.second);
  }
  template <typename T>
  void walk(std::optional<T>& item) {
    if (item) walk(*item);
  }
  template <typename... Types>
  void walk(std::variant<Types...>& item) {
    std::visit(*this, item);
  }
  void walk(Tensor& view) { walk(static_cast<TensorType&>(view)); }

  template <typename Wanted, typename T>
  static void offer(const std::function<void(Wanted&)>& visit, T& part) {
    if constexpr (std::same_as<Wanted, T>) {
      if (visit) visit(part);
    }
  }

  const PartVisitor& visitor_;
};

}  // namespace

void for_each_part(Executable& executable, const PartVisitor& visitor) {
  PartWalker walker(visitor);
  walker(executable);
}

std::string Recipe::text() const {
  std::vector<std::string_view> texts;
  texts.reserve(sources.size());
  for (const KernelSource& source : sources) texts.emplace_back(source.text);
  return join(texts, "\n// ---- next launch ----\n");
}

const TensorType& Executable::type_of(BufferId buffer) const {
  const std::optional<TensorType>& type = buffers[buffer].type;
  FERRITE_ASSERT(type.has_value());
  return *type;
}

bool Executable::is_whole(const Tensor& view) const {
  const std::optional<TensorType>& type = buffers[view.buffer].type;
  return !type || *type == view;
}

std::string to_bytes(const Executable& executable) {
  archive::Writer writer;
  writer(kExecutableVersion, executable);
  return std::move(writer.bytes);
}

Executable executable_from_bytes(std::string_view bytes) {
  archive::Reader reader(bytes, "executable");
  if (const int version = reader.next<int>(); version != kExecutableVersion) {
    throw UserError(cat("a stored executable has version ", version, ", but this Ferrite reads ",
                        kExecutableVersion));
  }
  return reader.next<Executable>();
}

}  // namespace ferrite
