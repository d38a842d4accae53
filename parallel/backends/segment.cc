#include "parallel/backends/segment.h"

#include <c10/util/error.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstring>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>

#include "absl/base/config.h"
#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "parallel/backends/window.h"
#include "parallel/status.h"
#include "parallel/timeout.h"

namespace tessera {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int64_t kPage = 4096;
constexpr int64_t kSlotBytes = 1 << 20;
constexpr auto kSpin = std::chrono::microseconds(300);
constexpr auto kLookForDeadPeersEvery = std::chrono::milliseconds(100);

bool ProcessHasEnded(int pid) {
  constexpr int kPidfdOpen = 434;  // Newer than the sysroot's headers.
  const int fd = static_cast<int>(syscall(kPidfdOpen, pid, 0));
  if (fd < 0) return errno == ESRCH;  // Before Linux 5.3, only the timeout detects a dead peer.
  pollfd request{.fd = fd, .events = POLLIN};
  const bool ended = poll(&request, 1, 0) == 1;
  close(fd);
  return ended;
}

bool ReadProcess(int pid, const std::byte* address, std::span<std::byte> target) {
  while (!target.empty()) {
    const iovec to{target.data(), target.size()};
    const iovec from{const_cast<std::byte*>(address), target.size()};
    const ssize_t count = process_vm_readv(pid, &to, 1, &from, 1, 0);
    if (count <= 0) return false;
    address += count;
    target = target.subspan(count);
  }
  return true;
}

}  // namespace

struct alignas(64) Segment::Futex {
  std::atomic<uint32_t> rings;  // A futex.
  std::atomic<uint32_t> sleepers;
};

Segment::Segment(Membership membership, bool spin)
    : membership_(std::move(membership)),
      spin_(spin),
      slot_bytes_(std::max(kSlotBytes, membership_.size() * kPage)) {
  const size_t size = membership_.size();
  slots_offset_ = sizeof(Futex) + size * sizeof(MemberState);
  mailboxes_offset_ = slots_offset_ + size * 2 * slot_bytes_;
  bytes_ = mailboxes_offset_ + size * size * sizeof(Mailbox);  // Unused pages cost nothing.
}

absl::StatusOr<std::unique_ptr<Segment>> Segment::Join(c10d::Store& store, Membership membership,
                                                       bool spin) {
  std::unique_ptr<Segment> segment(new Segment(std::move(membership), spin));
  const Membership& group = segment->membership_;
  int fd = -1;
  const absl::Cleanup close_file = [&] {
    if (fd >= 0) close(fd);
  };
  absl::Status status;
  if (group.index == 0) {
    fd = memfd_create("tessera", MFD_CLOEXEC);
    if (fd < 0 || fchmod(fd, S_IRUSR | S_IWUSR) != 0 ||
        ftruncate(fd, static_cast<off_t>(segment->bytes_)) != 0) {
      status = absl::ErrnoToStatus(errno, "making shared memory, which ulimit -f limits too");
    }
    // A peer that mapped a file without its size would die of a bus error.
    store.set("path", status.ok() ? absl::StrCat("/proc/", getpid(), "/fd/", fd) : "");
  } else {
    const std::string path = store.get_to_str("path");
    fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (fd < 0) status = absl::ErrnoToStatus(errno, absl::StrCat("opening ", path));
  }
  if (status.ok()) status = segment->Map(fd);

  store.set(absl::StrCat("mapped/", group.index), status.ToString());
  absl::Status first_error;
  for (int member = 0; member < group.size(); ++member) {
    const std::string result = store.get_to_str(absl::StrCat("mapped/", member));
    if (result == "OK") continue;
    first_error.Update(absl::UnavailableError(
        absl::StrCat("Rank ", group.ranks[member], " cannot use shared memory: ", result)));
  }
  if (!first_error.ok()) return first_error;
  segment->seat(group.index).reads_peers = segment->CanReadPeers();
  return segment;
}

absl::Status Segment::Map(int fd) {
  TESSERA_ASSIGN_OR_RETURN(memory_, MapShared(fd, 0, static_cast<int64_t>(bytes_)));
  seat(membership_.index).pid = getpid();
  seat(membership_.index).mapped_at = memory_.get();
  window_ = std::make_shared<Window>(fd, bytes_, membership_.size(), membership_.index);
  return absl::OkStatus();
}

// Reading a peer's memory needs ptrace permission, which Yama or a seccomp filter may deny.
bool Segment::CanReadPeers() const {
  std::byte sample{};
  for (int member = 0; member < membership_.size(); ++member) {
    if (!ReadProcess(seat(member).pid, seat(member).mapped_at, {&sample, 1})) return false;
  }
  return true;
}

void Segment::ReadFrom(int member, const std::byte* address, std::span<std::byte> target) const {
#ifdef ABSL_HAVE_THREAD_SANITIZER
  // ThreadSanitizer cannot see the reads that the Linux kernel makes.
  if (seat(member).pid == getpid()) std::memcpy(target.data(), address, target.size());
#endif
  const bool was_read = ReadProcess(seat(member).pid, address, target);
  // A member that has given up waiting may have freed the memory that was just read.
  TORCH_CHECK(!seat(member).left && (was_read || errno != ESRCH), "rank ",
              membership_.ranks[member], " has left the group.");
  TORCH_CHECK(was_read, "cannot read the memory of rank ", membership_.ranks[member], ": ",
              c10::utils::str_error(errno));
}

Segment::~Segment() {
  if (memory_ == nullptr) return;
  seat(membership_.index).left = true;
  Wake();
}

Segment::Futex& Segment::bell() const { return *reinterpret_cast<Futex*>(memory_.get()); }

Segment::MemberState& Segment::seat(int member) const {
  return reinterpret_cast<MemberState*>(memory_.get() + sizeof(Futex))[member];
}

std::byte* Segment::slot(int member, uint64_t round) const {
  return memory_.get() + slots_offset_ +
         (2 * static_cast<uint64_t>(member) + round % 2) * slot_bytes_;
}

Segment::Mailbox& Segment::mailbox(int from, int to) const {
  return reinterpret_cast<Mailbox*>(memory_.get() +
                                    mailboxes_offset_)[from * membership_.size() + to];
}

void Segment::WaitFor(const std::function<std::vector<int>()>& awaited) const {
  const Clock::time_point start = Clock::now();
  while (spin_ && Clock::now() - start < kSpin) {
    if (awaited().empty()) return;
    std::this_thread::yield();
  }

  ++bell().sleepers;
  const absl::Cleanup wake_up = [this] { --bell().sleepers; };
  AwakeTime stopwatch;
  while (true) {
    const uint32_t rings = bell().rings;
    const std::vector<int> members = awaited();
    if (members.empty()) return;
    const Clock::duration waited = stopwatch.Read();

    std::vector<int> ranks;
    for (const int member : members) {
      ranks.push_back(membership_.ranks[member]);
      const bool gone = seat(member).left ||
                        (waited >= kLookForDeadPeersEvery && ProcessHasEnded(seat(member).pid));
      // Check again: the member may have done its part just before it left.
      if (gone && std::ranges::count(awaited(), member) > 0) {
        throw std::runtime_error(absl::StrCat("rank ", ranks.back(), " has left the group."));
      }
    }
    if (waited > membership_.timeout) {
      throw std::runtime_error(absl::StrCat(
          "timed out after ", std::chrono::duration<double>(membership_.timeout).count(),
          " s waiting for rank ", absl::StrJoin(ranks, ", "), "."));
    }
    const timespec nap{.tv_nsec = std::chrono::nanoseconds(kLookForDeadPeersEvery).count()};
    syscall(SYS_futex, &bell().rings, FUTEX_WAIT, rings, &nap, nullptr, 0);
  }
}

void Segment::Wake() const {
  ++bell().rings;
  if (bell().sleepers > 0) {
    syscall(SYS_futex, &bell().rings, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

}  // namespace tessera
