// The named arrays of a model: unknowns and parameters.
#pragma once
#include <cmath>

#include "expr.h"

namespace caspar {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

namespace detail {

// Put elements of a group on it, as Python does with a start.
inline void Project(Array &value, const GroupLayout &group, const std::string &what, Place place) {
  for (double *x = value.data(), *end = x + value.size(); x != end; x += group.size) {
    double length = 1, *q = x + (group.quaternion_at < 0 ? 0 : group.quaternion_at);
    if (group.quaternion_at >= 0) length = std::hypot(std::hypot(q[0], q[1]), std::hypot(q[2], q[3]));
    const double scale = group.scale_at < 0 ? 1 : x[group.scale_at];
    if (!IsFinite(length) || !IsFinite(scale) || length <= 0 || scale <= 0)
      throw Error("Row " + std::to_string((x - value.data()) / group.size) + " of " + what +
                      " has a quaternion's length or a scale that is not positive and finite", place);
    if (std::fabs(length - 1) > 4 * std::numeric_limits<double>::epsilon())
      for (int k = 0; k < 4; ++k) q[k] /= length;
  }
}

// A value for a variable or a parameter. A single number fills it.
inline ArrayPtr Checked(const Node &leaf, Array value, Place place) {
  if (value.shape().empty()) value = Array::Full(leaf.shape, *value.data());
  if (value.shape() != leaf.shape)
    throw Error(Describe(leaf) + " has shape " + Text(leaf.shape) + ", but its value has shape " + Text(value.shape()), place);
  if (leaf.stored->group) Project(value, *leaf.stored->group, Describe(leaf), place);
  return std::make_shared<Array>(std::move(value));
}

inline NodePtr Bound(const Operand &bound, const Node &variable) {
  const Node &given = *bound.node;
  if (Broadcast(variable.shape, given.shape, bound.place) != variable.shape)
    throw Error("A bound of shape " + Text(given.shape) + " does not fit " + Describe(variable) + ", of shape " + Text(variable.shape), bound.place);
  return given.kind == Kind::kData ? Leaf(Kind::kConstant, "", *given.stored->Get(), bound.place) : bound.node;
}

inline NodePtr Unknowns(std::string name, Array start, const Operand &lower, const Operand &upper, Place place) {
  auto node = Leaf(Kind::kVariable, std::move(name), std::move(start), place);
  node->args = {Bound(lower, *node), Bound(upper, *node)};
  return node;
}

}  // namespace detail

// What variables and parameters share. A copy is the same symbol.
class Symbol {
 public:
  const std::string &name() const { return leaf_->stored->name; }
  // For a variable, the start.
  Array GetValue() const { return *leaf_->stored->Get(); }
  void SetValue(Array value, Place place = Place::Here()) const { leaf_->stored->Set(detail::Checked(*leaf_, std::move(value), place)); }
  const detail::NodePtr &leaf() const { return leaf_; }

 protected:
  explicit Symbol(const detail::NodePtr &leaf) : leaf_(leaf) {}
  Symbol(const Symbol &) = default;
  Symbol &operator=(const Symbol &) = default;

 private:
  detail::NodePtr leaf_;
};

namespace detail {

class NamedExpr : public Expr, public Symbol {
 public:
  // `auto cost = x; cost += y;` would leave a symbol that stands for something else. Write `Expr cost = x`.
  void operator+=(const Operand &) = delete;
  void operator-=(const Operand &) = delete;
  void operator*=(const Operand &) = delete;
  void operator/=(const Operand &) = delete;

 protected:
  explicit NamedExpr(const NodePtr &leaf) : Expr(leaf), Symbol(leaf) {}
};

}  // namespace detail

// One unknown. A bound is a number, or a formula of parameters.
class Variable : public detail::NamedExpr {
 public:
  Variable() : Variable("x") {}
  explicit Variable(std::string name, double start = 0, const detail::Operand &lower = -kInfinity,
                    const detail::Operand &upper = kInfinity, Place place = Place::Here())
      : NamedExpr(detail::Unknowns(std::move(name), start, lower, upper, place)) {}
};

// Unknowns with the shape of their start. The bounds repeat along leading axes.
class ArrayVariable : public detail::NamedExpr {
 public:
  ArrayVariable(std::string name, Array start, const detail::Operand &lower = -kInfinity,
                const detail::Operand &upper = kInfinity, Place place = Place::Here())
      : NamedExpr(detail::Unknowns(std::move(name), std::move(start), lower, upper, place)) {
    if (shape().empty()) throw Error("The start gives the shape, and this one is a single number. For n zeros, pass Array::Zeros({n})", place);
  }
};

// Numbers that can change between solves.
class Parameter : public detail::NamedExpr {
 public:
  Parameter(std::string name, Array value, Place place = Place::Here())
      : NamedExpr(detail::Leaf(detail::Kind::kParameter, std::move(name), std::move(value), place)) {}
};

}  // namespace caspar
