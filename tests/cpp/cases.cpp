// Models for test_cpp.py. `cases NAME [ARGUMENT ...]` runs one, and prints lines of a name and its values.
#include <Eigen/Geometry>
#include <functional>
#include <list>
#include <thread>
#include <valarray>

#include "bundle_adjustment.h"
#include "mpc.h"

using namespace caspar;

static std::vector<std::string> words;
static SolverConfig config;

static void Show(const std::string &name, const Array &values) {
  std::printf("%s", name.c_str());
  for (double x : values.values()) std::printf(" %.17g", x);
  std::printf("\n");
}

static void Show(const std::string &name, const Result &result) {
  std::printf("%s.status %s\n%s.method %s\n%s.target %s\n", name.c_str(), ToString(result.status), name.c_str(), result.method.c_str(),
              name.c_str(), result.target.c_str());
  std::printf("%s.message %s\n", name.c_str(), result.message.c_str());
  Show(name + ".cost", result.cost), Show(name + ".iterations", result.iterations);
}

static Problem Minimising(const Expr &cost) {
  Problem problem;
  problem.SetObjective(cost);
  return problem;
}

// Each formula is saved as the one constraint of a problem, for Python to evaluate.
static void Formulas() {
  const ArrayVariable v("v", {0.3, -0.2, 0.5}), m("m", {{2.0, 0.1, 0.3}, {0.2, 3.0, 0.4}, {0.5, 0.6, 4.0}});
  const Parameter p("p", {{1, 2}, {3, 4}, {5, 6}});
  const SE3::Variable poses("poses", {{1, 2, 3, 0, 0, 3, 4}, {0, 1, 0, 1, 2, 2, 4}});
  const Eigen::Matrix<double, 2, 3> by_columns = (Eigen::Matrix<double, 2, 3>() << 1, 2, 3, 4, 5, 6).finished();
  const Eigen::Matrix<Expr, 3, 1> entries(v[0], v[1], v[2]);
  const std::vector<Eigen::Vector3f> points{{1, 2, 3}, {4, 5, 6}};
  const double plain[2][3] = {{1, 0, 2}, {0, 3, 0}};
  const Sim3 similarity = Sim3::from_parts(SO3::exp(v), v, 2.0);
  Expr looped = 0;
  for (int k = 0; k < 12; ++k) looped += square(v[k % 3] - 0.5 * k);
  const std::pair<const char *, Expr> formulas[] = {
      {"arithmetic", (1 - v) * v / 2 + -v + pow(2, v) + pow(v, 3)},
      {"waves", stack({sin(v), cos(v), tan(v), asin(v), acos(v), atan(v), sinh(v), cosh(v), tanh(v), asinh(v), acosh(v + 2), atanh(v)})},
      {"powers", stack({exp(v), expm1(v), log(v + 1), log1p(v), log10(v + 1), sqrt(v + 1), erf(v), hypot(v, 2), atan2(v, -1)})},
      {"kinks", stack({abs(v), sign(v), floor(v), ceil(v), minimum(v, 0), maximum(v, 0), where(v > 0 && !(v >= 0.4), v, -1)}, 1)},
      {"chosen", where(v < 0 || v != 0.5, 1, where(v == 0.5, 2, 3))},
      {"reductions", concatenate({sum(m), sum(m, 0), mean(p, -1), norm(v), norm(p, 1), amax(m, 1), amin(v), logsumexp(v)})},
      {"products", concatenate({m * v, v * p, (m * p).col(1), dot(v, v), cross(v, m.row(0)), outer(v, p[0])[1], multiply(m, v)[2]})},
      {"algebra", concatenate({linsolve(m, v), inv(m)[0], det(m), logdet(m.transpose() * m), trace(m), diag(m), diag(v)[1]})},
      {"indices", concatenate({m(1, 2), m(Slice(1), 0), v[-1], v[Slice(0, 3, 2)], v.tail(2), m(std::vector<int>{2, 0}, 1), p.reshape({2, 3})[1]})},
      {"containers", concatenate({by_columns * v, by_columns.row(1) + v, (2 * by_columns).transpose() * p[0], Expr(points) * v, plain * v,
                                  std::list<int>{1, 2, 3} * v, std::valarray<double>{3, 2, 1} - v, Constant({{1, 0, 1}}) * v})},
      {"of_expressions", concatenate({entries.cross(entries.reverse()), entries.dot(entries), sum(std::vector<Expr>{v[0], 2, v[2]})})},
      {"mapped", vmap([&](Expr row, Expr scale) { return vmap([&](Expr x) { return x * scale + v[0]; })(row); })(p, v)},
      {"poses", concatenate({(poses[0].inverse() * poses[1]).log(), poses[1] * v, poses.translation()[1], poses[0].matrix()[1],
                             poses[1].rotation().log(), vmap([](SE3 a, Expr x) { return a * x; })(poses, points)[1],
                             vmap([](SE3 a) { return a * a; })(poses).log()[0]})},
      {"groups", concatenate({SO3(Eigen::Quaterniond(4, 0, 0, 3)) * v, SO3::from_matrix(SO3::exp(v).matrix()).log(), SE2::exp(v) * p[0],
                              SO2::exp(v.head(1)) * p[1], similarity.log(), similarity.scale(), SE3::from_parts(SO3::exp(v), v).log()})},
      {"losses", stack({least_squares(p), least_squares(p, Huber(2)), least_squares(p, Cauchy(v + 1)), least_squares(v, SoftL1()), least_squares(p, Tukey(6))})},
      {"looped", looped},
  };
  Problem problem;
  for (const auto &[name, formula] : formulas) problem.AddConstraint(formula == 0), Show(name, formula.shape());
  Save(problem, words[0]);
}

// Each should be what Eigen makes of the same numbers.
static void Products() {
  const Eigen::Matrix3d m = Eigen::Matrix3d::Random();
  const Eigen::Vector3d a = Eigen::Vector3d::Random(), b = Eigen::Vector3d::Random();
  const ArrayVariable x("x", b), square("square", m);
  const Eigen::Matrix<Expr, 3, 1> entries(x[0], x[1], x[2]);
  Problem problem;
  const auto same = [&](const Expr &formula, const auto &expected) { problem.AddConstraint(formula == Constant(expected)); };
  same(a.transpose() * x, a.dot(b)), same(m.row(1) * x, m.row(1).dot(b)), same(square.row(1) * x, m.row(1).dot(b));
  same(-2 * x.transpose() * m * x, -2 * b.dot(m * b)), same(x * a.transpose(), b * a.transpose());
  same(m.array() * square, m.array() * m.array()), same(x.dot(a) + x.squaredNorm() + x[{0, 2}].sum(), b.dot(a) + b.dot(b) + b[0] + b[2]);
  same(Expr(m.cast<Expr>() * entries), m * b), same(Expr(entries.transpose()) * x, b.dot(b)), same(SE3::identity() * x, b);
  Save(problem, words[0]);
}

static void Adjust() {
  Scene scene = ReadScene(words[0].c_str());
  Adjustment model(scene);
  model.problem.Fix(model.cameras[0]), model.problem.Fix(model.cameras(Slice(), Slice(6))), model.problem.Fix(model.cameras(1, 3));
  const Result result = Optimize(model.problem, config);
  Show("result", result), Show("cameras", result.GetVariableValue(model.cameras));
  Show("points", result.GetVariableValue(model.points).As<std::vector<Eigen::Vector3d>>());
}

static void Control() {
  const Controller model;
  config.algorithm = SolverConfig::ALGORITHM_SQP;
  Solver solver(model.problem, config);
  State state = kHanging;
  Result plan = solver.Solve();
  Show("first", plan);
  solver.limits.max_iter = 1;
  std::vector<double> forces;
  for (int k = 0; k < 30; ++k) {
    forces.push_back(plan.GetVariableValue(model.u)[0]), state = Step(state, forces.back());
    plan = solver.Solve({{model.now, state}}, plan.Shifted());
  }
  Show("forces", forces), Show("last", plan);
}

// A decay with the rate that is given, from a loop over plain numbers.
static Result Fit(double rate, double *found = nullptr) {
  const Variable a("a", 1), b("b", 1, 0, 10);
  std::vector<Expr> residuals;
  Expr drift = 0;
  for (int k = 0; k < 20; ++k) {
    const std::array<double, 1> seen{3 * std::exp(-rate * 0.1 * std::min(k, rate > 2.5 ? 17 : 19))};  // the last may repeat
    drift = drift + rate * k;
    residuals.push_back(a * exp(-b * (0.1 * std::min(k, rate > 2.5 ? 17 : 19))) - seen + drift - rate * k * (k + 1) / 2);
  }
  const Result result = Optimize(Minimising(least_squares(residuals)), config);
  if (found) *found = result.GetVariableValue(b);
  return result;
}

static void Decay() {
  double found;
  Show("result", Fit(std::stod(words[0]), &found)), Show("rate", found);
}

static void Threads() {
  double found[2][20];
  const auto work = [&](int thread) {
    for (int k = 0; k < 20; ++k) Fit(1 + thread + 0.1 * k, &found[thread][k]);
  };
  std::thread other(work, 1);
  work(0), other.join();
  Show("rates", found);
}

// On a stream of the caller's, which is made here through the driver so that no toolkit is needed.
static void Gpu() {
  const detail::Driver &driver = *detail::Driver::Find();
  void *context = nullptr;
  GpuSolverConfig gpu;
  driver.Call("cuDevicePrimaryCtxRetain", &context, 0), driver.Call("cuCtxSetCurrent", context), driver.Call("cuStreamCreate", &gpu.cuda_stream, 0u);
  gpu.algorithm = GpuSolverConfig::ALGORITHM_LBFGS, gpu.lbfgs_history_size = 7;
  gpu.max_kernel_registers = 64, gpu.memory_pool_size_mb = 1, gpu.device_id = 0;
  const ArrayVariable x("x", {-1.2, 1}), many("many", Array::Zeros({100000}));
  const Problem problem = Minimising(square(1 - x[0]) + 100 * square(x[1] - x[0] * x[0]));
  const Result result = Optimize(problem, gpu);
  Show("result", result), Show("x", result.GetVariableValue(x));
  const auto refused = [&](const char *name, const Problem &tried) {
    try {
      Optimize(tried, gpu);
    } catch (const Error &error) {
      std::printf("%s %s\n", name, error.what());
    }
  };
  refused("small", Minimising(sum(cosh(many - 1))));
  gpu.device_id = 99, refused("missing", problem);
}

static void Values() {
  const ArrayVariable x("x", {0, 0, 0});
  const Parameter goal("goal", {1, 2, 3}), order("order", {0, 1, 2});
  Problem problem = Minimising(least_squares(x[order] - goal));
  problem.Fix(x[2]), problem.AddConstraint(x[0] <= 0, 1.5);
  Solver solver(problem, config);
  const Result first = solver.Solve();
  Show("first", first.GetVariableValue(std::vector<Expr>{x[0], x[1], x[-1]}));
  Show("given", solver.Solve({{goal, {4, 5, 6}}, {x, 7}}).GetVariableValue(x));
  Show("again", solver.Solve().GetVariableValue(x));
  goal.SetValue({8, 9, 10}), x.SetValue({0, 0, -1});
  Show("set", solver.Solve({}, first).GetVariableValue(x));
  Show("reordered", solver.Solve({{order, {2, 1, 0}}}).GetVariableValue(x));
  Show("nan", solver.Solve({{goal, {1, std::nan(""), 3}}}));
}

// With no iterations, a solve returns its start.
static void Shift() {
  const ArrayVariable x("x", Array::Zeros({12}));
  std::vector<double> seen;
  for (int k = 0; k < 12; ++k) seen.push_back(k);
  Solver solver(Minimising(least_squares(x - seen) + least_squares(x.tail(11) - x.head(11) - 1)), config);
  const Result result = solver.Solve();
  solver.limits.max_iter = 0;
  Show("x", solver.Solve({}, result.Shifted(2)).GetVariableValue(x));
}

// Large enough for BLAS.
static void Regression() {
  const Eigen::MatrixXd a = Eigen::MatrixXd::Random(600, 80);
  const ArrayVariable x("x", Array::Zeros({80}));
  Show("x", Optimize(Minimising(least_squares(a * x - a.rowwise().sum())), config).GetVariableValue(x));
}

static void Signs() {
  const ArrayVariable x("x", {0.5, 0.5}, -1, 2);
  Show("result", Optimize(Minimising(sum(std::vector<double>{1, -1} * square(x))), config));
}

// From zero, every slope of a product of two factors vanishes.
static void Saddle() {
  const ArrayVariable u("u", Array::Zeros({6, 1})), v("v", Array::Zeros({40, 1}));
  std::vector<int> i, j;
  std::vector<double> seen;
  for (int k = 0; k < 240; ++k) i.push_back(k % 6), j.push_back(k / 6), seen.push_back((1 + k % 6) * (2 + k / 6 % 3));
  config.linear_solver = "schur";
  Show("result", Optimize(Minimising(least_squares(vmap([](Expr a, Expr b, Expr y) { return dot(a, b) - y; })(u[i], v[j], seen))), config));
}

// Float32 cannot finish it, so a second program takes over.
static void Escalate() {
  const Scene scene = MakeScene(1, 4, 40);
  Adjustment model(scene);
  model.problem.Fix(model.cameras.head(2));
  config.tol = 1e-13, config.linear_solver = "schur";
  for (const char *dtype : {"float32", "float64"}) config.dtype = dtype, Show(dtype, Optimize(model.problem, config));
}

static void Errors() {
  const ArrayVariable x("x", {1, 2, 3});
  const Variable y("y");
  const auto show = [](int line, const std::function<void()> &call) {
    try {
      call();
      std::printf("none\n");
    } catch (const Error &error) {
      std::printf("%s %s\n", error.line() == line && error.file() == __FILE__ ? "here" : "elsewhere", error.what());
    }
  };
  const auto with = [](const std::function<void(SolverConfig &)> &change) {
    SolverConfig changed;
    return change(changed), changed;
  };
  const Problem constant = Minimising(1), kinked = Minimising(sum(exp(x) - x));
  show(__LINE__, [&] { x + x.head(2); });
  show(__LINE__, [&] { Expr cost = x; cost += std::vector<double>{1, 2}; });
  show(__LINE__, [&] { x[3]; });
  show(__LINE__, [&] { Eigen::Quaterniond::Identity() * concatenate({x, y}); });
  show(__LINE__, [&] { x[std::vector<int>{0, -1}]; });
  show(__LINE__, [&] { x - Eigen::MatrixXd::Zero(3, 1); });
  show(__LINE__, [&] { Eigen::Matrix2d::Identity() * x; });
  show(__LINE__, [&] { Parameter("p", std::vector<std::vector<double>>{{1}, {2, 3}}); });
  show(__LINE__, [&] { x.SetValue({1, 2}); });
  show(__LINE__, [&] { vmap([](Expr a, Expr b) { return a + b; })(x, x.head(2)); });
  show(__LINE__, [&] { SO3::Variable("q", {0, 0, 0, 0}); });
  show(__LINE__, [&] { Problem().SetObjective(x); });
  show(__LINE__, [&] { Problem().AddConstraint(y < 1); });
  show(__LINE__, [&] { Problem().Fix(2 * y); });
  show(__LINE__, [&] { Optimize(constant); });
  show(__LINE__, [&] { x.GetValue().As<Eigen::Vector2d>(); });
  // The compiler finds these.
  show(__LINE__, [&] { Variable("z", 0, y); Optimize(Minimising(Variable("z", 0, y))); });
  show(__LINE__, [&] { Optimize(kinked, with([](SolverConfig &c) { c.algorithm = c.ALGORITHM_LM; })); });
  const int line = __LINE__; const Problem undefined = Minimising(log(-1 - y * y));
  show(line, [&] { Optimize(undefined); });
}

static void Text() {
  const Variable x(words[0], 1);
  Problem problem = Minimising(square(x - 2));
  problem.AddConstraint(x * x >= 1);
  Save(problem, words[1]), PrintComputationGraph(problem);
}

static void Deep() {
  const Variable x("x");
  Expr sum = x;
  for (int k = 0; k < 100000; ++k) sum = -sum;
  Show("entries", detail::Model(Minimising(sum), Place::Here()).entries.size());
}

int main(int count, char **arguments) try {
  const std::map<std::string, void (*)()> cases{{"formulas", Formulas}, {"adjust", Adjust}, {"control", Control}, {"decay", Decay},
                                                {"threads", Threads},   {"values", Values}, {"signs", Signs},     {"saddle", Saddle},
                                                {"escalate", Escalate}, {"errors", Errors}, {"text", Text},       {"deep", Deep},
                                                {"gpu", Gpu}, {"products", Products}, {"regression", Regression},         {"shift", Shift}};
  words.assign(arguments + 2, arguments + count);
  cases.at(arguments[1])();
} catch (const Error &error) {
  std::printf("error %s\n", error.what());
}
