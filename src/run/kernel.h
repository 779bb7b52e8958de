#pragma once

#include <functional>
#include <memory>

#include "run/target.h"
#include "support/options.h"

namespace ferrite {

// What kernels need from the process around them.
class Host {
 public:
  virtual ~Host() = default;

  // Memory on the kernel's device, aligned for any access. It may be let go as soon as the work
  // that uses it has been launched on the current stream.
  virtual std::shared_ptr<void> allocate(int64_t bytes) = 0;

  // Runs work that may take long (building, timing) while the host's other threads go on. The
  // work may call the other methods, from the calling thread only.
  virtual void unblocked(const std::function<void()>& work) = 0;

  enum class Level : uint8_t { Debug, Warning };
  virtual void log(Level level, const std::string& message) = 0;

  // Reports how far a wide search has come.
  virtual void progress(int done, int total) = 0;
};

// What a kernel runs for some shapes.
struct Choice {
  std::string bucket;  // and its guards
  std::string tiling, source;
};

// A fused nest, ready to run at any size. Its buffers and its symbols are numbered from 0. Each
// launch picks the variant for its sizes and pointers, and makes it first if it is missing. Safe
// to use from several threads.
class Kernel {
 public:
  // Equal nests on one target with equal options share a Kernel, for as long as one is in use.
  static std::shared_ptr<Kernel> get(const std::string& name, const LoopNest& nest,
                                     const std::shared_ptr<Target>& target, const Options& options);
  virtual ~Kernel() = default;

  virtual const std::string& name() const = 0;

  // The text of the variant most recently made or loaded; empty before the first.
  virtual std::string source() const = 0;

  // Of each variant made so far, the oldest first. It waits for those that are being made.
  virtual std::vector<Choice> choices() const = 0;

  // The most launches that any variant made so far takes.
  virtual int launches() const = 0;

  // Whether a launch would find its variant made. With no buffers, they are taken to be aligned.
  virtual bool is_prepared(std::span<const int64_t> symbols,
                           std::span<void* const> buffers) const = 0;

  virtual void launch(std::span<const int64_t> symbols, std::span<void* const> buffers,
                      void* stream, Host& host) = 0;
};

// A launch that is about to happen.
struct Upcoming {
  Kernel* kernel = nullptr;
  std::vector<int64_t> symbols;
};

// Makes the missing variants of these launches together, so that they build in parallel. Pointers
// are taken to be aligned. Cheap when none is missing. All kernels are on one device.
void prepare(std::span<const Upcoming> launches, void* stream, Host& host);

// Only the builds of `prepare`, which leave the device alone. A launch waits for them.
void build_into_cache(std::span<const Upcoming> launches, Host& host);

// Where binaries and tuning results are kept from now on; empty for nowhere. Past
// `most_bytes`, those least recently used are removed.
inline constexpr int64_t kDefaultCacheBytes = int64_t{1} << 30;
void set_cache_folder(const std::string& folder, int64_t most_bytes = kDefaultCacheBytes);

// Work done in this process so far.
struct Counters {
  int64_t builds = 0;
  int64_t cache_hits = 0;
  int64_t timed_launches = 0;
  int64_t variants = 0;
  int64_t recordings = 0;
  int64_t replays = 0;
  double seconds_preparing = 0;
  double seconds_timing = 0;  // a part of those
};

Counters counters();

}  // namespace ferrite
