// Solves the problem as it was exported, alone and in a batch, and compares with what Python found.
//     @name@_example [REPEATS [FILE]]    prints the least time, and writes the solution to FILE
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "@name@.hpp"

static bool as_in_python(const @name@::Result &result) {
  const double cost = @expected_cost@;
  const bool near = std::fabs(result.cost - cost) <= 1e-5 * std::fabs(cost) + 1e-9 || result.status != @NAME@_CONVERGED;
  return near && !std::strcmp(@name@_status_name(result.status), "@expected_status@");
}

int main(int count, char **arguments) {
  const long members = 3;
  @name@::Solver solver(0, members);
  std::vector<double> starts, rows, start = solver.x;
  for (long k = 0; k < members; ++k) {
    starts.insert(starts.end(), start.begin(), start.end());
    rows.insert(rows.end(), solver.parameters.begin(), solver.parameters.end());
  }

  @name@::Result result = {}, results[members];
  double least = INFINITY;
  for (int k = 0; k < (count > 1 ? std::atoi(arguments[1]) : 1); ++k) {
    solver.x = start;
    const auto began = std::chrono::steady_clock::now();
    result = solver.solve();
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
  }
  std::printf("%s: cost %.17g after %ld iterations, in %.6f s\n", @name@_status_name(result.status), result.cost,
              result.iterations, least);
  if (std::FILE *file = count > 2 ? std::fopen(arguments[2], "w") : nullptr) {
    for (double entry : solver.x) std::fprintf(file, "%.17g\n", entry);
    std::fclose(file);
  }

  const long converged = solver.solve_batch(members, starts.data(), rows.data(), results);
  std::printf("%ld of a batch of %ld have converged\n", converged, members);
  return !(as_in_python(result) && std::all_of(results, results + members, as_in_python));
}
