// Reads text files, plain or gzipped, a line at a time.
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
  // Returns an error that begins with this line's location, such as "a.a3m:7: ...".
  template <typename... Pieces>
  absl::Status Error(const Pieces&... pieces) const {
    return BadInput(Printable(file), ":", number, ": ", pieces...);
  }

  std::string_view file;
  int64_t number = 0;  // From 1.
  std::string_view text;
};

// Calls `visit` on each line, and stops at the first error, including one from `visit`. A line ends
// with LF, CRLF or CR, and may be up to 64 MiB long. It is stripped of a byte order mark, NULs at
// either end and trailing white space. Its text is valid only during the call.
absl::Status ForEachLine(const std::string& file,
                         const std::function<absl::Status(const Line&)>& visit);

// Returns the file's first character that is not white space, or NUL if there is none.
absl::StatusOr<char> FirstCharacterOf(const std::string& file);

}  // namespace tessera
