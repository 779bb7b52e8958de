#pragma once

#include <map>
#include <optional>

#include "runtime/argument.h"
#include "runtime/attention/operands.h"
#include "runtime/buckets.h"
#include "runtime/control.h"
#include "runtime/eligibility.h"
#include "runtime/guards.h"
#include "runtime/kernel_source.h"
#include "runtime/operator.h"
#include "runtime/size_check.h"

// A compiled graph as plain data: all that the runtime needs, and nothing of how it was made.
namespace ferrite {

// One way to run a generated kernel: a binary for each launch, and the memory between them.
struct Recipe {
  std::string tiling;  // for reports
  std::vector<KernelSource> sources;
  std::vector<Workspace> workspaces;
  int first_workspace = 0;              // workspace i is the kernel's buffer first_workspace + i
  std::vector<std::string> binaries{};  // by source, once they are built

  std::string text() const;
};

// The launches of a kernel that one recipe serves.
struct Slot {
  int bucket = 0;
  Facts facts{};
  bool allows_clusters = true;  // false where the usual recipe's do not fit
};

// A generated kernel. Its buffers and symbols are numbered from 0, so repeated layers share it.
struct KernelCode {
  std::string name;
  Device device{};
  int buffer_count = 0, symbol_count = 0;
  Buckets buckets{};
  Guards guards{};
  std::vector<std::pair<Slot, Recipe>> variants{};  // those made so far
};

// A kernel that guards fused attention on a GPU: see attention/guard.h.
struct GuardCode {
  bool is_backward = false, is_double = false;
  KernelSource source{};
  std::string binary{};
};

struct KernelCall {
  int kernel = 0;  // in Executable::kernels
  std::vector<BufferId> buffers;
  std::vector<int> symbols;
  int batch = 1;  // sets of arguments, one after another in both lists
};

// An operator that the framework runs. It allocates its own results.
struct ExternCall {
  Operator op;
  std::vector<Argument> arguments;
  std::vector<ValueId> results;  // flattened; kNoValue for those that are not kept
};

// result = a @ b + bias, for matrices or batches of them. The result is row-major, and fills its
// buffer.
struct MatmulCall {
  // A kernel that adds `bias` to the result in place, which a library could do instead.
  struct Epilogue {
    KernelCall kernel;
    Tensor bias;
  };

  Tensor a, b, result;
  std::optional<Tensor> bias{};
  std::optional<Epilogue> epilogue{};
  bool allows_tf32 = false;
  bool uses_library = false;  // the backend's, where it serves
  bool is_staggered = false;  // see staggered_gemm.h
  bool uses_onednn = false;   // as a candidate beside BLAS
  bool convolves = false;     // it follows the precision flag of convolutions
  int timed_algorithms = 0;   // of the library's; 0 if the first candidate is taken untimed
};

// A 2-D convolution without a bias, whose result is a whole, channels-last buffer.
struct ConvolutionCall {
  ValueId input = kNoValue, weight = kNoValue;
  BufferId result = kNoBuffer;
  Shape stride, padding, dilation;
  Expr groups;
  ExternCall reference;  // for when cuDNN does not serve
};

// Runs some of the executable's subgraphs, and allocates its own results.
struct InvokeCall {
  Control control;
  std::vector<int> subgraphs;
  Argument predicate;
  std::vector<Argument> operands;
  std::vector<ValueId> results;  // kNoValue for those that are not kept
};

struct Instruction;

// A kernel, and instructions that do the same work with a library's help. They run unless the
// kernel is eligible.
struct FusedCall {
  KernelCall kernel;
  std::vector<Instruction> unfused;
  Eligibility eligibility{};
  std::vector<KernelCall> sequels{};  // do what the kernel leaves of that work
};

struct Allocation {
  BufferId buffer = kNoBuffer;
  BufferId donor = kNoBuffer;  // a buffer, finished or being overwritten, whose memory it takes
};

// One step, and what happens to buffers around it.
struct Instruction {
  std::vector<Allocation> allocations{};
  std::variant<std::monostate, KernelCall, MatmulCall, ConvolutionCall, Attention, ExternCall,
               InvokeCall, FusedCall>
      work{};
  std::vector<BufferId> received{};  // made by the framework, so to be inspected
  std::vector<BufferId> released{};
};

// A run of instructions that is replayed as one device graph, or that has to be launched.
struct Segment {
  enum class Passing : uint8_t {
    Copied,     // into the graph's own memory, unless a recording owns it
    Static,     // by address, which stays the same between calls
    Mutated,    // by address, which may well change
    HostValue,  // read while recording, so a replay needs the same contents
  };
  struct Input {
    BufferId buffer = kNoBuffer;
    Passing passing = Passing::Copied;
  };
  // An operator that cannot be captured.
  struct Cut {
    std::string op, reason;
    bool operator==(const Cut&) const = default;
  };

  int begin = 0, end = 0;
  std::vector<Cut> cuts{};  // empty if it is captured
  bool draws = false;       // from the device's generator
  bool calls_libraries = false;

  std::vector<Input> inputs{};
  std::vector<BufferId> copied_out{};  // results that their next holder owns outright
  std::vector<BufferId> kept{};      // on the host, or saved for the backward: the recording's own
  std::vector<BufferId> released{};  // inputs that nothing needs afterwards
  std::vector<int> symbols{};
  double launch_microseconds = 0;  // the host's, without a replay
  Expr written_bytes = 0;

  bool is_captured() const { return cuts.empty(); }
};

struct BufferInfo {
  std::optional<TensorType> type{};  // absent for an opaque value; the offset is 0
  std::vector<Binding> bindings{};
  std::vector<SizeCheck> size_checks{};  // enforced once its bindings are read
  bool checks_layout = false;            // kernels or views rest on it, so it is checked on arrival
  bool is_mutated = false;               // so it cannot be replaced by a copy in the right layout
};

// An output that is made from an input, or from an earlier output, so that callers and autograd see
// the relation that eager's tensors have.
struct OutputAlias {
  enum class Kind : uint8_t {
    Same,      // the very tensor
    Detached,  // another tensor of the same elements
    View,      // one that autograd knows for a view
  };
  static constexpr int kInput = -1;

  Kind kind = Kind::Same;
  int base = kInput;
  Expr offset = 0;  // of a view, from the base's first element
};

struct Executable {
  std::vector<BufferInfo> buffers;
  std::vector<Tensor> values;  // what arguments refer to
  std::vector<BufferId> inputs;
  std::vector<Argument> outputs;
  int symbol_count = 0;
  // Constants that are passed at run time, so that layers which differ only in them share a kernel.
  std::vector<std::pair<int, int64_t>> fixed_symbols{};
  std::map<int, OutputAlias> output_aliases{};  // by output

  Instruction entry{};  // receives the inputs
  std::vector<Instruction> instructions{};
  Instruction exit{};  // allocates outputs that no step writes

  std::vector<Executable> subgraphs{};

  std::vector<Segment> segments{};  // none unless capture is on
  Device captured_device{};

  // The compiler fills these ahead of time, or as buckets are met.
  std::vector<KernelCode> kernels{};
  std::vector<std::pair<Device, std::vector<GuardCode>>> attention_guards{};
  std::map<std::string, std::string> choices{};  // the winning candidate of each tuned problem

  const TensorType& type_of(BufferId buffer) const;
  // Whether the view is its buffer as it stands.
  bool is_whole(const Tensor& view) const;
};

// The version of the bytes below. Any change to the types above changes it.
inline constexpr int kExecutableVersion = 1;

std::string to_bytes(const Executable& executable);

// Refuses other versions and bytes that are cut short. Other damage is for their keeper to detect.
Executable executable_from_bytes(std::string_view bytes);

}  // namespace ferrite
