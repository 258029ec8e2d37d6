// Matrices in the form that a product reads. In a BF16 build, that is two numbers to each float,
// which are neighbours along the axis that the product sums over. Such a build has no backward
// pass, so most of these overwrite what they are given.
#pragma once

#include "matrices.h"

#if !BF16

inline Matrix paired_columns(Matrix m) { return m; }
inline Matrix paired_rows(Matrix m) { return m; }
inline void copy_as_operand(Matrix out, Matrix m) { copy(out, m); }
inline void transpose_as_operand(Matrix out, Matrix m, float factor) { transpose(out, m, factor); }

#else

inline Vec narrowed(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }

// `out` has half the columns.
inline void copy_as_operand(Matrix out, Matrix m) {
    each_vector(out, [=](long row, long i) {
        at(out[row] + i) = narrowed(at(m[row] + 2 * i), at(m[row] + 2 * i + LANES));
    });
}

inline Matrix paired_columns(Matrix m) {
    Matrix out = m.some_columns(0, m.columns / 2);
    copy_as_operand(out, m);
    return out;
}

inline Matrix paired_rows(Matrix m) {
    constexpr Bits LANE = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    __m512i zipped = (__m512i)(LANE | (LANE + LANES) << 16);
    Matrix out = m.some_rows(0, (m.rows + 1) / 2);
    each_vector(out, [=](long row, long i) {
        Vec second = 2 * row + 1 < m.rows ? at(m[2 * row + 1] + i) : Vec{};
        __m512i halves = (__m512i)narrowed(at(m[2 * row] + i), second);
        at(out[row] + i) = (Vec)_mm512_permutexvar_epi16(zipped, halves);
    });
    return out;
}

// Four perfect shuffles transpose a square of 16.
[[gnu::always_inline]] inline void transpose_square(Vec (&square)[LANES]) {
    constexpr Bits LOW = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        Vec next[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < 8; i++) {
            next[2 * i] = _mm512_permutex2var_ps(square[i], (__m512i)LOW, square[i + 8]);
            next[2 * i + 1] = _mm512_permutex2var_ps(square[i], (__m512i)(LOW + 8), square[i + 8]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) square[i] = next[i];
    }
}

// As `transpose`, but `out` has half the rows.
inline void transpose_as_operand(Matrix out, Matrix m, float factor) {
    for (long column = 0; column < out.columns; column += LANES)
        for (long row = 0; row < out.rows; row += LANES) {
            Vec square[LANES];
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++) {
                square[i] = Vec{};
                if (column + i >= m.rows) continue;
                const float* from = m[column + i] + 2 * row;
                square[i] = narrowed(factor * at(from), factor * at(from + LANES));
            }
            transpose_square(square);
#pragma GCC unroll 16
            for (int i = 0; i < LANES; i++) at(out[row + i] + column) = square[i];
        }
}

#endif
