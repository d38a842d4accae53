// Named axes over a set of ranks. It is arithmetic only: no process need be running.
//
//   const Mesh mesh = Mesh::Create({{"data", 4}, {"tensor", 2}}).value();
//   mesh.Groups({"tensor"});           // {0, 1} {2, 3} {4, 5} {6, 7}
//   mesh.GroupOf(5, {"tensor"});       // {4, 5}
//   mesh.IndexInGroup(5, {"tensor"});  // 1
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace tessera {

// The methods throw std::invalid_argument for a rank or an axis that is not in the mesh, and for an
// axis named twice. Where they take several axes, the first is the outermost within the group.
class Mesh {
 public:
  struct Axis {
    std::string name;
    int size = 1;
  };
  using AxisNames = std::vector<std::string>;

  // `axes` go from outermost to innermost. `ranks` fills the mesh in that order, and defaults to 0,
  // 1, 2 and so on.
  static absl::StatusOr<Mesh> Create(std::vector<Axis> axes, std::vector<int> ranks = {});

  const std::vector<Axis>& axes() const { return axes_; }
  const std::vector<int>& ranks() const { return ranks_; }
  bool Contains(int rank) const;

  // The size of a group along the axes.
  int Size(const AxisNames& along) const;

  // The rank's index along each axis.
  std::vector<int> Coordinates(int rank) const;

  // The ranks that differ from `rank` only along the axes, itself included.
  std::vector<int> GroupOf(int rank, const AxisNames& along) const;
  int IndexInGroup(int rank, const AxisNames& along) const;

  // Every group along the axes.
  std::vector<std::vector<int>> Groups(const AxisNames& along) const;

  // Such as "data 4 x tensor 2".
  std::string ToString() const;

 private:
  Mesh(std::vector<Axis> axes, std::vector<int> ranks);

  std::vector<size_t> Find(const AxisNames& names) const;
  int Stride(size_t axis) const;
  int Position(int rank) const;
  int CoordinateAt(int position, size_t axis) const;
  int IndexAt(int position, const std::vector<size_t>& along) const;
  std::vector<int> GroupAt(int position, const std::vector<size_t>& along) const;

  std::vector<Axis> axes_;
  std::vector<int> ranks_;  // By position, the innermost axis varying fastest.
};

}  // namespace tessera
