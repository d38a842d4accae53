// libFuzzer's entry points, for the parser that TESSERA_PARSER names. tools/ci/fuzz.sh runs it.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <string>

#include "tests/fuzz/parsers.h"

namespace {

const tessera::Parser* parser = nullptr;

}  // namespace

// Writes the seeds into the folder "corpus".
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** /*argv*/) {
  const char* const name = std::getenv("TESSERA_PARSER");
  const auto found =
      std::ranges::find(tessera::Parsers(), name == nullptr ? "" : name, &tessera::Parser::name);
  if (found == tessera::Parsers().end()) {
    std::cerr << "TESSERA_PARSER must name a parser of tests/fuzz/parsers.cc.\n";
    std::exit(2);
  }
  parser = &*found;
  for (int number = 0; const std::string& seed : parser->seeds()) {
    std::ofstream("corpus/seed-" + std::to_string(number++), std::ios::binary) << seed;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  parser->check({reinterpret_cast<const char*>(data), size});
  return 0;
}
