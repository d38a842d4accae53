// When one rank fails, the others soon do too. This lets only the first of them say why.
#pragma once

#include <string_view>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace tessera {

// Whether this rank is to print its `failure`. If the store does not answer, each is. It returns
// within 3 s, and for the others only after the first has had time to print.
bool IsFirstFailure(const c10::intrusive_ptr<c10d::Store>& store, std::string_view failure);

}  // namespace tessera
