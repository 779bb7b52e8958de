#pragma once

#include <cstdlib>
#include <cstring>

namespace ferrite {

// Temporary: whether FERRITE_TRY names this variant.
inline bool tried(const char* name) {
  const char* given = std::getenv("FERRITE_TRY");
  return given != nullptr && std::strstr(given, name) != nullptr;
}

}  // namespace ferrite
