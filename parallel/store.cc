#include "parallel/store.h"

#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "parallel/timeout.h"

namespace tessera {
namespace {

using std::chrono::milliseconds;
using Bytes = std::vector<uint8_t>;
using Keys = std::vector<std::string>;

// Extra time for a busy server to answer.
constexpr std::chrono::seconds kGrace(2);

[[noreturn]] void ThrowSilence(const std::string& host, int port, milliseconds timeout) {
  C10_THROW_ERROR(DistNetworkError,
                  c10::str("No answer came from the store at ", host, ":", port, " within ",
                           std::chrono::duration<double>(timeout).count(), " s."));
}

// A TCPStore whose calls all have a deadline. It is a subclass rather than a wrapper because
// gloo.cc casts the store to TCPStore, to choose a local address from the server's.
class BoundedStore : public c10d::TCPStore {
  template <typename Call>
  auto Ask(Call call, std::optional<milliseconds> own_timeout = {}) {
    const milliseconds timeout = own_timeout.value_or(getTimeout());
    if (!is_silent_) {
      const auto self = c10::intrusive_ptr<BoundedStore>::reclaim_copy(this);
      auto answer =
          RunWithTimeout(timeout + kGrace, [self, call = std::move(call)] { return call(); });
      if (answer.valid()) return answer.get();
      is_silent_ = true;
    }
    ThrowSilence(getHost(), getPort(), timeout);
  }

 public:
  using TCPStore::TCPStore;

  c10::intrusive_ptr<Store> clone() override {
    return OpenStore(getHost(), {.port = getPort(), .waitWorkers = false, .timeout = getTimeout()});
  }
  void set(const std::string& key, const Bytes& value) override {
    Ask([=, this] { TCPStore::set(key, value); });
  }
  void append(const std::string& key, const Bytes& value) override {
    Ask([=, this] { TCPStore::append(key, value); });
  }
  void multiSet(const Keys& keys, const std::vector<Bytes>& values) override {
    Ask([=, this] { TCPStore::multiSet(keys, values); });
  }
  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& desired) override {
    return Ask([=, this] { return TCPStore::compareSet(key, expected, desired); });
  }
  Bytes get(const std::string& key) override {
    wait({key});
    return Ask([=, this] { return TCPStore::get(key); });
  }
  std::vector<Bytes> multiGet(const Keys& keys) override {
    wait(keys);
    return Ask([=, this] { return TCPStore::multiGet(keys); });
  }
  int64_t add(const std::string& key, int64_t value) override {
    return Ask([=, this] { return TCPStore::add(key, value); });
  }
  bool deleteKey(const std::string& key) override {
    return Ask([=, this] { return TCPStore::deleteKey(key); });
  }
  bool check(const Keys& keys) override {
    return Ask([=, this] { return TCPStore::check(keys); });
  }
  void wait(const Keys& keys) override { wait(keys, getTimeout()); }
  void wait(const Keys& keys, const milliseconds& timeout) override {
    AwakeTime time;
    while (!Ask([=, this] { return TCPStore::check(keys); }, std::min(timeout, getTimeout()))) {
      const AwakeTime::Clock::duration waited = time.Read();
      TORCH_CHECK_WITH(DistStoreError, waited < timeout, "The wait for the key ", keys[0],
                       " timed out after ", std::chrono::duration<double>(timeout).count(), " s.");
      std::this_thread::sleep_for(std::clamp<AwakeTime::Clock::duration>(
          waited / 4, std::chrono::microseconds(500), 2 * AwakeTime::kReadEvery));
    }
  }

 private:
  std::atomic<bool> is_silent_ = false;
};

}  // namespace

c10::intrusive_ptr<c10d::Store> OpenStore(const std::string& host,
                                          const c10d::TCPStoreOptions& options) {
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  auto store = RunWithTimeout(options.timeout + kGrace,
                              [=] { return c10::make_intrusive<BoundedStore>(host, options); });
  if (!store.valid()) ThrowSilence(host, options.port, options.timeout);
  return store.get();
}

}  // namespace tessera
