// The memory that the ranks of a group share on one host, and how they wait for each other in it.
//
// The memory is an anonymous file (memfd) that member 0 creates and the others open through /proc,
// which only the same user may do. It has no name, so nothing is left when the last rank exits. It
// holds a Seat and two data slots for each member, a Mailbox for each ordered pair of members, and
// the Window's buffers.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "absl/status/statusor.h"
#include "parallel/backend.h"
#include "parallel/backends/window.h"

namespace tessera {

class Segment {
 public:
  // The state that a member publishes to its peers. Collectives proceed in rounds, and the slots
  // and headings are double-buffered by round. A member that has seen all members finish writing
  // round n knows that they have finished reading round n - 1, and may overwrite that round's
  // buffers.
  struct alignas(64) MemberState {
    std::atomic<uint64_t> rounds_written;
    std::atomic<bool> left;
    int pid;
    const std::byte* mapped_at;  // The segment's address in the member's own process.
    bool reads_peers;            // Whether Linux lets the member use ReadFrom.
    struct CallHeader {
      int64_t rounds;
      std::array<char, 120> call;
    };
    alignas(64) std::array<CallHeader, 2> headings;
  };

  // Carries messages from one member to another, a piece at a time.
  struct alignas(64) Mailbox {
    std::atomic<bool> full;
    int64_t message_bytes;
    alignas(64) std::array<std::byte, 128 << 10> piece;
  };

  // A collective: all members call it together, and all get an error if any cannot map the memory.
  // With `spin`, a wait polls briefly before it sleeps, which pays only if every rank has a core.
  static absl::StatusOr<std::unique_ptr<Segment>> Join(c10d::Store& store, Membership membership,
                                                       bool spin);

  // Tells the peers that this member has left.
  ~Segment();

  const Membership& membership() const { return membership_; }
  int64_t slot_bytes() const { return slot_bytes_; }

  const std::shared_ptr<Window>& window() const { return window_; }

  MemberState& seat(int member) const;
  std::byte* slot(int member, uint64_t round) const;
  Mailbox& mailbox(int from, int to) const;

  // Copies into `target` from `address` in the address space of `member`'s process. Throws if that
  // fails or the member has left.
  void ReadFrom(int member, const std::byte* address, std::span<std::byte> target) const;

  // Blocks until `awaited`, which lists the members still being waited for, returns an empty list.
  // Throws at the timeout, or if one of those members has left or died.
  void WaitFor(const std::function<std::vector<int>()>& awaited) const;

  // Wakes the members that sleep in WaitFor, so that they check their condition again.
  void Wake() const;

 private:
  struct Futex;

  Segment(Membership membership, bool spin);

  absl::Status Map(int fd);
  bool CanReadPeers() const;
  Futex& bell() const;

  Membership membership_;
  bool spin_;
  int64_t slot_bytes_;
  size_t slots_offset_;
  size_t mailboxes_offset_;
  size_t bytes_;
  std::shared_ptr<std::byte> memory_;
  std::shared_ptr<Window> window_;
};

}  // namespace tessera
