#include "trainer/planner/hardware.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string_view>

#include "base/files.h"
#include "parallel/status.h"
#include "trainer/config/text_proto.h"

namespace tessera {
namespace {

absl::StatusOr<std::string> TextOf(const std::string& source) {
  const std::map<std::string, std::string> shipped = {
#include "trainer/planner/shipped_hardware.inc"
  };
  if (const auto known = shipped.find(source); known != shipped.end()) {
    return known->second;
  }
  const absl::StatusOr<std::string> text = ReadFileWhole(WithHome(source), kMaxTextProtoBytes);
  if (text.ok()) return Normalize(*text, source);
  return BadInput(text.status().message(),
                  " --hardware takes a100, h100, h200, b200, cpu or a file.");
}

double ShareOf(const config::Arithmetic& own, Cost::Kind kind) {
  const double attention = own.attention_share();
  switch (kind) {
    case Cost::Kind::kAttention:
      return attention;
    case Cost::Kind::kCudnnAttention:
      return own.has_cudnn_attention_share() ? own.cudnn_attention_share() : attention;
    case Cost::Kind::kFlashAttention:
      return own.has_flash_attention_share() ? own.flash_attention_share() : attention;
    case Cost::Kind::kLineAttention:
      return own.has_line_attention_share() ? own.line_attention_share() : attention;
    case Cost::Kind::kGroupedMatmul:
      return own.has_grouped_matmul_share() ? own.grouped_matmul_share() : own.product_share();
    default:
      return own.product_share();
  }
}

struct Bounds {
  std::string field;
  double value;
  double least;
  double most;
};

std::vector<Bounds> BoundsOf(const config::Hardware& fields) {
  constexpr double kMinShare = 1e-3;
  constexpr double kMax = 1e18;
  std::vector<Bounds> all = {
      {"devices_per_host", static_cast<double>(fields.devices_per_host()), 1, 4096},
      {"memory_bytes", fields.memory_bytes(), 1, kMax},
      {"reserved_bytes", fields.reserved_bytes(), 0, fields.memory_bytes() - 1},
      {"memory_bytes_per_second", fields.memory_bytes_per_second(), 1e3, kMax},
      {"memory_share", fields.memory_share(), kMinShare, 1},
      {"operation_seconds", fields.operation_seconds(), 0, 1},
      {"sustained_share", fields.sustained_share(), kMinShare, 1},
      {"collective_share", fields.collective_share(), 0, 0.9},
      {"speed_spread", fields.speed_spread(), 0, 1},
      {"uncertainty", fields.uncertainty(), 0, 0.9}};
  if (fields.has_power_limit_watts()) {
    all.push_back({"rated_watts", fields.rated_watts(), 1, kMax});
    all.push_back({"power_limit_watts", fields.power_limit_watts(), 1, fields.rated_watts()});
  }
  if (fields.has_host_memory_bytes_per_second()) {
    all.push_back(
        {"host_memory_bytes_per_second", fields.host_memory_bytes_per_second(), 1e3, kMax});
  }
  const auto add_arithmetic = [&](const std::string& name, const config::Arithmetic& own) {
    all.push_back({name + ".flops_per_second", own.flops_per_second(), 1e3, kMax});
    using enum Cost::Kind;
    for (const auto& [field, kind] : {std::pair{".product_share", kMatmul},
                                      {".attention_share", kAttention},
                                      {".cudnn_attention_share", kCudnnAttention},
                                      {".flash_attention_share", kFlashAttention},
                                      {".line_attention_share", kLineAttention},
                                      {".grouped_matmul_share", kGroupedMatmul}}) {
      all.push_back({name + field, ShareOf(own, kind), kMinShare, 1});
    }
  };
  const auto add_link = [&](const std::string& name, const config::Link& own) {
    all.insert(all.end(), {{name + ".latency_seconds", own.latency_seconds(), 0, 1},
                           {name + ".bytes_per_second", own.bytes_per_second(), 1e3, kMax},
                           {name + ".share", own.share(), kMinShare, 1}});
  };
  if (fields.has_compute_capability()) {
    all.push_back(
        {"compute_capability", static_cast<double>(fields.compute_capability()), 50, 999});
  }
  add_arithmetic("float32", fields.float32());
  if (fields.has_bfloat16()) add_arithmetic("bfloat16", fields.bfloat16());
  if (fields.has_fp8()) add_arithmetic("fp8", fields.fp8());
  if (fields.has_inside_host()) add_link("inside_host", fields.inside_host());
  if (fields.has_between_hosts()) add_link("between_hosts", fields.between_hosts());
  if (fields.has_to_host()) add_link("to_host", fields.to_host());
  return all;
}

Network::Link LinkFrom(const config::Link& link) {
  return {link.latency_seconds(), link.bytes_per_second() * link.share()};
}

}  // namespace

absl::StatusOr<Hardware> Hardware::Load(const std::vector<std::string>& given) {
  std::vector<std::string> sources;
  for (const std::string& source : given) {
    if (source == "h200" || source == "b200") sources.emplace_back("h100");
    sources.push_back(source);
  }
  config::Hardware fields;
  for (const std::string& source : sources) {
    TESSERA_ASSIGN_OR_RETURN(const std::string text, TextOf(source));
    config::Hardware overlay;
    if (const std::optional<ParseError> error = ParseTextProto(text, overlay)) {
      return BadInput(source, ":", std::max(error->line, 0) + 1, ": ", error->message,
                      " See configs/hardware.proto.");
    }
    if (!overlay.has_name()) {
      overlay.set_name(fields.has_name() ? absl::StrCat(fields.name(), " with ", source) : source);
    }
    fields.MergeFrom(overlay);
  }
  return From(std::move(fields));
}

absl::StatusOr<Hardware> Hardware::From(config::Hardware fields) {
  for (const auto& [field, value, least, most] : BoundsOf(fields)) {
    if (value >= least && value <= most) continue;
    return BadInput("In the hardware \"", fields.name(), "\", ", field, " is ", value,
                    ", but must be from ", least, " to ", most, ".");
  }
  return Hardware(std::move(fields));
}

const config::Arithmetic& Hardware::ArithmeticOf(at::ScalarType dtype) const {
  const size_t bytes = c10::elementSize(dtype);
  if (bytes == 1 && fields_.has_fp8()) return fields_.fp8();
  return bytes <= 2 && fields_.has_bfloat16() ? fields_.bfloat16() : fields_.float32();
}

int Hardware::capability() const {
  if (!is_gpu()) return 0;
  if (fields_.has_compute_capability()) return fields_.compute_capability();
  return has_fp8() ? 90 : 80;
}

double Hardware::PeakFlops(at::ScalarType dtype) const {
  return ArithmeticOf(dtype).flops_per_second() / (dtype == at::kDouble ? 2 : 1);
}

// A roofline model: the slower of arithmetic and memory traffic decides.
double Hardware::Seconds(const Cost& cost) const {
  double share = ShareOf(ArithmeticOf(cost.dtype), cost.kind) * fields_.sustained_share();
  if (fields_.has_power_limit_watts()) {
    share *= std::cbrt(fields_.power_limit_watts() / fields_.rated_watts());
  }
  return fields_.operation_seconds() +
         std::max(cost.flops / (PeakFlops(cost.dtype) * share),
                  cost.bytes / (fields_.memory_bytes_per_second() * fields_.memory_share()));
}

// The largest of n normal values is about sqrt(2 ln n) standard deviations above their mean.
double Hardware::SlowestOf(int ranks) const {
  return 1 + fields_.speed_spread() * std::sqrt(2 * std::log(ranks));
}

double Hardware::SecondsToHost(double bytes) const {
  const Network::Link link = LinkFrom(fields_.to_host());
  return link.latency_seconds + bytes / link.bytes_per_second;
}

absl::StatusOr<Network> Hardware::NetworkFor(int ranks) const {
  if (ranks > devices_per_host() && !fields_.has_between_hosts()) {
    return BadInput("--ranks is ", ranks, ", but the hardware \"", name(), "\" has ",
                    devices_per_host(),
                    " devices a host and no between_hosts. Describe that link, ",
                    "or calibrate with so many ranks.");
  }
  if (std::min(ranks, devices_per_host()) > 1 && !fields_.has_inside_host()) {
    return BadInput("--ranks is ", ranks, ", but the hardware \"", name(),
                    "\" has no inside_host.");
  }
  return Network{.ranks_per_host = devices_per_host(),
                 .inside_host = LinkFrom(fields_.inside_host()),
                 .between_hosts = LinkFrom(fields_.between_hosts()),
                 .overlaps = is_gpu(),
                 .shares_memory = !is_gpu()};
}

}  // namespace tessera
