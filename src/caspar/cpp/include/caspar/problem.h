// An objective with its constraints.
#pragma once
#include <map>

#include "functions.h"
#include "symbols.h"

namespace caspar {
namespace detail {

class Model;

// The flat entries of a variable that an expression picks, as the first one and a stride for each axis.
struct View {
  NodePtr variable;
  Size first;
  Shape strides;

  // Of entry k of the expression, which has this shape.
  Size Position(Size k, const Shape &shape) const {
    Size at = first;
    for (std::size_t axis = shape.size(); axis--; k /= shape[axis]) at += k % shape[axis] * strides[axis];
    return at;
  }
};

inline View ViewOf(const NodePtr &e, Place place) {
  if (e->kind == Kind::kVariable) {
    Shape strides(e->shape.size(), 1);
    for (std::size_t k = strides.size(); k-- > 1;) strides[k - 1] = strides[k] * e->shape[k];
    return {e, 0, strides};
  }
  if (e->picks.empty()) throw Error("A variable is needed here, or entries or slices of one", place);
  const View inner = ViewOf(e->args[0], place);
  View view{inner.variable, inner.first, {}};
  for (std::size_t k = 0; k < inner.strides.size(); ++k) {
    const Pick pick = k < e->picks.size() ? e->picks[k] : Pick{0, 1, 0};
    view.first += pick.start * inner.strides[k];
    if (pick.count >= 0) view.strides.push_back(pick.step * inner.strides[k]);
  }
  return view;
}

}  // namespace detail

class Problem {
  using Operand = detail::Operand;

 public:
  // Every variable in a formula is an unknown, added or not. Adding sets the order of a saved model's flat `x`.
  void AddVariable(detail::Placed<Symbol> x) {
    if (x.value.leaf()->kind != detail::Kind::kVariable) throw Error("'" + x.value.name() + "' is a parameter, not a variable", x.place);
    added_.push_back(x.value.leaf());
  }

  template <class Range, class = detail::ItemOf<Range>>
  void AddVariable(const Range &variables, Place place = Place::Here()) {
    for (const Symbol &x : variables) AddVariable({x, place});
  }

  void SetObjective(const Operand &cost) { objective_ = Scalar(cost), sign_ = 1; }
  void Maximize(const Operand &gain) { objective_ = Scalar(gain), sign_ = -1; }

  // Require a condition with <=, >= or ==, or several that are joined by &&.
  void AddConstraint(const Condition &condition, Place place = Place::Here()) {
    for (const detail::NodePtr &part : Comparisons(condition, place)) constraints_.push_back(part);
  }

  // Add the sum of weight * violation^2 to the cost instead.
  void AddConstraint(const Condition &condition, const Operand &weight) {
    if (weight.node->kind == detail::Kind::kNumber && (!detail::IsFinite(weight.node->number) || weight.node->number < 0))
      throw Error("A constraint's weight must be finite and not negative", weight.place);
    for (const detail::NodePtr &part : Comparisons(condition, weight.place)) {
      detail::Require(detail::Broadcast(part->shape, weight.node->shape, weight.place) == part->shape, "The weight does not fit its constraint", weight);
      penalties_.push_back(detail::Call("penalty", {part, weight.node}, {}, weight.place));
    }
  }

  // Hold a variable at its start, or some of its entries: `Fix(x)`, `Fix(cameras[0])`, `Fix(cameras(Slice(), 6))`.
  void Fix(const Operand &entries) {
    const detail::View view = detail::ViewOf(entries.node, entries.place);
    const detail::GroupLayout *group = view.variable->stored->group;
    const Shape &shape = entries.node->shape;
    if (group && (shape.empty() || shape.back() != group->size || view.strides.back() != 1))
      throw Error("An element of a group is fixed whole", entries.place);
    std::vector<bool> &mask = fixed_[view.variable];
    mask.resize(static_cast<std::size_t>(detail::Count(view.variable->shape)));
    for (Size k = 0, count = detail::Count(shape); k < count; ++k) mask[static_cast<std::size_t>(view.Position(k, shape))] = true;
  }
  template <class G, class = detail::LayoutOf<G>>
  void Fix(const G &elements, Place place = Place::Here()) { Fix({elements.data(), place}); }

 private:
  friend class detail::Model;

  static detail::NodePtr Scalar(const Operand &cost) {
    const Shape &shape = cost.node->shape;
    detail::Require(detail::Count(shape) == 1, "The objective must be one number, as from sum or least_squares", cost);
    return shape.empty() ? cost.node : Expr(cost.node).reshape({}, cost.place).node();
  }

  static std::vector<detail::NodePtr> Comparisons(const Condition &condition, Place place) {
    std::vector<detail::NodePtr> found, pending{condition.node()};
    while (!pending.empty()) {
      const detail::NodePtr part = std::move(pending.back());
      pending.pop_back();
      if (part->op == "and") pending.insert(pending.end(), part->args.rbegin(), part->args.rend());
      else if (part->op == "le" || part->op == "ge" || part->op == "eq") found.push_back(part);
      else throw Error("A constraint must compare with <=, >= or ==", place);
    }
    return found;
  }

  detail::NodePtr objective_;
  int sign_ = 1;
  std::vector<detail::NodePtr> added_, constraints_, penalties_;
  std::map<detail::NodePtr, std::vector<bool>> fixed_;
};

}  // namespace caspar
