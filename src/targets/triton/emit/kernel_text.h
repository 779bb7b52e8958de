#pragma once

#include "codegen/source.h"
#include "targets/triton/mapping.h"

namespace ferrite::triton {

// A size that the kernel is passed.
struct Argument {
  std::string name;
  Expr size;
  bool wide = false;
};

// A kernel's lines and size arguments, as they are written. Axis k's index is `i<k>`, and the mask
// of its tile `m<k>`. A kernel with `tl.dot` has tiles of several layouts, and changes `mapping`
// and `suffix` as it goes from one to another.
class KernelText {
 public:
  KernelText(const LoopNest& nest, std::vector<uint64_t> varying, const Description& description,
             const Assumptions& assumptions)
      : nest(nest),
        varying(std::move(varying)),
        description(description),
        assumptions(assumptions),
        narrow(assumptions.narrow_indices),
        is_shared(nest.body.size()) {}

  template <typename... Parts>
  void line(const Parts&... parts) {
    text += cat(std::string(4 * static_cast<size_t>(depth), ' '), parts..., "\n");
  }

  // A size in the index type, and one as a full i64.
  std::string size(const Expr& size);
  std::string wide_size(const Expr& size);
  // Passes it even if it is constant.
  std::string passed(const std::string& name, const Expr& size);

  std::string variable(OpId id) const { return cat("v", id, is_shared[id] ? "" : suffix); }
  std::string index(const Expr& expr);
  // The index of a load or a store.
  std::string offset(const Expr& expr);
  // Whether the index is not negative.
  std::string inside(const Expr& expr);
  // A 32-bit value in the index type.
  std::string as_index(const std::string& value) const;

  // The conjunction of the masks of these axes and of an operation; empty if there are none.
  std::string mask(uint64_t axes, OpId condition = kNoOp) const;
  // The same, for a `tl.where`.
  std::string selector(uint64_t axes) const;
  // A value that varies with `from`, in the shape of one that varies with `to`.
  std::string broadcast(const std::string& value, uint64_t from, uint64_t to) const;

  const LoopNest& nest;
  const std::vector<uint64_t> varying;  // the axes that each operation is computed along
  const Description& description;
  const Assumptions& assumptions;
  const bool narrow;
  const Mapping* mapping = nullptr;
  std::string suffix;           // of the names of values, and of a tile's indices and masks
  std::vector<bool> is_shared;  // by operation: a scalar that serves all layouts, and has no suffix
  std::vector<Argument> arguments;
  std::string text;
  int depth = 1;

 private:
  std::string argument(const Expr& size, bool wide);
  std::string atom(const AtomNode& atom);
  std::string conjunction(uint64_t axes, const char* prefix, OpId condition) const;
};

}  // namespace ferrite::triton
