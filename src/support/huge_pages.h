#pragma once

#include <cstdint>

namespace ferrite {

// Asks Linux to back host memory that is about to be written whole with huge pages. A large block
// comes fresh from the system, and a fault for each small page costs ten times the writing.
void prefer_huge_pages(void* data, int64_t bytes);

}  // namespace ferrite
