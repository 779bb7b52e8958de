#pragma once

#include "ir/program.h"

namespace ferrite {

// A reduction over several rows that needs a statistic of each, as a loss does of a softmax, cannot
// merge with the reduction that gives it. This splits it in two: one for each row, which can, and
// one of those results. Returns how many it split.
int reduce_by_rows(Program& program);

}  // namespace ferrite
