#pragma once

#include "compile.h"
#include "runtime/package/manifest.h"

namespace ferrite {

// Whether another process could find the operator of this name.
using IsFindable = std::function<bool(const std::string& name)>;

// For each input of a graph: its tensor, as in package::Source, and its packer if it has one.
using Sources = std::vector<std::pair<int, std::string>>;

// Builds all that any run of the graph may need, and adds it to the manifest. `example` has typical
// values of some symbols. Throws a UserError if a step could not run in another process.
// Unless the path `nvrtc` is empty, a GPU's kernels are stored as PTX; its target must be portable.
void add_specialization(package::Manifest& manifest, const Compiled& compiled, Framework& framework,
                        const std::map<int, int64_t>& example, std::vector<Expr> conditions,
                        const Sources& sources, const IsFindable& is_findable,
                        const std::string& nvrtc);

}  // namespace ferrite
