#include "trainer/report/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_format.h"
#include "trainer/report/log.h"

namespace tessera {
namespace {

using std::chrono_literals::operator""ms;

bool IsTerminal() {
  const char* const kind = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

// A line that wraps cannot be rewritten.
std::string_view Fitted(std::string_view line) {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0
             ? line.substr(0, size.ws_col - 1)
             : line;
}

}  // namespace

Console::Console(int rank) : prints_(rank == 0), terminal_(IsTerminal()) {}

Console::~Console() { EndOpenLine(); }

void Console::Say(std::string_view text, std::source_location where) {
  Log(text, where);
  if (!prints_) return;
  EndOpenLine();
  absl::PrintF("%s\n", text);
  std::fflush(stdout);
}

void Console::Progress(std::string_view line, bool keep) {
  Log(line);
  const auto now = std::chrono::steady_clock::now();
  if (!prints_ || (!keep && last_shown_ && now - *last_shown_ < (terminal_ ? 100ms : 5000ms))) {
    return;
  }
  last_shown_ = now;
  line_is_open_ = terminal_ && !keep;
  absl::PrintF("%s%s%s", terminal_ ? "\r\033[K" : "", line_is_open_ ? Fitted(line) : line,
               line_is_open_ ? "" : "\n");
  std::fflush(stdout);
}

void Console::EndOpenLine() {
  if (!std::exchange(line_is_open_, false)) return;
  std::putchar('\n');
  std::fflush(stdout);
}

}  // namespace tessera
