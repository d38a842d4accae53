// Our parsers of users' files, each with what must hold for any input.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tessera {

struct Parser {
  std::string_view name;
  std::vector<std::string> (*seeds)();  // Inputs that it accepts.
  // Returns whether it accepts the input, and throws if the result or the error is unsound. It
  // writes files in the current folder.
  bool (*check)(std::string_view input);
};

const std::vector<Parser>& Parsers();

}  // namespace tessera
