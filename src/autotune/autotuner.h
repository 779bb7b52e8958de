#pragma once

#include "codegen/target.h"
#include "runtime/tuner.h"

namespace ferrite {

// The one autotuner: it chooses among a step's candidates, whether they are tilings of a generated
// kernel, a library's algorithms, or a fused step and its parts. Winners are kept on disk, by a key
// that names the problem or its bucket. The first candidate is the heuristic's choice, and keeps
// its place unless another is clearly faster.
class Autotuner final : public Tuner {
 public:
  explicit Autotuner(std::shared_ptr<const Target> target) : target_(std::move(target)) {}

  // The name of the candidate that any process has found fastest.
  std::optional<std::string> recall(const std::string& key, Host& host) const;

  // Times the candidates, and stores and returns the fastest, or -1 if all threw. `on_failure` is
  // called, with the exception being handled, for each one that does.
  int autotune(const std::string& key, std::span<const Candidate> candidates,
               const TuningRules& rules, void* stream, Host& host,
               const std::function<void(int candidate)>& on_failure) const;

  std::optional<int> choose(const std::string& key, std::span<const Candidate> candidates,
                            const TuningRules& rules, void* stream, Host& host) override;

  void prepare(std::span<const Upcoming> launches, void* stream, Host& host) override;

 private:
  std::string disk_key(const std::string& key) const;
  std::string time_from_cold(const std::string& key, std::span<const Candidate> candidates,
                             const TuningRules& rules, void* stream, Host& host) const;

  std::shared_ptr<const Target> target_;
};

// Picks among the names of a step's candidates in place of the autotuner, or gives nothing to leave
// it the choice. Tests use it to run each candidate. Null removes it.
using Override = std::function<std::optional<int>(const std::vector<std::string>& names)>;
void override_choices(Override choose);

// What the override picks, if there is one.
std::optional<int> overridden(const std::vector<std::string>& names);

}  // namespace ferrite
