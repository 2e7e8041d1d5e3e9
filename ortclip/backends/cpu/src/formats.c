#include "widths.h"

#include "formats.h"

#include "vector_math.h"

typedef uint16_t __attribute__((may_alias)) Half;

#define EACH(statement) _Pragma("omp simd") for (size_t i = 0; i < count; i++) statement

INLINE uint32_t narrowed(float x) { return bits_of(rounded_to_bfloat16(x)) >> 16; }

void load_floats(Format format, const void *source, size_t count, float *to) {
    const float *floats = source;
    const Half *halves = source;
    if (format == BFLOAT16) EACH(to[i] = widened(halves[i]));
    else if (format == AS_BFLOAT16) EACH(to[i] = rounded_to_bfloat16(floats[i]));
    else if (format == AS_FLOAT16) EACH(to[i] = rounded_to_float16(floats[i]));
    else if (count && to != source) memcpy(to, source, count * sizeof *to);
}

void store_floats(Format format, const float *source, size_t count, void *to) {
    Half *halves = to;
    if (format == BFLOAT16) EACH(halves[i] = narrowed(source[i]));
    else load_floats(format, source, count, to);
}

// Pairs are made only for the tile that takes them: on its processor, or where the tests emulate it.
#ifdef __AVX512BF16__
#include <immintrin.h>

INLINE __mmask16 first_lanes(size_t count) { return (1u << count) - 1; }

// Up to 16 numbers as bfloat16, and then zeros. Subnormal ones become zero, as they would in the tile.
INLINE __m256i sixteen(Format format, const void *x, size_t first, size_t count) {
    if (format == BFLOAT16) return _mm256_maskz_loadu_epi16(first_lanes(count), (const Half *)x + first);
    return (__m256i)_mm512_cvtneps_pbh(_mm512_maskz_loadu_ps(first_lanes(count), (const float *)x + first));
}

INLINE void pair_sixteen(Format format, const void *first, const void *second, size_t i, size_t count, float *to) {
    __m512i low = _mm512_cvtepu16_epi32(sixteen(format, first, i, count));
    __m512i high = second ? _mm512_cvtepu16_epi32(sixteen(format, second, i, count)) : _mm512_setzero_si512();
    _mm512_mask_storeu_epi32(to + i, first_lanes(count), low | _mm512_slli_epi32(high, 16));
}

INLINE void pair_two_runs(Format format, const void *first, const void *second, size_t count, float *to) {
    size_t i = 0;
    for (; i + 16 <= count; i += 16) pair_sixteen(format, first, second, i, 16, to);
    if (i < count) pair_sixteen(format, first, second, i, count - i, to);
}

INLINE void pair_neighbours(Format format, const void *x, size_t count, float *to) {
    size_t i = 0;
    for (; i + 16 <= count; i += 16) _mm256_storeu_si256((__m256i *)(to + i / 2), sixteen(format, x, i, 16));
    if (i < count) _mm256_mask_storeu_epi32(to + i / 2, first_lanes(parts(count - i, 2)), sixteen(format, x, i, count - i));
}
#else
INLINE uint32_t half_at(Format format, const void *x, size_t i) {
    return format == BFLOAT16 ? ((const Half *)x)[i] : narrowed(((const float *)x)[i]);
}

INLINE void pair_two_runs(Format format, const void *first, const void *second, size_t count, float *to) {
    for (size_t i = 0; i < count; i++) to[i] = from_bits(half_at(format, first, i) | (second ? half_at(format, second, i) << 16 : 0));
}

INLINE void pair_neighbours(Format format, const void *x, size_t count, float *to) {
    for (size_t i = 0; i < count; i += 2)
        pair_two_runs(format, element(x, format, i), i + 1 < count ? element(x, format, i + 1) : NULL, 1, to + i / 2);
}
#endif

void pair_up(Format format, const void *first, const void *second, size_t count, float *words) {
    pair_two_runs(format, first, second, count, words);
}

static void pair_rows(Matrix m, size_t depth, size_t columns, int by_rows, float *to) {
    for (size_t k = 0; by_rows && k < depth; k += 2, to += columns)
        pair_two_runs(m.format, from(m, k, 0).data, k + 1 < depth ? from(m, k + 1, 0).data : NULL, columns, to);
    for (size_t j = 0; !by_rows && j < columns; j++, to += parts(depth, 2)) pair_neighbours(m.format, from(m, 0, j).data, depth, to);
}

// The copy lies as the matrix does: by rows or by columns.
Matrix as_words(Matrix m, size_t depth, size_t columns, int in_pairs, float *spare) {
    if (m.format == FLOAT32) return m;
    int is_even = (depth | m.column_step | (uintptr_t)m.data / 2) % 2 == 0;
    if (in_pairs && m.format == BFLOAT16 && m.row_step == 1 && is_even) return (Matrix){m.data, 1, m.column_step / 2};
    int by_rows = m.row_step != 1 && (m.column_step == 1 || columns == 1);
    size_t lines = by_rows ? depth : columns, length = by_rows ? columns : depth;
    if (in_pairs) pair_rows(m, depth, columns, by_rows, spare);
    for (size_t i = 0; !in_pairs && i < lines; i++)
        load_floats(m.format, from(by_rows ? m : transposed(m), i, 0).data, length, spare + i * length);
    return by_rows ? (Matrix){spare, columns, 1} : (Matrix){spare, 1, words_for(depth, in_pairs)};
}
