#pragma once

#include <cstdint>
#include <set>
#include <string>

namespace ferrite {

enum class Search : uint8_t { None, Quick, Wide };

// The user's options that the core acts on, already validated.
struct Options {
  bool upcast_to_fp32 = true;
  Search search = Search::Quick;
  bool tune_ahead = false;
  bool deterministic = false;
  std::set<std::string, std::less<>> disabled{};

  bool allows(std::string_view name) const { return !disabled.contains(name); }
};

}  // namespace ferrite
