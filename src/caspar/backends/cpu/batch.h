// One thread's share of a batch: it takes the next few members for as long as there are any. Its arena has `lanes`
// members at a time, word by word side by side, and one that has ended makes room for the next.
#include "platform.h"
#include <string.h>

enum { MOST_LANES = 8 };
typedef long long i64;
typedef struct { i64 start, length, *rows; } Port;  // in words; `start` is within a member's arena
typedef struct {
  void (*run)(const i64 *frame, int);  // it is told its threads; or, if it has several lanes, which are busy
  const i64 *first;                    // what the arena holds when a member starts
  i64 length, own;                     // of that, and of its first part, which a member may change
  i64 done;                            // a place in the arena, or negative
  i64 count, grab, threads, lanes, inputs, outputs;
  i64 *next;
  Port port[];
} Batch;

static void copy(i64 *to, i64 to_step, const i64 *from, i64 from_step, i64 length) {
  if (to_step == from_step) memcpy(to, from, 8 * length);
  else
#pragma GCC unroll 4
    for (i64 k = 0; k < length; ++k) to[k * to_step] = from[k * from_step];
}

static void take_up(const Batch *batch, i64 member, i64 *lane) {
  copy(lane, batch->lanes, batch->first, 1, batch->own);
  for (const Port *in = batch->port; in < batch->port + batch->inputs; ++in)
    copy(lane + in->start * batch->lanes, batch->lanes, in->rows + member * in->length, 1, in->length);
}

static void hand_in(const Batch *batch, i64 member, const i64 *lane) {
  for (const Port *out = batch->port + batch->inputs; out < batch->port + batch->inputs + batch->outputs; ++out)
    copy(out->rows + member * out->length, 1, lane + out->start * batch->lanes, batch->lanes, out->length);
}

// A first and a last step can cost many others, and members that start together often share both. So free lanes wait
// for the rest, until that has cost as much as going alone would. No result depends on it.
void run_members(const Batch *batch, const i64 *frame, i64 *arena) {
  const i64 lanes = batch->lanes;
  i64 member[MOST_LANES], next = 0, last = 0, waited = 0;
  double first_step = 0, middle_step = 0, last_step = 0, then = system_seconds();
  for (int l = 0; l < lanes; ++l)
    copy(arena + batch->own * lanes + l, lanes, batch->first + batch->own, 1, batch->length - batch->own);
  for (int busy = 0;;) {
    const int before = busy;
    waited += lanes - __builtin_popcount(busy);
    if (!busy || waited * middle_step >= lanes * (first_step + last_step - 2 * middle_step))
      for (int l = waited = 0; l < lanes; ++l) {
        if (busy >> l & 1) continue;
        if (next == last) last = (next = atomic_advance(batch->next, batch->grab)) + batch->grab;
        if (next >= batch->count) break;
        take_up(batch, member[l] = next++, arena + l);
        busy |= 1 << l;
      }
    if (!busy) return;
    const int running = busy;
    batch->run(frame, lanes > 1 ? busy : batch->threads);
    for (int l = 0; l < lanes; ++l)
      if (busy >> l & 1 && (batch->done < 0 || arena[batch->done * lanes + l])) {
        hand_in(batch, member[l], arena + l);
        busy &= ~(1 << l);
      }
    const double now = system_seconds();
    if (running == before || running == busy)
      *(running != before ? &first_step : running != busy ? &last_step : &middle_step) = now - then;
    then = now;
  }
}
