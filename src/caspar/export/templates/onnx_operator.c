// The solve as an operator of ONNX Runtime: Solve(parameters, x) -> (x, [status, iterations, cost]), all flat doubles.
// Several rows of each are solved in turn.
//
// ONNX Runtime's C interface is a table of functions that only ever grows, so this needs their numbers and no header.
#define WANTS_THREADS
#include "platform.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "@name@.h"

// Version 16 is the first in which an operator can report an error.
enum { VERSION = 16, DOUBLE = 11, FAIL = 1, INVALID_ARGUMENT = 2 };
enum { CREATE_STATUS = 0, CREATE_DOMAIN = 26, DOMAIN_ADD = 27, ADD_DOMAIN = 28, TENSOR_DATA = 51, ELEMENT_COUNT = 64,
       TENSOR_SHAPE = 65, GET_INPUT = 90, GET_OUTPUT = 91, RELEASE_SHAPE = 99 };

typedef void (*Function)(void);
typedef void *Status;  // NULL is success
static const Function *api;
#define API(number, ...) ((Status(*)(__VA_ARGS__))api[number])
#define TRY(call) do { const Status status = call; if (status) return status; } while (0)

typedef struct { @name@_solver *solver; Semaphore turn; } Kernel;

static Status create(const void *op, const void *unused, const void *info, void **out) {
  Kernel *kernel = *out = calloc(1, sizeof(Kernel));
  if (!kernel || !open_semaphore(&kernel->turn) || !(kernel->solver = @name@_create(0, 0)))
    return API(CREATE_STATUS, int, const char *)(FAIL, "out of memory");
  return post(&kernel->turn), NULL;
}

static void destroy(Kernel *kernel) { @name@_destroy(kernel->solver), close_semaphore(&kernel->turn), free(kernel); }

static Status input(void *context, size_t k, double **data, size_t *count) {
  void *value, *shape;
  TRY(API(GET_INPUT, void *, size_t, void **)(context, k, &value));
  TRY(API(TENSOR_SHAPE, void *, void **)(value, &shape));
  TRY(API(ELEMENT_COUNT, void *, size_t *)(shape, count));
  ((void (*)(void *))api[RELEASE_SHAPE])(shape);
  return API(TENSOR_DATA, void *, double **)(value, data);
}

static Status output(void *context, size_t k, int64_t count, double **data) {
  void *value;
  TRY(API(GET_OUTPUT, void *, size_t, const int64_t *, size_t, void **)(context, k, &count, 1, &value));
  return API(TENSOR_DATA, void *, double **)(value, data);
}

static Status compute(Kernel *kernel, void *context) {
  double *parameters, *start, *x, *outcome;
  size_t given, unknowns;
  TRY(input(context, 0, &parameters, &given));
  TRY(input(context, 1, &start, &unknowns));
  const size_t count = unknowns / @NAME@_UNKNOWNS;
  if (unknowns != count * @NAME@_UNKNOWNS || given != count * @NAME@_PARAMETERS)
    return API(CREATE_STATUS, int, const char *)(INVALID_ARGUMENT, "the inputs do not have the solver's sizes");
  TRY(output(context, 0, unknowns, &x));
  TRY(output(context, 1, 3 * count, &outcome));
  memcpy(x, start, 8 * unknowns);
  await(&kernel->turn);
  for (size_t k = 0; k < count; ++k) {
    const @name@_result result = @name@_solve(kernel->solver, x + k * @NAME@_UNKNOWNS, parameters + k * @NAME@_PARAMETERS, 0);
    outcome[3 * k] = result.status, outcome[3 * k + 1] = result.iterations, outcome[3 * k + 2] = result.cost;
  }
  return post(&kernel->turn), NULL;
}

static const char *name(const void *op) { return "Solve"; }
static const char *on_the_cpu(const void *op) { return NULL; }
static int type(const void *op, size_t k) { return DOUBLE; }
static size_t two(const void *op) { return 2; }
static int usual(const void *op, size_t k) { return 0; }

// OrtCustomOp as of VERSION. The gaps are an older way to create and to compute, and what variadic operators need.
static const struct { uint32_t version; Function table[19]; } operator = {VERSION, {
    0, (Function)name, (Function)on_the_cpu, (Function)type, (Function)two, (Function)type, (Function)two, 0,
    (Function)destroy, (Function)usual, (Function)usual, (Function)usual, 0, 0, 0, 0, (Function)create, (Function)compute}};

Status RegisterCustomOps(void *options, const struct { const Function *(*get)(uint32_t); } *base) {
  static void *domain;
  const Function *table = base->get(VERSION);
  if (!table)  // every release has version 1
    return ((Status(*)(int, const char *))base->get(1)[CREATE_STATUS])(
        FAIL, "The operator caspar.@name@ needs ONNX Runtime 1.16 or later. Upgrade ONNX Runtime");
  api = table;
  if (!domain) {
    TRY(API(CREATE_DOMAIN, const char *, void **)("caspar.@name@", &domain));
    TRY(API(DOMAIN_ADD, void *, const void *)(domain, &operator));
  }
  return API(ADD_DOMAIN, void *, void *)(options, domain);
}
