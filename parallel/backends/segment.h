// The memory that the ranks of a group share on one host, and how they wait for each other in it.
//
// The memory is an anonymous file (memfd) that the first member makes and the others open through
// /proc, which only its user may do. It has no name, so nothing is left when the last rank ends.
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
  // What a member publishes. Collectives go in rounds, and consecutive rounds take turns with the
  // two copies: whoever has seen all members finish writing round n knows that they have finished
  // reading round n - 1, and may overwrite it.
  struct alignas(64) Seat {
    std::atomic<uint64_t> rounds_written;
    std::atomic<bool> left;
    int pid;
    const std::byte* mapped_at;  // In its own process.
    bool reads_peers;            // Whether the kernel lets it use ReadFrom.
    struct Heading {
      int64_t rounds;
      std::array<char, 120> call;
    };
    alignas(64) std::array<Heading, 2> headings;
  };

  // Carries messages from one member to another, a piece at a time.
  struct alignas(64) Mailbox {
    std::atomic<bool> full;
    int64_t message_bytes;
    alignas(64) std::array<std::byte, 128 << 10> piece;
  };

  // All members call it together, and all get an error if any cannot map the memory. With `spin`, a
  // wait polls for a moment before it sleeps, which pays only if every rank has a core.
  static absl::StatusOr<std::unique_ptr<Segment>> Join(c10d::Store& store, Membership membership,
                                                       bool spin);

  // Tells the peers that this member has left.
  ~Segment();

  const Membership& membership() const { return membership_; }
  int64_t slot_bytes() const { return slot_bytes_; }

  const std::shared_ptr<Window>& window() const { return window_; }

  Seat& seat(int member) const;
  std::byte* slot(int member, uint64_t round) const;
  Mailbox& mailbox(int from, int to) const;

  // Copies from an address in a member's own process.
  void ReadFrom(int member, const std::byte* address, std::span<std::byte> target) const;

  // Returns when `awaited` gives no member. Throws at the timeout, or if one of them has gone.
  void WaitFor(const std::function<std::vector<int>()>& awaited) const;

  // Wakes the members in WaitFor, to look again.
  void Wake() const;

 private:
  struct Bell;

  Segment(Membership membership, bool spin);

  absl::Status Map(int fd);
  bool CanReadPeers() const;
  Bell& bell() const;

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
