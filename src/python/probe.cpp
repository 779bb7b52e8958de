#include "python/probe.h"

#include <nanobind/stl/shared_ptr.h>

#include <algorithm>
#include <utility>

#include "support/error.h"

namespace ferrite {

Probe::Probe(const Compiled& compiled, nb::object perform, nb::object after, bool allows_replay)
    : compiled_(compiled),
      perform_(std::move(perform)),
      after_(std::move(after)),
      allows_replay_(allows_replay) {}

void Probe::attach(Frame& frame, Fetch fetch) {
  frame_ = &frame;
  fetch_ = std::move(fetch);
}

// A traceback may hold the probe for long after.
void Probe::detach() {
  frame_ = nullptr;
  work_ = nullptr;
  perform_.reset();
  after_.reset();
}

Frame& Probe::frame() const {
  FERRITE_ASSERT(frame_ != nullptr, "the run has ended");
  return *frame_;
}

void Probe::perform(int step, const std::function<void()>& work) {
  work_ = &work;
  perform_(step, shared_from_this());
  FERRITE_ASSERT(work_ == nullptr, "step ", step, " was skipped");
}

void Probe::after(int step, std::span<const int64_t> symbols) {
  symbols_.assign(symbols.begin(), symbols.end());
  after_(step, shared_from_this());
}

void Probe::proceed() {
  FERRITE_ASSERT(work_ != nullptr, "no step is waiting");
  (*std::exchange(work_, nullptr))();
}

double Probe::time(const Device& device, const nb::object& job) {
  void* const stream = frame().stream(device);
  const auto target = find_target(compiled_.targets, device);
  FERRITE_ASSERT(target != nullptr);
  const std::function<void()> work = [&] {
    const nb::gil_scoped_acquire gil;
    job.is_none() ? proceed() : static_cast<void>(job());
  };
  return target->time(stream, {&work, 1}).at(0);
}

bool Probe::is_capturing() const {
  Frame& running = frame();
  return std::ranges::any_of(compiled_.targets, [&](const DeviceTarget& one) {
    return one.target->is_capturing(running.stream(one.device));
  });
}

nb::object Probe::value(ValueId id) const {
  FERRITE_ASSERT(frame_ != nullptr && id >= 0 && id < compiled_.graph.values.size());
  return fetch_({Argument::Reference{id}}, symbols_);
}

}  // namespace ferrite
