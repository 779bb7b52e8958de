#include "targets/cuda/cuda_target.h"

#include <mutex>

#include "support/error.h"
#include "targets/cuda/attention/tilings.h"
#include "targets/cuda/copies.h"
#include "targets/cuda/driver/backend.h"
#include "targets/cuda/driver/function.h"
#include "targets/cuda/emit/emit.h"
#include "targets/cuda/matmul/eligibility.h"
#include "targets/cuda/nvrtc.h"
#include "targets/cuda/tilings/problem.h"
#include "targets/cuda/tilings/tilings.h"

namespace ferrite::cuda {
namespace {

constexpr int kRegisterBytes = 4;

Hardware describe(const Gpu& gpu) {
  const int64_t registers = gpu.attribute(Driver::kRegistersPerMultiprocessor);
  const int architecture =
      10 * gpu.attribute(Driver::kMajorVersion) + gpu.attribute(Driver::kMinorVersion);
  return {.chip = {gpu.name(), gpu.attribute(Driver::kMultiprocessors), registers * kRegisterBytes},
          .architecture = architecture,
          .has_wgmma = architecture == 90 && gpu.driver().encode_tensor_map != nullptr};
}

class CudaTarget final : public Target {
 public:
  // `gpu` is null for a target that only builds.
  CudaTarget(Hardware hardware, std::shared_ptr<const Gpu> gpu, const CudaLibraries& libraries)
      : hardware_(std::move(hardware)),
        gpu_(std::move(gpu)),
        libraries_(libraries),
        backend_(gpu_ ? std::make_unique<CudaBackend>(gpu_, libraries.cublas) : nullptr),
        nvrtc_(libraries.nvrtc, hardware_.architecture) {}

  const Chip& chip() const override { return hardware_.chip; }

  std::shared_ptr<Target> portable() const override {
    Hardware hardware = hardware_;
    hardware.has_wgmma = false;
    return std::make_shared<CudaTarget>(hardware, gpu_, libraries_);
  }

  // Only a timing can promise that a kernel beats the library. The loop without wgmma has run on
  // none of the cards that it is for, so it must be asked for.
  bool generates_matmuls(const Options& options) const override {
    if (options.enabled.contains("matmul_kernel")) return hardware_.architecture >= kAmpere;
    return options.may_time() && hardware_.has_wgmma;
  }
  Eligibility eligibility_of(const LoopNest& nest, bool is_forced) const override {
    return gemm_eligibility(nest, hardware_, is_forced);
  }

  int64_t most_generated_rows(const LoopNest& one_row) const override {
    return cuda::most_generated_rows(one_row, hardware_);
  }

  bool shares_launches(const LoopNest& nest) const override {
    return cuda::shares_launches(nest, hardware_);
  }

  bool stages_activations(const LoopNest& nest) const override {
    return cuda::stages_activations(nest, hardware_);
  }

  bool batches_launches() const override {
    return !backend_ || backend_->gpu().takes_large_arguments();
  }

  bool beats_fused_attention(const AttentionProblem& problem) const override {
    return cuda::beats_fused_attention(problem, hardware_);
  }

  bool tiles_attention(const AttentionProblem& problem, bool /*is_enabled*/) const override {
    return cuda::tiles_attention(problem, hardware_);
  }

  bool streams_factors(const LoopNest& nest) const override {
    return !decodes(nest) && !reason_to_decline_attention(nest, hardware_);
  }

  std::optional<std::string> reason_to_decline(const LoopNest& nest) const override {
    if (!is_attention(nest) || decodes(nest)) return std::nullopt;
    return reason_to_decline_attention(nest, hardware_);
  }

  std::vector<Tiling> tilings(const LoopNest& nest, const Workload& workload) const override {
    if (is_attention(nest) && streams_factors(nest))
      return attention_tilings(nest, workload, hardware_);
    return propose_tilings(nest, workload, hardware_);
  }

  KernelSource emit(const Phase& phase, const Assumptions& assumptions,
                    const std::string& name) const override {
    return emit_kernel(phase, assumptions, name);
  }

  std::string fingerprint() const override {
    return cat(chip().name, ", ", chip().cores, " cores, ", nvrtc_.fingerprint());
  }

  std::string build(const std::string& text) const override { return nvrtc_.compile(text); }

  std::unique_ptr<LoadedKernel> load(const KernelSource& source,
                                     const std::string& binary) const override {
    if (!backend_) throw UserError(cat("kernel ", source.name, " cannot be loaded without a GPU"));
    return backend_->load(source, binary);
  }

  std::vector<double> time(void* stream,
                           std::span<const std::function<void()>> jobs) const override {
    const LoadedKernel& waiting = loaded(delay_, delay_source);
    return time_jobs(backend_->gpu(), waiting, stream, jobs);
  }

  bool is_capturing(void* stream) const override {
    return backend_ && backend_->is_capturing(stream);
  }

  bool is_partitioned(void* stream) const override {
    return backend_ && backend_->is_partitioned(stream);
  }

  int compute_capability() const override { return hardware_.architecture; }

  const GemmLibrary* gemm_library() const override {
    return backend_ ? backend_->gemm_library() : nullptr;
  }

  void copy(void* stream, std::span<const Copy> copies) const override {
    if (!copies.empty()) launch_copies(loaded(copier_, copier_source), stream, copies);
  }

 private:
  // Whether the attention goes to the kernel for few queries.
  bool decodes(const LoopNest& nest) const {
    return nest.body.has(OpKind::Attend) && !has_dropout(nest) &&
           beats_fused_attention(attention_problem_of(nest));
  }

  const LoadedKernel& loaded(std::unique_ptr<LoadedKernel>& slot, KernelSource (*source)()) const {
    const std::lock_guard lock(loading_);
    if (!slot) slot = load(source(), build(source().text));
    return *slot;
  }

  Hardware hardware_;
  std::shared_ptr<const Gpu> gpu_;
  CudaLibraries libraries_;
  std::unique_ptr<CudaBackend> backend_;
  Nvrtc nvrtc_;
  mutable std::mutex loading_;
  mutable std::unique_ptr<LoadedKernel> delay_, copier_;
};

}  // namespace
}  // namespace ferrite::cuda

namespace ferrite {

std::shared_ptr<Target> make_cuda_target(const CudaLibraries& libraries, int device) {
  const auto gpu = std::make_shared<const cuda::Gpu>(libraries.driver, device);
  return std::make_shared<cuda::CudaTarget>(cuda::describe(*gpu), gpu, libraries);
}

std::shared_ptr<Target> make_offline_cuda_target(const std::string& nvrtc, int architecture) {
  const cuda::Hardware h100{.chip = {"NVIDIA H100", 132, 256 << 10},
                            .architecture = architecture,
                            .has_wgmma = architecture == 90};
  return std::make_shared<cuda::CudaTarget>(h100, nullptr, CudaLibraries{"", nvrtc});
}

}  // namespace ferrite
