// What a solve has found.
#pragma once
#include <cstdio>
#include <ostream>

#include "detail/program.h"

namespace caspar {

// Only `converged` is success.
enum class Status { converged, max_iterations, time_limit, cancelled, stalled, infeasible, unbounded, not_finite };

inline const char *ToString(Status status) {
  static const char *const names[] = {"converged", "max_iterations", "time_limit", "cancelled", "stalled", "infeasible", "unbounded", "not_finite"};
  return names[static_cast<int>(status)];
}
inline std::ostream &operator<<(std::ostream &out, Status status) { return out << ToString(status); }

class WarmStart;

class Result {
 public:
  Status status;
  bool success;
  // Why it ended, and what to try.
  std::string message;
  double cost, initial_cost, optimality, violation;
  long iterations;
  // What has run, by Python's names.
  std::string method, linear_solver, target;

  double GetVariableValue(const Variable &x, Place place = Place::Here()) const { return *Entries(*x.leaf(), place); }

  // Of a variable, of entries or slices of one, or of a container of those.
  template <class T>
  Array GetVariableValue(const T &x, Place place = Place::Here()) const {
    const detail::NodePtr e = detail::Mapped<T>::Unwrap(x, place);
    Array values = Array::Zeros(e->shape);
    double *next = values.data();
    Copy(e, next, place);
    return values;
  }

  // A warm start moved along the horizon, multipliers included, with the last stage repeated.
  WarmStart Shifted(long steps = 1, Place place = Place::Here()) const;

 private:
  friend class Solver;
  friend class WarmStart;

  Result(std::shared_ptr<const detail::Model> model, std::vector<detail::ArrayPtr> declared, const detail::Values &values, detail::State state)
      : model_(std::move(model)), declared_(std::move(declared)), state_(std::move(state)) {
    const detail::Artefact &artefact = *state_.artefact;
    const double *outcome = state_.outcome;
    status = static_cast<Status>(artefact.Rows<detail::Wide>("statuses")[state_.reason()]), success = status == Status::converged;
    cost = outcome[detail::kCost], initial_cost = outcome[detail::kInitialCost];
    optimality = outcome[detail::kOptimality], violation = outcome[detail::kViolation];
    iterations = static_cast<long>(outcome[detail::kIterations]);
    method = artefact.Text("method"), linear_solver = artefact.Text("linear_solver"), target = artefact.Text("target");
    message = status == Status::not_finite ? NotFinite(values) : Verdict();
    if (state_.lacks_successor) message += " Another solver would take over here, but it is not in the cache and cannot be compiled.";
  }

  std::string Verdict() const {
    std::string text(state_.artefact->Text("message " + std::to_string(state_.reason())));
    const double *limits = state_.limits;
    const std::tuple<std::string_view, int, double> fields[] = {
        {"{max_iter}", 15, limits[detail::kMaxIter]}, {"{tol}", 2, limits[detail::kTol]}, {"{time_limit}", 6, limits[detail::kSeconds]},
        {"{optimality}", 2, optimality}, {"{violation}", 3, violation}};
    for (const auto &[name, digits, value] : fields)
      for (std::size_t at; (at = text.find(name)) != text.npos;) {
        char number[32];
        std::snprintf(number, sizeof number, "%.*g", digits, value);
        text.replace(at, name.size(), number);
      }
    return text;
  }

  std::string NotFinite(const detail::Values &values) const {
    const std::string text = std::string("The cost, a constraint or a slope is not finite ") +
                             (iterations ? "after " + std::to_string(iterations) + " iterations" : "at the start");
    for (const auto &[leaves, arrays] : {std::tie(model_->inputs, values.inputs), std::tie(model_->variables, values.start)})
      for (std::size_t k = 0; k < leaves.size(); ++k) {
        const std::vector<double> &numbers = arrays[k]->values();
        const auto bad = std::find_if(numbers.begin(), numbers.end(), detail::IsNan);
        if (bad != numbers.end())
          return text + ": entry " + std::to_string(bad - numbers.begin()) + " of " + detail::Describe(*leaves[k]) + " is NaN. Mend or drop it.";
      }
    return text + ". Look for a negative weight, move the start, or add bounds. Python names the operation, if you Save the problem and solve it there.";
  }

  const double *Entries(const detail::Node &leaf, Place place) const {
    const std::size_t *number = model_->Find(&leaf);
    if (!number) throw Error(detail::Describe(leaf) + " is no variable of this problem", place);
    return state_.Variable(*number);
  }

  void Copy(const detail::NodePtr &e, double *&to, Place place) const {
    if (e->op == "stack" && e->literals == "0") {
      for (const detail::NodePtr &item : e->args) Copy(item, to, place);
      return;
    }
    const detail::View view = detail::ViewOf(e, place);
    const double *entries = Entries(*view.variable, place);
    if (e == view.variable) to = std::copy_n(entries, detail::Count(e->shape), to);
    else for (Size k = 0, count = detail::Count(e->shape); k < count; ++k) *to++ = entries[view.Position(k, e->shape)];
  }

  std::shared_ptr<const detail::Model> model_;
  std::vector<detail::ArrayPtr> declared_;
  detail::State state_;
};

// An earlier result to start from.
class WarmStart {
 public:
  WarmStart(const Result &result) : model_(result.model_), declared_(result.declared_), state_(result.state_) {}

 private:
  friend class Result;
  friend class Solver;

  // Each entry takes the value of its source. After as many steps as there are entries, nothing moves any more.
  void Shift(const detail::Artefact &tables) {
    for (const auto &[numbers, name] : {std::pair(&state_.point, "point_shift"), std::pair(&state_.memory, "memory_shift")})
      for (long step = 0; step < steps_ && step < static_cast<long>(numbers->size()); ++step) {
        const std::vector<double> before = *numbers;
        double *to = numbers->data();
        for (detail::Wide source : tables.Rows<detail::Wide>(name)) *to++ = before.data()[source];
      }
  }

  std::shared_ptr<const detail::Model> model_;
  // The variables' own values when it was solved. One that has been given a new value since starts from that.
  std::vector<detail::ArrayPtr> declared_;
  detail::State state_;
  long steps_ = 0;
};

inline WarmStart Result::Shifted(long steps, Place place) const {
  if (steps < 0) throw Error("The number of steps cannot be negative", place);
  WarmStart start(*this);
  return start.steps_ = steps, start;
}

}  // namespace caspar
