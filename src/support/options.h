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
  bool allows_tf32 = false;  // in matmuls
  std::set<std::string, std::less<>> disabled{};
  bool freeze = false;  // what depends only on parameters may be computed once
  std::set<std::string, std::less<>> enabled{};  // although the target would not choose them
  // Whether eager's cast of too large a number to e4m3 gives 448. Older releases give NaN.
  bool saturates_e4m3 = false;

  bool may_time() const { return search != Search::None && !deterministic; }
  bool folds() const { return freeze && allows("constant_folding"); }
  bool allows(std::string_view name) const { return !disabled.contains(name); }
};

}  // namespace ferrite
