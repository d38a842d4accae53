#include "parallel/mesh.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <set>
#include <stdexcept>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "parallel/status.h"

namespace tessera {
namespace {

constexpr int64_t kMaxRanks = 1 << 24;

}  // namespace

absl::StatusOr<Mesh> Mesh::Create(std::vector<Axis> axes, std::vector<int> ranks) {
  std::set<std::string> names;
  int64_t size = 1;
  for (const Axis& axis : axes) {
    if (axis.name.empty()) return BadInput("Every axis of a mesh needs a name.");
    if (!names.insert(axis.name).second) {
      return BadInput("The mesh has two axes named \"", axis.name, "\".");
    }
    if (axis.size < 1) {
      return BadInput("Axis \"", axis.name, "\" has size ", axis.size, ". It must be 1 or more.");
    }
    size *= axis.size;
    if (size > kMaxRanks) return BadInput("A mesh can have at most ", kMaxRanks, " ranks.");
  }
  if (ranks.empty()) {
    ranks.resize(size);
    std::iota(ranks.begin(), ranks.end(), 0);
  } else if (std::ssize(ranks) != size) {
    return BadInput("The axes hold ", size, " ranks, but ", ranks.size(), " were given.");
  } else if (const std::set<int> unique(ranks.begin(), ranks.end());
             std::ssize(unique) != size || *unique.begin() < 0) {
    return BadInput("The ranks of a mesh must be distinct and not negative, but they are ",
                    absl::StrJoin(ranks, ", "), ".");
  }
  return Mesh(std::move(axes), std::move(ranks));
}

Mesh::Mesh(std::vector<Axis> axes, std::vector<int> ranks)
    : axes_(std::move(axes)), ranks_(std::move(ranks)) {}

bool Mesh::Contains(int rank) const { return std::ranges::find(ranks_, rank) != ranks_.end(); }

int Mesh::Size(const AxisNames& along) const {
  int size = 1;
  for (const size_t axis : Find(along)) size *= axes_[axis].size;
  return size;
}

std::vector<int> Mesh::Coordinates(int rank) const {
  const int position = Position(rank);
  std::vector<int> coordinates(axes_.size());
  for (size_t axis = 0; axis < axes_.size(); ++axis) {
    coordinates[axis] = CoordinateAt(position, axis);
  }
  return coordinates;
}

std::vector<int> Mesh::GroupOf(int rank, const AxisNames& along) const {
  return GroupAt(Position(rank), Find(along));
}

int Mesh::IndexInGroup(int rank, const AxisNames& along) const {
  return IndexAt(Position(rank), Find(along));
}

std::vector<std::vector<int>> Mesh::Groups(const AxisNames& along) const {
  const std::vector<size_t> axes = Find(along);
  std::vector<std::vector<int>> groups;
  for (int position = 0; position < std::ssize(ranks_); ++position) {
    if (IndexAt(position, axes) == 0) groups.push_back(GroupAt(position, axes));
  }
  return groups;
}

std::string Mesh::ToString() const {
  return absl::StrJoin(axes_, " x ", [](std::string* out, const Axis& axis) {
    absl::StrAppend(out, axis.name, " ", axis.size);
  });
}

std::vector<size_t> Mesh::Find(const AxisNames& names) const {
  std::vector<size_t> found;
  for (const std::string& name : names) {
    const size_t axis = std::ranges::find(axes_, name, &Axis::name) - axes_.begin();
    if (axis == axes_.size()) {
      throw std::invalid_argument(absl::StrCat("No axis \"", name, "\" in the mesh ", ToString()));
    }
    if (std::ranges::count(found, axis) > 0) {
      throw std::invalid_argument(absl::StrCat("Axis \"", name, "\" is named twice"));
    }
    found.push_back(axis);
  }
  return found;
}

int Mesh::Stride(size_t axis) const {
  int stride = 1;
  for (size_t inner = axis + 1; inner < axes_.size(); ++inner) stride *= axes_[inner].size;
  return stride;
}

int Mesh::Position(int rank) const {
  const auto found = std::ranges::find(ranks_, rank);
  if (found == ranks_.end()) {
    throw std::invalid_argument(absl::StrCat("No rank ", rank, " in the mesh ", ToString()));
  }
  return static_cast<int>(found - ranks_.begin());
}

int Mesh::CoordinateAt(int position, size_t axis) const {
  return position / Stride(axis) % axes_[axis].size;
}

int Mesh::IndexAt(int position, const std::vector<size_t>& along) const {
  int index = 0;
  for (const size_t axis : along) index = index * axes_[axis].size + CoordinateAt(position, axis);
  return index;
}

std::vector<int> Mesh::GroupAt(int position, const std::vector<size_t>& along) const {
  std::vector<int> members = {position};  // Positions, until the last loop.
  for (const size_t axis : along) {
    const int own = CoordinateAt(position, axis);
    std::vector<int> widened;
    for (const int member : members) {
      for (int i = 0; i < axes_[axis].size; ++i) {
        widened.push_back(member + (i - own) * Stride(axis));
      }
    }
    members = std::move(widened);
  }
  for (int& member : members) member = ranks_[member];
  return members;
}

}  // namespace tessera
