// Runs a program as a user would, for end-to-end tests.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

namespace tessera {

struct Outcome {
  int status = 0;  // The exit status, or minus the signal that ended it.
  std::string out;
  std::string err;
};

class Process {
 public:
  // The program starts in `folder`, and sees no GPU. Its environment is only `environment`, as
  // NAME=VALUE, and the sanitizers' options.
  Process(std::vector<std::string> command, const std::filesystem::path& folder,
          std::vector<std::string> environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();  // Kills the program if it is still running.

  pid_t pid() const { return pid_; }
  std::vector<pid_t> Children() const;  // In the order of their ids.
  bool HasEnded() const;
  std::string ErrorsSoFar() const;
  Outcome Wait();

 private:
  pid_t pid_ = 0;
  int out_;
  int err_;
};

std::string ReadText(const std::filesystem::path& file);

// Mounts a tmpfs that only this process and its children see, if the system allows that. The
// process must have one thread.
bool MountOwnDisk(const std::filesystem::path& folder, const std::string& options);

// Returns an unused TCP port on the loopback interface.
int FreePort();

}  // namespace tessera
