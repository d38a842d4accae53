// Turns an exception into a status, where one rank's failure should leave all ranks able to save.
#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <string>

#include "absl/status/status.h"

namespace tessera {

// Without the stack that libtorch's exceptions carry.
inline std::string MessageOf(const std::exception& error) {
  const auto* const with_stack = dynamic_cast<const c10::Error*>(&error);
  return with_stack != nullptr ? with_stack->what_without_backtrace() : error.what();
}

// `action` returns a Status or a StatusOr, and must make no collective.
template <typename Action>
auto Catching(const Action& action) -> decltype(action()) {
  try {
    return action();
  } catch (const std::exception& error) {
    return absl::InternalError(MessageOf(error));
  }
}

}  // namespace tessera
