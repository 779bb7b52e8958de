// The CPU target against the interpreter.
#include <gtest/gtest.h>

#include "cpu_rig.h"
#include "testing/harness.h"

namespace ferrite::testing {
namespace {

class CpuSample : public ::testing::TestWithParam<Sample> {};

TEST_P(CpuSample, MatchesTheInterpreter) {
  const auto target = make_cpu_target(test_compiler(), test_pool(), test_isa());
  EXPECT_EQ(check_target(*target, GetParam()), "");
}

INSTANTIATE_TEST_SUITE_P(Each, CpuSample, ::testing::ValuesIn(samples()),
                         [](const auto& sample) { return sample.param.name; });

}  // namespace
}  // namespace ferrite::testing
