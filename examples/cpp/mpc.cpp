// Model-predictive control in closed loop, with one iteration of SQP for each measurement.
#include "mpc.h"

#include <iostream>

int main() {
  const Controller model;
  caspar::SolverConfig config;
  config.algorithm = caspar::SolverConfig::ALGORITHM_SQP;
  caspar::Solver solver(model.problem, config);

  State state = kHanging;
  caspar::Result plan = solver.Solve();
  std::cout << "The first plan: " << plan.message << "\n";
  solver.limits.max_iter = 1;
  for (int k = 0; k < 120; ++k) {
    state = Step(state, plan.GetVariableValue(model.u)[0]);
    plan = solver.Solve({{model.now, state}}, plan.Shifted());
  }
  std::cout << "After 6 s the cart is at " << state[0] << " m, and the pole at " << state[1] << " rad\n";
  return !(std::abs(state[0]) < 0.01 && std::abs(state[1]) < 0.01);
}
