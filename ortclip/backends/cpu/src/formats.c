#include "widths.h"

#include "formats.h"

#include "vector_math.h"

typedef uint16_t __attribute__((may_alias)) Half;
typedef uint32_t __attribute__((may_alias)) Word;

#define EACH(statement) _Pragma("omp simd") for (size_t i = 0; i < count; i++) statement

INLINE uint32_t narrowed(float x) { return bits_of(rounded_to_bfloat16(x)) >> 16; }

INLINE void load(Format format, const void *source, size_t count, float *to) {
    const float *floats = source;
    const Half *halves = source;
    if (format == BFLOAT16) EACH(to[i] = widened(halves[i]));
    else if (format == AS_BFLOAT16) EACH(to[i] = rounded_to_bfloat16(floats[i]));
    else if (format == AS_FLOAT16) EACH(to[i] = rounded_to_float16(floats[i]));
    else if (count && to != source) memcpy(to, source, count * sizeof *to);
}

INLINE void store(Format format, const float *source, size_t count, void *to) {
    if (format == BFLOAT16) EACH(((Half *)to)[i] = narrowed(source[i]));
    else load(format, source, count, to);
}

INLINE void pair(Format format, const void *first, const void *second, size_t count, Word *to) {
    const float *x = first, *y = second;
    const Half *low = first, *high = second;
    if (!second) EACH(to[i] = format == BFLOAT16 ? low[i] : narrowed(x[i]));
    else if (format == BFLOAT16) EACH(to[i] = low[i] | (uint32_t)high[i] << 16);
    else EACH(to[i] = narrowed(x[i]) | narrowed(y[i]) << 16);
}

// The copy lies as the matrix does: by rows or by columns.
INLINE Matrix copy_as_words(Matrix m, size_t depth, size_t columns, int in_pairs, float *to) {
    size_t words = words_for(depth, in_pairs);
    if (m.row_step != 1 && (m.column_step == 1 || columns == 1)) {
        for (size_t k = 0; k < words; k++) {
            if (!in_pairs) load(m.format, from(m, k, 0).data, columns, to + k * columns);
            else pair(m.format, from(m, 2 * k, 0).data, 2 * k + 1 < depth ? from(m, 2 * k + 1, 0).data : NULL, columns,
                      (Word *)to + k * columns);
        }
        return (Matrix){to, columns, 1};
    }
    for (size_t j = 0; words && j < columns; j++) {
        float *line = to + j * words;
        if (depth % 2) line[words - 1] = 0;
        if (!in_pairs) load(m.format, from(m, 0, j).data, depth, line);
        else if (m.format == BFLOAT16) memcpy(line, from(m, 0, j).data, depth * sizeof(Half));
        else store(BFLOAT16, from(m, 0, j).data, depth, line);
    }
    return (Matrix){to, 1, words};
}

#define DEFINE_CONVERSIONS(lanes, attributes)                                                                       \
    attributes static void load_##lanes(Format f, const void *x, size_t n, float *y) { load(f, x, n, y); }          \
    attributes static void store_##lanes(Format f, const float *x, size_t n, void *y) { store(f, x, n, y); }        \
    attributes static void pair_##lanes(Format f, const void *x, const void *other, size_t n, Word *y) {            \
        pair(f, x, other, n, y);                                                                                    \
    }                                                                                                               \
    attributes static Matrix words_##lanes(Matrix m, size_t depth, size_t columns, int in_pairs, float *to) {       \
        return copy_as_words(m, depth, columns, in_pairs, to);                                                      \
    }
FOR_EACH_WIDTH(DEFINE_CONVERSIONS)

void load_floats(Format format, const void *source, size_t count, float *to) { WIDEST(load)(format, source, count, to); }

void store_floats(Format format, const float *source, size_t count, void *to) { WIDEST(store)(format, source, count, to); }

void pair_up(Format format, const void *first, const void *second, size_t count, float *words) {
    WIDEST(pair)(format, first, second, count, (Word *)words);
}

Matrix as_words(Matrix m, size_t depth, size_t columns, int in_pairs, float *spare) {
    int has_pairs = in_pairs && m.format == BFLOAT16 && m.row_step == 1;
    if (has_pairs && (depth | m.column_step | (uintptr_t)m.data / 2) % 2 == 0) return (Matrix){m.data, 1, m.column_step / 2};
    return m.format == FLOAT32 ? m : WIDEST(words)(m, depth, columns, in_pairs, spare);
}
