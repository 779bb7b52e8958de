#pragma once

#include <functional>
#include <string>

namespace ferrite::testing {

template <typename Error>
std::string message_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "nothing was thrown";
}

}  // namespace ferrite::testing
