#include "parallel/backends/shared_memory.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "parallel/backends/reduce.h"
#include "parallel/backends/segment.h"
#include "parallel/range.h"
#include "parallel/status.h"

namespace tessera {
namespace {

using Bytes = std::span<std::byte>;

constexpr int64_t kCacheLine = 64;
// Up to this size, an all-reduce in which every rank sums everything in one round beats a
// reduce-scatter followed by an all-gather.
constexpr int64_t kSmallAllReduceBytes = 32 << 10;
// Above this size, a block does not stay in the cache, and one copy with process_vm_readv beats two
// copies through a slot.
constexpr int64_t kLargeBlockBytes = 1 << 20;
constexpr int64_t kCachedPieceBytes = 256 << 10;

Bytes BytesOf(const at::Tensor& flat) {
  TORCH_CHECK(flat.is_cpu(), "shared memory carries CPU tensors, but this one is on ",
              flat.device());
  return {static_cast<std::byte*>(flat.data_ptr()), flat.nbytes()};
}

std::vector<Bytes> BlocksOf(const at::Tensor& flat, const std::vector<int64_t>& elements) {
  std::vector<Bytes> blocks;
  Bytes rest = BytesOf(flat);
  for (const int64_t count : elements) {
    blocks.push_back(rest.first(count * flat.element_size()));
    rest = rest.subspan(blocks.back().size());
  }
  return blocks;
}

// Returns piece number `index` of `bytes`. The piece is short or empty where the bytes run out.
Bytes Piece(Bytes bytes, int64_t index, int64_t piece_bytes) {
  const Range range =
      ClipTo({index * piece_bytes, (index + 1) * piece_bytes}, {0, std::ssize(bytes)});
  return bytes.subspan(range.begin, range.size());
}

int64_t MaxPieces(const std::vector<Bytes>& blocks, int64_t piece_bytes) {
  return CeilDiv(std::ssize(std::ranges::max(blocks, {}, &Bytes::size)), piece_bytes);
}

void Write(std::byte* target, Bytes source) {
  if (!source.empty()) std::memcpy(target, source.data(), source.size());
}

void Read(Bytes target, const std::byte* source) {
  if (!target.empty() && target.data() != source) std::memcpy(target.data(), source, target.size());
}

class SharedMemoryTransport final : public Transport {
 public:
  explicit SharedMemoryTransport(std::unique_ptr<Segment> segment)
      : segment_(std::move(segment)),
        self_(segment_->membership().index),
        size_(segment_->membership().size()),
        slot_bytes_(segment_->slot_bytes()),
        table_bytes_(RoundUp(size_ * int64_t{sizeof(int64_t)}, kCacheLine)),
        lane_bytes_((slot_bytes_ - table_bytes_) / std::max(1, size_ - 1) / kCacheLine *
                    kCacheLine) {}

  Lender GetLender() const override {
    return [window = segment_->window()](int64_t bytes) { return window->Next(bytes); };
  }

  void Execute(const Call& call) override {
    call_ = call.ToString();
    switch (call.kind) {
      case Call::Kind::kAllReduce:
        return AllReduce(call.output, call.op);
      case Call::Kind::kAllGather:
        return AllGather(BytesOf(call.input), BlocksOf(call.output, call.output_blocks));
      case Call::Kind::kReduceScatter:
        return ReduceScatter(call.input, call.input_blocks, call.output, call.op);
      case Call::Kind::kAllToAll:
        return AllToAll(BlocksOf(call.input, call.input_blocks),
                        BlocksOf(call.output, call.output_blocks));
      case Call::Kind::kBroadcast: {
        std::vector<Bytes> blocks(size_);
        blocks[call.root] = BytesOf(call.output);
        return AllGather(blocks[self_], blocks);
      }
      case Call::Kind::kExchange:
        return Exchange(call.sends, call.receives);
      case Call::Kind::kBarrier:
        return Barrier();
    }
  }

 private:
  // The messages still to go between this member and one peer, in one direction.
  struct Stream {
    std::deque<Bytes> messages;
    int64_t piece = 0;  // The next piece of the first message.
  };

  std::byte* Slot(int member) const { return segment_->slot(member, round_); }

  // When a slot holds different data for each peer, it starts with a table of block sizes, one for
  // each member. A "lane" of data for each peer follows the table.
  int64_t* Table(int member) const { return reinterpret_cast<int64_t*>(Slot(member)); }
  std::byte* Lane(int from, int to) const {
    return Slot(from) + table_bytes_ + (to < from ? to : to - 1) * lane_bytes_;
  }

  // Runs a collective in rounds. In each, `write` fills this member's slot and, once all members
  // have written, `read` may read any slot. There are as many rounds as the largest `rounds` of any
  // member, and at least one.
  template <typename WriteRound, typename ReadRound>
  void InRounds(int64_t rounds, WriteRound write, ReadRound read) {
    Segment::MemberState::CallHeader& heading = segment_->seat(self_).headings[round_ % 2];
    heading = {.rounds = rounds};
    call_.copy(heading.call.data(), heading.call.size() - 1);
    for (int64_t i = 0; i == 0 || i < rounds; ++i) {
      write(i);
      RoundBarrier();
      if (i == 0) rounds = AgreeOnRounds();
      read(i);
      ++round_;
    }
  }

  void RoundBarrier() const {
    const auto late = [this] {
      std::vector<int> members;
      for (int member = 0; member < size_; ++member) {
        if (segment_->seat(member).rounds_written <= round_) members.push_back(member);
      }
      return members;
    };
    segment_->seat(self_).rounds_written = round_ + 1;
    if (late().empty()) {
      segment_->Wake();  // The last member to arrive wakes the others.
    } else {
      segment_->WaitFor(late);
    }
  }

  int64_t AgreeOnRounds() const {
    const auto& own = segment_->seat(self_).headings[round_ % 2];
    int64_t rounds = 0;
    for (int member = 0; member < size_; ++member) {
      const auto& other = segment_->seat(member).headings[round_ % 2];
      TORCH_CHECK(other.call == own.call, "rank ", WorldRank(member),
                  " made a different call: ", other.call.data(), ".");
      rounds = std::max(rounds, other.rounds);
    }
    return rounds;
  }

  int WorldRank(int member) const { return segment_->membership().ranks[member]; }

  void CheckSize(int sender, int64_t sent, Bytes expected) const {
    TORCH_CHECK(sent == std::ssize(expected), "rank ", WorldRank(sender), " sent ", sent,
                " bytes where ", expected.size(), " were expected.");
  }

  // If the blocks are large and every member may read its peers' memory, calls `read` with the
  // address of each member's `own` in that member's process, waits until all have finished reading,
  // and returns true. Otherwise returns false, and the caller must use the slots.
  template <typename ReadPeers>
  bool InPlace(Bytes own, const std::vector<Bytes>& blocks, ReadPeers read) {
    if (!in_place_ || MaxPieces(blocks, kLargeBlockBytes) < 2) return false;
    std::vector<const std::byte*> places(size_);
    InRounds(
        1, [&](int64_t) { *reinterpret_cast<const std::byte**>(Slot(self_)) = own.data(); },
        [&](int64_t) {
          for (int member = 0; member < size_; ++member) {
            places[member] = *reinterpret_cast<const std::byte**>(Slot(member));
            in_place_ &= segment_->seat(member).reads_peers;
          }
        });
    if (!in_place_) return false;
    read(places);
    Barrier();
    return true;
  }

  void Barrier() {
    InRounds(1, [](int64_t) {}, [](int64_t) {});
  }

  void AllGather(Bytes own, const std::vector<Bytes>& blocks) {
    const auto read_peers = [&](const std::vector<const std::byte*>& places) {
      Read(blocks[self_], own.data());
      for (int member = 0; member < size_; ++member) {
        if (member != self_) segment_->ReadFrom(member, places[member], blocks[member]);
      }
    };
    if (InPlace(own, blocks, read_peers)) return;
    InRounds(
        MaxPieces(blocks, slot_bytes_),
        [&](int64_t i) {
          const Bytes piece = Piece(own, i, slot_bytes_);
          Write(Slot(self_), piece);
          Read(Piece(blocks[self_], i, slot_bytes_), piece.data());
        },
        [&](int64_t i) {
          for (int member = 0; member < size_; ++member) {
            if (member != self_) Read(Piece(blocks[member], i, slot_bytes_), Slot(member));
          }
        });
  }

  void WriteLanes(const std::vector<Bytes>& blocks, int64_t i) const {
    for (int member = 0; member < size_; ++member) {
      Table(self_)[member] = std::ssize(blocks[member]);
      if (member != self_) Write(Lane(self_, member), Piece(blocks[member], i, lane_bytes_));
    }
  }

  // Returns the address of piece `i` of the block that `member` sends to this member.
  const std::byte* Incoming(int member, Bytes own_block, int64_t i) const {
    return member == self_ ? Piece(own_block, i, lane_bytes_).data() : Lane(member, self_);
  }

  void AllToAll(const std::vector<Bytes>& inputs, const std::vector<Bytes>& outputs) {
    InRounds(
        MaxPieces(inputs, lane_bytes_), [&](int64_t i) { WriteLanes(inputs, i); },
        [&](int64_t i) {
          for (int member = 0; member < size_; ++member) {
            CheckSize(member, Table(member)[self_], outputs[member]);
            Read(Piece(outputs[member], i, lane_bytes_), Incoming(member, inputs[self_], i));
          }
        });
  }

  void ReduceScatter(const at::Tensor& input, const std::vector<int64_t>& elements,
                     const at::Tensor& output, ReduceOp op) {
    const std::vector<Bytes> blocks = BlocksOf(input, elements);
    std::vector<const void*> sources(size_);
    const auto reduce = [&](int64_t i, int64_t piece_bytes) {
      const Bytes target =
          Piece(BytesOf(output), i, piece_bytes / input.element_size() * output.element_size());
      ReduceInto(target.data(), output.scalar_type(), sources, input.scalar_type(),
                 std::ssize(target) / output.element_size(), op);
    };
    // The peers' pieces land in this member's next slot, which nobody else reads before a barrier.
    const auto read_peers = [&](const std::vector<const std::byte*>& places) {
      const int64_t piece_bytes = std::min(kCachedPieceBytes, lane_bytes_);
      for (int64_t i = 0; i < CeilDiv(std::ssize(blocks[self_]), piece_bytes); ++i) {
        const Bytes own = Piece(blocks[self_], i, piece_bytes);
        for (int member = 0; member < size_; ++member) {
          sources[member] = member == self_ ? own.data() : Lane(self_, member);
          if (member == self_) continue;
          segment_->ReadFrom(member, places[member] + (own.data() - blocks[0].data()),
                             {Lane(self_, member), own.size()});
        }
        reduce(i, piece_bytes);
      }
    };
    if (InPlace(BytesOf(input), blocks, read_peers)) return;
    InRounds(
        MaxPieces(blocks, lane_bytes_), [&](int64_t i) { WriteLanes(blocks, i); },
        [&](int64_t i) {
          for (int member = 0; member < size_; ++member) {
            sources[member] = Incoming(member, blocks[self_], i);
          }
          reduce(i, lane_bytes_);
        });
  }

  void AllReduce(const at::Tensor& flat, ReduceOp op) {
    const Bytes bytes = BytesOf(flat);
    if (std::ssize(bytes) > (size_ > 2 ? kSmallAllReduceBytes : 2 * kLargeBlockBytes)) {
      const std::vector<int64_t> elements = SplitSizes(flat.numel(), size_);
      const at::Tensor own = flat.split_with_sizes(elements)[self_];
      ReduceScatter(flat, elements, own, op);
      AllGather(BytesOf(own), BlocksOf(flat, elements));
      return;
    }
    std::vector<const void*> sources(size_);
    InRounds(
        MaxPieces({bytes}, slot_bytes_),
        [&](int64_t i) { Write(Slot(self_), Piece(bytes, i, slot_bytes_)); },
        [&](int64_t i) {
          const Bytes target = Piece(bytes, i, slot_bytes_);
          for (int member = 0; member < size_; ++member) {
            sources[member] = member == self_ ? target.data() : Slot(member);
          }
          ReduceInto(target.data(), flat.scalar_type(), sources, flat.scalar_type(),
                     std::ssize(target) / flat.element_size(), op);
        });
  }

  // Moves one piece of the stream's first message, if the mailbox is ready: empty for a send, or
  // full for a receive.
  void Advance(int peer, bool sending, Stream& stream) const {
    Segment::Mailbox& box = Box(peer, sending);
    if (stream.messages.empty() || box.full == sending) return;
    const Bytes message = stream.messages.front();
    const Bytes piece = Piece(message, stream.piece, std::ssize(box.piece));
    if (sending) {
      box.message_bytes = std::ssize(message);
      Write(box.piece.data(), piece);
    } else {
      CheckSize(peer, box.message_bytes, message);
      Read(piece, box.piece.data());
    }
    box.full = sending;
    segment_->Wake();
    if (++stream.piece * std::ssize(box.piece) >= std::ssize(message)) {
      stream.messages.pop_front();
      stream.piece = 0;
    }
  }

  Segment::Mailbox& Box(int peer, bool sending) const {
    return sending ? segment_->mailbox(self_, peer) : segment_->mailbox(peer, self_);
  }

  void Exchange(const std::vector<Message>& sends, const std::vector<Message>& receives) const {
    std::map<std::pair<int, bool>, Stream> streams;  // By peer, and whether it is a send.
    for (const auto& [tensor, peer] : sends) {
      streams[{peer, true}].messages.push_back(BytesOf(tensor));
    }
    for (const auto& [tensor, peer] : receives) {
      streams[{peer, false}].messages.push_back(BytesOf(tensor));
    }
    while (!streams.empty()) {
      segment_->WaitFor([&] {
        std::vector<int> peers;
        for (const auto& [key, stream] : streams) {
          if (Box(key.first, key.second).full != key.second) return std::vector<int>();
          peers.push_back(key.first);
        }
        return peers;
      });
      for (auto& [key, stream] : streams) Advance(key.first, key.second, stream);
      std::erase_if(streams, [](const auto& entry) { return entry.second.messages.empty(); });
    }
  }

  std::unique_ptr<Segment> segment_;
  const int self_;
  const int size_;
  const int64_t slot_bytes_;
  const int64_t table_bytes_;
  const int64_t lane_bytes_;
  uint64_t round_ = 0;
  bool in_place_ = true;  // False once a member is known to be unable to read its peers.
  std::string call_;      // Describes the call being executed.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Transport>> ConnectSharedMemory(c10d::Store& store,
                                                               const Membership& membership,
                                                               bool spin) {
  TESSERA_ASSIGN_OR_RETURN(auto segment, Segment::Join(store, membership, spin));
  return std::make_unique<SharedMemoryTransport>(std::move(segment));
}

}  // namespace tessera
