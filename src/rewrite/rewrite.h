#pragma once

#include <map>

#include "graph/graph.h"
#include "support/options.h"

namespace ferrite {

using RewriteCounts = std::map<std::string, int>;

// Applies the rules and shares repeated work. A value is replaced only where no one could tell:
// by one of the same layout, and never if it is returned or either is mutated.
RewriteCounts rewrite(Graph& graph, const Options& options);

// What `disable` accepts.
std::vector<std::string> rewrite_names();

}  // namespace ferrite
