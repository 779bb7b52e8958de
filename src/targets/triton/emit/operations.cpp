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
  Operation(KernelText& kernel, OpId id, std::string keywords)
      : kernel_(kernel),
        body_(kernel.nest.body),
        id_(id),
        op_(body_[id]),
        mask_(kernel.mask(kernel.varying[id], op_.mask)),
        keywords_(std::move(keywords)) {}

  std::string load() { return cat("tl.load(", pointer(), mask_keyword(), keywords_, ")"); }

  void write() {
    const std::string result = op_.kind == OpKind::Store ? store() : value();
    const bool is_used = !op_.writes() || std::ranges::any_of(body_, [&](const Op& other) {
      return std::ranges::count(other.inputs(), id_) > 0;
    });
    kernel_.line(is_used ? kernel_.variable(id_) + " = " : "", result);
  }

 private:
  std::string argument() const { return kernel_.variable(op_.args[0]); }
  std::string mask_keyword() const { return mask_.empty() ? "" : ", mask=" + mask_; }

  std::string value() {
    switch (op_.kind) {
      case OpKind::Constant: return constant(op_);
      case OpKind::Index: return wide_index();
      case OpKind::Inside: return kernel_.inside(op_.index[0]);
      case OpKind::Load: return converted(load(), in_memory(op_.stored), op_.dtype);
      case OpKind::Random:
        return cat("draw(", argument(), ", ", wide_index(), ", ", op_.integer, ")");
      case OpKind::CheckIndex: return checked_index();
      case OpKind::CheckDivisor:
        if (kernel_.description.interpreted) require(argument() + " != 0", "division by zero");
        return argument();
      case OpKind::CheckProbability:
        require(cat("(", argument(), " >= 0) & (", argument(), " <= 1)"),
                "a probability is not in [0, 1]");
        return argument();
      case OpKind::Part: return component(op_.args[0], op_.ref);
      case OpKind::AtomicAdd:
      case OpKind::AtomicMax:
        return cat("tl.", name_of(op_.kind), "(", pointer(), ", ", argument(), mask_keyword(),
                   ", sem=\"relaxed\")");
      case OpKind::Not:
        if (const Op& flag = body_[op_.args[0]]; flag.kind == OpKind::Inside) {
          return kernel_.inside(-flag.index[0] - 1);
        }
        [[fallthrough]];
      default: return arithmetic(kernel_, op_);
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
      if (atom.kind == AtomKind::Loaded) axes |= kernel_.varying[atom.id];
    });
    const std::string address =
        offset == 0 ? cat("b", op_.ref) : cat("b", op_.ref, " + (", kernel_.offset(offset), ")");
    return kernel_.broadcast(address, axes, kernel_.varying[id_]);
  }

  std::string store() {
    // Several of a GPU's threads may hold one element, and all must have read it first.
    if (kernel_.description.dialect == Family::Stock && is_updated_in_place(body_, op_)) {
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
  const Body& body_;
  OpId id_;
  const Op& op_;
  std::string mask_, keywords_;
};

}  // namespace

void write_operation(KernelText& kernel, OpId id, const std::string& keywords) {
  Operation(kernel, id, keywords).write();
}

std::string zero_padded_load(KernelText& kernel, OpId id) {
  const bool is_masked = !kernel.mask(kernel.varying[id], kernel.nest.body[id].mask).empty();
  return Operation(kernel, id, is_masked ? ", other=0.0" : "").load();
}

bool can_fault(const KernelText& kernel) {
  const Body& body = kernel.nest.body;
  return std::ranges::any_of(body, &Op::faults_everywhere) ||
         (kernel.description.interpreted && body.has(OpKind::CheckDivisor));
}

}  // namespace ferrite::triton
