// The model of a controller that swings up a pole on a cart. A state is position, angle from upright, and their rates.
#pragma once
#include <caspar/caspar.h>

#include <array>
#include <cmath>

using State = std::array<double, 4>;
inline constexpr int kSteps = 40;
inline constexpr double kStep = 0.05, kCart = 1.0, kPole = 0.3, kLength = 0.5, kGravity = 9.81;
inline constexpr State kHanging = {0, 3.141592653589793, 0, 0};

// One formula for numbers and for expressions.
template <class T>
std::array<T, 4> Rates(const std::array<T, 4> &x, const T &force) {
  using std::cos, std::sin;
  const T s = sin(x[1]), c = cos(x[1]);
  const T acceleration = (force + kPole * s * (kLength * x[3] * x[3] - kGravity * c)) / (kCart + kPole * s * s);
  return {x[2], x[3], acceleration, (kGravity * s - acceleration * c) / kLength};
}

// The classical Runge-Kutta step.
template <class T>
std::array<T, 4> Step(const std::array<T, 4> &x, const T &force) {
  std::array<T, 4> next = x, at = x;
  const double weights[] = {1.0 / 6, 1.0 / 3, 1.0 / 3, 1.0 / 6}, reaches[] = {0.5, 0.5, 1, 0};
  for (int stage = 0; stage < 4; ++stage) {
    const std::array<T, 4> rates = Rates(at, force);
    for (int k = 0; k < 4; ++k) next[k] += kStep * weights[stage] * rates[k], at[k] = x[k] + kStep * reaches[stage] * rates[k];
  }
  return next;
}

struct Controller {
  caspar::ArrayVariable x{"x", std::vector<State>(kSteps + 1, kHanging)}, u{"u", caspar::Array::Zeros({kSteps}), -20, 20};
  caspar::Parameter now{"now", kHanging};
  caspar::Problem problem;

  Controller() {
    using namespace caspar;
    const auto step = [](Expr state, Expr force) { return Step<Expr>({state[0], state[1], state[2], state[3]}, force); };
    const Expr weights = Constant({1.0, 2.0, 0.1, 0.1});
    problem.SetObjective(least_squares(multiply(weights, x)) + least_squares(0.1 * u) + least_squares(3 * x[-1]));
    problem.AddConstraint(x[0] == now);
    problem.AddConstraint(x.tail(kSteps) == vmap(step)(x.head(kSteps), u));
    problem.AddConstraint(-2 <= x.col(0) && x.col(0) <= 2);
  }
};
