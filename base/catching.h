// Turns an exception into a status, for code in which one rank's failure should still leave all
// ranks able to save a checkpoint.
#pragma once

#include <c10/util/Exception.h>

#include <exception>
#include <string>

#include "absl/status/status.h"

namespace tessera {

// Returns the exception's message, without the stack trace that libtorch's exceptions carry.
inline std::string MessageOf(const std::exception& error) {
  const auto* const with_stack = dynamic_cast<const c10::Error*>(&error);
  return with_stack != nullptr ? with_stack->what_without_backtrace() : error.what();
}

// Runs `action`, which returns a Status or a StatusOr, and turns an exception into a kInternal
// error. `action` must not call a collective.
template <typename Action>
auto Catching(const Action& action) -> decltype(action()) {
  try {
    return action();
  } catch (const std::exception& error) {
    return absl::InternalError(MessageOf(error));
  }
}

}  // namespace tessera
