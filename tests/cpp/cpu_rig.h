#pragma once

#include <gtest/gtest.h>

#include "targets/cpu/cpu_target.h"

namespace ferrite::testing {

// The compiler that CXX names, or c++.
std::vector<std::string> test_compiler();

// The instruction set that FERRITE_TEST_ISA names, or the widest.
cpu::Isa test_isa();

// Three threads, so that shares are uneven.
ThreadPool test_pool();

// Runs a nest of constant sizes with the target's first tiling.
void run_nest(const Target& target, const LoopNest& nest, std::vector<void*> buffers,
              bool report_faults = true);

// A test that runs once for each instruction set of this processor.
class OnEachIsa : public ::testing::TestWithParam<cpu::Isa> {
 protected:
  void run(const LoopNest& nest, std::vector<void*> buffers, bool report_faults = true) const {
    run_nest(*make_cpu_target(test_compiler(), test_pool(), GetParam()), nest, std::move(buffers),
             report_faults);
  }
};

#define INSTANTIATE_ON_EACH_ISA(suite)                                              \
  INSTANTIATE_TEST_SUITE_P(Each, suite, ::testing::ValuesIn(cpu::supported_isas()), \
                           [](const auto& isa) { return isa.param.name; })

}  // namespace ferrite::testing
