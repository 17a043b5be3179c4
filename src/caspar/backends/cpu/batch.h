// One thread's share of a batch: it takes the next few members for as long as there are any.
#include "platform.h"
#include <string.h>

typedef long long i64;
typedef struct { i64 start, bytes; char *rows; } Port;  // `start` is within the arena
typedef struct {
  void (*run)(const i64 *frame, int threads);
  const char *first;  // what the arena holds when a member starts
  i64 bytes, done;    // `done` is a place in the arena, or negative
  i64 count, grab, threads, inputs, outputs;
  i64 *next;
  Port port[];
} Batch;

void run_members(const Batch *batch, const i64 *frame, char *arena) {
  const Port *in = batch->port, *out = in + batch->inputs;
  for (i64 member; (member = atomic_advance(batch->next, batch->grab)) < batch->count;)
    for (i64 last = member + batch->grab; member < last && member < batch->count; ++member) {
      memcpy(arena, batch->first, batch->bytes);
      for (i64 k = 0; k < batch->inputs; ++k) memcpy(arena + in[k].start, in[k].rows + member * in[k].bytes, in[k].bytes);
      do batch->run(frame, batch->threads);
      while (batch->done >= 0 && *(double *)(arena + batch->done) == 0);
      for (i64 k = 0; k < batch->outputs; ++k)
        memcpy(out[k].rows + member * out[k].bytes, arena + out[k].start, out[k].bytes);
    }
}
