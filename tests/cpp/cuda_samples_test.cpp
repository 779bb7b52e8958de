// The CUDA target against the interpreter.
#include <gtest/gtest.h>

#include <cstdlib>
#include <random>
#include <set>

#include "autotune/bucketing.h"
#include "cuda_rig.h"

namespace ferrite::testing {
namespace {

// The emulator runs a million threads in about a second.
constexpr int64_t kMostThreads = 1 << 14;

const std::vector<Sample>& cuda_samples() {
  static const std::vector<Sample> kAll = [] {
    std::vector<Sample> all = samples();
    std::ranges::move(product_samples(), std::back_inserter(all));
    return all;
  }();
  return kAll;
}

// Tilings of one kind differ only in their numbers.
std::string kind_of(const Tiling& tiling) {
  static constexpr std::array kSkeletons{"map", "row", "column"};
  const auto flag = [](bool set, const char* name) { return set ? name : ""; };
  return cat(kSkeletons[static_cast<int>(tiling.skeleton)], flag(tiling.persistent, " persistent"),
             flag(tiling.cluster > 1, " cluster"), flag(tiling.column_sums, " column_sums"),
             flag(tiling.slices != 1 && !tiling.column_sums, " sliced"), flag(tiling.flat, " flat"),
             flag(tiling.tile_axis >= 0, " tiled"), flag(tiling.last_axis_last, " last_axis_last"),
             flag(tiling.scan_chunk > 0, " chunked"), flag(!tiling.tile.empty(), " mma"),
             flag(tiling.stages_on_chip, " staged"));
}

Coverage coverage_with(Launcher launcher) {
  Coverage coverage{.most_threads = kMostThreads, .launcher = std::move(launcher)};
  if (std::getenv("FERRITE_TEST_EVERY_TILING") == nullptr) coverage.kind_of = kind_of;
  return coverage;
}

class CudaSample : public ::testing::TestWithParam<Sample> {};

TEST_P(CudaSample, MatchesOnTheEmulator) {
  EXPECT_EQ(check_target(*emulated_gpu(), GetParam(), coverage_with(nullptr)), "");
}

TEST_P(CudaSample, MatchesOnAGpu) {
  if (!real_gpu()) GTEST_SKIP() << "there is no GPU";
  EXPECT_EQ(check_target(*real_gpu(), GetParam(), coverage_with(launch_on_gpu)), "");
}

INSTANTIATE_TEST_SUITE_P(Each, CudaSample, ::testing::ValuesIn(cuda_samples()),
                         ::testing::PrintToStringParamName());

// Each of a sample's tilings on the emulator's chip, at each shape.
void for_each_recipe(const std::function<void(const Tiling&, const Recipe&)>& visit) {
  const Target& target = *emulated_gpu();
  for (const Sample& sample : cuda_samples()) {
    const GuardCheck guards(guards_for(sample.nest, target.chip()));
    for (const Shape& shape : sample.shapes) {
      const Workload workload{shape, evaluate(product(sample.nest.inner()), shape),
                              assumptions_of(guards.guards(), guards.check(shape)), Search::Wide};
      for (const Tiling& tiling : target.tilings(sample.nest, workload)) {
        visit(tiling, make_recipe(sample.name, sample.nest, tiling, workload, target));
      }
    }
  }
}

TEST(CudaSamples, ReachEveryKindOfTiling) {
  std::set<std::string> kinds;
  for_each_recipe([&](const Tiling& tiling, const Recipe&) { kinds.insert(kind_of(tiling)); });
  EXPECT_EQ(kinds, (std::set<std::string>{"map",
                                          "map flat",
                                          "map tiled",
                                          "row",
                                          "row cluster",
                                          "row sliced",
                                          "row persistent",
                                          "row persistent cluster",
                                          "row persistent tiled",
                                          "row persistent column_sums",
                                          "row last_axis_last",
                                          "row chunked",
                                          "column",
                                          "column persistent",
                                          "column sliced",
                                          "row mma",
                                          "row mma staged",
                                          "row sliced mma",
                                          "row cluster mma",
                                          "row cluster sliced mma",
                                          "column mma"}));
}

void expect_launchable(const Phase& phase, const Workload& workload) {
  const Tiling& tiling = phase.tiling;
  const int threads = tiling.outer_threads * tiling.inner_threads;
  EXPECT_TRUE(threads % 32 == 0 && threads > 0 && threads <= 1024) << threads;
  EXPECT_LE(threads * tiling.blocks_per_core, 1024);
  if (!tiling.persistent) return;
  const int64_t length = evaluate(product(phase.nest.inner()), workload.symbols);
  const int64_t packs = length / (tiling.skeleton == Skeleton::Row ? tiling.lanes : 1);
  EXPECT_GE(int64_t{tiling.inner_threads} * tiling.cluster * tiling.unroll, packs);
}

// Such shapes are too large to emulate.
TEST(CudaSamples, HaveTilingsThatAnH100CanLaunchAtAnyShape) {
  const auto h100 = make_offline_cuda_target("");
  std::mt19937 random(1);
  for (const Sample& sample : cuda_samples()) {
    const GuardCheck guards(guards_for(sample.nest, h100->chip()));
    for (int trial = 0; trial < 20 && !sample.shapes[0].empty(); ++trial) {
      Shape shape = sample.shapes[0];
      for (int64_t& size : shape) size = (1 + random() % 7) << random() % (36 / shape.size());
      for (int64_t& size : shape) size += static_cast<int64_t>(random() % 3 == 0);
      const Workload workload{shape, evaluate(product(sample.nest.inner()), shape),
                              assumptions_of(guards.guards(), guards.check(shape)), Search::Wide};
      const Tiler tiler = [&](const LoopNest& part) {
        Workload own = workload;
        own.longest_row = evaluate(product(part.inner()), shape);
        return h100->tilings(part, own).at(0);
      };
      for (const Tiling& tiling : h100->tilings(sample.nest, workload)) {
        for (const Phase& phase : make_schedule(sample.nest, tiling, 100, tiler).phases) {
          SCOPED_TRACE(cat(sample.name, " at [", join(shape), "] as ", phase.tiling));
          expect_launchable(phase, workload);
        }
      }
    }
  }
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
  for_each_recipe([&](const Tiling&, const Recipe& recipe) {
    for (const KernelSource& source : recipe.sources) {
      const size_t known = seen.size();
      const std::string& text = source.text;
      for (size_t at = 0; (at = text.find("__device__", at + 1)) != std::string::npos;) {
        seen.insert(text.substr(at, text.find('\n', at) - at));
      }
      if (seen.size() > known) EXPECT_NE(h100->build(text), "") << text;
    }
  });
  for (const char* helper : {"ptx_send", "ptx_add_four", "ptx_prefetch", "load_shifted",
                             "ptx_mma_f16", "ptx_transpose"}) {
    const auto defines = [&](const std::string& line) { return line.find(helper) != line.npos; };
    EXPECT_TRUE(std::any_of(seen.begin(), seen.end(), defines)) << helper;
  }
}

}  // namespace
}  // namespace ferrite::testing
