#pragma once

#include "ir/body.h"

namespace ferrite::cuda {

// The constant c, if the body uses these two values only through first + c * second.
std::optional<double> factor_of_second(const Body& body, OpId first, OpId second);

}  // namespace ferrite::cuda
