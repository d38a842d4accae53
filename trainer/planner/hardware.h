// The machines of configs/hardware.proto, and how long they take for an operation.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "autograd/ops/simulation.h"
#include "configs/hardware.pb.h"
#include "parallel/network.h"

namespace tessera {

class Hardware {
 public:
  // Each source is a file, or the name of one in configs/hardware. Later ones merge over earlier
  // ones.
  static absl::StatusOr<Hardware> Load(const std::vector<std::string>& given);
  static absl::StatusOr<Hardware> From(config::Hardware fields);

  const std::string& name() const { return fields_.name(); }
  bool is_gpu() const { return fields_.kind() == config::Hardware::GPU; }
  int capability() const;  // 0 for a CPU.
  bool has_fp8() const { return fields_.has_fp8(); }
  int devices_per_host() const { return fields_.devices_per_host(); }
  int64_t bytes_for_tensors() const {
    return static_cast<int64_t>(fields_.memory_bytes() - fields_.reserved_bytes());
  }

  double PeakFlops(at::ScalarType dtype) const;
  double Seconds(const Cost& cost) const;
  // The factor on a device's times for the slowest one among `ranks`.
  double SlowestOf(int ranks) const;
  double collective_share() const { return is_gpu() ? fields_.collective_share() : 0; }
  double uncertainty() const { return fields_.uncertainty(); }

  bool describes_host() const {
    return fields_.has_to_host() && fields_.has_host_memory_bytes_per_second();
  }
  double SecondsToHost(double bytes) const;
  double SecondsOnHost(double bytes) const {
    return bytes / fields_.host_memory_bytes_per_second();
  }

  // It is an error if a job of `ranks` ranks needs a link that is not described.
  absl::StatusOr<Network> NetworkFor(int ranks) const;

 private:
  explicit Hardware(config::Hardware fields) : fields_(std::move(fields)) {}

  const config::Arithmetic& ArithmeticOf(at::ScalarType dtype) const;

  config::Hardware fields_;
};

}  // namespace tessera
