// The CUDA target against the interpreter.
#include <gtest/gtest.h>

#include <cstdlib>
#include <set>

#include "cuda_rig.h"
#include "run/guards.h"

namespace ferrite::testing {
namespace {

// The emulator runs a million threads in about a second.
constexpr int64_t kMostThreads = 1 << 14;

// Tilings of one kind differ only in their numbers.
std::string kind_of(const Tiling& tiling) {
  static constexpr std::array kSkeletons{"map", "row", "column"};
  const auto flag = [](bool set, const char* name) { return set ? name : ""; };
  return cat(kSkeletons[static_cast<int>(tiling.skeleton)], flag(tiling.resident, " resident"),
             flag(tiling.cluster > 1, " cluster"), flag(tiling.column_sums, " column_sums"),
             flag(tiling.slices != 1 && !tiling.column_sums, " sliced"), flag(tiling.flat, " flat"),
             flag(tiling.tile_axis >= 0, " tiled"), flag(tiling.last_axis_last, " last_axis_last"),
             flag(tiling.scan_chunk > 0, " chunked"));
}

class CudaSample : public ::testing::TestWithParam<Sample> {};

TEST_P(CudaSample, MatchesOnTheEmulator) {
  Coverage coverage{.most_threads = kMostThreads};
  if (std::getenv("FERRITE_TEST_EVERY_TILING") == nullptr) coverage.kind_of = kind_of;
  EXPECT_EQ(check_target(*emulated_gpu(), GetParam(), coverage), "");
}

TEST_P(CudaSample, MatchesOnAGpu) {
  if (!real_gpu()) GTEST_SKIP() << "there is no GPU";
  const Coverage coverage{.most_threads = kMostThreads, .launcher = launch_on_gpu};
  EXPECT_EQ(check_target(*real_gpu(), GetParam(), coverage), "");
}

INSTANTIATE_TEST_SUITE_P(Each, CudaSample, ::testing::ValuesIn(samples()),
                         ::testing::PrintToStringParamName());

// Each of a sample's tilings on the emulator's chip, at each shape.
void for_each_recipe(const std::function<void(const Recipe&)>& visit) {
  const Target& target = *emulated_gpu();
  for (const Sample& sample : samples()) {
    const Guards guards(sample.nest, target.chip());
    for (const Shape& shape : sample.shapes) {
      const Workload workload{shape, evaluate(product(sample.nest.inner()), shape),
                              guards.assumptions(guards.check(shape)), Search::Wide};
      for (const Tiling& tiling : target.tilings(sample.nest, workload)) {
        visit(make_recipe(sample.name, sample.nest, tiling, workload, target));
      }
    }
  }
}

TEST(CudaSamples, ReachEveryKindOfTiling) {
  std::set<std::string> kinds;
  for_each_recipe([&](const Recipe& recipe) { kinds.insert(kind_of(recipe.tiling)); });
  EXPECT_EQ(kinds, (std::set<std::string>{"map", "map flat", "map tiled", "row", "row cluster",
                                          "row sliced", "row resident", "row resident cluster",
                                          "row resident tiled", "row resident column_sums",
                                          "row last_axis_last", "row chunked", "column",
                                          "column resident", "column sliced"}));
}

// The emulator has its own stand-ins for inline PTX, so only NVRTC can vouch for that.
TEST(CudaSamples, BuildWithNvrtcUntilEveryHelperHasBeenSeen) {
  const auto h100 = make_offline_cuda_target(nvrtc_library());
  try {
    h100->fingerprint();
  } catch (const std::exception& error) {
    GTEST_SKIP() << error.what();
  }
  std::set<std::string> seen;
  for_each_recipe([&](const Recipe& recipe) {
    for (const KernelSource& source : recipe.sources) {
      const size_t known = seen.size();
      const std::string& text = source.text;
      for (size_t at = 0; (at = text.find("__device__", at + 1)) != std::string::npos;) {
        seen.insert(text.substr(at, text.find('\n', at) - at));
      }
      if (seen.size() > known) EXPECT_NE(h100->build(text), "") << text;
    }
  });
  for (const char* helper : {"ptx_send", "ptx_add_four", "ptx_prefetch", "load_shifted"}) {
    const auto defines = [&](const std::string& line) { return line.find(helper) != line.npos; };
    EXPECT_TRUE(std::any_of(seen.begin(), seen.end(), defines)) << helper;
  }
}

}  // namespace
}  // namespace ferrite::testing
