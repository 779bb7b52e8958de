#pragma once

#include <chrono>

#include "run/kernel.h"

namespace ferrite {

// Adds to what counters() reports.
void count(int64_t Counters::* counter, int64_t amount = 1);

// Adds its own lifetime to what counters() reports.
class Stopwatch {
 public:
  explicit Stopwatch(double Counters::* counter) : counter_(counter) {}
  ~Stopwatch();
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;

 private:
  double Counters::* counter_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace ferrite
