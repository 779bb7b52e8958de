#pragma once

#include <mutex>

#include "plan/plan.h"
#include "run/matmul.h"
#include "run/replayer.h"
#include "run/watcher.h"

namespace ferrite {

struct DeviceTarget {
  Device device;
  std::shared_ptr<Target> target;
};

// Null if the device has none.
std::shared_ptr<Target> find_target(std::span<const DeviceTarget> targets, const Device& device);

// Runs a plan. Safe to use from several threads, each with a frame of its own.
class Executor {
 public:
  Executor(Plan plan, const std::vector<DeviceTarget>& targets, const Options& options);

  const Plan& plan() const { return plan_; }
  // By step; null for a call.
  const std::vector<std::shared_ptr<Kernel>>& kernels() const { return kernels_; }

  // The frame holds the inputs, and afterwards the outputs' buffers. Returns the symbols' values.
  std::vector<int64_t> run(Frame& frame, Watcher* watcher = nullptr) const;
  // The symbols' values in the latest run that threw.
  std::vector<int64_t> failed_at() const;

  // Where all sizes are static, builds what the first run will need into the cache.
  void build_ahead(const std::function<Host&(const Device&)>& host_for) const;

  // How often each of the rewrites that follow fusion applies.
  std::map<std::string, int> rewrites() const;

 private:
  class Run;

  // The launches on a device whose symbols all come from the inputs.
  std::vector<Upcoming> upcoming(int device, std::span<const int64_t> symbols) const;

  Plan plan_;
  std::vector<std::shared_ptr<Kernel>> kernels_;
  std::vector<Device> devices_;   // that kernels run on
  std::vector<int> device_of_;    // by step
  std::vector<bool> from_input_;  // by symbol: it is known before the first step
  std::vector<bool> mutated_;     // by buffer

  std::vector<std::unique_ptr<Matmul>> matmuls_;      // by step; mostly null
  std::vector<std::unique_ptr<Replayer>> replayers_;  // by segment; null where it is launched
  mutable std::mutex mutex_;
  mutable std::optional<std::vector<int64_t>> prepared_for_;
  mutable std::vector<int64_t> failed_at_;
};

}  // namespace ferrite
