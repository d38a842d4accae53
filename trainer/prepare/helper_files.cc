#include "trainer/prepare/helper_files.h"

namespace tessera {

const std::map<std::string_view, std::string_view>& HelperFiles() {
  static const auto* const files = new std::map<std::string_view, std::string_view>{
#include "trainer/prepare/helper_files.inc"
  };
  return *files;
}

}  // namespace tessera
