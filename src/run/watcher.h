#pragma once

#include <cstdint>
#include <functional>
#include <span>

namespace ferrite {

// Looks on while a plan runs, to check, time or name its steps.
class Watcher {
 public:
  virtual ~Watcher() = default;

  // The steps of a replayed segment go unseen.
  virtual bool allows_replay() const = 0;

  // Must call `work` once, which launches the step's kernel or makes its call.
  virtual void perform(int step, const std::function<void()>& work) = 0;

  // The step's results are in the frame, and its operands are still. Step -1 brings the inputs.
  virtual void after(int step, std::span<const int64_t> symbols) = 0;
};

}  // namespace ferrite
