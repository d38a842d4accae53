// Text files that may be gzipped, a line at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "parallel/status.h"

namespace tessera {

struct Line {
  // Such as "a.a3m:7: ...".
  template <typename... Pieces>
  absl::Status Error(const Pieces&... pieces) const {
    return BadInput(Printable(file), ":", number, ": ", pieces...);
  }

  std::string_view file;
  int64_t number = 0;  // From 1.
  std::string_view text;
};

// Stops at the first error, also of `visit`. A line ends with LF, CRLF or CR, and may have 64 MiB.
// It comes without a byte order mark, NULs at either end, or trailing spaces.
absl::Status ForEachLine(const std::string& file,
                         const std::function<absl::Status(const Line&)>& visit);

// The first character that is no space, or NUL if there is none.
absl::StatusOr<char> FirstCharacterOf(const std::string& file);

}  // namespace tessera
