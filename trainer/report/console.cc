#include "trainer/report/console.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/files.h"
#include "parallel/status.h"
#include "trainer/report/log.h"

namespace tessera {
namespace {

using std::chrono_literals::operator""ms;

bool IsTerminal() {
  const char* const kind = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

// Cuts a line to the terminal's width, as a line that wraps cannot be rewritten.
std::string_view Fitted(std::string_view line) {
  winsize size{};
  return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0
             ? line.substr(0, size.ws_col - 1)
             : line;
}

}  // namespace

Console::Console(int rank) : prints_(rank == 0), terminal_(IsTerminal()) {}

Console::~Console() {
  EndOpenLine();
  Flush(/*waits=*/true);
}

void Console::Say(std::string_view line, std::source_location where) {
  const std::string shown = Printable(line);
  Log(shown, where);
  if (!prints_) return;
  EndOpenLine();
  absl::StrAppend(&backlog_, shown, "\n");
  Flush(/*waits=*/false);
}

void Console::SayLines(std::string_view text, std::source_location where) {
  for (const std::string_view line : absl::StrSplit(text, '\n')) Say(line, where);
}

void Console::Progress(std::string_view line, bool keep) {
  Log(line);
  Flush(/*waits=*/false);
  const auto now = std::chrono::steady_clock::now();
  const bool is_early = last_shown_ && now - *last_shown_ < (terminal_ ? 100ms : 5000ms);
  if (!prints_ || (!keep && (is_early || !backlog_.empty()))) return;
  last_shown_ = now;
  line_is_open_ = terminal_ && !keep;
  absl::StrAppend(&backlog_, terminal_ ? "\r\033[K" : "", line_is_open_ ? Fitted(line) : line,
                  line_is_open_ ? "" : "\n");
  Flush(/*waits=*/false);
}

void Console::EndOpenLine() {
  if (std::exchange(line_is_open_, false)) backlog_ += '\n';
}

void Console::Flush(bool waits) {
  while (!backlog_.empty() && (waits || CanWrite(STDOUT_FILENO))) {
    const size_t count = std::min<size_t>(backlog_.size(), PIPE_BUF);
    std::fwrite(backlog_.data(), 1, count, stdout);
    std::fflush(stdout);
    backlog_.erase(0, count);
  }
}

}  // namespace tessera
