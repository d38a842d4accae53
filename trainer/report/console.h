// A run's output on stdout. Only the first rank prints, but every rank logs. A stalled reader of
// stdout does not block training: the text is buffered until the reader continues, and the
// destructor waits for that.
#pragma once

#include <chrono>
#include <optional>
#include <source_location>
#include <string>
#include <string_view>

namespace tessera {

class Console {
 public:
  explicit Console(int rank);
  Console(const Console&) = delete;
  Console& operator=(const Console&) = delete;
  ~Console();

  // Each line goes through Printable, so that a name in it cannot add line breaks or terminal
  // escape codes.
  void Say(std::string_view line, std::source_location where = std::source_location::current());
  void SayLines(std::string_view text,
                std::source_location where = std::source_location::current());

  // On a terminal, rewrites one line in place. Elsewhere, prints a plain line every few seconds.
  // With `keep`, this line is always shown, and is not overwritten.
  void Progress(std::string_view line, bool keep);

 private:
  void EndOpenLine();
  void Flush(bool waits);

  bool prints_;
  bool terminal_;
  bool line_is_open_ = false;
  std::string backlog_;
  std::optional<std::chrono::steady_clock::time_point> last_shown_;
};

}  // namespace tessera
