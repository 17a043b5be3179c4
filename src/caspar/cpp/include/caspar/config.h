// The settings of a solver. What is left unset comes from the environment or caspar.yaml, or else has Python's default.
#pragma once
#include <cstddef>
#include <optional>
#include <string>

namespace caspar {

// These can change from one solve to the next.
struct Limits {
  std::optional<long> max_iter;
  std::optional<double> tol, tol_grad, time_limit;
};

struct SolverConfig : Limits {
  enum Algorithm {
    ALGORITHM_AUTO,
    ALGORITHM_LM,
    ALGORITHM_LBFGS,
    ALGORITHM_TRUST_REGION,
    ALGORITHM_INTERIOR_POINT,
    ALGORITHM_SQP,
    ALGORITHM_ADMM,
  };
  // TARGET_AUTO takes a GPU for a large problem, and TARGET_GPU for any. With no GPU, both run on the CPU.
  enum Target { TARGET_AUTO, TARGET_CPU, TARGET_GPU };

  Algorithm algorithm = ALGORITHM_AUTO;
  Target target = TARGET_AUTO;
  // Python's `dtype`, and its options of these names.
  std::string dtype, linear_solver, hessian;
  std::optional<int> lbfgs_history_size, threads;
  // The most memory that the solver may take, in units of 2^20 bytes.
  std::optional<std::size_t> memory_pool_size_mb;

  std::optional<int> device_id, max_kernel_registers;
  // A cudaStream_t. By default the solver makes its own.
  void *cuda_stream = nullptr;
};

struct GpuSolverConfig : SolverConfig {
  GpuSolverConfig() { target = TARGET_GPU; }
};

}  // namespace caspar
