#include "parallel/backends/by_device.h"

#include <ATen/ATen.h>

#include <optional>
#include <utility>
#include <vector>

namespace tessera {
namespace {

class SplitBackend final : public Backend {
 public:
  SplitBackend(std::shared_ptr<Backend> on_host, c10::Device device,
               std::shared_ptr<Backend> on_device)
      : on_host_(std::move(on_host)), device_(device), on_device_(std::move(on_device)) {}

  Waiter Start(Call call) override {
    Backend& backend = For(call);
    return backend.Start(std::move(call));
  }

  void Run(Call call) override {
    Backend& backend = For(call);
    backend.Run(std::move(call));
  }

  void Close() override { on_device_->Close(); }

 private:
  Backend& For(Call& call) const {
    std::optional<c10::Device> common;
    call.ForEachTensor([&](const at::Tensor& tensor, bool) {
      TORCH_CHECK(tensor.is_cpu() || tensor.device() == device_, "This rank's device is ", device_,
                  ", but a tensor of the ", call.ToString(), " is on ", tensor.device());
      TORCH_CHECK(common.value_or(tensor.device()) == tensor.device(), "The tensors of the ",
                  call.ToString(), " are on different devices");
      common = tensor.device();
    });
    return common == device_ ? *on_device_ : *on_host_;
  }

  std::shared_ptr<Backend> on_host_;
  c10::Device device_;
  std::shared_ptr<Backend> on_device_;
};

class StagingBackend final : public Backend {
 public:
  explicit StagingBackend(std::shared_ptr<Backend> on_host) : on_host_(std::move(on_host)) {}

  Waiter Start(Call call) override {
    std::vector<std::pair<at::Tensor, at::Tensor>> results;
    call.ForEachTensor([&](at::Tensor& tensor, bool is_output) {
      const at::Tensor original = std::exchange(tensor, tensor.cpu());
      if (is_output && !original.is_cpu()) results.emplace_back(original, tensor);
    });
    return [wait = on_host_->Start(std::move(call)), results = std::move(results)] {
      wait();
      for (const auto& [original, copy] : results) original.variable_data().copy_(copy);
    };
  }

 private:
  std::shared_ptr<Backend> on_host_;
};

}  // namespace

std::shared_ptr<Backend> SplitByDevice(std::shared_ptr<Backend> on_host, c10::Device device,
                                       std::shared_ptr<Backend> on_device) {
  return std::make_shared<SplitBackend>(std::move(on_host), device, std::move(on_device));
}

std::shared_ptr<Backend> ThroughHost(std::shared_ptr<Backend> on_host) {
  return std::make_shared<StagingBackend>(std::move(on_host));
}

}  // namespace tessera
