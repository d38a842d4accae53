#include "parallel/backends/checked.h"

#include <ATen/ATen.h>

#include <cstring>
#include <string>
#include <utility>
#include <vector>

namespace tessera {
namespace {

// Checks that all ranks are making the same collective before it runs. Not every transport does
// that by itself.
class ComparingTransport final : public Transport {
 public:
  ComparingTransport(std::unique_ptr<Transport> inner, Membership membership)
      : inner_(std::move(inner)), membership_(std::move(membership)) {}

  void Execute(const Call& call) override {
    if (call.kind != Call::Kind::kExchange) Compare(call);
    inner_->Execute(call);
  }

 private:
  struct CallSignature {
    std::array<char, 120> call;
    int64_t elements_for_you;  // In an all-to-all.
  };

  void Compare(const Call& call) {
    const int size = membership_.size();
    const bool all_to_all = call.kind == Call::Kind::kAllToAll;
    std::vector<CallSignature> sent(size);
    std::vector<CallSignature> received(size);
    for (int member = 0; member < size; ++member) {
      call.ToString().copy(sent[member].call.data(), sent[member].call.size() - 1);
      if (all_to_all) sent[member].elements_for_you = call.input_blocks[member];
    }
    const std::vector<int64_t> blocks(size, sizeof(CallSignature));
    inner_->Execute({.kind = Call::Kind::kAllToAll,
                     .input = at::from_blob(sent.data(), {size * blocks[0]}, at::kByte),
                     .output = at::from_blob(received.data(), {size * blocks[0]}, at::kByte),
                     .input_blocks = blocks,
                     .output_blocks = blocks});
    for (int member = 0; member < size; ++member) {
      const CallSignature& note = received[member];
      TORCH_CHECK(note.call == sent[member].call, "rank ", membership_.ranks[member],
                  " made a different call: ", note.call.data(), ".");
      TORCH_CHECK(!all_to_all || note.elements_for_you == call.output_blocks[member], "rank ",
                  membership_.ranks[member], " sent ", note.elements_for_you, " elements where ",
                  call.output_blocks[member], " were expected.");
    }
  }

  std::unique_ptr<Transport> inner_;
  const Membership membership_;
};

at::Tensor CopyOnHost(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kBool) {
    return CopyOnHost(tensor.view(at::kByte)).view(at::kBool);  // As bool, 0xFF would become 1.
  }
  return tensor.is_cpu() ? tensor.clone() : tensor.cpu();
}

// One of the caller's tensors, from the start of a call to its Wait.
struct Watched {
  at::Tensor tensor;
  at::Tensor copy;      // The copy that the transport gets instead of `tensor`.
  bool written;         // Whether the call writes the tensor.
  at::Tensor expected;  // What `tensor` must still hold.

  void CheckUntouched(const std::string& call) const {
    if (tensor.numel() == 0) return;
    const size_t end = tensor.storage_offset() * tensor.element_size() + tensor.nbytes();
    TORCH_CHECK(tensor.storage().nbytes() >= end, "A tensor of the ", call,
                " was freed before its Wait.");
    TORCH_CHECK(std::memcmp((tensor.is_cpu() ? tensor : CopyOnHost(tensor)).data_ptr(),
                            expected.data_ptr(), tensor.nbytes()) == 0,
                "A tensor of the ", call, " was changed before its Wait.");
  }
};

class CheckedBackend final : public Backend {
 public:
  CheckedBackend(std::shared_ptr<Backend> inner, Membership membership)
      : inner_(std::move(inner)), membership_(std::move(membership)) {}

  Waiter Start(Call call) override {
    const std::string name = call.ToString() + " on group \"" + call.group + "\"";
    std::vector<Watched> watched;
    const bool is_root = call.kind == Call::Kind::kBroadcast && call.root == membership_.index;
    call.ForEachTensor([&](at::Tensor& tensor, bool is_output) {
      watched.push_back({tensor, CopyOnHost(tensor), is_output && !is_root});
      tensor = watched.back().copy;
    });

    // An input may alias the output, so its expected contents are known only after all outputs have
    // been poisoned.
    for (const Watched& w : watched) {
      if (w.written) AsBytes(w.tensor.variable_data()).fill_(0xFF);
    }
    for (Watched& w : watched) w.expected = CopyOnHost(w.tensor);

    return [wait = inner_->Start(std::move(call)), watched = std::move(watched), name] {
      wait();
      for (const Watched& w : watched) w.CheckUntouched(name);
      for (const Watched& w : watched) {
        // Like any backend, it leaves autograd's version counter alone.
        if (w.written) w.tensor.variable_data().copy_(w.copy);
      }
    };
  }

 private:
  std::shared_ptr<Backend> inner_;
  const Membership membership_;
};

}  // namespace

std::shared_ptr<Backend> MakeCheckedBackend(std::unique_ptr<Transport> transport,
                                            const Membership& membership) {
  auto comparing = std::make_unique<ComparingTransport>(std::move(transport), membership);
  return std::make_shared<CheckedBackend>(MakeThreadedBackend(std::move(comparing), membership),
                                          membership);
}

}  // namespace tessera
