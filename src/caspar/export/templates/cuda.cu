// The runtime for a GPU. A solve is one graph; a batch of small problems is one kernel, which members.cu launches.
#include <cuda_runtime.h>

#include <mutex>
#include <vector>

#include "kernels.cuh"

// The rows of tables.h that only a GPU has.
struct Run { long long place, length, entry; };
struct Step { int kind; const void *kernel; long long grid, block, first, count; };
#include "common.h"

// Shared by all exports in a program: graphs with conditional nodes can fail if they run at once.
inline std::mutex caspar_turn;

struct @name@_solver {
  cudaStream_t stream;
  cudaGraphExec_t graph;
  char *memory, *members;
  Move *unknowns, *parameters;
  double *x, *p, *state;  // `state` is on the host
  long capacity, blocks;  // of a batch: members at once, and blocks that run them
  double *outcomes, *kept;  // on the host
};

// The first error stays until it is asked for, so the calls below are checked together.
static bool sound(@name@_solver *s) { return (cudaStreamSynchronize(s->stream) | cudaGetLastError()) == cudaSuccess; }

template <class T> static T *allocated(wide bytes, const void *from = nullptr, wide given = 0) {
  void *block = nullptr;
  if (cudaMalloc(&block, bytes + 16) == cudaSuccess) cudaMemset(block, 0, bytes + 16), cudaMemcpy(block, from ? from : "", given, cudaMemcpyHostToDevice);
  return (T *)block;
}

static char *filled(const Piece *piece, wide bytes) {
  char *block = allocated<char>(bytes);
  for (; block && piece->bytes; ++piece) cudaMemcpy(block + piece->place, @name@_data + piece->at, piece->bytes, cudaMemcpyHostToDevice);
  return block;
}

static __global__ void exchange(double *own, double *flat, const Move *moves, wide count, bool inward) {
  const wide k = blockIdx.x * (wide)blockDim.x + threadIdx.x;
  if (k < count && inward) own[moves[k].place] = flat[moves[k].entry];
  if (k < count && !inward) flat[moves[k].entry] = own[moves[k].place];
}

static void add(cudaGraph_t graph, const Step *step, const Step *end, const cudaGraphConditionalHandle *handles, char *memory) {
  for (cudaGraphNode_t last = nullptr, node = nullptr; step < end; last = node) {
    cudaGraphNodeParams settings = {};
    std::vector<wide> values;
    std::vector<void *> pointers;
    if (step->kind == LAUNCH) {
      for (const Word *word = words + step->first; word < words + step->first + step->count; ++word)
        values.push_back(word->kind == ADDRESS ? (wide)(memory + word->value) : word->kind == HANDLE ? handles[word->value] : word->value);
      for (wide &value : values) pointers.push_back(&value);
      settings.type = cudaGraphNodeTypeKernel;
      settings.kernel.func = (void *)step->kernel, settings.kernel.kernelParams = pointers.data();
      settings.kernel.gridDim = dim3(step->grid), settings.kernel.blockDim = dim3(step->block);
    } else {
      settings.type = cudaGraphNodeTypeConditional;
      settings.conditional.handle = handles[step->first], settings.conditional.size = 1;
      settings.conditional.type = step->kind == ONCE ? cudaGraphCondTypeIf : cudaGraphCondTypeWhile;
    }
#if CUDART_VERSION >= 13000
    if (cudaGraphAddNode(&node, graph, &last, nullptr, last != nullptr, &settings)) return;
#else
    if (cudaGraphAddNode(&node, graph, &last, last != nullptr, &settings)) return;
#endif
    const Step *next = step + 1 + (step->kind == LAUNCH ? 0 : step->count);
    if (step->kind != LAUNCH) add(settings.conditional.phGraph_out[0], step + 1, next, handles, memory);
    step = next;
  }
}

#ifdef MEMBER_BLOCK
long @name@_resident_blocks();
void @name@_launch_members(const wide *fields, size_t bytes, long blocks, cudaStream_t stream);
// After the members' image: the counter of those begun, the first arena, and one arena for each block.
enum : wide { NEXT = MEMBER_BYTES, FIRST = NEXT + 256, ARENAS = FIRST + FIRST_ARENA_COUNT };

static void prepare_members(@name@_solver *s) {
  const long needed = MEMBER_THREADS == 1 ? (s->capacity + MEMBER_BLOCK - 1) / MEMBER_BLOCK : s->capacity;
  s->blocks = needed < @name@_resident_blocks() ? needed : @name@_resident_blocks();
  s->members = filled(member_pieces, ARENAS + (MEMBER_THREADS > 1) * s->blocks * FIRST_ARENA_COUNT);
  cudaMemcpy(s->members + FIRST, STORED(char, FIRST_ARENA), FIRST_ARENA_COUNT, cudaMemcpyHostToDevice);
  cudaMallocHost(&s->outcomes, 8 * OUTCOME * s->capacity);
}

// The fields are those of the structure `batch` in members.cuh.
static void run_members(@name@_solver *s, long count, bool own_parameters, const @name@_options *options) {
  wide fields[8 + 2 * MEMBER_FRAME_COUNT + 4 * (2 * X_RUNS_COUNT + P_RUNS_COUNT + 1)] = {
      (wide)(s->members + FIRST), (wide)(s->members + ARENAS), (wide)(s->members + NEXT), count, MEMBER_STATE,
      X_RUNS_COUNT + own_parameters * P_RUNS_COUNT, X_RUNS_COUNT + 1}, *field = fields + 7;
  for (wide k = 0; k < MEMBER_FRAME_COUNT; ++k) *field = (wide)(s->members + member_frame[k].place), field += 2;
  ++field;
  const auto port = [&](const Run *run, double *rows, wide stride) {
    for (; run->length; ++run) *field++ = run->place, *field++ = run->length, *field++ = stride, *field++ = (wide)(rows + run->entry);
  };
  const Run outcome[] = {{MEMBER_STATE, OUTCOME, 0}, {0}};
  port(x_runs, s->x, @NAME@_UNKNOWNS);
  if (own_parameters) port(p_runs, s->p, @NAME@_PARAMETERS);
  port(x_runs, s->x, @NAME@_UNKNOWNS), port(outcome, s->outcomes, OUTCOME);
  begin(s->state, options);
  cudaMemcpyAsync(s->members + FIRST + MEMBER_STATE + 8 * MAX_ITER_SLOT, s->state + MAX_ITER_SLOT, 32, cudaMemcpyHostToDevice, s->stream);
  cudaMemsetAsync(s->members + NEXT, 0, 8, s->stream);
  @name@_launch_members(fields, 8 * (field - fields), s->blocks, s->stream);
}
#endif

@name@_solver *@name@_create(int, long batch) {
  @name@_solver *s = new @name@_solver();
  cudaGetLastError();
  if (cudaStreamCreateWithFlags(&s->stream, cudaStreamNonBlocking)) return delete s, nullptr;
  s->capacity = 1;
#ifdef MEMBER_BLOCK
  if (batch > 0) s->capacity = batch, prepare_members(s);
#endif
  s->memory = filled(pieces, BYTES + SCRATCH_BYTES);
  s->unknowns = allocated<Move>(8 * UNKNOWNS_COUNT, STORED(Move, UNKNOWNS), 8 * UNKNOWNS_COUNT);
  s->parameters = allocated<Move>(8 * PARAMETERS_COUNT, STORED(Move, PARAMETERS), 8 * PARAMETERS_COUNT);
  s->x = allocated<double>(8 * s->capacity * @NAME@_UNKNOWNS), s->p = allocated<double>(8 * s->capacity * @NAME@_PARAMETERS);
  cudaMallocHost(&s->state, 8 * STATE_COUNT), cudaMallocHost(&s->kept, 8 * MEMORY_SIZE + 8);
  cudaGraph_t graph = nullptr;
  cudaGraphConditionalHandle handles[HANDLES + 1];
  cudaGraphCreate(&graph, 0);
  for (wide k = 0; k < HANDLES; ++k) cudaGraphConditionalHandleCreate(handles + k, graph);
  add(graph, steps, steps + STEPS_COUNT, handles, s->memory);
  cudaGraphInstantiate(&s->graph, graph, 0), cudaGraphUpload(s->graph, s->stream), cudaGraphDestroy(graph);
  cudaDeviceSynchronize();
  return sound(s) ? s : (@name@_destroy(s), nullptr);
}

void @name@_destroy(@name@_solver *s) {
  if (!s) return;
  if (s->graph) cudaGraphExecDestroy(s->graph);
  for (void *block : std::initializer_list<void *>{s->memory, s->members, s->unknowns, s->parameters, s->x, s->p}) cudaFree(block);
  cudaFreeHost(s->state), cudaFreeHost(s->kept), cudaFreeHost(s->outcomes), cudaStreamDestroy(s->stream);
  delete s;
}

static void copy(@name@_solver *s, void *to, const void *from, wide doubles) {
  if (doubles) cudaMemcpyAsync(to, from, 8 * doubles, cudaMemcpyDefault, s->stream);
}

static const @name@_result FAILED = {@NAME@_DEVICE_ERROR, 0, NAN, NAN, NAN, NAN};

@name@_result @name@_solve(@name@_solver *s, double *x, const double *parameters, const @name@_options *options) {
  double *own = (double *)(s->memory + OWN), *state = own + STATE_PLACE / 8;
  memcpy(s->state, STORED(double, STATE), 8 * STATE_COUNT);
  begin(s->state, options);
  copy(s, state, s->state, STATE_COUNT), copy(s, s->x, x, @NAME@_UNKNOWNS);
  copy(s, s->p, parameters ? parameters : STORED(double, FIRST_P), @NAME@_PARAMETERS);
  exchange<<<UNKNOWNS_COUNT / 256 + 1, 256, 0, s->stream>>>(own, s->x, s->unknowns, UNKNOWNS_COUNT, true);
  exchange<<<PARAMETERS_COUNT / 256 + 1, 256, 0, s->stream>>>(own, s->p, s->parameters, PARAMETERS_COUNT, true);
  for (wide k = 0; k < MEMORY_COUNT && !(options && options->warm); ++k)
    cudaMemsetAsync(s->memory + OWN + memory[k].place, 0xff, 8 * memory[k].count, s->stream);  // NaN
  const std::lock_guard<std::mutex> turn(caspar_turn);
  do {  // it returns with no reason where it has left a saddle
    cudaGraphLaunch(s->graph, s->stream);
    exchange<<<UNKNOWNS_COUNT / 256 + 1, 256, 0, s->stream>>>(own, s->x, s->unknowns, UNKNOWNS_COUNT, false);
    copy(s, s->state, state, OUTCOME), copy(s, x, s->x, @NAME@_UNKNOWNS);
    if (!sound(s)) return FAILED;
  } while (!s->state[0]);
  return result_of(s->state);
}

long @name@_solve_batch(@name@_solver *s, long count, double *x, const double *parameters, const @name@_options *options,
                        @name@_result *results) {
  @name@_options cold = options ? *options : @name@_defaults();
  cold.warm = 0;
  long converged = 0;
  for (long first = 0; first < count; first += s->capacity) {
    const long some = count - first < s->capacity ? count - first : s->capacity;
    double *starts = x + first * @NAME@_UNKNOWNS;
    const double *rows = parameters ? parameters + first * @NAME@_PARAMETERS : nullptr;
    if (!s->members) results[first] = @name@_solve(s, starts, rows, &cold);
#ifdef MEMBER_BLOCK
    if (s->members) {
      copy(s, s->x, starts, some * @NAME@_UNKNOWNS), copy(s, s->p, rows, rows ? some * @NAME@_PARAMETERS : 0);
      run_members(s, some, rows, &cold);
      copy(s, starts, s->x, some * @NAME@_UNKNOWNS);
      const bool ran = sound(s);
      for (long k = 0; k < some; ++k) results[first + k] = ran ? result_of(s->outcomes + OUTCOME * k) : FAILED;
    }
#endif
    for (long k = first; k < first + some; ++k) converged += results[k].status == @NAME@_CONVERGED;
  }
  return converged;
}

static double *exchange_memory(@name@_solver *s, int back) {
  for (wide k = 0, at = 0; k < MEMORY_COUNT; at += memory[k++].count) {
    void *own = s->memory + OWN + memory[k].place, *kept = s->kept + at;
    copy(s, back ? own : kept, back ? kept : own, memory[k].count);
  }
  return sound(s) ? s->kept : nullptr;
}
