// What a run prints. Only the first rank prints, but every rank logs.
#pragma once

#include <chrono>
#include <optional>
#include <source_location>
#include <string_view>

namespace tessera {

class Console {
 public:
  explicit Console(int rank);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  void Say(std::string_view text, std::source_location where = std::source_location::current());

  // On a terminal, one line that is rewritten. Elsewhere, a plain line every few seconds. With
  // `keep`, this line is shown for certain, and stays.
  void Progress(std::string_view line, bool keep);

 private:
  void EndOpenLine();

  bool prints_;
  bool terminal_;
  bool line_is_open_ = false;
  std::optional<std::chrono::steady_clock::time_point> last_shown_;
};

}  // namespace tessera
