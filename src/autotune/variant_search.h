#pragma once

#include <exception>

#include "codegen/target.h"
#include "runtime/variant.h"

namespace ferrite {

// What a kernel is made from.
struct Blueprint {
  std::string name;
  LoopNest nest;
  std::shared_ptr<Target> target;
  Options options;
  int batch = 1;  // as Assumptions has it
};

// A variant that is wanted, and then what came of it.
struct Request {
  const Blueprint* blueprint = nullptr;
  Workload workload;  // its search is the most effort allowed
  std::string label;  // names the bucket and its guards, in logs and on disk

  std::shared_ptr<const Variant> variant{};
  bool is_provisional = false;  // worth asking again on a stream that can be timed
  std::exception_ptr error{};   // set in place of the variant
};

// Chooses a tiling for each request: the one an earlier process found, the heuristic's, or the
// fastest of several on made-up data. All their kernels are built together.
void make_variants(std::span<Request> requests, void* stream, Host& host);

// Leaves in the cache the binaries that `make_variants` would build.
void build_candidates(std::span<Request> requests, Host& host);

}  // namespace ferrite
