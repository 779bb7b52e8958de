#pragma once

#include "run/target.h"
#include "testing/samples.h"

namespace ferrite::testing {

struct Coverage {
  Search search = Search::Wide;  // how many of the target's tilings to try
  bool unaligned = true;         // also with nothing assumed, on unaligned pointers
  bool open_rows = true;         // also with no bound on a symbolic row's length
};

// Holds a target that runs on host memory to the interpreter. It is asked for tilings at each of
// the sample's shapes, and each tiling then runs at every shape that its workload admits. Returns
// the first failure, with all that is needed to study it, or nothing:
//
//   EXPECT_EQ(check_target(*target, sample("softmax")), "");
std::string check_target(const Target& target, const Sample& sample, const Coverage& coverage = {});

}  // namespace ferrite::testing
