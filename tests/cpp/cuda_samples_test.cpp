// The CUDA target against the interpreter.
#include <gtest/gtest.h>

#include "cuda_rig.h"

namespace ferrite::testing {
namespace {

// The emulator runs a million threads in about a second.
constexpr int64_t kMostThreads = 1 << 15;

class CudaSample : public ::testing::TestWithParam<Sample> {};

TEST_P(CudaSample, MatchesOnTheEmulator) {
  EXPECT_EQ(check_target(*emulated_gpu(), GetParam(), {.most_threads = kMostThreads}), "");
}

TEST_P(CudaSample, MatchesOnAGpu) {
  if (!real_gpu()) GTEST_SKIP() << "there is no GPU";
  const Coverage coverage{.most_threads = kMostThreads, .launcher = launch_on_gpu};
  EXPECT_EQ(check_target(*real_gpu(), GetParam(), coverage), "");
}

INSTANTIATE_TEST_SUITE_P(Each, CudaSample, ::testing::ValuesIn(samples()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace ferrite::testing
