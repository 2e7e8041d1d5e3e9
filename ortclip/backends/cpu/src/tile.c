#include "widths.h"

#include "tile.h"
#include "vector_math.h"

enum { width = 2 * VECTOR_LANES };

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
#define ADD_TO_ROW(i) ADD_PRODUCT(left##i, row##i[at], left); ADD_PRODUCT(right##i, row##i[at], right);
#define ADD_TO(ROWS)                                                                  \
    Vector left = ((const Vector *)panel)[0], right = ((const Vector *)panel)[1];     \
    ROWS(ADD_TO_ROW)                                                                  \
    panel += width;
#define ADD_TO_TILE ADD_TO(EACH_ROW)
// Clang would else keep an address for each row of each unrolled turn, and run out of registers.
#define OPAQUE(index) __asm__ volatile("" : "+r"(index));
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

#define DEFINE_TILE(name, in_pairs)                                                                             \
    static void name##_add(const float *const *a, const ptrdiff_t *offsets, size_t depth,                       \
                           const float *panel, float *sums, size_t stride) {                                    \
        EACH_ROW(GATHER_ROW)                                                                                    \
        EACH_ROW(CLEAR_ROW)                                                                                     \
        _Pragma("GCC unroll 2") for (size_t k = 0; k < depth; k++) {                                            \
            ptrdiff_t at = offsets[k];                                                                          \
            ADD_TO_TILE                                                                                         \
        }                                                                                                       \
        EACH_ROW(ADD_TO_SUMS)                                                                                   \
    }                                                                                                           \
                                                                                                                \
    static void name##_matmul(const Strip *s) {                                                                 \
        EACH_ROW(FIND_ROW)                                                                                      \
        const float *panel = s->panels;                                                                         \
        for (size_t column = 0; column < s->columns; column += width, panel += s->gap) {                        \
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
            _Pragma("GCC unroll 4") for (; panel != end; at += step) { OPAQUE(at) ADD_TO_TILE }                 \
            const float *start = s->start + column, factor = s->factor;                                         \
            float *y = s->y + column;                                                                           \
            size_t rows = s->rows, start_step = s->start_step, y_step = s->y_step;                              \
            EACH_ROW(STORE_ROW)                                                                                 \
        }                                                                                                       \
    }                                                                                                           \
                                                                                                                \
    static const Tile name = {name##_add, name##_matmul, width, in_pairs};

#define ADD_PRODUCT(sum, number, vector) sum += number * vector
DEFINE_TILE(floats, 0)
#undef ADD_PRODUCT

#if defined(EMULATED_PAIRS)  // the tests set it, to run all that surrounds the instruction on any processor
typedef uint32_t Words __attribute__((vector_size(64)));
#define ADD_PRODUCT(sum, word, vector)                                                  \
    sum += from_bits(bits_of(word) & 0xffff0000) * (Vector)((Words)vector >> 16 << 16), \
        sum += from_bits(bits_of(word) << 16) * (Vector)((Words)vector << 16)
#elif defined(__AVX512BF16__)
#include <immintrin.h>
// With the intrinsic, GCC moves each sum to another register and back.
#define ADD_PRODUCT(sum, word, vector) __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(vector), "v"(_mm512_set1_ps(word)))
#endif

#ifdef ADD_PRODUCT
DEFINE_TILE(one_panel, 1)

#define EACH_SUM _Pragma("GCC unroll 6") for (size_t i = 0; i < TILE_ROWS; i++) _Pragma("GCC unroll 4") for (size_t j = 0; j < 4; j++)

// The instruction takes so long that twelve sums only just keep it busy. Twice as many are a seventh faster.
static void two_panels_matmul(const Strip *given) {
    Strip s = *given;
    for (; s.rows > 4 && !s.copy && s.columns >= 2 * width; s.columns -= 2 * width) {
        Vector sums[TILE_ROWS][4] = {0};
        const float *rows[TILE_ROWS], *left = s.panels, *right = left + s.depth * width + s.gap;
        for (size_t i = 0; i < 4; i++) prefetch(s.upcoming + i % 2);
        for (size_t i = 0; i < TILE_ROWS; i++) rows[i] = s.a + (i < s.rows ? i : 0) * s.a_row_step;
        EACH_SUM if (i < s.rows) __builtin_prefetch((Vector *)(s.y + i * s.y_step) + j);
        for (ptrdiff_t at = 0, k = s.depth; k--; at += s.a_depth_step, left += width, right += width) {
            Vector b[] = {((Vector *)left)[0], ((Vector *)left)[1], ((Vector *)right)[0], ((Vector *)right)[1]};
            EACH_SUM ADD_PRODUCT(sums[i][j], rows[i][at], b[j]);
        }
        EACH_SUM if (i < s.rows)
            ((Vector *)(s.y + i * s.y_step))[j] = ((Vector *)(s.start + i * s.start_step))[j] + s.factor * sums[i][j];
        s.panels = right + s.gap, s.start += 2 * width, s.y += 2 * width;
    }
    one_panel.matmul(&s);
}

static const Tile for_bfloat16 = {one_panel_add, two_panels_matmul, width, 1};
#else
#define for_bfloat16 floats
#endif

int multiplies_bfloat16(void) { return for_bfloat16.in_pairs; }

Tile tile_for(Format a, Format b) { return a >= AS_BFLOAT16 && b >= AS_BFLOAT16 ? for_bfloat16 : floats; }

Strip strip_of(Tile tile, Matrix a, size_t rows, size_t depth, float *spare) {
    Matrix words = as_words(transposed(a), depth, rows, tile.in_pairs, spare);
    Strip s = {.a = words.data, .a_row_step = words.column_step, .a_depth_step = words.row_step, .factor = 1};
    s.depth = words_for(depth, tile.in_pairs);
    return s;
}

void matmul_rows(Tile tile, Strip s, size_t rows) {
    Upcoming nothing[2] = {{0}};
    for (s.upcoming = nothing; rows > TILE_ROWS; rows -= TILE_ROWS) {
        s.rows = TILE_ROWS, tile.matmul(&s);
        s.a += TILE_ROWS * s.a_row_step, s.start += TILE_ROWS * s.start_step, s.y += TILE_ROWS * s.y_step;
    }
    if ((s.rows = rows)) tile.matmul(&s);
}
