#include "trainer/pipeline/link.h"

#include <ATen/ATen.h>

#include <vector>

namespace tessera {
namespace {

// The header that describes a list of tensors has this many int64s: the number of tensors, then for
// each its number of dims (-1 if undefined), its dtype, requires_grad and its sizes.
constexpr int64_t kHeaderLength = 512;

at::Tensor Describe(const Tensors& tensors) {
  std::vector<int64_t> header = {std::ssize(tensors)};
  for (const at::Tensor& x : tensors) {
    header.push_back(x.defined() ? x.dim() : -1);
    if (!x.defined()) continue;
    header.insert(header.end(), {static_cast<int64_t>(x.scalar_type()), x.requires_grad() ? 1 : 0});
    header.insert(header.end(), x.sizes().begin(), x.sizes().end());
  }
  TORCH_CHECK(std::ssize(header) <= kHeaderLength, "A stage cannot hand ", tensors.size(),
              " tensors to another rank. Join some.");
  header.resize(kHeaderLength);
  return at::tensor(header);
}

Tensors Allocate(const at::Tensor& header, at::Device device) {
  const int64_t* next = header.data_ptr<int64_t>();
  Tensors tensors(*next++);
  for (at::Tensor& x : tensors) {
    const int64_t dims = *next++;
    if (dims < 0) continue;
    x = at::empty(at::IntArrayRef(next + 2, dims),
                  at::device(device).dtype(static_cast<at::ScalarType>(next[0])));
    x.requires_grad_(next[1] != 0);
    next += 2 + dims;
  }
  return tensors;
}

std::vector<Message> Messages(const Tensors& tensors, int peer) {
  std::vector<Message> messages;
  for (const at::Tensor& x : tensors) {
    if (x.defined() && x.numel() > 0) messages.push_back({x, peer});
  }
  return messages;
}

}  // namespace

void Link::Send(const Tensors& tensors, int to) {
  std::vector<Message> messages = Messages(tensors, to);
  if (!messages.empty()) Add(group_.StartExchange(std::move(messages), {}));
}

Link::Arrival Link::Receive(Tensors buffers, int from) {
  std::vector<Message> messages = Messages(buffers, from);
  if (messages.empty()) return {std::move(buffers)};
  Add(group_.StartExchange({}, std::move(messages)));
  return {std::move(buffers), started_};
}

void Link::SendDescribed(const Tensors& tensors, int to) {
  for (const at::Tensor& x : tensors) {
    TORCH_CHECK(!x.defined() || x.device() == device_,
                "A stage can hand another rank only tensors on ", device_, ", but has one on ",
                x.device());
  }
  Send({Describe(tensors)}, to);
  Send(tensors, to);
}

Link::Arrival Link::ReceiveDescribed(int from) {
  const at::Tensor header = at::empty({kHeaderLength}, at::kLong);
  group_.Receive(header, from);
  return Receive(Allocate(header, device_), from);
}

// Earlier transfers are done by then too, and waiting for them frees the tensors that they sent.
Tensors Link::Wait(Arrival arrival) {
  WaitUpTo(arrival.number);
  return std::move(arrival.tensors);
}

void Link::Add(Work work) {
  works_.push_back(std::move(work));
  ++started_;
}

void Link::WaitUpTo(int64_t number) {
  for (; started_ - std::ssize(works_) < number; works_.pop_front()) works_.front().Wait();
}

}  // namespace tessera
