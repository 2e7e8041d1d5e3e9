#include "widths.h"

#include "tile.h"

INLINE void prefetch(Upcoming *next) {
    const char *run = next->run;
    size_t done = next->done, runs = next->runs;
    for (size_t line = next->pace; line && runs; line--) {
        __builtin_prefetch(run + done, 0, 2);
        if ((done += CACHE_LINE) >= next->length) done = 0, run += next->step, runs--;
    }
    next->run = run, next->done = done, next->runs = runs;
}

#define FIRST_ROWS(DO) DO(0) DO(1) DO(2) DO(3)
#define EACH_ROW(DO) FIRST_ROWS(DO) DO(4) DO(5)
#define CLEAR_ROW(i) Vector left##i = {0}, right##i = {0};
#define ADD_TO_ROW(i) left##i += row##i[at] * left, right##i += row##i[at] * right;
#define ADD_TO(ROWS)                                                                  \
    Vector left = ((const Vector *)panel)[0], right = ((const Vector *)panel)[1];     \
    ROWS(ADD_TO_ROW)                                                                  \
    panel += width;
#define ADD_TO_TILE ADD_TO(EACH_ROW)
#define PREFETCH_ROW(first) __builtin_prefetch(first), __builtin_prefetch((first) + width - 1);

#define GATHER_ROW(i) const float *row##i = a[i]; PREFETCH_ROW(sums + i * stride)
#define ADD_TO_SUMS(i) ((Vector *)(sums + i * stride))[0] += left##i, ((Vector *)(sums + i * stride))[1] += right##i;

// A strip with too few rows repeats its first, and does not store those sums.
#define FIND_ROW(i) const float *row##i = s->a + (i < s->rows ? i : 0) * s->a_row_step;
#define STORE_ROW(i)                                                                  \
    if (i < rows) {                                                                   \
        left##i = ((const Vector *)start)[0] + factor * left##i;                      \
        right##i = ((const Vector *)start)[1] + factor * right##i;                    \
        ((Vector *)y)[0] = left##i, ((Vector *)y)[1] = right##i;                      \
        start += start_step, y += y_step;                                             \
    }

#define DEFINE_TILE(lanes, attributes)                                                                          \
    attributes static void add_##lanes(const float *const *a, const ptrdiff_t *offsets, size_t depth,           \
                                       const float *panel, float *sums, size_t stride) {                        \
        typedef VECTOR_OF(lanes) Vector;                                                                        \
        enum { width = 2 * lanes };                                                                             \
        EACH_ROW(GATHER_ROW)                                                                                    \
        EACH_ROW(CLEAR_ROW)                                                                                     \
        _Pragma("GCC unroll 2") for (size_t k = 0; k < depth; k++) {                                            \
            ptrdiff_t at = offsets[k];                                                                          \
            ADD_TO_TILE                                                                                         \
        }                                                                                                       \
        EACH_ROW(ADD_TO_SUMS)                                                                                   \
    }                                                                                                           \
                                                                                                                \
    attributes static void matmul_##lanes(const Strip *s) {                                                     \
        typedef VECTOR_OF(lanes) Vector;                                                                        \
        enum { width = 2 * lanes };                                                                             \
        EACH_ROW(FIND_ROW)                                                                                      \
        const float *panel = s->panels;                                                                         \
        for (size_t column = 0; column < s->columns; column += width) {                                         \
            prefetch(s->upcoming), prefetch(s->upcoming + 1);                                                   \
            for (size_t i = 0; i < s->rows; i++) PREFETCH_ROW(s->y + i * s->y_step + column)                    \
            if (s->start_step && s->start != s->y)                                                              \
                for (size_t i = 0; i < s->rows; i++) PREFETCH_ROW(s->start + i * s->start_step + column)        \
            EACH_ROW(CLEAR_ROW)                                                                                 \
            const float *end = panel + s->depth * width;                                                        \
            ptrdiff_t at = 0, step = s->a_depth_step;                                                           \
            if (s->copy)                                                                                        \
                for (float *copy = s->copy; panel != end; at += step, copy += TILE_ROWS) {                      \
                    if (end - panel > 16 * width) __builtin_prefetch(row5 + at + 16 * step);                    \
                    __builtin_memcpy(copy, row0 + at, TILE_ROWS * sizeof *copy);                                \
                    ADD_TO_TILE                                                                                 \
                }                                                                                               \
            if (s->rows <= 4) _Pragma("GCC unroll 4") for (; panel != end; at += step) { ADD_TO(FIRST_ROWS) }   \
            _Pragma("GCC unroll 4") for (; panel != end; at += step) { ADD_TO_TILE }                            \
            const float *start = s->start + column, factor = s->factor;                                         \
            float *y = s->y + column;                                                                           \
            size_t rows = s->rows, start_step = s->start_step, y_step = s->y_step;                              \
            EACH_ROW(STORE_ROW)                                                                                 \
        }                                                                                                       \
    }                                                                                                           \
                                                                                                                \
    static const Tile tile_##lanes = {add_##lanes, matmul_##lanes, 2 * lanes};

FOR_EACH_WIDTH(DEFINE_TILE)

Tile widest_tile(void) { return WIDEST(tile); }

void matmul_rows(Strip s, size_t rows) {
    Upcoming nothing[2] = {{0}};
    Tile tile = widest_tile();
    for (s.upcoming = nothing; rows > TILE_ROWS; rows -= TILE_ROWS) {
        s.rows = TILE_ROWS, tile.matmul(&s);
        s.a += TILE_ROWS * s.a_row_step, s.start += TILE_ROWS * s.start_step, s.y += TILE_ROWS * s.y_step;
    }
    if ((s.rows = rows)) tile.matmul(&s);
}
