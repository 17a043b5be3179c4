// Rotations, rigid motions and similarities: one element, or an array of them. The stored numbers are the last axis.
#pragma once
#include "functions.h"
#include "symbols.h"

namespace caspar {
namespace detail {

inline constexpr GroupLayout kSO2{"SO2", 1, 1, 2, -1, -1}, kSE2{"SE2", 3, 3, 2, -1, -1};
inline constexpr GroupLayout kSO3{"SO3", 4, 3, 3, 0, -1}, kSE3{"SE3", 7, 6, 3, 3, -1}, kSim3{"Sim3", 8, 7, 3, 3, 7};

// The axes before the last, which must have this length.
inline Shape Leading(const NodePtr &e, Size length, const std::string &what, Place place) {
  if (e->shape.empty() || e->shape.back() != length)
    throw Error(what + " needs a last axis of " + std::to_string(length) + "; got shape " + Text(e->shape), place);
  return Shape(e->shape.begin(), e->shape.end() - 1);
}

}  // namespace detail

template <const detail::GroupLayout &layout, const detail::GroupLayout &rotations>
class Group {
  using Operand = detail::Operand;
  static constexpr bool kIsPose = layout.size != rotations.size;

 public:
  static constexpr const detail::GroupLayout &kLayout = layout;
  using Element = Group;
  using Rotation = Group<rotations, rotations>;
  class Variable;

  // From stored numbers: a container or an expression.
  explicit Group(const Operand &numbers) : data_(numbers.node) {
    detail::Leading(numbers.node, layout.size, layout.name, numbers.place);
    if (numbers.node->kind == detail::Kind::kData) {
      Array value = *numbers.node->stored->Get();
      detail::Project(value, layout, "the elements", numbers.place);
      data_ = Expr(detail::Data(std::move(value), nullptr, numbers.place));
    }
  }

  static Group identity(Place place = Place::Here()) { return exp({Constant(Array::Zeros({layout.dof}), place), place}); }
  // A tangent lists translation, then rotation, then log-scale.
  static Group exp(const Operand &tangent) {
    return Made("exp", {tangent.node}, detail::Leading(tangent.node, layout.dof, "A tangent", tangent.place), tangent.place);
  }
  static Group from_matrix(const Operand &m) {
    const Shape &shape = m.node->shape;
    detail::Require(shape.size() >= 2, "from_matrix needs a matrix", m);
    return Made("from_matrix", {m.node}, Shape(shape.begin(), shape.end() - 2), m.place);
  }
  // The pose that turns, scales if it is a similarity, and then translates.
  static Group from_parts(const Rotation &rotation, const Operand &translation) { return Joined(rotation, translation, nullptr); }
  static Group from_parts(const Rotation &rotation, const Operand &translation, const Operand &scale) {
    static_assert(layout.scale_at >= 0, "Only Sim3 has a scale");
    return Joined(rotation, translation, scale.node);
  }

  const Expr &data() const { return data_; }
  Shape shape() const { return Shape(data_.shape().begin(), data_.shape().end() - 1); }

  Group inverse(Place place = Place::Here()) const { return Made("inverse", {data_.node()}, shape(), place); }
  Expr log(Place place = Place::Here()) const { return Part("log", {layout.dof}, place); }
  Expr matrix(Place place = Place::Here()) const { return Part("matrix", Shape(2, layout.dimension + kIsPose), place); }
  Rotation rotation(Place place = Place::Here()) const { return Rotation(Part("rotation", {rotations.size}, place)); }
  Expr translation(Place place = Place::Here()) const {
    static_assert(kIsPose, "A rotation has no translation");
    return Part("translation", {layout.dimension}, place);
  }
  Expr scale(Place place = Place::Here()) const {
    static_assert(layout.scale_at >= 0, "Only Sim3 has a scale");
    return Part("scale", {}, place);
  }

  const Group operator[](const detail::Subscript &rows) const {
    if (shape().empty()) throw Error(std::string("One ") + layout.name + " has no axis to index. Its numbers are in data()", rows.place);
    return Group(data_[rows]);
  }

  // The product with an element, which acts first; and the image of points.
  Group operator*(detail::Placed<Group> other) const {
    const Shape leading = detail::Broadcast(shape(), other.value.shape(), other.place);
    return Made("compose", {data_.node(), other.value.data_.node()}, leading, other.place);
  }
  Expr operator*(const Operand &points) const {
    const Shape leading = detail::Leading(points.node, layout.dimension, "A point", points.place);
    return Named("act", {data_.node(), points.node}, detail::Broadcast(shape(), leading, points.place), {layout.dimension}, points.place);
  }

 private:
  static Expr Named(const char *op, std::vector<detail::NodePtr> args, Shape leading, const Shape &last, Place place) {
    leading.insert(leading.end(), last.begin(), last.end());
    return detail::Result(std::string(layout.name) + "." + op, std::move(args), std::move(leading), place);
  }
  static Group Made(const char *op, std::vector<detail::NodePtr> args, Shape leading, Place place) {
    return Group(Named(op, std::move(args), std::move(leading), {layout.size}, place));
  }
  Expr Part(const char *op, const Shape &last, Place place) const { return Named(op, {data_.node()}, shape(), last, place); }

  static Group Joined(const Rotation &rotation, const Operand &t, const detail::NodePtr &scale) {
    static_assert(kIsPose, "A rotation has no parts");
    std::vector<detail::NodePtr> parts{rotation.data().node(), t.node};
    Shape leading = detail::Broadcast(rotation.shape(), detail::Leading(t.node, layout.dimension, "A translation", t.place), t.place);
    if (scale) parts.push_back(scale), leading = detail::Broadcast(leading, scale->shape, t.place);
    return Made("from_parts", std::move(parts), std::move(leading), t.place);
  }

  Expr data_;
};

// Unknowns that stay on the group. The start is one element, or a row for each.
template <const detail::GroupLayout &layout, const detail::GroupLayout &rotations>
class Group<layout, rotations>::Variable : public Group, public Symbol {
 public:
  Variable(std::string name, Array start, Place place = Place::Here()) : Variable(Make(std::move(name), std::move(start), place)) {}

 private:
  explicit Variable(const detail::NodePtr &leaf) : Group(Operand(Expr(leaf), leaf->place)), Symbol(leaf) {}

  static detail::NodePtr Make(std::string name, Array start, Place place) {
    auto leaf = detail::Leaf(detail::Kind::kVariable, std::move(name), start, place);
    detail::Leading(leaf, layout.size, layout.name, place);
    leaf->args = {detail::Number(-kInfinity), detail::Number(kInfinity)};
    leaf->stored->group = &layout;
    leaf->stored->Set(detail::Checked(*leaf, std::move(start), place));
    return leaf;
  }
};

using SO2 = Group<detail::kSO2, detail::kSO2>;    // [angle]
using SE2 = Group<detail::kSE2, detail::kSO2>;    // [x y angle]
using SO3 = Group<detail::kSO3, detail::kSO3>;    // [qx qy qz qw]
using SE3 = Group<detail::kSE3, detail::kSO3>;    // [x y z qx qy qz qw]
using Sim3 = Group<detail::kSim3, detail::kSO3>;  // [x y z qx qy qz qw s]

}  // namespace caspar
