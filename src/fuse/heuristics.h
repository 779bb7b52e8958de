#pragma once

#include <map>

#include "ir/program.h"

// What is worth fusing. Nothing here bears on correctness.
namespace ferrite {

// A merged nest with more buffers would spill registers.
inline constexpr int kMostBuffers = 40;
// Steps that only share an input merge within this distance; further, they would hold memory.
inline constexpr int kSiblingDistance = 64;
inline constexpr int kSiblingsTried = 16;  // on each side
// Horizontal fusion joins maps up to this many buffers, and if of unequal sizes, this many points.
inline constexpr int kMostHorizontalBuffers = 24;
inline constexpr int64_t kMostPaddedPoints = 1 << 14;
// And any nests over one space, up to this many points.
inline constexpr double kMostSideBySidePoints = 1 << 18;
// From this many nests of one form on, they share a launch that takes a table of arguments.
inline constexpr size_t kLeastBatched = 12;

// How one nest reads a map.
struct Demand {
  double points = 0;  // of the reader
  int reads = 0;      // at each point
  bool reduces = false;
  bool gathers = false;    // at computed places, so that neighbours share no load
  bool slides = false;     // in a loop over each window
  bool pairs = false;      // over all pairs of small operands, so that arithmetic is all the cost
  bool scrambles = false;  // under a mask, by a remainder that no split of an axis removes
  int destination = 0;  // the step that the reader ends up in, if the maps on the way are inlined
};

bool have_one_destination(const std::vector<Demand>& demands);

bool is_worth_inlining(const Program& program, const LoopNest& definition,
                       const std::vector<Demand>& demands);

// Whether `grown` has only a few cheap operations more than `nest`, and no more loads.
bool is_cheap_addition(const LoopNest& nest, const LoopNest& grown);

// Whether a costly map of each of a reduction's short rows is faster by itself. On a CPU it then
// fills packs, where the reduction would run it on one lane.
bool is_faster_in_packs(const Device& device, const LoopNest& reduction, const LoopNest& map);

// Whether the nest sums the taps of a padded window, as a convolution or its gradients do. That is
// too much work to repeat, and needs a tiling of its own.
bool is_filter(const LoopNest& nest);

// Nominal bytes moved, by buffer.
using Traffic = std::map<BufferId, double>;

Traffic traffic_by_buffer(const Program& program, const LoopNest& nest);

}  // namespace ferrite
