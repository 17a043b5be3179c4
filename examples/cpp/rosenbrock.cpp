// Rosenbrock's valley, on a GPU if there is one; and then within a disc.
//     g++ rosenbrock.cpp $(pkg-config --cflags --libs caspar) && ./a.out
#include <caspar/caspar.h>

#include <iostream>

int main() {
  using namespace caspar;
  Variable x("x", -1.2), y("y", 1.0);

  Problem problem;
  problem.AddVariable(x);
  problem.AddVariable(y);
  problem.SetObjective(pow(1 - x, 2) + 100 * pow(y - x * x, 2));

  GpuSolverConfig config;
  config.algorithm = GpuSolverConfig::ALGORITHM_LBFGS;
  config.lbfgs_history_size = 10;
  const Result free = Optimize(problem, config);
  std::cout << free.message << "\nx = " << free.GetVariableValue(x) << ", y = " << free.GetVariableValue(y) << ", on " << free.target << "\n";

  problem.AddConstraint(x * x + y * y <= 1);
  const Result inside = Optimize(problem);
  std::cout << inside.message << "\nx = " << inside.GetVariableValue(x) << ", y = " << inside.GetVariableValue(y) << "\n";
  return !(free.success && inside.success);
}
