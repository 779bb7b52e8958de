#pragma once

#include <functional>

#include "codegen/source.h"
#include "codegen/split.h"
#include "ir/attention_nest.h"
#include "runtime/backend.h"
#include "runtime/eligibility.h"
#include "support/device.h"
#include "support/options.h"

namespace ferrite {

namespace attention::fallback {
class GuardKernels;
}

// A backend with a compiler: all that is particular to one kind of device.
class Target : public Backend {
 public:
  virtual const Chip& chip() const = 0;

  // The same device without the instructions that later ones lack. Null if no later one could run
  // its kernels.
  virtual std::shared_ptr<Target> portable() const { return nullptr; }

  // Why an operator that is lowered to this nest should run through PyTorch instead, if it should.
  virtual std::optional<std::string> reason_to_decline(const LoopNest& /*nest*/) const {
    return {};
  }

  // Why the vendor's operator should beat this nest, which the target could run, if it should.
  // The option `enable` overrules this.
  virtual std::optional<std::string> reason_to_avoid(const LoopNest& /*nest*/) const { return {}; }

  // Whether its kernels compute on whole tiles, and so can hold matmuls and attention of any size.
  virtual bool is_tiled() const { return false; }
  // Whether it is given those without the option `enable`.
  virtual bool multiplies_by_default() const { return false; }
  // Whether it is given matmuls of any size, under these options.
  virtual bool generates_matmuls(const Options& options) const {
    return is_tiled() && (multiplies_by_default() || options.enabled.contains("matmul_kernel"));
  }
  // When such a matmul's nest may run in place of the library and the epilogue's own kernel. If
  // `is_forced`, by that option, it need not promise a gain.
  virtual Eligibility eligibility_of(const LoopNest& /*nest*/, bool /*is_forced*/) const {
    return {};
  }
  // Whether its timings say anything of its chip, as an interpreter's do not.
  virtual bool is_on_its_chip() const { return true; }

  // Up to how many rows a generated matmul beats its prologue and the library together. `one_row`
  // is the contraction for a single row.
  virtual int64_t most_generated_rows(const LoopNest& /*one_row*/) const { return 0; }

  // Whether the nest is a matmul that is faster in one launch with others of the same activations.
  virtual bool shares_launches(const LoopNest& /*nest*/) const { return false; }
  // Whether the nest, a matmul with statistics, may be faster than the matmul after its norm.
  virtual bool stages_activations(const LoopNest& /*nest*/) const { return false; }

  // Whether it can emit a kernel that takes a table of arguments: see Assumptions::batch.
  virtual bool batches_launches() const { return false; }

  virtual bool generates_attention() const { return false; }
  // Whether it computes such attention a tile at a time, and its gradients too. `is_enabled` says
  // that the option `enable` asks for that.
  virtual bool tiles_attention(const AttentionProblem& /*problem*/, bool is_enabled) const {
    return is_tiled() && (multiplies_by_default() || is_enabled);
  }
  // Whether this attention's factors go from memory to the matrix unit untouched, so that a
  // prologue is better stored than inlined.
  virtual bool streams_factors(const LoopNest& /*nest*/) const { return false; }
  // Whether generated attention is faster than PyTorch's fused kernel, which takes every key.
  virtual bool beats_fused_attention(const AttentionProblem& /*problem*/) const { return false; }

  // The tilings worth timing, the most promising first. Only the first under Search::None.
  virtual std::vector<Tiling> tilings(const LoopNest& nest, const Workload& workload) const = 0;

  virtual KernelSource emit(const Phase& phase, const Assumptions& assumptions,
                            const std::string& name) const = 0;

  // All but the source that a binary depends on: device, compiler and flags.
  virtual std::string fingerprint() const = 0;

  // Compiles source text to a binary. Throws a UserError that holds the compiler's messages.
  virtual std::string build(const std::string& text) const = 0;

  // The seconds that the device spends on what each job launches on `stream`.
  virtual std::vector<double> time(void* stream,
                                   std::span<const std::function<void()>> jobs) const = 0;

  // Whether timings on the stream can be taken, and hold for the whole chip.
  bool can_time(void* stream) const { return !is_capturing(stream) && !is_partitioned(stream); }
};

struct DeviceTarget {
  Device device;
  std::shared_ptr<Target> target;
  std::shared_ptr<attention::fallback::GuardKernels> attention_guard{};  // null on the host
};

// The device's target, or null if it has none.
inline std::shared_ptr<Target> find_target(std::span<const DeviceTarget> targets,
                                           const Device& device) {
  for (const DeviceTarget& known : targets) {
    if (known.device == device) return known.target;
  }
  return nullptr;
}

}  // namespace ferrite
