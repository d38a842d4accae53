// What a run prints. Only the first rank prints, but every rank logs. A reader that has stalled
// holds nothing up: the text waits until it reads on, or the Console ends.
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

  // Each line is made Printable, so that no name in it can break it or command the terminal.
  void Say(std::string_view line, std::source_location where = std::source_location::current());
  void SayLines(std::string_view text,
                std::source_location where = std::source_location::current());

  // On a terminal, one line that is rewritten. Elsewhere, a plain line every few seconds. With
  // `keep`, this line is shown for certain, and stays.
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
