// Where a textproto names its fields. It is lexical, so it works on a text that does not parse.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tessera {

struct FieldLocation {
  std::string path;  // Such as "model.llama.dim". The type of an Any is no part of it.
  int line = 0;      // Both from 0, as protobuf counts them.
  int column = 0;
};

std::vector<FieldLocation> FindFieldLocations(std::string_view text);

}  // namespace tessera
