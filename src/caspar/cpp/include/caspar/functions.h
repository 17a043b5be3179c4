// Functions of expressions. Each has the name and the meaning that it has in Python, unless it says otherwise.
#pragma once
#include <optional>
#include <tuple>

#include "expr.h"

namespace caspar {
namespace detail {

inline Expr Result(std::string op, std::vector<NodePtr> args, Shape shape, Place place, std::string literals = "") {
  return Expr(NodePtr(Call(std::move(op), std::move(args), std::move(shape), place, std::move(literals))));
}

inline Expr Reduce(const char *op, const Operand &e, std::optional<Size> axis) {
  if (!axis) return Result(op, {e.node}, {}, e.place);
  Shape shape = e.node->shape;
  shape.erase(shape.begin() + Axis(*axis, shape.size(), e.place));
  return Result(op, {e.node}, std::move(shape), e.place, std::to_string(*axis));
}

inline void Require(bool fits, const char *need, const Operand &a, const Operand *b = nullptr) {
  if (!fits) throw Error(need + ("; got " + Text(a.node->shape)) + (b ? " and " + Text(b->node->shape) : ""), a.place);
}

inline const Shape &Square(const Operand &a) {
  const Shape &shape = a.node->shape;
  Require(shape.size() == 2 && shape[0] == shape[1], "This needs a square matrix", a);
  return shape;
}

inline Expr Concatenate(std::vector<NodePtr> items, Size axis, Place place) {
  if (items.empty()) throw Error("There are no expressions to concatenate", place);
  for (NodePtr &item : items)
    if (item->shape.empty()) item = Stack({item}, 0, place);
  Shape shape = items[0]->shape;
  const auto along = static_cast<std::size_t>(Axis(axis, shape.size(), place));
  Size length = 0;
  for (const NodePtr &item : items) {
    if (item->shape.size() == shape.size()) length += shape[along] = item->shape[along];
    if (item->shape != shape) throw Error("Cannot join shapes " + Text(items[0]->shape) + " and " + Text(item->shape), place);
  }
  shape[along] = length;
  return Result("concatenate", std::move(items), std::move(shape), place, std::to_string(along));
}

template <class Range>
std::vector<NodePtr> Nodes(const Range &items, Place place) {
  std::vector<NodePtr> nodes;
  for (const auto &item : items) nodes.push_back(NodeOf(item, place));
  return nodes;
}

// An element of a group, which `vmap` hands on as one.
template <class T> using LayoutOf = decltype(T::kLayout);
template <class T, class = void>
struct Mapped {
  using Type = Expr;
  static NodePtr Unwrap(const T &x, Place place) { return NodeOf(x, place); }
};
template <class T>
struct Mapped<T, std::void_t<LayoutOf<T>>> {
  using Type = typename T::Element;
  static NodePtr Unwrap(const T &x, Place) { return x.data().node(); }
};

template <class F, class... Rows>
auto Map(Place place, F &f, const Rows &...rows) {
  const std::vector<NodePtr> arrays{Mapped<Rows>::Unwrap(rows, place)...};
  const bool groups[] = {Has<LayoutOf, Rows>::value...};
  for (std::size_t k = 0; k < arrays.size(); ++k)
    if (arrays[k]->shape.size() < 1u + groups[k] || arrays[k]->shape[0] != arrays[0]->shape[0])
      throw Error("The arguments of vmap need one common number of rows; got shapes " + Text(arrays[0]->shape) + " and " +
                      Text(arrays[k]->shape) + ". A lambda captures what all rows share", place);
  const Size count = arrays[0]->shape[0];
  const NodePtr row = Call("row", {}, {}, place, std::to_string(count));
  auto next = arrays.begin();
  const auto in_row = [&] {
    const NodePtr &array = *next++;
    return Result("in_row", {row, array}, Shape(array->shape.begin() + 1, array->shape.end()), place);
  };
  std::tuple<typename Mapped<Rows>::Type...> arguments{typename Mapped<Rows>::Type(in_row())...};
  using Output = Mapped<Plain<decltype(std::apply(f, arguments))>>;
  const NodePtr body = Output::Unwrap(std::apply(f, arguments), place);
  Shape shape = body->shape;
  shape.insert(shape.begin(), count);
  return typename Output::Type(Result("map", {row, body}, std::move(shape), place));
}

}  // namespace detail

// Elementwise.
#define CASPAR_UNARY(name) \
  inline Expr name(const detail::Operand &x) { return Expr(detail::Elementwise(#name, {x.node}, x.place)); }
CASPAR_UNARY(sin) CASPAR_UNARY(cos) CASPAR_UNARY(tan) CASPAR_UNARY(asin) CASPAR_UNARY(acos) CASPAR_UNARY(atan)
CASPAR_UNARY(sinh) CASPAR_UNARY(cosh) CASPAR_UNARY(tanh) CASPAR_UNARY(asinh) CASPAR_UNARY(acosh) CASPAR_UNARY(atanh)
CASPAR_UNARY(exp) CASPAR_UNARY(expm1) CASPAR_UNARY(log) CASPAR_UNARY(log1p) CASPAR_UNARY(log10) CASPAR_UNARY(sqrt)
CASPAR_UNARY(erf) CASPAR_UNARY(abs) CASPAR_UNARY(sign) CASPAR_UNARY(floor) CASPAR_UNARY(ceil)
#undef CASPAR_UNARY

#define CASPAR_BINARY(name, op) \
  inline Expr name(const detail::Operand &a, const detail::Operand &b) { return Expr(detail::Elementwise(op, {a.node, b.node}, b.place)); }
CASPAR_BINARY(pow, "pow") CASPAR_BINARY(atan2, "atan2") CASPAR_BINARY(hypot, "hypot") CASPAR_BINARY(multiply, "mul")
CASPAR_BINARY(minimum, "minimum") CASPAR_BINARY(maximum, "maximum") CASPAR_BINARY(fmin, "minimum") CASPAR_BINARY(fmax, "maximum")
#undef CASPAR_BINARY

inline Expr fabs(const detail::Operand &x) { return abs(x); }
inline Expr square(const detail::Operand &x) { return pow(x, {2.0, x.place}); }
inline Expr where(const Condition &condition, const detail::Operand &a, const detail::Operand &b) {
  return Expr(detail::Elementwise("where", {condition.node(), a.node, b.node}, b.place));
}

// Of all entries, or along an axis. Python's `max` and `min` are `amax` and `amin`, to keep clear of std's.
#define CASPAR_REDUCTION(name, op) \
  inline Expr name(const detail::Operand &e, std::optional<Size> axis = {}) { return detail::Reduce(op, e, axis); }
CASPAR_REDUCTION(sum, "sum") CASPAR_REDUCTION(mean, "mean") CASPAR_REDUCTION(norm, "norm")
CASPAR_REDUCTION(amax, "max") CASPAR_REDUCTION(amin, "min") CASPAR_REDUCTION(logsumexp, "logsumexp")
#undef CASPAR_REDUCTION

inline Expr dot(const detail::Operand &a, const detail::Operand &b) {
  detail::Require(a.node->shape.size() == 1 && a.node->shape == b.node->shape, "dot needs two vectors of one length", a, &b);
  return Expr(detail::Product(a.node, b.node, b.place));
}
inline Expr Expr::dot(const Operand &other) const { return caspar::dot({*this, other.place}, other); }
inline Expr Expr::sum(Place place) const { return caspar::sum({*this, place}); }
inline Expr Expr::norm(Place place) const { return caspar::norm({*this, place}); }
inline Expr Expr::squaredNorm(Place place) const { return square({*this, place}).sum(place); }

inline Expr cross(const detail::Operand &a, const detail::Operand &b) {
  const Shape &left = a.node->shape, &right = b.node->shape;
  detail::Require(!left.empty() && !right.empty() && left.back() == 3 && right.back() == 3, "cross needs vectors of 3 entries", a, &b);
  return Expr(detail::Elementwise("cross", {a.node, b.node}, b.place));
}
inline Expr outer(const detail::Operand &a, const detail::Operand &b) {
  return detail::Result("outer", {a.node, b.node}, {detail::Count(a.node->shape), detail::Count(b.node->shape)}, b.place);
}
inline Expr diag(const detail::Operand &a) {
  const Shape &shape = a.node->shape;
  return detail::Result("diag", {a.node}, shape.size() == 1 ? Shape{shape[0], shape[0]} : Shape{detail::Square(a)[0]}, a.place);
}
inline Expr trace(const detail::Operand &a) { return detail::Square(a), detail::Result("trace", {a.node}, {}, a.place); }
inline Expr det(const detail::Operand &a) { return detail::Square(a), detail::Result("det", {a.node}, {}, a.place); }
inline Expr logdet(const detail::Operand &a) { return detail::Square(a), detail::Result("logdet", {a.node}, {}, a.place); }
inline Expr inv(const detail::Operand &a) { return detail::Result("inv", {a.node}, detail::Square(a), a.place); }
inline Expr linsolve(const detail::Operand &a, const detail::Operand &b) {
  return detail::Square(a), detail::Result("linsolve", {a.node, b.node}, detail::Product(a.node, b.node, b.place)->shape, b.place);
}

// Join along a new axis, or along one that the items have. `concatenate` takes a scalar as a vector of one entry.
inline Expr stack(std::initializer_list<detail::Operand> items, Size axis = 0, Place place = Place::Here()) {
  return Expr(detail::Stack(detail::Operand::Nodes(items), axis, place));
}
template <class Range, class = detail::ItemOf<Range>>
Expr stack(const Range &items, Size axis = 0, Place place = Place::Here()) {
  return Expr(detail::Stack(detail::Nodes(items, place), axis, place));
}
inline Expr concatenate(std::initializer_list<detail::Operand> items, Size axis = 0, Place place = Place::Here()) {
  return detail::Concatenate(detail::Operand::Nodes(items), axis, place);
}
template <class Range, class = detail::ItemOf<Range>>
Expr concatenate(const Range &items, Size axis = 0, Place place = Place::Here()) {
  return detail::Concatenate(detail::Nodes(items, place), axis, place);
}

// `vmap(f)(a, b, ...)` is f of each row of the arguments. f is called once, with an Expr or a group's element for each.
template <class F>
auto vmap(F f, Place place = Place::Here()) {
  return [f = std::move(f), place](const auto &...rows) { return detail::Map(place, f, rows...); };
}

}  // namespace caspar
