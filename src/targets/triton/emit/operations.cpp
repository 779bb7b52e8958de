#include "targets/triton/emit/operations.h"

#include <algorithm>

#include "targets/triton/emit/arithmetic.h"
#include "targets/triton/emit/reductions.h"

namespace ferrite::triton {
namespace {

// Flags are bytes in memory.
DType in_memory(DType stored) { return stored == DType::Bool ? DType::I8 : stored; }

class Operation {
 public:
  Operation(KernelText& kernel, size_t position)
      : kernel_(kernel),
        outline_(kernel.outline),
        body_(outline_.nest.body),
        position_(position),
        id_(outline_.statements[position].id),
        op_(body_[id_]),
        mask_(kernel.mask(outline_.varying[id_], op_.mask)) {}

  void write() {
    const std::string result = op_.kind == OpKind::Store ? store() : value();
    const bool is_used = !op_.writes() || std::ranges::any_of(body_, [&](const Op& other) {
      return std::ranges::count(other.inputs(), id_) > 0;
    });
    kernel_.line(is_used ? variable(id_) + " = " : "", result);
  }

 private:
  std::string argument() const { return variable(op_.args[0]); }
  std::string mask_keyword() const { return mask_.empty() ? "" : ", mask=" + mask_; }

  std::string value() {
    switch (op_.kind) {
      case OpKind::Constant: return constant(op_);
      case OpKind::Index: return wide_index();
      case OpKind::Inside: return kernel_.inside(op_.index[0]);
      case OpKind::Load:
        return converted(cat("tl.load(", pointer(), mask_keyword(), eviction(), ")"),
                         in_memory(op_.stored), op_.dtype);
      case OpKind::Random:
        return cat("draw(", argument(), ", ", wide_index(), ", ", op_.integer, ")");
      case OpKind::CheckIndex: return checked_index();
      case OpKind::CheckDivisor:
        if (outline_.description.interpreted) require(argument() + " != 0", "division by zero");
        return argument();
      case OpKind::Part: return component(op_.args[0], op_.ref);
      case OpKind::AtomicAdd:
        return cat("tl.atomic_add(", pointer(), ", ", argument(), mask_keyword(),
                   ", sem=\"relaxed\")");
      case OpKind::Not:
        if (const Op& flag = body_[op_.args[0]]; flag.kind == OpKind::Inside) {
          return kernel_.inside(-flag.index[0] - 1);
        }
        [[fallthrough]];
      default: return arithmetic(body_, op_, outline_.description.dialect);
    }
  }

  std::string wide_index() {
    const Expr& index = op_.index[0];
    if (index.is_size()) return kernel_.wide_size(index);
    const std::string text = kernel_.index(index);
    return kernel_.narrow ? cat("(", text, ").to(tl.int64)") : text;
  }

  std::string pointer() {
    const Expr& offset = op_.index[0];
    uint64_t axes = offset.mentions().axes;
    for_each_atom(offset, [&](const AtomNode& atom) {
      if (atom.kind == AtomKind::Loaded) axes |= outline_.varying[atom.id];
    });
    const std::string address =
        offset == 0 ? cat("b", op_.ref) : cat("b", op_.ref, " + (", kernel_.index(offset), ")");
    return kernel_.broadcast(address, axes, outline_.varying[id_]);
  }

  // A row that is read twice should stay in a GPU's cache the first time, and leave it the second.
  std::string eviction() const {
    const auto is_this = [&](const Statement& other) {
      return other.kind == Statement::Kind::Compute && other.id == id_;
    };
    const std::span<const Statement> all = outline_.statements;
    if (outline_.description.family != Family::Stock || std::ranges::count_if(all, is_this) == 1) {
      return "";
    }
    const bool is_shared = (outline_.nest.outer_mask() & ~outline_.varying[id_]) != 0;
    const bool is_wanted = is_shared || std::ranges::any_of(all.subspan(position_ + 1), is_this);
    return cat(", eviction_policy=\"", is_wanted ? "evict_last" : "evict_first", "\"");
  }

  std::string store() {
    // Several of a GPU's threads may hold one element, and all must have read it first.
    if (outline_.description.dialect == Family::Stock && is_updated_in_place(body_, op_)) {
      kernel_.line("tl.debug_barrier()");
    }
    const std::string value = converted(argument(), op_.dtype, in_memory(op_.stored));
    return cat("tl.store(", pointer(), ", ", value, mask_keyword(), ")");
  }

  void require(const std::string& condition, const char* message) {
    kernel_.line("tl.device_assert((", condition, ")",
                 mask_.empty() ? "" : cat(" | ~(", mask_, ")"), " | (report_faults == 0), \"",
                 message, "\")");
  }

  std::string checked_index() {
    const std::string valid = cat("valid", id_);
    kernel_.line(valid, " = (", argument(), " >= 0) & (", argument(), " < ",
                 kernel_.index(op_.index[0]), ")");
    require(valid, "index out of bounds");
    return cat("tl.where(", valid, mask_.empty() ? "" : " & ", mask_, ", ", argument(), ", 0)");
  }

  KernelText& kernel_;
  const Outline& outline_;
  const Body& body_;
  size_t position_;
  OpId id_;
  const Op& op_;
  std::string mask_;
};

}  // namespace

void write_operation(KernelText& kernel, size_t position) { Operation(kernel, position).write(); }

bool can_fault(const Outline& outline) {
  const Body& body = outline.nest.body;
  return body.has(OpKind::CheckIndex) ||
         (outline.description.interpreted && body.has(OpKind::CheckDivisor));
}

}  // namespace ferrite::triton
