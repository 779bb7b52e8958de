#include "testing/samples.h"

#include "support/error.h"

namespace ferrite::testing {

const std::vector<Sample>& samples() {
  static const std::vector<Sample> all = [] {
    std::vector<Sample> list = map_samples();
    for (Sample& next : reduction_samples()) list.push_back(std::move(next));
    return list;
  }();
  return all;
}

const Sample& sample(std::string_view name) {
  for (const Sample& candidate : samples()) {
    if (candidate.name == name) return candidate;
  }
  throw InternalError(cat("there is no sample called ", name));
}

}  // namespace ferrite::testing
