// Finds the line and column of each field in a textproto, for error messages. It only tokenizes, so
// it works on a text that does not parse.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tessera {

struct FieldLocation {
  std::string path;  // Such as "model.llama.dim". It omits the type URL of an Any.
  int line = 0;      // Both from 0, as protobuf counts them.
  int column = 0;
};

std::vector<FieldLocation> FindFieldLocations(std::string_view text);

}  // namespace tessera
