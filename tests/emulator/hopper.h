#pragma once

#include "interface.h"

namespace emulator {

// The copy engine, its barriers and wgmma, with the layouts of the PTX manual. What is asynchronous
// happens at the worst time: a load at once, and a store or a product only when it is waited for.
const Hopper& hopper();

// Whether stores or products were left that nothing had waited for. Forgets them.
bool drop_pending_work();

}  // namespace emulator
