// The matrix statements. OpenBLAS has one thread, and works on tiles that the run's threads share. The tiles depend on
// sizes alone, so the bits do not depend on the number of threads. Factorisations halve their matrix down to a leaf,
// which leaves nearly all work to large products (Gustavson, 1997). With no `run`, all stays in the calling thread.
#include <stdlib.h>
#include <string.h>

typedef long long i64;
enum { TILE = 320, LEAF = 64, TASKS = 16, PANEL = 32 };
enum { BY_COLUMNS = 102, PLAIN = 111, TRANSPOSED, UPPER = 121, LOWER, NOT_UNIT = 131, UNIT, LEFT = 141, RIGHT };

#define GEMM(T) (int, int, int, int, int, int, T, void *, int, void *, int, T, void *, int)
#define SYRK(T) (int, int, int, int, int, T, void *, int, T, void *, int)
static struct {
  void (*set_threads)(int), (*dgemm) GEMM(double), (*sgemm) GEMM(float), (*dsyrk) SYRK(double), (*ssyrk) SYRK(float);
  void (*trsv)(int, int, int, int, int, void *, int, void *, int);
  void (*trsm_and_trmm[2])(int, int, int, int, int, int, int, double, void *, int, void *, int);
  void (*potrf)(char *, int *, void *, int *, int *, size_t);
  void (*trtri)(char *, char *, int *, void *, int *, int *, size_t, size_t);
  void (*lauum)(char *, int *, void *, int *, int *, size_t);
  void (*getrf)(int *, int *, void *, int *, int *, int *);
  void (*laswp)(int *, void *, int *, int *, int *, int *, int *);
  void (*geqrt)(int *, int *, int *, void *, int *, double *, int *, double *, int *);
  void (*tpqrt)(int *, int *, int *, int *, void *, int *, void *, int *, double *, int *, double *, int *);
} blas;

void use_library(const void *addresses) { memcpy(&blas, addresses, sizeof blas); }

typedef struct { char *buffer; i64 bytes, start, rows, columns, down, across; } Matrix;
#define INT(x) &(int){x}
#define ENTRY(a, i, j) ((double *)(a).buffer)[(a).start + (i) * (a).down + (j) * (a).across]

static i64 least(i64 a, i64 b) { return a < b ? a : b; }
static i64 most(i64 a, i64 b) { return a > b ? a : b; }
static void *first(Matrix a) { return a.buffer + a.bytes * a.start; }
static Matrix transposed(Matrix a) { return (Matrix){a.buffer, a.bytes, a.start, a.columns, a.rows, a.across, a.down}; }
static int by_rows(Matrix a) { return a.down != 1 || (a.columns > 1 && a.across < a.rows); }
static int leading(Matrix a) { return most(by_rows(a) ? most(a.down, a.columns) : most(a.across, a.rows), 1); }
static int layout(Matrix a) { return by_rows(a) ? TRANSPOSED : PLAIN; }
static char *triangle(Matrix a) { return by_rows(a) ? "U" : "L"; }
static Matrix block(Matrix a, i64 top, i64 bottom, i64 left, i64 right) {
  return (Matrix){a.buffer, a.bytes, a.start + top * a.down + left * a.across, bottom - top, right - left, a.down, a.across};
}

// Where part k of n begins, on a whole register.
static i64 cut(i64 size, i64 k, i64 n) { return k < n ? size * k / n / 8 * 8 : size; }
static i64 tiles(i64 size, i64 tile) { return (size + tile - 1) / tile; }

typedef struct Loop { void (*item)(const struct Loop *, i64); Matrix out, a, b; i64 alpha, beta, lower, unit, rows, columns; } Loop;

static void items(const i64 *loop, i64 first, i64 last, double *unused) {
  for (i64 k = first; k < last; ++k) ((const Loop *)loop)->item((const Loop *)loop, k);
}

static void each(Run *run, i64 count, i64 flops, Loop loop) {
  double unused;
  if (run) run->share(run, items, (const i64 *)&loop, count, flops / 4, &unused, 0);
  else items((const i64 *)&loop, 0, count, &unused);
}

// Products

static void multiply(Matrix out, Matrix a, Matrix b, i64 alpha, i64 beta, int lower) {
  const int symmetric = lower && first(a) == first(b) && a.down == b.across && a.across == b.down;
  const int part = by_rows(out) ? UPPER : LOWER, k = a.columns;
  if (by_rows(out)) {
    const Matrix left = transposed(b);
    out = transposed(out), b = transposed(a), a = left;
  }
#define CALL(gemm, syrk)                                                                                          \
  symmetric ? syrk(BY_COLUMNS, part, layout(a), out.rows, k, alpha, first(a), leading(a), beta, first(out), leading(out)) \
            : gemm(BY_COLUMNS, layout(a), layout(b), out.rows, out.columns, k, alpha, first(a), leading(a), first(b),     \
                   leading(b), beta, first(out), leading(out))
  if (out.bytes == 8) CALL(blas.dgemm, blas.dsyrk); else CALL(blas.sgemm, blas.ssyrk);
}

// The largest tiles of a triangle come first, so that the threads end together.
static void product_tile(const Loop *p, i64 tile) {
  i64 i = tile % p->rows, j = tile / p->rows;
  if (p->lower) j = i, i = (i + p->rows - 1 - tile / p->rows) % p->rows;
  if (p->lower && i < j) return;
  const i64 top = cut(p->out.rows, i, p->rows), bottom = cut(p->out.rows, i + 1, p->rows), k = p->a.columns;
  const i64 left = cut(p->out.columns, j, p->columns), right = cut(p->out.columns, j + 1, p->columns);
  multiply(block(p->out, top, bottom, left, right), block(p->a, top, bottom, 0, k), block(p->b, 0, k, left, right),
           p->alpha, p->beta, p->lower && i == j);
}

static void product_slice(const Loop *p, i64 slice) {
  const i64 from = cut(p->a.columns, slice, p->rows), to = cut(p->a.columns, slice + 1, p->rows);
  Matrix out = p->out;
  out.start += slice * out.rows * out.columns;
  multiply(out, block(p->a, 0, out.rows, from, to), block(p->b, from, to, 0, out.columns), p->alpha, 0, p->lower);
}

static void add_slices(const Loop *p, i64 j) {
#define ADD(T) {                                                                                   \
    T *out = first(block(p->out, 0, 0, j, j)), *sum = first(block(p->a, 0, 0, j, j));              \
    const i64 m = p->out.rows, top = p->lower ? j : 0, down = p->out.down;                         \
    for (i64 slice = 1; slice < p->rows; ++slice)                                                  \
      for (i64 i = top; i < m; ++i) sum[i] += sum[slice * m * p->out.columns + i];                 \
    for (i64 i = top; i < m; ++i) out[i * down] = p->beta ? p->beta * out[i * down] + sum[i] : sum[i]; }
  if (p->out.bytes == 8) ADD(double) else ADD(float)
}

// A long sum into a small matrix, as in JᵀJ, is cut into slices, each with a matrix of its own.
static void gemm(Run *run, Matrix out, Matrix a, Matrix b, i64 alpha, i64 beta, int lower) {
  const i64 m = out.rows, n = out.columns, k = a.columns, flops = 2 * m * n * k;
  if (!m || !n) return;
  if (!run) return multiply(out, a, b, alpha, beta, lower);
  const i64 side = most(m, n), slices = side > 2 * TILE ? 1 : least(k / (4 * most(side, LEAF)), TASKS) / 2 * 2;
  Matrix parts = {slices > 1 ? malloc(slices * m * n * out.bytes) : 0, out.bytes, 0, m, n, 1, m};
  if (parts.buffer) {
    each(run, slices, flops, (Loop){product_slice, parts, a, b, alpha, 0, lower, .rows = slices});
    each(run, n, 8 * slices * m * n, (Loop){add_slices, out, parts, .beta = beta, .lower = lower, .rows = slices});
    return free(parts.buffer);
  }
  const i64 tile = side < 2 * LEAF ? side : most(least(side / 2 + 1, TILE), least(side / 4 + 1, 2 * TILE));
  i64 rows = tiles(m, tile), columns = tiles(n, tile);
  if (!lower && side > tile && rows * columns % 2) ++*(m > n ? &rows : &columns);
  each(run, rows * columns, flops, (Loop){product_tile, out, a, b, alpha, beta, lower, .rows = rows, .columns = columns});
}

// Triangles

enum { SOLVE, TIMES };
static void apply(Run *run, int what, Matrix out, Matrix t, int lower, int unit);

static void apply_to_tile(const Loop *p, i64 j) {
  const i64 n = p->out.columns;
  apply(0, p->alpha, block(p->out, 0, p->out.rows, cut(n, j, p->columns), cut(n, j + 1, p->columns)), p->a, p->lower, p->unit);
}

// out = t⁻¹ out, or t out.
static void apply(Run *run, int what, Matrix out, Matrix t, int lower, int unit) {
  const i64 m = out.rows, n = out.columns, half = cut(m, 1, 2), columns = 2 * tiles(n, 2 * TILE);
  const int part = lower == by_rows(t) ? UPPER : LOWER, diagonal = unit ? UNIT : NOT_UNIT;
  if (!m || !n) return;
  if (what == SOLVE && n == 1) return blas.trsv(BY_COLUMNS, part, layout(t), diagonal, m, first(t), leading(t), first(out), out.down);
  if (run && n >= LEAF) return each(run, columns, m * m * n, (Loop){apply_to_tile, out, t, .alpha = what, .lower = lower, .unit = unit, .columns = columns});
  if (m <= PANEL) {
    const int right = by_rows(out), turned = right == by_rows(t) ? PLAIN : TRANSPOSED;
    return blas.trsm_and_trmm[what](BY_COLUMNS, right ? RIGHT : LEFT, part, turned, diagonal, right ? n : m, right ? m : n, 1,
                                    first(t), leading(t), first(out), leading(out));
  }
  // Part 0 of `out` needs only itself, and part 1 needs both.
  const i64 from[] = {lower ? 0 : half, lower ? half : 0}, to[] = {lower ? half : m, lower ? m : half};
  for (int step = 0; step < 2; ++step) {
    const int k = what == SOLVE ? step : 1 - step;
    if (step) gemm(run, block(out, from[1], to[1], 0, n), block(t, from[1], to[1], from[0], to[0]),
                   block(out, from[0], to[0], 0, n), what == SOLVE ? -1 : 1, 1, 0);
    apply(run, what, block(out, from[k], to[k], 0, n), block(t, from[k], to[k], from[k], to[k]), lower, unit);
  }
}

// Factorisations

#define HALVES(a) const i64 n = a.columns, half = cut(n, 1, 2);                         \
  const Matrix a11 = block(a, 0, half, 0, half), a12 = block(a, 0, half, half, n),      \
               a21 = block(a, half, a.rows, 0, half), a22 = block(a, half, a.rows, half, n); int info = 0

static int potrf(Run *run, Matrix a) {
  HALVES(a);
  if (n <= LEAF) return blas.potrf(triangle(a), INT(n), first(a), INT(leading(a)), &info, 1), info;
  if (potrf(run, a11)) return 1;
  apply(run, SOLVE, transposed(a21), a11, 1, 0);
  gemm(run, a22, a21, transposed(a21), -1, 1, 1);
  return potrf(run, a22);
}

// L becomes L⁻¹.
static void trtri(Run *run, Matrix a) {
  HALVES(a);
  if (n <= LEAF) return blas.trtri(triangle(a), "N", INT(n), first(a), INT(leading(a)), &info, 1, 1);
  apply(run, SOLVE, a21, a22, 1, 0);
  apply(run, SOLVE, transposed(a21), transposed(a11), 0, 0);
  for (i64 j = 0; j < half; ++j) for (i64 i = 0; i < n - half; ++i) ENTRY(a21, i, j) = -ENTRY(a21, i, j);
  trtri(run, a11), trtri(run, a22);
}

// L becomes the lower triangle of Lᵀ L.
static void lauum(Run *run, Matrix a) {
  HALVES(a);
  if (n <= LEAF) return blas.lauum(triangle(a), INT(n), first(a), INT(leading(a)), &info, 1);
  lauum(run, a11);
  gemm(run, a11, transposed(a21), a21, 1, 1, 1);
  apply(run, TIMES, a21, transposed(a22), 0, 0);
  lauum(run, a22);
}

static void copy_lower_panel(const Loop *p, i64 panel) {
  for (i64 top = PANEL * panel, n = p->out.rows; top < n; top += PANEL)
    for (i64 j = PANEL * panel; j < least(PANEL * (panel + 1), n); ++j)
      for (i64 i = most(top, j); i < least(top + PANEL, n); ++i) ENTRY(p->out, i, j) = ENTRY(p->a, i, j);
}

static void copy_lower(Run *run, Matrix out, Matrix a) {
  each(run, tiles(a.rows, PANEL), 8 * a.rows * a.rows, (Loop){copy_lower_panel, out, a});
}

static void swap_rows(Matrix a, i64 from, i64 to, int *pivots) {
  blas.laswp(INT(a.columns), first(a), INT(leading(a)), INT(from + 1), INT(to), pivots, INT(1));
}

static void getrf(Run *run, Matrix a, int *pivots) {
  HALVES(a);
  if (n <= PANEL) return blas.getrf(INT(a.rows), INT(n), first(a), INT(leading(a)), pivots, &info);
  const Matrix left = block(a, 0, a.rows, 0, half);
  getrf(run, left, pivots);
  swap_rows(block(a, 0, a.rows, half, n), 0, half, pivots);
  apply(run, SOLVE, a12, a11, 1, 1);
  gemm(run, a22, a21, a12, -1, 1, 0);
  getrf(run, a22, pivots + half);
  for (i64 k = half; k < n; ++k) pivots[k] += half;
  swap_rows(left, half, n, pivots);
}

// Tall-skinny QR (Demmel and others, 2012): slices of rows become triangles, which merge in pairs `alpha` slices apart.
static void qr_slice(const Loop *p, i64 k) {
  const i64 m = p->out.rows, n = p->out.columns, apart = p->alpha, own = apart ? 2 * apart * k : k, width = least(PANEL, least(m, n));
  const Matrix a = block(p->out, m * own / p->rows, m * (own + 1) / p->rows, 0, n);
  double *t = malloc(2 * width * n * sizeof *t), *work = t + width * n;
  int info, stride = leading(p->out);
  if (!t) ENTRY(a, 0, 0) = NAN;
  else if (!apart) blas.geqrt(INT(a.rows), INT(n), INT(width), first(a), &stride, t, INT(width), work, &info);
  else blas.tpqrt(INT(n), INT(n), INT(n), INT(width), first(a), &stride, &ENTRY(p->out, m * (own + apart) / p->rows, 0), &stride,
                  t, INT(width), work, &info);
  free(t);
}

// The statements. Anyone may have found this copy of OpenBLAS and given it threads, as threadpoolctl does.

#define STATEMENT(name, fields, body) \
  void run_##name(Run *run, const i64 *frame) { const struct fields *s = (const void *)frame; blas.set_threads(1); body }
#define FIELDS(...) { __VA_ARGS__; }

STATEMENT(gemm, FIELDS(Matrix out, a, b; i64 alpha, beta, lower), gemm(run, s->out, s->a, s->b, s->alpha, s->beta, s->lower);)
STATEMENT(trsm, FIELDS(Matrix out, t; i64 lower, unit), apply(run, SOLVE, s->out, s->t, s->lower, s->unit);)
STATEMENT(potrf, FIELDS(Matrix out; int *info), *s->info = potrf(run, s->out);)
STATEMENT(getrf, FIELDS(Matrix out; int *pivots), getrf(run, s->out, s->pivots);)
STATEMENT(potri, FIELDS(Matrix out, factor),
  const Matrix out = by_rows(s->out) ? transposed(s->out) : s->out;
  copy_lower(run, out, s->factor); trtri(run, out); lauum(run, out); copy_lower(run, transposed(out), out);)
STATEMENT(geqrf, FIELDS(Matrix out),
  const i64 m = s->out.rows; const i64 n = s->out.columns; i64 slices = 1;
  while (2 * slices * most(3 * n, 1000) <= m && slices < MOST_TASKS) slices *= 2;
  for (i64 apart = 0; n && apart < slices; apart = most(2 * apart, 1))
    each(run, apart ? slices / (2 * apart) : slices, 2 * m * n * n, (Loop){qr_slice, s->out, .alpha = apart, .rows = slices});)
