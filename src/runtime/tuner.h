#pragma once

#include <mutex>

#include "runtime/attention/guard_kernels.h"
#include "runtime/frame.h"
#include "runtime/kernel.h"

namespace ferrite {

// One way to run a step, generated or from a library. Launching it again gives the same result.
struct Candidate {
  std::string name;  // the same in every process
  std::function<void()> launch;
};

struct TuningRules {
  int rounds = 1;
  int launches = 7;      // of each candidate in a round
  bool screens = false;  // whether the first launch, and then each round, rules the slow ones out
  bool favours_first = true;  // so that another must be clearly faster
};

// A launch that is about to happen.
struct Upcoming {
  Kernel* kernel = nullptr;
  std::vector<int64_t> symbols;
  bool is_for_other_sizes = false;  // so it matters only when tuning ahead
};

// What a compiler, if one is present, does for a running executable on one device.
class Tuner {
 public:
  virtual ~Tuner() = default;

  // The fastest candidate. `key` names all that the answer depends on, short of the device.
  // Nothing if that is not known yet and the stream cannot be timed.
  virtual std::optional<int> choose(const std::string& key, std::span<const Candidate> candidates,
                                    const TuningRules& rules, void* stream, Host& host) = 0;

  // Makes the missing variants of these launches together, so that they build in parallel. Pointers
  // are taken to be aligned. Cheap when none is missing.
  virtual void prepare(std::span<const Upcoming> launches, void* stream, Host& host) = 0;
};

struct DeviceRuntime {
  Device device;
  std::shared_ptr<Backend> backend;
  std::shared_ptr<Tuner> tuner{};  // null without a compiler
  // Null on the host, and where the executable holds its own.
  std::shared_ptr<attention::fallback::GuardKernels> attention_guard{};
};

// An executable's choices among library candidates. Safe to use from several threads.
class Choices {
 public:
  using ByKey = std::map<std::string, std::string>;

  explicit Choices(ByKey stored = {}) : names_(std::move(stored)) {}

  // The stored choice, else the tuner's, else the first candidate. Nothing means the first for
  // now: it is worth asking again.
  std::optional<int> choose(const DeviceRuntime& runtime, const std::string& key,
                            std::span<const Candidate> candidates, const TuningRules& rules,
                            void* stream, Host& host);

  ByKey all() const;

 private:
  mutable std::mutex mutex_;
  ByKey names_;
};

}  // namespace ferrite
