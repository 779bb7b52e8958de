#pragma once

#include "run/target.h"

namespace ferrite {

struct RaceRules {
  int heats = 1;        // of several launches for each contender
  bool screens = true;  // whether the first launch, and then each heat, rules the slow ones out
};

// Times the jobs and returns the index of the fastest, or -1 if all threw. `on_failure` is called,
// with the exception being handled, for each one that does. The first job is the heuristic's
// choice, and keeps its place unless another is clearly faster.
int race(const Target& target, void* stream, std::span<const std::function<void()>> jobs,
         const RaceRules& rules, const std::function<void(int job)>& on_failure);

}  // namespace ferrite
