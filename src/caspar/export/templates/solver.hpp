// The solver of @name@.h as a class of C++17.
#pragma once
#include <memory>
#include <stdexcept>
#include <vector>

#include "@name@.h"

namespace @name@ {

using Options = @name@_options;
using Result = @name@_result;

class Solver {
 public:
  // The start and then the solution, and the parameters. They begin as they were at export.
  std::vector<double> x = std::vector<double>(@NAME@_UNKNOWNS), parameters = std::vector<double>(@NAME@_PARAMETERS);
  Options options = @name@_defaults();

  explicit Solver(int threads = 0, long batch = 0) : solver_(@name@_create(threads, batch), @name@_destroy) {
    if (!solver_) throw std::runtime_error("@name@: out of memory, or no device");
    @name@_initial(x.data(), parameters.data());
  }

  double *unknown(const char *name) { return x.data() + place(name); }
  double *parameter(const char *name) { return parameters.data() + place(name); }

  Result solve() {
    if (x.size() != @NAME@_UNKNOWNS || parameters.size() != @NAME@_PARAMETERS) throw std::length_error("@name@: resized");
    return @name@_solve(solver_.get(), x.data(), parameters.data(), &options);
  }

  long solve_batch(long count, double *starts, const double *rows, Result *results) {
    return @name@_solve_batch(solver_.get(), count, starts, rows, &options, results);
  }

  void multipliers(double *to) { @name@_multipliers(solver_.get(), to); }

  void bound_multipliers(double *to) {
    if (@name@_bound_multipliers(solver_.get(), to)) throw std::logic_error("@name@: this method keeps no multipliers of bounds");
  }

  // These two prepare a warm start, so they turn on options.warm.
  void set_multipliers(const double *multipliers, const double *of_bounds = nullptr) {
    if (@name@_set_multipliers(solver_.get(), multipliers, of_bounds)) throw std::logic_error("@name@: cannot set these multipliers");
    options.warm = 1;
  }

  void shift(long steps = 1) {
    if (x.size() != @NAME@_UNKNOWNS) throw std::length_error("@name@: resized");
    if (@name@_shift(solver_.get(), x.data(), steps)) throw std::logic_error("@name@: no horizon, or negative steps");
    options.warm = 1;
  }

 private:
  static long place(const char *name) {
    const long found = @name@_find(name, nullptr);
    if (found < 0) throw std::out_of_range(name);
    return found;
  }

  std::unique_ptr<@name@_solver, void (*)(@name@_solver *)> solver_;
};

}  // namespace @name@
