// What an expression records: a call of the saved format, with the shape of its result. No formula is in C++.
#pragma once
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>

#include "../array.h"

namespace caspar::detail {

struct Node;
using NodePtr = std::shared_ptr<const Node>;
using ArrayPtr = std::shared_ptr<const Array>;

enum class Kind {
  kCall,
  kNumber,
  kVariable,
  kParameter,
  kData,      // a container in a formula: a parameter with no name
  kConstant,  // compiled in
  kIndices,   // likewise, and whole
};

// What `*` takes an operand for, where Eigen would go by its type.
enum class Form { kPlain, kRow, kEntrywise, kQuaternion };

// How a group's elements are stored. A place is negative if there is no such part.
struct GroupLayout {
  const char *name;
  Size size, dof, dimension, quaternion_at, scale_at;
};

// By the bits, so that -ffast-math in the user's program changes nothing.
inline std::uint64_t Magnitude(double x) {
  std::uint64_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return bits << 1 >> 1;
}
inline bool IsFinite(double x) { return Magnitude(x) < 0x7ff0000000000000; }
inline bool IsNan(double x) { return Magnitude(x) > 0x7ff0000000000000; }

// The numbers of a node. They are replaced whole, so a solve in another thread keeps those that it began with.
class Stored {
 public:
  Stored(std::string own_name, Array value) : name(std::move(own_name)), value_(std::make_shared<Array>(std::move(value))) {}

  ArrayPtr Get() const {
    const std::lock_guard<std::mutex> lock(mutex_);
    return value_;
  }
  void Set(ArrayPtr value) {
    const std::lock_guard<std::mutex> lock(mutex_);
    value_ = std::move(value);
  }

  const std::string name;
  const std::uint64_t serial = ++serials_;
  const GroupLayout *group = nullptr;
  // The address that data was copied from. A loop that uses one container again and again has one array.
  std::uintptr_t origin = 0;

 private:
  static inline std::atomic<std::uint64_t> serials_{0};
  mutable std::mutex mutex_;
  ArrayPtr value_;
};

// One axis of an index: `count` entries from `start` on, or with a negative count just that one.
struct Pick {
  Size start, step, count;
};

struct Node {
  Kind kind = Kind::kCall;
  Form form = Form::kPlain;
  std::string op;
  Shape shape;
  Place place{"", 0};
  std::vector<NodePtr> args;
  // Further arguments, as JSON; and for "index", what they say.
  std::string literals;
  std::vector<Pick> picks;
  double number = 0;
  std::unique_ptr<Stored> stored;

  // A sum of a million terms is a chain as long, so its nodes are released by a loop.
  ~Node() {
    static thread_local std::vector<NodePtr> *waiting = nullptr;
    if (waiting) {
      for (NodePtr &arg : args) waiting->push_back(std::move(arg));
      return;
    }
    waiting = &args;
    while (!args.empty()) {
      const NodePtr last = std::move(args.back());
      args.pop_back();
    }
    waiting = nullptr;
  }
};

inline std::shared_ptr<Node> Call(std::string op, std::vector<NodePtr> args, Shape shape, Place place, std::string literals = "") {
  auto node = std::make_shared<Node>();
  node->op = std::move(op), node->args = std::move(args), node->shape = std::move(shape);
  node->place = place, node->literals = std::move(literals);
  return node;
}

inline NodePtr Number(double value) {
  auto node = std::make_shared<Node>();
  node->kind = Kind::kNumber, node->number = value;
  return node;
}

inline std::shared_ptr<Node> Leaf(Kind kind, std::string name, Array value, Place place) {
  static const char *const ops[] = {"", "", "variable", "parameter", "data", "constant", "indices"};
  auto node = Call(ops[static_cast<int>(kind)], {}, value.shape(), place);
  node->kind = kind, node->stored = std::make_unique<Stored>(std::move(name), std::move(value));
  return node;
}

inline std::string Describe(const Node &leaf) {
  if (!leaf.stored->name.empty()) return "'" + leaf.stored->name + "'";
  return "the array used at " + std::string(leaf.place.file) + ":" + std::to_string(leaf.place.line);
}

// The shape of an elementwise result. Shapes are aligned at their last axes, and a length of 1 repeats.
inline Shape Broadcast(const Shape &a, const Shape &b, Place place) {
  if (a.size() < b.size()) return Broadcast(b, a, place);
  if (b.size() == 1 && b[0] > 1 && a == Shape{b[0], 1})
    throw Error("A column of shape " + Text(a) + " and a vector would make a square. Take the column's col(0)", place);
  Shape shape = a;
  for (std::size_t k = 0, lead = a.size() - b.size(); k < b.size(); ++k) {
    if (shape[lead + k] == 1) shape[lead + k] = b[k];
    if (b[k] != 1 && b[k] != shape[lead + k]) throw Error("Shapes " + Text(a) + " and " + Text(b) + " do not fit together", place);
  }
  return shape;
}

inline NodePtr Elementwise(const char *op, std::vector<NodePtr> args, Place place) {
  Shape shape;
  for (const NodePtr &arg : args) shape = Broadcast(shape, arg->shape, place);
  const auto is_row = [](const NodePtr &arg) { return arg->shape.empty() || arg->form == Form::kRow; };
  const bool row = shape.size() == 1 && std::all_of(args.begin(), args.end(), is_row);
  auto node = Call(op, std::move(args), std::move(shape), place);
  node->form = row ? Form::kRow : Form::kPlain;
  return node;
}

inline NodePtr Transposed(const NodePtr &e, Place place) {
  auto node = Call("transpose", {e}, Shape(e->shape.rbegin(), e->shape.rend()), place);
  node->form = e->shape.size() == 1 && e->form != Form::kRow ? Form::kRow : Form::kPlain;
  return node;
}

inline Size Axis(Size axis, std::size_t rank, Place place) {
  const Size count = static_cast<Size>(rank);
  if (axis < -count || axis >= count) throw Error("There is no axis " + std::to_string(axis) + " among " + std::to_string(rank), place);
  return axis < 0 ? axis + count : axis;
}

inline NodePtr Stack(std::vector<NodePtr> items, Size axis, Place place) {
  if (items.empty()) throw Error("There are no expressions to stack", place);
  Shape shape = items[0]->shape;
  for (const NodePtr &item : items)
    if (item->shape != shape) throw Error("Stacking needs one shape; got " + Text(shape) + " and " + Text(item->shape), place);
  axis = Axis(axis, shape.size() + 1, place);
  shape.insert(shape.begin() + axis, static_cast<Size>(items.size()));
  return Call("stack", std::move(items), std::move(shape), place, std::to_string(axis));
}

inline NodePtr Product(const NodePtr &a, const NodePtr &b, Place place) {
  const Shape &left = a->shape, &right = b->shape;
  if (left.empty() || right.empty() || left.size() > 2 || right.size() > 2 || left.back() != right.front())
    throw Error("Shapes " + Text(left) + " and " + Text(right) + " do not fit a matrix product. `multiply` is elementwise", place);
  Shape shape(left.begin(), left.end() - 1);
  shape.insert(shape.end(), right.begin() + 1, right.end());
  auto node = Call("matmul", {a, b}, std::move(shape), place);
  node->form = left.size() < right.size() ? Form::kRow : Form::kPlain;
  return node;
}

// As in Eigen wherever that has a meaning. Two plain vectors, for which it has none, multiply entry by entry.
inline NodePtr Times(const NodePtr &a, const NodePtr &b, Place place) {
  const auto either = [&](Form form) { return a->form == form || b->form == form; };
  const std::size_t ranks = a->shape.size() * b->shape.size();
  if (ranks && either(Form::kQuaternion)) throw Error("To turn by a quaternion q, write SO3(q) * point", place);
  if (!ranks || either(Form::kEntrywise) || (ranks == 1 && !either(Form::kRow))) return Elementwise("mul", {a, b}, place);
  if (b->form != Form::kRow) return Product(a, b, place);
  if (ranks > 1 || a->form == Form::kRow) throw Error("Only a column can multiply a row. `multiply` is elementwise", place);
  return Call("outer", {a, b}, {a->shape[0], b->shape[0]}, place);
}

inline NodePtr Index(const NodePtr &e, std::vector<Pick> picks, Place place) {
  Shape shape;
  std::string items;
  for (const Pick &pick : picks) {
    const Size stop = pick.start + pick.step * pick.count;
    if (!items.empty()) items += ",";
    if (pick.count < 0) items += std::to_string(pick.start);
    else items += "[" + std::to_string(pick.start) + "," + std::to_string(stop) + "," + std::to_string(pick.step) + "]";
    if (pick.count >= 0) shape.push_back(pick.count);
  }
  shape.insert(shape.end(), e->shape.begin() + static_cast<Size>(picks.size()), e->shape.end());
  auto node = Call("index", {e}, std::move(shape), place, std::move(items));
  node->picks = std::move(picks);
  return node;
}

}  // namespace caspar::detail
