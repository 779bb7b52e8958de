#pragma once

#include "ir/attention.h"
#include "ir/convolution.h"
#include "ir/invocation.h"
#include "ir/matmul.h"
#include "ir/nest.h"
#include "runtime/eligibility.h"

namespace ferrite {

enum class CallKind : uint8_t {
  Library,      // its results are new memory, and it keeps no operand
  Fallback,     // any other operator
  Bookkeeping,  // on numbers and seeds; not reported
};

// An operator that PyTorch runs. Its value ids index Program::values.
struct Call {
  Node node;
  CallKind kind = CallKind::Fallback;
};

// A call whose meaning the compiler knows, so that it has other candidates than PyTorch's operator.
struct TypedCall : Call {
  // A nest that does the work of the call and its prologue, unless there are too many rows.
  struct Generated {
    LoopNest nest;
    Expr rows;
    int64_t most_rows = 0;
  };

  // A map that gives an operand, which nothing else reads.
  std::optional<LoopNest> prologue{};
  // A nest that reads the result, which nothing else does. Its stores are the step's results.
  std::optional<LoopNest> epilogue{};
  std::optional<Generated> generated{};
};

template <typename Operation>
struct Typed : TypedCall {
  Operation operation;
};

// A call of a subgraph that is compiled by itself.
struct Invoke : Call {
  Invocation invocation;
  // For capture, from the subgraph's steps.
  std::string capture_cut{};
  double launch_microseconds = 0;
};

struct Step {
  std::variant<LoopNest, Typed<Matmul>, Typed<Convolution>, Typed<Attention>, Invoke, Call> work{};
  Device device{};               // of a nest or a typed call
  std::vector<int> origins{};    // the graph's nodes that it does the work of, sorted
  BufferId defines = kNoBuffer;  // a map that fills this buffer, with an axis a dimension
  bool scatters = false;         // its stores need not be at distinct or affine offsets
  bool is_piece = false;  // but they are, and only leave part of a buffer to others; it may merge
  bool mutates = false;   // it changes a buffer that earlier steps may have read
  std::vector<int64_t> stands_by_for{};  // the tags of the checks that it repeats: index_checks.h
  // Steps that do a nest's work with a library's help. They run unless it is eligible.
  std::vector<Step> unfused{};
  Eligibility eligibility{};
  // What such a nest leaves of their work. These follow the nest, and only the nest.
  std::vector<LoopNest> sequels{};
  // Independent nests that share this one's launch. They differ from it only in buffers and
  // symbols.
  std::vector<LoopNest> batch{};

  bool is_nest() const { return std::holds_alternative<LoopNest>(work); }
  LoopNest& nest() { return std::get<LoopNest>(work); }
  const LoopNest& nest() const { return std::get<LoopNest>(work); }

  // The step as a call, or null for a nest.
  const Call* call() const { return part<const Call>(*this); }
  // The step as a typed call, or null for a nest or a plain call.
  TypedCall* typed() { return part<TypedCall>(*this); }
  const TypedCall* typed() const { return part<const TypedCall>(*this); }

  // The step's own nest with its sequels or batch, or a typed call's prologue and epilogue.
  std::vector<const LoopNest*> nests() const;

 private:
  template <typename Part, typename Self>
  static Part* part(Self& step) {
    const auto convert = []<typename Work>(Work& work) -> Part* {
      if constexpr (std::is_convertible_v<Work*, Part*>) return &work;
      return nullptr;
    };
    return std::visit(convert, step.work);
  }
};

}  // namespace ferrite
