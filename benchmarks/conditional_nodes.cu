// Whether a driver bears graphs with conditional nodes side by side. It has none of Caspar's code.
//
//   nvcc -arch=native conditional_nodes.cu -o nodes
//   ./nodes 8 3000                                                # threads, and launches for each
//   for k in $(seq 12); do compute-sanitizer ./nodes 1 30 & done
#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

using Handle = cudaGraphConditionalHandle;

static void check(cudaError_t error) {
  if (!error) return;
  std::fprintf(stderr, "%s\n", cudaGetErrorName(error));
  std::_Exit(1);
}

__global__ void start(int *count, Handle loop) {
  *count = 0;
  cudaGraphSetConditional(loop, 1);
}

__global__ void step(int *count, Handle loop) {
  if (!threadIdx.x && !blockIdx.x) cudaGraphSetConditional(loop, ++*count < 8);
}

static cudaGraphNode_t add_kernel(cudaGraph_t graph, cudaGraphNode_t *after, void *kernel, int *count, Handle loop, int width) {
  void *arguments[] = {&count, &loop};
  cudaKernelNodeParams parameters = {kernel, dim3(width), dim3(width), 0, arguments, nullptr};
  cudaGraphNode_t node;
  check(cudaGraphAddKernelNode(&node, graph, after, after != nullptr, &parameters));
  return node;
}

// Returns its body, and leaves its node in `last`.
static cudaGraph_t add_loop(cudaGraph_t graph, cudaGraphNode_t *last, Handle loop) {
  cudaGraphNodeParams parameters = {cudaGraphNodeTypeConditional};
  parameters.conditional = {loop, cudaGraphCondTypeWhile, 1};
  const cudaGraphNode_t after = *last;
  check(cudaGraphAddNode(last, graph, &after, nullptr, 1, &parameters));
  return parameters.conditional.phGraph_out[0];
}

// Eight trips of a loop of eight trips, with a graph, a stream and memory of its own.
static void launch(int times) {
  int *counts;
  cudaStream_t stream;
  cudaGraph_t graph;
  Handle outer, inner;
  check(cudaMalloc(&counts, 2 * sizeof(int)));
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaGraphCreate(&graph, 0));
  check(cudaGraphConditionalHandleCreate(&outer, graph));
  check(cudaGraphConditionalHandleCreate(&inner, graph));
  cudaGraphNode_t last = add_kernel(graph, nullptr, (void *)start, counts, outer, 1);
  const cudaGraph_t body = add_loop(graph, &last, outer);
  last = add_kernel(body, nullptr, (void *)start, counts + 1, inner, 1);
  add_kernel(add_loop(body, &last, inner), nullptr, (void *)step, counts + 1, inner, 64);
  add_kernel(body, &last, (void *)step, counts, outer, 64);
  cudaGraphExec_t executable;
  check(cudaGraphInstantiate(&executable, graph, 0));
  while (times--) {
    check(cudaGraphLaunch(executable, stream));
    check(cudaStreamSynchronize(stream));
  }
}

int main(int count, char **arguments) {
  if (count != 3) return std::puts("Give the number of threads, and of launches"), 2;
  std::vector<std::thread> threads;
  for (int k = 0; k < std::atoi(arguments[1]); ++k) threads.emplace_back(launch, std::atoi(arguments[2]));
  for (std::thread &thread : threads) thread.join();
  std::puts("ok");
}
