#include "parallel/backends/c10d.h"

#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "parallel/backends/c10d_adapter.h"
#include "parallel/timeout.h"

namespace tessera {
namespace {

class C10dTransport final : public Transport {
 public:
  explicit C10dTransport(c10::intrusive_ptr<c10d::Backend> engine)
      : adapter_(std::move(engine), /*on_streams=*/false) {}

  void Execute(const Call& call) override { adapter_.Launch(call, /*async=*/true).Wait(); }

 private:
  C10dAdapter adapter_;
};

// NOLINTNEXTLINE(misc-multiple-inheritance): a Waiter may outlive its group.
class StreamBackend final : public Backend, public std::enable_shared_from_this<StreamBackend> {
 public:
  StreamBackend(c10::intrusive_ptr<c10d::Backend> engine, Membership membership, c10::Device device)
      : engine_(std::move(engine)),
        adapter_(engine_, /*on_streams=*/true),
        membership_(std::move(membership)) {
    // Connect now: creating the communicator takes every member, but the first call may involve
    // only two.
    engine_->setBoundDeviceId(device);
    auto connected = RunWithTimeout(membership_.timeout, [engine = engine_, device] {
      engine->eagerConnectSingleDevice(device);
    });
    TORCH_CHECK(connected.valid(), "Group \"", membership_.name,
                "\" timed out while it made its communicator.");
    connected.get();
  }

  ~StreamBackend() override { Abort(""); }

  Waiter Start(Call call) override {
    C10dAdapter::Launched launched;
    Guard(call, [&] { launched = adapter_.Launch(call, /*async=*/true); });
    // The waiter holds the call, so that the allocator cannot reuse its tensors' memory while
    // another stream may still be using it.
    return [self = shared_from_this(), call = std::move(call), launched = std::move(launched)] {
      self->Guard(call, [&] { launched.Wait(); });
    };
  }

  // Runs on the current stream, which saves two synchronizations between streams.
  void Run(Call call) override {
    Guard(call, [&] { adapter_.Launch(call, /*async=*/false).Wait(); });
  }

  void Close() override {
    if (ended_) return;
    ended_ = "Group \"" + membership_.name + "\" was used after its World's Leave.";
    engine_->shutdown();
  }

 private:
  void Guard(const Call& call, const std::function<void()>& action) {
    if (!ended_) {
      if (std::optional<std::string> failure = FailureOf(call, membership_, action)) {
        Abort(*std::move(failure));
      }
    }
    if (ended_) throw std::runtime_error(*ended_);
  }

  // Aborts this rank's communication kernels, which may be waiting for a peer for ever.
  void Abort(std::string reason) noexcept {
    if (ended_) return;
    ended_ = std::move(reason);
    FailureOf({}, membership_, [this] { engine_->abort(); });  // A failure to abort is ignored.
  }

  c10::intrusive_ptr<c10d::Backend> engine_;
  C10dAdapter adapter_;
  const Membership membership_;
  std::optional<std::string> ended_;  // Why calls now fail.
};

}  // namespace

std::unique_ptr<Transport> MakeC10dTransport(c10::intrusive_ptr<c10d::Backend> engine) {
  return std::make_unique<C10dTransport>(std::move(engine));
}

std::shared_ptr<Backend> MakeStreamBackend(c10::intrusive_ptr<c10d::Backend> engine,
                                           Membership membership, c10::Device device) {
  return std::make_shared<StreamBackend>(std::move(engine), std::move(membership), device);
}

}  // namespace tessera
