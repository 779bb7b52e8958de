#include "targets/cuda/emit/emit.h"

#include <algorithm>
#include <map>
#include <set>

#include "codegen/word_arithmetic.h"
#include "sym/polynomial.h"
#include "targets/cuda/attention/emit.h"
#include "targets/cuda/emit/argument_table.h"
#include "targets/cuda/emit/skeletons.h"
#include "targets/cuda/emit/warp_layout.h"
#include "targets/cuda/matmul/emit.h"
#include "targets/cuda/matmul/gemm_layout.h"

namespace ferrite::cuda {
namespace {

const Prelude& prelude() {
  static const Prelude kPrelude(
#include "cuda_prelude.inc"
  );
  return kPrelude;
}

struct BufferUse {
  DType type = DType::F32;
  bool written = false;
};

// The operations of the nest, and of its prologue.
std::vector<Op> operations_of(const Phase& phase) {
  std::vector<Op> all(phase.nest.body.begin(), phase.nest.body.end());
  if (phase.prologue)
    all.insert(all.end(), phase.prologue->nest.body.begin(), phase.prologue->nest.body.end());
  return all;
}

// Those in global memory.
std::map<int, BufferUse> buffers_of(const Phase& phase) {
  std::map<int, BufferUse> buffers;
  for (const Op& op : operations_of(phase)) {
    if (!op.accesses_memory() || (phase.prologue && op.ref >= phase.prologue->first_buffer))
      continue;
    buffers[op.ref].type = op.stored;
    buffers[op.ref].written |= op.writes();
  }
  return buffers;
}

// Tells the compiler of the alignment of buffers whose points are vectors, as [N, 4] is to a nest
// over N. It can then move the components together.
void declare_vectors(KernelText& kernel) {
  const LoopNest& nest = kernel.nest;
  if (nest.rank() == 0 || !kernel.assumptions.aligned_pointers || kernel.assumptions.batch > 1)
    return;
  std::set<int> buffers;
  for (const Op& op : nest.body) {
    if (!op.accesses_memory() || op.mask != kNoOp || op.index[0].mentions().loaded) continue;
    const std::optional<Expr> stride = stride_of(op.index[0], nest.rank() - 1);
    if (!stride || *stride == 0 || *stride == 1) continue;
    const Expr next = op.index[0] + 1;
    const auto is_next = [&](const Op& other) {
      return other.kind == op.kind && other.ref == op.ref && other.index[0] == next;
    };
    if (std::ranges::any_of(nest.body, is_next)) buffers.insert(op.ref);
  }
  for (const int id : buffers) kernel.out.line("b", id, " = aligned_buffer(b", id, ");");
}

Expr write_skeleton(KernelText& kernel, const Phase& phase,
                    const std::optional<Visibility>& visibility) {
  if (visibility) return write_few_queries(kernel, *visibility);
  if (is_pipelined(kernel.tiling)) return write_gemm(kernel);
  if (uses_tensor_cores(kernel.tiling)) return write_few_rows(kernel, phase.prologue);
  kernel.await_earlier_kernels();
  declare_vectors(kernel);
  switch (kernel.tiling.skeleton) {
    case Skeleton::Map: return write_map(kernel);
    case Skeleton::Row: return write_rows(kernel);
    default: return write_columns(kernel);
  }
}

}  // namespace

KernelSource emit_kernel(Phase phase, const Assumptions& assumptions, const std::string& name) {
  if (is_attention(phase.nest))
    phase.nest = with_word_arithmetic(phase.nest, assumptions.narrow_indices);
  std::optional<Visibility> visibility;
  std::optional<AttentionPlan> plan;
  if (phase.tiling.tile_queue) {
    phase.nest = plan.emplace(phase.nest, phase.tiling, assumptions, phase.queue).tiled.nest;
  } else if (is_attention(phase.nest)) {
    const AttentionNest form(phase.nest);
    visibility = add_visibility(phase.nest.body, form.score, form.product);
  }
  KernelText kernel(phase, assumptions);
  if (assumptions.batch > 1) kernel.block = kBlockOfTableRow;
  KernelSource source;
  source.name = name;
  source.threads = kernel.block_threads();

  const bool checks = std::ranges::any_of(operations_of(phase), &Op::faults_everywhere);
  if (checks) kernel.out.line("Fault fault;");
  source.tasks = plan ? write_attention(kernel, *plan) : write_skeleton(kernel, phase, visibility);
  // A call would make each wgmma wait for the one before. Standby steps repeat attention's checks.
  if (checks && !plan)
    kernel.out.line("if (report_faults) assert_no_fault(fault, \"", name, "\");");

  std::vector<std::string> arguments;
  for (const auto& [buffer, use] : buffers_of(phase)) {
    source.buffers.push_back(buffer);
    arguments.push_back(
        cat(use.written ? "" : "const ", name_of(use.type), "* __restrict__ b", buffer));
  }
  source.parameters = kernel.indices.parameters();
  for (size_t i = 0; i < source.parameters.size(); ++i) arguments.push_back(cat("i64 p", i));
  for (const auto& [id, map] : kernel.tensor_maps) {
    source.tensor_maps.push_back(map);
    arguments.push_back(cat("const __grid_constant__ TensorMap m", id));
  }
  source.shared_bytes = kernel.shared_bytes;
  TableText table;
  if (assumptions.batch > 1) {
    table = table_text(arguments, assumptions.batch);
    source.table_rows = table.rows;
    arguments = {table.argument};
  } else if (checks) {
    arguments.emplace_back("i64 report_faults");
  }

  const int cluster = source.cluster = phase.tiling.cluster;
  const int blocks = phase.tiling.blocks_per_core;
  const std::string function =
      cat("extern \"C\" __global__ void __launch_bounds__(", source.threads,
          blocks > 0 ? cat(", ", blocks) : "", ") ",
          cluster > 1 ? cat("__cluster_dims__(", cluster, ", 1, 1) ") : "", name, "(\n    ",
          join(arguments, ",\n    "), ") {\n", table.prologue, kernel.out.text(), "}\n");
  const char* index_type = assumptions.narrow_indices ? "int" : "long long";
  source.text =
      cat("using idx = ", index_type, ";\nusing uidx = unsigned ", index_type, ";\n",
          prelude().needed_by(function), kernel.definitions, "\n// ", phase.tiling, "\n", function);
  return source;
}

std::string with_helpers(const std::string& code) { return prelude().needed_by(code) + code; }

KernelSource delay_source() {
  KernelSource source;
  source.name = "ferrite_delay";
  const std::string function = R"(extern "C" __global__ void ferrite_delay(long long cycles) {
  ptx_await_earlier_kernels();
  for (const long long start = clock64(); clock64() - start < cycles;) {
  }
})";
  source.text = with_helpers(function);
  return source;
}

}  // namespace ferrite::cuda
