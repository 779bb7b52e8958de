#pragma once

#include <stdexcept>

#include "support/text.h"

namespace ferrite {

// The user's program or machine is at fault; the message says how.
struct UserError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Raised in Python as IndexError.
struct IndexError : UserError {
  using UserError::UserError;
};

// A compiler refused generated code, for which either may be at fault.
struct BuildError : UserError {
  using UserError::UserError;
};

// Ferrite is at fault.
struct InternalError : std::logic_error {
  explicit InternalError(const std::string& what)
      : std::logic_error("internal error in Ferrite: " + what) {}
};

}  // namespace ferrite

#define FERRITE_ASSERT(condition, ...)                                            \
  do {                                                                            \
    if (!(condition)) {                                                           \
      throw ::ferrite::InternalError(                                             \
          ::ferrite::cat("expected " #condition __VA_OPT__(": ", ) __VA_ARGS__)); \
    }                                                                             \
  } while (false)
