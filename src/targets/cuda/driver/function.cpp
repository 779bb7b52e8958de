#include "targets/cuda/driver/function.h"

#include <algorithm>
#include <chrono>
#include <limits>

#include "support/error.h"
#include "targets/cuda/driver/module.h"
#include "targets/cuda/driver/tensor_map.h"

namespace ferrite::cuda {
namespace {

// The device is held back while the host queues a job, so that the host's pace is not measured. One
// launch needs the least; a call of cuDNN, or a step in several parts, needs more.
constexpr double kLeastHeadStartSeconds = 30e-6, kMostHeadStartSeconds = 300e-6;
constexpr double kHeadStartMargin = 1.5;
constexpr double kCyclesPerSecond = 2e9;

class Function final : public LoadedKernel {
 public:
  Function(std::shared_ptr<const Gpu> gpu, const KernelSource& source, const std::string& cubin)
      : gpu_(std::move(gpu)),
        name_(source.name),
        module_(gpu_, name_, cubin),
        threads_(source.threads),
        cluster_(source.cluster),
        shared_bytes_(source.shared_bytes),
        is_programmatic_(gpu_->has_programmatic_launch()) {
    const Driver& driver = gpu_->driver();
    const Gpu::Entered entered(*gpu_, Gpu::Scope::Whole);
    driver.check(driver.find_function(&function_, module_.handle(), name_.c_str()), "find kernel ",
                 name_);
    // Refused by a GPU without clusters, whose kernels have none.
    driver.set_function_attribute(function_, Driver::kAllowLargeClusters, 1);
    if (shared_bytes_ > 0) {
      driver.check(driver.set_function_attribute(function_, Driver::kMostDynamicSharedBytes,
                                                 source.shared_bytes),
                   "reserve shared memory for kernel ", name_);
    }
    for (const TensorMap& map : source.tensor_maps)
      maps_.emplace_back(map,
                         std::ranges::find(source.buffers, map.buffer) - source.buffers.begin());
    fits_whole_gpu_ = cluster_ == 1 || holds_a_cluster(nullptr);
  }

  bool fits(void* stream) const override {
    if (cluster_ == 1) return true;
    const Gpu::Entered entered(*gpu_);
    return gpu_->is_partitioned(stream) ? holds_a_cluster(stream) : fits_whole_gpu_;
  }

  void launch(const Launch& launch) const override {
    if (launch.tasks > std::numeric_limits<int32_t>::max()) {
      throw UserError(cat("kernel ", name_, " needs more blocks than CUDA allows: ", launch.tasks));
    }
    // The driver reads as many as the kernel declares, and only one that checks has the last.
    int64_t report_faults = launch.report_faults ? 1 : 0;
    thread_local std::vector<void*> arguments;
    arguments.clear();
    for (int64_t& argument : launch.arguments) arguments.push_back(&argument);

    const Driver& driver = gpu_->driver();
    const Gpu::Entered entered(*gpu_);
    thread_local std::vector<Driver::EncodedMap> encoded;
    encoded.clear();
    for (const auto& [map, argument] : maps_)
      encoded.push_back(encode(driver, map, launch.arguments[argument], launch.symbols));
    for (Driver::EncodedMap& map : encoded) arguments.push_back(&map);
    arguments.push_back(&report_faults);
    if (gpu_->is_capturing(launch.stream)) module_.pin();
    const Driver::LaunchAttribute programmatic{Driver::LaunchAttribute::kProgrammaticLaunch, {1}};
    const Driver::Grid grid{.blocks = {static_cast<unsigned>(launch.tasks), 1, 1},
                            .threads = {threads_, 1, 1},
                            .shared_bytes = shared_bytes_,
                            .stream = launch.stream,
                            .attributes = &programmatic,
                            .attribute_count = is_programmatic_ ? 1U : 0U};
    driver.check(driver.launch(&grid, function_, arguments.data(), nullptr), "launch kernel ",
                 name_);
  }

 private:
  // It depends on the kernel's registers, and on how the multiprocessors at hand are grouped. A
  // size that they can never hold may be an error instead of a count of 0.
  bool holds_a_cluster(void* stream) const {
    const Driver::LaunchAttribute size{Driver::LaunchAttribute::kClusterDimension,
                                       {cluster_, 1, 1}};
    const Driver::Grid grid{.blocks = {static_cast<unsigned>(cluster_), 1, 1},
                            .threads = {threads_, 1, 1},
                            .shared_bytes = shared_bytes_,
                            .stream = stream,
                            .attributes = &size,
                            .attribute_count = 1};
    int count = 0;
    return gpu_->driver().active_clusters(&count, function_, &grid) == 0 && count > 0;
  }

  std::shared_ptr<const Gpu> gpu_;
  std::string name_;
  Module module_;
  unsigned threads_;
  int cluster_;
  unsigned shared_bytes_;
  std::vector<std::pair<TensorMap, size_t>> maps_;  // each with its buffer's argument
  bool is_programmatic_;
  Driver::Handle function_ = nullptr;
  bool fits_whole_gpu_ = true;
};

using Event = std::unique_ptr<void, int (*)(void*)>;

Event record_event(const Driver& driver, void* stream) {
  Driver::Handle handle = nullptr;
  driver.check(driver.create_event(&handle, 0), "create an event");
  Event event(handle, driver.destroy_event);
  driver.check(driver.record_event(handle, stream), "record an event");
  return event;
}

}  // namespace

std::unique_ptr<LoadedKernel> load_kernel(std::shared_ptr<const Gpu> gpu,
                                          const KernelSource& source, const std::string& cubin) {
  return std::make_unique<Function>(std::move(gpu), source, cubin);
}

std::vector<double> time_jobs(const Gpu& gpu, const LoadedKernel& delay, void* stream,
                              std::span<const std::function<void()>> jobs) {
  const Driver& driver = gpu.driver();
  const Gpu::Entered entered(gpu);
  std::vector<std::pair<Event, Event>> intervals;
  double head_start = kLeastHeadStartSeconds;
  for (const auto& job : jobs) {
    auto cycles = static_cast<int64_t>(head_start * kCyclesPerSecond);
    delay.launch({.arguments = {&cycles, 1}, .tasks = 1, .stream = stream});
    const auto began = std::chrono::steady_clock::now();
    Event start = record_event(driver, stream);
    job();
    intervals.emplace_back(std::move(start), record_event(driver, stream));
    const std::chrono::duration<double> queuing = std::chrono::steady_clock::now() - began;
    head_start = std::clamp(queuing.count() * kHeadStartMargin, head_start, kMostHeadStartSeconds);
  }
  std::vector<double> seconds;
  for (const auto& [start, end] : intervals) {
    float milliseconds = 0;
    driver.check(driver.wait_for_event(end.get()), "run a kernel that was being timed");
    driver.check(driver.elapsed_milliseconds(&milliseconds, start.get(), end.get()),
                 "read a timer");
    seconds.push_back(milliseconds * 1e-3);
  }
  return seconds;
}

}  // namespace ferrite::cuda
