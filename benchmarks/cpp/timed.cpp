// The examples' models, timed. It prints the seconds to model and load, those of a solve, and the answer.
//     timed cpu|cuda mpc|FILE REPEATS
#include <chrono>
#include <cstdio>

#include "bundle_adjustment.h"
#include "mpc.h"

static double Lap() {
  static auto last = std::chrono::steady_clock::now();
  const auto before = std::exchange(last, std::chrono::steady_clock::now());
  return std::chrono::duration<double>(last - before).count();
}

int main(int, char **arguments) {
  caspar::SolverConfig config;
  config.target = arguments[1] == std::string("cpu") ? config.TARGET_CPU : config.TARGET_GPU;
  const int repeats = std::atoi(arguments[3]);
  std::vector<double> times;
  double start, answer = 0;
  if (arguments[2] == std::string("mpc")) {
    config.algorithm = config.ALGORITHM_SQP;
    Lap();
    const Controller model;
    caspar::Solver solver(model.problem, config);
    start = Lap();
    State state = kHanging;
    solver.limits.max_iter = repeats ? 1000 : 0;
    caspar::Result plan = solver.Solve();
    solver.limits.max_iter = 1;
    for (int k = 0; k < repeats; ++k) {
      state = Step(state, plan.GetVariableValue(model.u)[0]);
      Lap();
      plan = solver.Solve({{model.now, state}}, plan.Shifted());
      times.push_back(Lap()), answer += plan.cost;
    }
  } else {
    const Scene scene = ReadScene(arguments[2]);
    config.max_iter = 20;
    Lap();
    const Adjustment model(scene);
    caspar::Solver solver(model.problem, config);
    start = Lap();
    for (int k = 0; k < repeats; ++k) answer = solver.Solve().cost, times.push_back(Lap());
  }
  std::sort(times.begin(), times.end());
  std::printf("%.17g %.17g %.17g\n", start, repeats ? times[times.size() / 2] : 0, answer);
}
