#pragma once

#include <concepts>
#include <string>
#include <string_view>

namespace ferrite {

inline void append(std::string& out, std::string_view text) { out += text; }

template <std::integral T>
void append(std::string& out, T number) {
  out += std::to_string(number);
}

// Concatenates strings, integers and anything else with an `append` overload.
template <typename... Parts>
std::string cat(const Parts&... parts) {
  std::string out;
  (append(out, parts), ...);
  return out;
}

template <typename Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string out;
  bool first = true;
  for (const auto& item : items) {
    if (!first) out += separator;
    append(out, item);
    first = false;
  }
  return out;
}

}  // namespace ferrite
