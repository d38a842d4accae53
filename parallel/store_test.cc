#include "parallel/store.h"

#include <gmock/gmock.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <functional>
#include <thread>
#include <vector>

#include "parallel/rendezvous.h"

namespace tessera {
namespace {

using namespace std::chrono_literals;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// It is first, as it must fork before there are threads.
TEST(StoreTest, EveryCallEndsThoughTheServerIsStopped) {
  const LoopbackListener listener = LoopbackListener::Open().value();
  const pid_t server = fork();
  if (server == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const auto store = listener.Serve(1min);
    while (true) pause();
  }
  const std::vector<std::function<void(c10d::Store&)>> calls = {
      [](auto& store) { store.clone(); },
      [](auto& store) { store.get("key"); },
      [](auto& store) { store.multiGet({"key"}); },
      [](auto& store) { store.compareSet("key", "old", "new"); },
      [](auto& store) { store.add("count", 1); },
      [](auto& store) { store.deleteKey("key"); },
      [](auto& store) { store.check({"key"}); },
      [](auto& store) { store.wait({"key"}); },
      [](auto& store) { store.wait({"key"}, 1ms); }};
  std::vector<c10::intrusive_ptr<c10d::Store>> stores(calls.size());
  for (auto& store : stores) {
    store = OpenStore("127.0.0.1", {.port = static_cast<uint16_t>(listener.port)});
  }
  // While the server is well, a key that is missing is the usual timeout.
  EXPECT_THROW(stores.back()->wait({"key"}, 1ms), c10::DistStoreError);
  kill(server, SIGSTOP);
  waitpid(server, nullptr, WUNTRACED);

  std::vector<std::jthread> callers(calls.size());
  for (size_t i = 0; i < calls.size(); ++i) {
    callers[i] = std::jthread([&, i] {
      stores[i]->setTimeout(100ms);
      EXPECT_THAT([&] { calls[i](*stores[i]); },
                  ThrowsMessage<c10::DistNetworkError>(HasSubstr("No answer came from the store")))
          << i;
    });
  }
}

TEST(StoreTest, AServerThatAcceptsButNeverAnswersIsNamed) {
  const Rendezvous place{.rank = 1, .world_size = 2, .port = LoopbackListener::Open()->port};
  EXPECT_THAT(place.Connect(100ms).status().message(), HasSubstr("could not reach the store at"));
}

}  // namespace
}  // namespace tessera
