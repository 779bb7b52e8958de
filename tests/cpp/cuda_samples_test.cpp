#include <gtest/gtest.h>

#include "targets/cuda/cuda_target.h"
#include "testing/harness.h"

namespace ferrite::testing {
namespace {

class CudaSamples : public ::testing::TestWithParam<Sample> {};

TEST_P(CudaSamples, MatchTheInterpreter) {
  const auto target = make_cuda_target({CUDA_EMULATOR, CUDA_EMULATOR}, 0);
  EXPECT_EQ(check_target(*target, GetParam(), {.search = Search::None}), "");
}

INSTANTIATE_TEST_SUITE_P(Emulated, CudaSamples, ::testing::ValuesIn(samples()),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace ferrite::testing
