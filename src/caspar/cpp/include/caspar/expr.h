// Expressions: arrays of formulas. Building one computes nothing; it records the operation and checks the shapes.
#pragma once
#include <algorithm>
#include <limits>

#include "detail/node.h"

namespace caspar {

class Expr;

// The entries from `start` up to `stop` of an axis. Negative ends count from the back. Slice() is the whole axis.
struct Slice {
  static constexpr Size kEnd = std::numeric_limits<Size>::max();
  explicit constexpr Slice(Size first = 0, Size end = kEnd, Size stride = 1) : start(first), stop(end), step(stride) {}
  Size start, stop, step;
};

namespace detail {

template <class T> constexpr bool kHoldsExprs = std::is_base_of_v<Expr, LeafOf<T>>;
template <class T> constexpr bool kIsOperand = kHoldsNumbers<T> || kHoldsExprs<T> || std::is_same_v<T, Array>;

inline NodePtr Data(Array value, const void *origin, Place place, Form form = Form::kPlain) {
  if (value.shape().empty()) return Number(*value.data());
  auto node = Leaf(Kind::kData, "", std::move(value), place);
  node->stored->origin = reinterpret_cast<std::uintptr_t>(origin), node->form = form;
  return node;
}

template <class T>
constexpr Form FormOf() {
  if constexpr (kIsMatrix<T>) return Has<Squaring, T>::value ? Form::kEntrywise : T::RowsAtCompileTime == 1 ? Form::kRow : Form::kPlain;
  else return kIsQuaternion<T> ? Form::kQuaternion : Form::kPlain;
}

template <class T>
NodePtr NodeOf(const T &x, Place place);

// What functions take: an expression, a number, or a container of either.
struct Operand {
  template <class T, std::enable_if_t<kIsOperand<T>, int> = 0>
  Operand(const T &x, Place at = Place::Here()) : node(NodeOf(x, at)), place(at) {}
  Operand(std::initializer_list<Operand> items, Place at = Place::Here()) : node(Stack(Nodes(items), 0, at)), place(at) {}

  static std::vector<NodePtr> Nodes(std::initializer_list<Operand> items) {
    std::vector<NodePtr> nodes;
    for (const Operand &item : items) nodes.push_back(item.node);
    return nodes;
  }

  NodePtr node;
  Place place;
};

// What stands for one axis in `e[...]` and `e(..., ...)`: a whole number, a Slice, or a container or an expression of indices.
struct Subscript {
  template <class T, std::enable_if_t<std::is_integral_v<T> || std::is_enum_v<T>, int> = 0>
  Subscript(T index, Place at = Place::Here()) : slice(static_cast<Size>(index)), single(true), place(at) {}
  Subscript(Slice entries, Place at = Place::Here()) : slice(entries), place(at) {}
  template <class T, std::enable_if_t<Nest<T>::kRank && std::is_integral_v<LeafOf<T>> && !std::is_same_v<LeafOf<T>, bool>, int> = 0>
  Subscript(const T &container, Place at = Place::Here()) : indices(Leaf(Kind::kIndices, "", container, at)), place(at) {}
  Subscript(std::initializer_list<int> list, Place at = Place::Here()) : Subscript(std::vector<int>(list), at) {}
  template <class T, std::enable_if_t<std::is_base_of_v<Expr, T>, int> = 0>
  Subscript(const T &e, Place at = Place::Here()) : indices(e.node()), place(at) {}

  Pick On(Size length) const {
    const auto from_front = [length](Size k) { return k < 0 ? k + length : k; };
    const Size start = from_front(slice.start), stop = single ? start + 1 : slice.stop == Slice::kEnd ? length : from_front(slice.stop);
    if (start < 0 || stop < start || stop > length || slice.step < 1) {
      const std::string what = single ? "The index " + std::to_string(slice.start) : "The slice " + Text({slice.start, stop, slice.step});
      throw Error(what + " does not fit an axis of length " + std::to_string(length), place);
    }
    const Size step = std::min(slice.step, length + 1);
    return {start, step, single ? -1 : (stop - start + step - 1) / step};
  }

  Slice slice;
  bool single = false;
  NodePtr indices;
  Place place;
};

inline NodePtr Take(const NodePtr &e, const NodePtr &indices, Place place) {
  if (indices->kind == Kind::kIndices) {
    const ArrayPtr table = indices->stored->Get();
    const double length = static_cast<double>(e->shape[0]);
    for (const double *k = table->data(), *end = k + table->size(); k != end; ++k)
      if (*k < 0 || *k >= length)
        throw Error("Entry " + std::to_string(k - table->data()) + " of the indices is " + std::to_string(*k).erase(std::to_string(*k).size() - 7) +
                        ", and there are " + std::to_string(e->shape[0]) + " rows", place);
  }
  Shape shape = indices->shape;
  shape.insert(shape.end(), e->shape.begin() + 1, e->shape.end());
  return Call("index", {e, indices}, std::move(shape), place);
}

inline NodePtr Subscripted(NodePtr e, std::initializer_list<Subscript> items) {
  const Subscript &first = *items.begin();
  if (items.size() > e->shape.size()) throw Error("Too many indices for the shape " + Text(e->shape), first.place);
  std::vector<Pick> picks;
  for (const Subscript &item : items) {
    if (item.indices && &item != &first) throw Error("Only the first axis takes an array of indices", first.place);
    picks.push_back(item.On(e->shape[picks.size()]));
  }
  if (!first.indices || picks.size() > 1) e = Index(e, std::move(picks), first.place);
  return first.indices ? Take(e, first.indices, first.place) : e;
}

}  // namespace detail

// A comparison of expressions, entry by entry: a constraint, or what `where` chooses by.
class Condition {
 public:
  explicit Condition(detail::NodePtr node) : node_(std::move(node)) {}
  const detail::NodePtr &node() const { return node_; }

  friend Condition operator&&(detail::Placed<Condition> a, const Condition &b) { return Of("and", {a.value.node_, b.node_}, a.place); }
  friend Condition operator||(detail::Placed<Condition> a, const Condition &b) { return Of("or", {a.value.node_, b.node_}, a.place); }
  friend Condition operator!(detail::Placed<Condition> a) { return Of("not", {a.value.node_}, a.place); }

  static Condition Of(const char *op, std::vector<detail::NodePtr> args, Place place) {
    return Condition(detail::Elementwise(op, std::move(args), place));
  }

 private:
  detail::NodePtr node_;
};

class Expr {
 protected:
  using Operand = detail::Operand;
  using Subscript = detail::Subscript;

 public:
  Expr(double number = 0) : node_(detail::Number(number)) {}
  template <class T, std::enable_if_t<(detail::kIsRange<T> && detail::kIsOperand<T>) || std::is_same_v<T, Array>, int> = 0>
  Expr(const T &container, Place place = Place::Here()) : node_(detail::NodeOf(container, place)) {}
  // Eigen would take a matrix that converts by itself for one of its scalars.
  template <class T, std::enable_if_t<(detail::kIsMatrix<T> || detail::kIsQuaternion<T>) && detail::kIsOperand<T>, int> = 0>
  explicit Expr(const T &matrix, Place place = Place::Here()) : node_(detail::NodeOf(matrix, place)) {}
  explicit Expr(detail::NodePtr node) : node_(std::move(node)) {}
  // Copying is cheap, and leaves no expression empty.
  Expr(const Expr &) = default;
  Expr &operator=(const Expr &) = default;

  const Shape &shape() const { return node_->shape; }
  Size size() const { return detail::Count(shape()); }
  const detail::NodePtr &node() const { return node_; }

  // These are const, so that `x[0] = ...` does not compile. An expression cannot be changed in place.
  const Expr operator[](const Subscript &rows) const { return Expr(detail::Subscripted(node_, {rows})); }
  const Expr operator()(const Subscript &rows) const { return (*this)[rows]; }
  const Expr operator()(const Subscript &rows, const Subscript &columns) const { return Expr(detail::Subscripted(node_, {rows, columns})); }
  const Expr row(Size i, Place place = Place::Here()) const {
    const Expr picked = (*this)[{i, place}];
    return shape().size() == 2 ? picked.transpose(place) : picked;
  }
  const Expr col(Size j, Place place = Place::Here()) const { return (*this)({Slice(), place}, {j, place}); }
  const Expr segment(Size start, Size count, Place place = Place::Here()) const {
    if (start < 0 || count < 0) throw Error("A segment's start and length cannot be negative", place);
    return (*this)[{Slice(start, start + count), place}];
  }
  const Expr head(Size count, Place place = Place::Here()) const { return segment(0, count, place); }
  const Expr tail(Size count, Place place = Place::Here()) const { return segment((shape().empty() ? count : shape()[0]) - count, count, place); }

  Expr transpose(Place place = Place::Here()) const { return Expr(detail::Transposed(node_, place)); }
  Expr reshape(const Shape &to, Place place = Place::Here()) const {
    if (detail::Count(to) != size() || std::any_of(to.begin(), to.end(), [](Size length) { return length < 0; }))
      throw Error("Cannot reshape " + detail::Text(shape()) + " to " + detail::Text(to), place);
    const std::string lengths = detail::Text(to);
    return Expr(detail::NodePtr(detail::Call("reshape", {node_}, to, place, "[" + lengths.substr(1, lengths.size() - 2) + "]")));
  }

  // Eigen's spellings of the functions of these names.
  Expr dot(const Operand &other) const;
  Expr sum(Place place = Place::Here()) const;
  Expr norm(Place place = Place::Here()) const;
  Expr squaredNorm(Place place = Place::Here()) const;

  friend Expr operator+(const Operand &a) { return Expr(a.node); }
  friend Expr operator-(const Operand &a) { return Expr(detail::Elementwise("neg", {a.node}, a.place)); }
  friend Expr operator+(const Operand &a, const Operand &b) { return Expr(detail::Elementwise("add", {a.node, b.node}, b.place)); }
  friend Expr operator-(const Operand &a, const Operand &b) { return Expr(detail::Elementwise("sub", {a.node, b.node}, b.place)); }
  friend Expr operator/(const Operand &a, const Operand &b) { return Expr(detail::Elementwise("div", {a.node, b.node}, b.place)); }
  friend Expr operator*(const Operand &a, const Operand &b) { return Expr(detail::Times(a.node, b.node, b.place)); }
  Expr &operator+=(const Operand &b) { return *this = *this + b; }
  Expr &operator-=(const Operand &b) { return *this = *this - b; }
  Expr &operator*=(const Operand &b) { return *this = *this * b; }
  Expr &operator/=(const Operand &b) { return *this = *this / b; }

  friend Condition operator<(const Operand &a, const Operand &b) { return Condition::Of("lt", {a.node, b.node}, b.place); }
  friend Condition operator<=(const Operand &a, const Operand &b) { return Condition::Of("le", {a.node, b.node}, b.place); }
  friend Condition operator>(const Operand &a, const Operand &b) { return Condition::Of("gt", {a.node, b.node}, b.place); }
  friend Condition operator>=(const Operand &a, const Operand &b) { return Condition::Of("ge", {a.node, b.node}, b.place); }
  friend Condition operator==(const Operand &a, const Operand &b) { return Condition::Of("eq", {a.node, b.node}, b.place); }
  friend Condition operator!=(const Operand &a, const Operand &b) { return Condition::Of("ne", {a.node, b.node}, b.place); }

 private:
  detail::NodePtr node_;
};

template <class T>
detail::NodePtr detail::NodeOf(const T &x, Place place) {
  if constexpr (std::is_base_of_v<Expr, T>) {
    return x.node();
  } else if constexpr (std::is_arithmetic_v<T>) {
    return Number(static_cast<double>(x));
  } else if constexpr (std::is_same_v<T, Array>) {
    return Data(x, &x, place);
  } else if constexpr (kHoldsNumbers<T>) {
    return Data(Array(x, place), &x, place, FormOf<T>());
  } else {
    std::vector<Expr> leaves;
    const Shape shape = Flatten(x, leaves, place);
    if (leaves.empty()) return Data(Array::Zeros(shape), &x, place);
    std::vector<NodePtr> nodes;
    for (const Expr &leaf : leaves) {
      if (kIsMatrix<T> && !leaf.shape().empty())
        throw Error("An entry of an Eigen matrix has the shape " + Text(leaf.shape()) + ". Convert the matrix first, with Expr(m)", place);
      nodes.push_back(leaf.node());
    }
    for (auto length = shape.rbegin(); length != shape.rend(); ++length) {
      std::vector<NodePtr> rows;
      for (auto first = nodes.begin(); first != nodes.end(); first += *length) rows.push_back(Stack({first, first + *length}, 0, place));
      nodes = std::move(rows);
    }
    return FormOf<T>() == Form::kRow ? Transposed(nodes[0], place) : nodes[0];
  }
}

// Numbers that are compiled in, so that their zeros cost nothing. Other numbers make another solver.
inline Expr Constant(const Array &value, Place place = Place::Here()) {
  return value.shape().empty() ? Expr(*value.data()) : Expr(detail::NodePtr(detail::Leaf(detail::Kind::kConstant, "", value, place)));
}

}  // namespace caspar
