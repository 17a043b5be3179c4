// Solving a problem, once or again and again.
#pragma once
#include <chrono>

#include "detail/cache.h"
#include "result.h"

namespace caspar {

// A parameter's value or a variable's start, for one solve.
struct Assignment {
  Assignment(const Symbol &symbol, Array numbers, Place place = Place::Here())
      : leaf(symbol.leaf()), value(detail::Checked(*leaf, std::move(numbers), place)) {}
  detail::NodePtr leaf;
  detail::ArrayPtr value;
};

// A compiled problem with its memory. Later changes to the Problem do not reach it, but new values of its symbols do.
// It takes one call at a time, so give each thread its own.
class Solver {
 public:
  explicit Solver(const Problem &problem, const SolverConfig &config = {}, Place place = Place::Here())
      : limits(config), model_(std::make_shared<detail::Model>(problem, place)), settings_(detail::Settings(config)), stream_(config.cuda_stream) {
    Reporting(place, [&] { return ProgramFor("", model_->Current(), place); });
  }

  Limits limits;

  // From the variables' own values. Those that are given hold for this call only: `Solve({{now, state}})`.
  Result Solve(const std::vector<Assignment> &given = {}, Place place = Place::Here()) {
    return Reporting(place, [&] { return Solved(given, nullptr, place); });
  }

  // From an earlier result's point and multipliers.
  Result Solve(const std::vector<Assignment> &given, WarmStart warm_start, Place place = Place::Here()) {
    return Reporting(place, [&] { return Solved(given, &warm_start, place); });
  }

 private:
  template <class Call>
  static std::invoke_result_t<Call> Reporting(Place place, const Call &call) {
    try {
      return call();
    } catch (const detail::Failure &failure) {
      throw Error(failure.what(), place);
    } catch (const std::filesystem::filesystem_error &failure) {
      throw Error(failure.what(), place);
    }
  }

  // A variant only takes over from another, whose result stands if it cannot be compiled here.
  detail::Program *ProgramFor(const std::string &variant, const detail::Values &values, Place place) {
    std::unique_ptr<detail::Program> &program = programs_[variant];
    if (program && program->Suits(values)) return program.get();
    program.reset();
    if (auto artefact = detail::Cache::Obtain({*model_, values, settings_, variant, place}, !variant.empty()))
      program = std::make_unique<detail::Program>(std::move(artefact), values, stream_);
    return program.get();
  }

  Result Solved(const std::vector<Assignment> &given, WarmStart *warm, Place place) {
    for (const std::optional<double> &limit : {std::optional<double>(limits.max_iter), limits.tol, limits.tol_grad, limits.time_limit})
      if (limit && (detail::IsNan(*limit) || *limit < 0)) throw Error("max_iter, tol, tol_grad and time_limit cannot be negative or NaN", place);
    detail::Values values = model_->Current();
    std::vector<detail::ArrayPtr> declared = values.start;
    for (const Assignment &assignment : given) {
      const std::size_t *number = model_->Find(assignment.leaf.get());
      if (!number) throw Error(detail::Describe(*assignment.leaf) + " is not in this problem", place);
      (assignment.leaf->kind == detail::Kind::kVariable ? values.start : values.inputs)[*number] = assignment.value;
    }
    if (warm && warm->steps_) warm->Shift(ShiftTables(*warm, values, place));
    detail::State state = Finished(*ProgramFor("", values, place), values, warm, place);
    return Result(model_, std::move(declared), values, std::move(state));
  }

  const detail::Artefact &ShiftTables(const WarmStart &warm, const detail::Values &values, Place place) {
    const detail::ArtefactPtr &own = warm.state_.artefact;
    if (own->Has("with shift") && shifting_.first != own) {
      if (warm.model_->structure.Hex() != model_->structure.Hex()) throw Error("Only a result of the same problem can be shifted", place);
      shifting_ = {own, detail::Cache::Obtain({*model_, values, settings_, std::string(own->Text("with shift")), place}, false)};
    }
    const detail::Artefact &tables = own->Has("with shift") ? *shifting_.second : *own;
    if (!tables.Has("point_shift")) throw Error("This problem has no horizon to shift along", place);
    if (tables.Rows<detail::Wide>("point_shift").count != warm.state_.point.size() || tables.Rows<detail::Wide>("memory_shift").count != warm.state_.memory.size())
      throw Error("Only a result with the same settings can be shifted", place);
    return tables;
  }

  detail::State Start(const detail::Program &program, const detail::Values &values, const WarmStart *warm, Place place) const {
    detail::State state = program.Fresh(limits);
    if (warm && warm->state_.artefact == state.artefact) state.point = warm->state_.point, state.memory = warm->state_.memory;
    bool related = !warm;
    for (std::size_t k = 0; k < values.start.size(); ++k) {
      const std::size_t *earlier = warm ? warm->model_->Find(model_->variables[k]) : nullptr;
      const bool inherited = earlier && warm->declared_[*earlier] == values.start[k];
      std::copy_n(inherited ? warm->state_.Variable(*earlier) : values.start[k]->data(), values.start[k]->size(), Own(state, k));
      related |= earlier != nullptr;
    }
    if (!related) throw Error("The warm start is the result of a problem with other variables", place);
    return state;
  }

  static double *Own(detail::State &state, std::size_t k) { return state.point.data() + (state.Variable(k) - state.point.data()); }

  // Run a program, and then any that its artefact names for the reason for which it has stopped.
  detail::State Finished(detail::Program &first, const detail::Values &values, const WarmStart *warm, Place place) {
    using namespace detail;
    State state = Start(first, values, warm, place);
    const double patience = static_cast<double>(state.artefact->Number("patience")), most = state.limits[kMaxIter];
    const bool impatient = patience > 0 && most > patience;
    double spent = 0;
    const auto run = [&](Program &program) {
      const auto began = std::chrono::steady_clock::now();
      program.Solve(values, state, spent);
      spent += std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    };
    const auto successor = [&](const std::string &name) {
      Program *program = state.artefact->Has(name) ? ProgramFor(std::string(state.artefact->Text(name)), values, place) : nullptr;
      return state.lacks_successor |= state.artefact->Has(name) && !program, program;
    };
    const auto afresh = [&](Program &program) { state = Start(program, values, warm, place), run(program); };

    if (impatient) state.limits[kMaxIter] = patience;
    run(first);
    if (const bool slow = impatient && state.reason() == kMaxIterations; slow || (patience > 0 && state.reason() == kStalled)) {
      Program *other = successor("handover");
      if (other || slow) afresh(other ? *other : first);
    }
    while (state.reason() > kTimeLimit && !(state.reason() == kNotFinite && HasNan(values))) {
      const std::string reason = std::to_string(state.reason());
      if (Program *other = IsFinite(state.outcome[kCost]) && !state.outcome[kIterations] ? successor("instead " + reason) : nullptr) {
        afresh(*other);
      } else if (Program *sturdier = successor("after " + reason)) {
        const State before = std::exchange(state, sturdier->Fresh(limits));
        for (std::size_t k = 0; k < values.start.size(); ++k) std::copy_n(before.Variable(k), values.start[k]->size(), Own(state, k));
        state.outcome[kIterations] = before.outcome[kIterations], std::copy_n(before.limits, kLimits, state.limits);
        run(*sturdier);
        state.outcome[kInitialCost] = before.outcome[kInitialCost];
      } else {
        break;
      }
    }
    return state;
  }

  static bool HasNan(const detail::Values &values) {
    return std::any_of(values.inputs.begin(), values.inputs.end(), [](const detail::ArrayPtr &x) {
      return std::any_of(x->values().begin(), x->values().end(), detail::IsNan);
    });
  }

  std::shared_ptr<const detail::Model> model_;
  std::string settings_;
  void *stream_;
  std::map<std::string, std::unique_ptr<detail::Program>> programs_;
  // An artefact, and its twin that has the tables for a shift.
  std::pair<detail::ArtefactPtr, detail::ArtefactPtr> shifting_;
};

// Compile, or find in the cache, and solve.
inline Result Optimize(const Problem &problem, const SolverConfig &config = {}, Place place = Place::Here()) {
  return Solver(problem, config, place).Solve({}, place);
}

// Write the problem, with its present values, for Python's `caspar.load`.
inline void Save(const Problem &problem, const std::filesystem::path &path, const SolverConfig &config = {}, Place place = Place::Here()) {
  const detail::Model model(problem, place);
  try {
    const detail::ScratchFolder aside(std::filesystem::absolute(path).parent_path());
    detail::WriteSaved(aside.path() / "model", model, model.Current(), detail::Settings(config, config), place);
    std::filesystem::rename(aside.path() / "model", path);
  } catch (const std::runtime_error &failure) {
    throw Error(failure.what(), place);
  }
}

}  // namespace caspar
