#include "tests/support/process.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <utility>

namespace tessera {
namespace {

std::vector<char*> Pointers(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) pointers[i] = words[i].data();
  return pointers;
}

std::string ReadBack(int fd) { return ReadText("/proc/self/fd/" + std::to_string(fd)); }

// The processes of a job share these files, and must not overwrite each other.
int NewOutputFile() {
  const int fd = memfd_create("output", MFD_CLOEXEC);
  fcntl(fd, F_SETFL, O_APPEND);
  return fd;
}

}  // namespace

Process::Process(std::vector<std::string> command, const std::filesystem::path& folder,
                 std::vector<std::string> environment)
    : out_(NewOutputFile()), err_(NewOutputFile()) {
  environment.emplace_back("CUDA_VISIBLE_DEVICES=");
  for (const std::string name : {"ASAN_OPTIONS", "TSAN_OPTIONS"}) {
    if (const char* const value = std::getenv(name.c_str()))
      environment.push_back(name + "=" + value);
  }
  const std::vector<char*> arguments = Pointers(command);
  const std::vector<char*> variables = Pointers(environment);
  pid_ = fork();
  if (pid_ < 0) throw std::runtime_error("Cannot start " + command[0]);
  if (pid_ > 0) return;
  dup2(out_, STDOUT_FILENO);
  dup2(err_, STDERR_FILENO);
  if (chdir(folder.c_str()) == 0) execve(arguments[0], arguments.data(), variables.data());
  _exit(127);
}

Process::~Process() {
  if (pid_ > 0 && kill(pid_, SIGKILL) == 0) waitpid(pid_, nullptr, 0);
  close(out_);
  close(err_);
}

std::vector<pid_t> Process::Children() const {
  const std::string parent = "\nPPid:\t" + std::to_string(pid_) + "\n";
  std::vector<pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    if (ReadText(entry.path() / "status").find(parent) != std::string::npos) {
      children.push_back(std::stoi(entry.path().filename()));
    }
  }
  std::ranges::sort(children);
  return children;
}

bool Process::HasEnded() const {
  siginfo_t info{};
  return waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid != 0;
}

std::string Process::ErrorsSoFar() const { return ReadBack(err_); }

Outcome Process::Wait() {
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), ReadBack(out_),
          ReadBack(err_)};
}

std::string ReadText(const std::filesystem::path& file) {
  std::ostringstream text;
  text << std::ifstream(file).rdbuf();
  return text.str();
}

bool MountOwnDisk(const std::filesystem::path& folder, const std::string& options) {
  static const bool may_mount = [] {
    const std::string user = std::to_string(getuid());
    const std::string group = std::to_string(getgid());
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS) != 0) return false;
    std::ofstream("/proc/self/setgroups") << "deny";
    std::ofstream("/proc/self/uid_map") << user << " " << user << " 1";
    std::ofstream("/proc/self/gid_map") << group << " " << group << " 1";
    return true;
  }();
  return may_mount && mount("tmpfs", folder.c_str(), "tmpfs", 0, options.c_str()) == 0;
}

int FreePort() {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  const int probe = socket(AF_INET, SOCK_STREAM, 0);
  const bool found = bind(probe, reinterpret_cast<sockaddr*>(&address), size) == 0 &&
                     getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size) == 0;
  close(probe);
  if (!found) throw std::runtime_error("Cannot find a free port");
  return ntohs(address.sin_port);
}

}  // namespace tessera
