// The Python helpers and their installer. They are compiled in, so that any trainer binary has
// them, wherever it is copied.
#pragma once

#include <map>
#include <string_view>

namespace tessera {

// Each file's text, by its name.
const std::map<std::string_view, std::string_view>& HelperFiles();

}  // namespace tessera
