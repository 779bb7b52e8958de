#pragma once

#include "ir/target_info.h"

// Rewrites of results that no one can observe: see `Editor::is_removable`.
namespace ferrite {

int drop_redundant_copies(Graph& graph, const TargetInfo& target_info);

// Drops a cast to a type that holds every value, and the cast back.
int drop_cast_round_trips(Graph& graph, const TargetInfo& target_info);

// Closes the gaps in a result that only kernels read, such as a copy that was traced with the
// strides of a slice. It can then be inlined.
int make_temporaries_dense(Graph& graph, const TargetInfo& target_info);

// Computes equal values once. Equal views are shared too, but not counted.
int share_common_subexpressions(Graph& graph, const TargetInfo& target_info);

}  // namespace ferrite
