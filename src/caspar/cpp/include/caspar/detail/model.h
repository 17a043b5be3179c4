// A problem as the table of the saved format: each node once, after its arguments.
#pragma once
#include <unordered_map>

#include "../problem.h"
#include "hash.h"

namespace caspar::detail {

// The values that a solve takes, in the order of the model's lists.
struct Values {
  std::vector<ArrayPtr> start, inputs;
};

class Model {
 public:
  // An argument is a number, or else the place of an earlier entry.
  struct Argument {
    const Node *number;
    std::size_t entry;
  };
  struct Entry {
    const Node *node;
    std::vector<Argument> args;
  };

  Model(const Problem &problem, Place place) : sign(problem.sign_), fixed_(problem.fixed_) {
    if (!problem.objective_ && problem.constraints_.empty() && problem.penalties_.empty())
      throw Error("The problem has no objective and no constraints. Call SetObjective", place);
    NodePtr cost = problem.objective_ ? problem.objective_ : Number(0);
    if (sign < 0) cost = Elementwise("neg", {cost}, place);
    for (const NodePtr &penalty : problem.penalties_) cost = Elementwise("add", {cost, penalty}, penalty->place);
    roots_ = {cost};
    roots_.insert(roots_.end(), problem.constraints_.begin(), problem.constraints_.end());
    roots_.insert(roots_.end(), problem.added_.begin(), problem.added_.end());
    for (const auto &[variable, mask] : fixed_) roots_.push_back(variable);
    std::sort(roots_.end() - static_cast<Size>(fixed_.size()), roots_.end(), [](auto &a, auto &b) { return a->stored->serial < b->stored->serial; });

    List();
    TakeLoopsNumbersAsData();
    MergeRepeatedData();
    if (!replaced_.empty()) List();
    objective = ArgumentFor(*cost);
    for (const NodePtr &constraint : problem.constraints_) constraints.push_back(places_.at(constraint.get()));
    OrderVariables(problem.added_);
    if (variables.empty()) throw Error("The problem has no unknowns: it needs a Variable", place);
    Digest();
  }

  std::vector<Entry> entries;
  int sign;
  Argument objective{};
  std::vector<std::size_t> constraints;
  // Inputs are parameters and data. Constants and indices are neither.
  std::vector<const Node *> variables, inputs;
  // Of all that the compiler sees, but for the values of arrays and for places; and of the constants' values.
  Hash structure, constants;

  std::size_t PlaceOf(const Node *node) const { return places_.at(node); }

  // Its number among the variables or the inputs.
  const std::size_t *Find(const Node *leaf) const {
    const auto found = numbers_.find(leaf);
    return found == numbers_.end() ? nullptr : &found->second;
  }

  // For each direction in which a variable can move, whether it is fixed.
  std::optional<Array> Fixed(const Node &variable) const {
    const auto found = fixed_.find(NodePtr(NodePtr(), &variable));
    if (found == fixed_.end()) return {};
    Shape shape = variable.shape;
    const Size stride = variable.stored->group ? std::exchange(shape.back(), 1) : 1;
    Array mask = Array::Zeros(shape);
    for (Size k = 0; k < mask.size(); ++k) mask.data()[k] = found->second[static_cast<std::size_t>(k * stride)];
    return mask;
  }

  Values Current() const {
    Values values;
    for (const Node *x : variables) values.start.push_back(x->stored->Get());
    for (const Node *x : inputs) values.inputs.push_back(x->stored->Get());
    return values;
  }

 private:
  // As in Python's re-rolling, so many passes count as a loop.
  static constexpr std::size_t kLoop = 8;

  Argument ArgumentFor(const Node &node) const {
    return node.kind == Kind::kNumber ? Argument{&node, 0} : Argument{nullptr, places_.at(&node)};
  }

  const Node &Arg(const NodePtr &slot) const {
    const auto found = slot->kind == Kind::kCall ? replaced_.end() : replaced_.find(&slot);
    return found == replaced_.end() ? *slot : *found->second;
  }

  void List() {
    entries.clear(), places_.clear(), inputs.clear();
    std::vector<std::pair<const Node *, std::size_t>> path;
    const auto visit = [&](const Node &node) {
      if (node.kind != Kind::kNumber && !places_.count(&node)) path.emplace_back(&node, 0);
    };
    for (const NodePtr &root : roots_) {
      for (visit(*root); !path.empty();) {
        const Node &node = *path.back().first;
        if (path.back().second < node.args.size()) {
          visit(Arg(node.args[path.back().second++]));
          continue;
        }
        path.pop_back();
        if (node.kind == Kind::kData || node.kind == Kind::kParameter) inputs.push_back(&node);
        Entry entry{&node, {}};
        for (const NodePtr &slot : node.args) entry.args.push_back(ArgumentFor(Arg(slot)));
        places_[&node] = entries.size(), entries.push_back(std::move(entry));
      }
    }
  }

  // The arguments of one kind, by the operation and the line that take them. So the passes of a loop come together.
  std::vector<std::pair<Place, std::vector<const NodePtr *>>> Sites(Kind kind) const {
    std::unordered_map<std::uint64_t, std::size_t> numbers;
    std::vector<std::pair<Place, std::vector<const NodePtr *>>> sites;
    for (const auto &[node, args] : entries)
      for (std::size_t k = 0; k < args.size() && !node->stored; ++k) {
        const Node &arg = *node->args[k];
        if (arg.kind != kind || (node->op == "pow" && k == 1) || (!IsFinite(arg.number) && !IsNan(arg.number))) continue;
        std::uint64_t site = Hash::Mix(std::hash<std::string>()(node->op), std::hash<std::string_view>()(node->place.file));
        for (std::uint64_t word : {std::uint64_t(node->place.line), std::uint64_t(k), std::uint64_t(arg.stored ? arg.stored->origin : 0)})
          site = Hash::Mix(site, word);
        if (numbers.emplace(site, sites.size()).second) sites.push_back({node->place, {}});
        sites[numbers[site]].second.push_back(&node->args[k]);
      }
    return sites;
  }

  // Numbers that differ among the passes of a loop are measurements, and new ones should need no compiler.
  void TakeLoopsNumbersAsData() {
    for (const auto &[place, uses] : Sites(Kind::kNumber)) {
      std::vector<double> numbers;
      for (const NodePtr *slot : uses) numbers.push_back((*slot)->number);
      if (uses.size() < kLoop || std::equal(numbers.begin() + 1, numbers.end(), numbers.begin())) continue;
      const NodePtr data = Data(numbers, nullptr, place);
      for (std::size_t k = 0; k < uses.size(); ++k) replaced_[uses[k]] = Index(data, {{static_cast<Size>(k), 1, -1}}, place);
    }
  }

  // A container that all passes share is one array. Where only some agree, that is chance, and must not change the model.
  void MergeRepeatedData() {
    for (const auto &[place, uses] : Sites(Kind::kData)) {
      const NodePtr &first = *uses[0];
      const auto agrees = [&](const NodePtr *slot) {
        return *slot == first || ((*slot)->shape == first->shape && (*slot)->stored->Get()->values() == first->stored->Get()->values());
      };
      if (uses.size() >= kLoop && std::all_of(uses.begin(), uses.end(), agrees))
        for (const NodePtr *slot : uses) replaced_[slot] = first;
    }
  }

  void OrderVariables(const std::vector<NodePtr> &added) {
    std::vector<const Node *> order;
    for (const Entry &entry : entries)
      if (entry.node->kind == Kind::kVariable) order.push_back(entry.node);
    std::sort(order.begin(), order.end(), [](auto *a, auto *b) { return a->stored->serial < b->stored->serial; });
    const auto take = [&](const Node *x) {
      if (numbers_.emplace(x, variables.size()).second) variables.push_back(x);
    };
    for (const NodePtr &x : added) take(x.get());
    for (const Node *x : order) take(x);
    for (std::size_t k = 0; k < inputs.size(); ++k) numbers_[inputs[k]] = k;
  }

  void Digest() {
    const auto add = [&](const Argument &arg) {
      if (arg.number) structure.Add(&arg.number->number, sizeof(double));
      else structure.Add(arg.entry + 9);  // no length of a number
    };
    const auto add_values = [&](const Array &array) { constants.Add(array.data(), array.values().size() * sizeof(double)); };
    for (const auto &[node, args] : entries) {
      structure.Add(node->op).Add(node->literals).Add(node->shape.data(), node->shape.size() * sizeof(Size)).Add(args.size());
      for (const Argument &arg : args) add(arg);
      if (node->kind == Kind::kConstant || node->kind == Kind::kIndices) add_values(*node->stored->Get());
      if (node->kind != Kind::kVariable) continue;
      const std::optional<Array> mask = Fixed(*node);
      structure.Add(node->stored->group ? node->stored->group->name : "").Add(numbers_.at(node)).Add(mask.has_value());
      if (mask) add_values(*mask);
    }
    add(objective), structure.Add(sign < 0).Add(constraints.data(), constraints.size() * sizeof(std::size_t));
  }

  std::map<NodePtr, std::vector<bool>> fixed_;
  std::vector<NodePtr> roots_;
  std::unordered_map<const NodePtr *, NodePtr> replaced_;
  std::unordered_map<const Node *, std::size_t> places_, numbers_;
};

}  // namespace caspar::detail
