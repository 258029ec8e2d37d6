// Products of matrices so small that a BLAS would spend much of its time packing them.
#pragma once

#include <cstdlib>
#include <memory>

#include "vectors.h"

// A view whose rows are dense.
struct Matrix {
    float* data;
    long rows, columns, stride;

    float* operator[](long row) const { return data + row * stride; }
    Matrix some_rows(long first, long count) const {
        return {(*this)[first], count, columns, stride};
    }
    Matrix some_columns(long first, long count) const {
        return {data + first, rows, count, stride};
    }
};

inline Matrix dense(float* data, long rows, long columns) { return {data, rows, columns, columns}; }

// The left side of a product is read number by number, so transposing it is free.
struct Left {
    const float* data;
    long down, across;
};

inline Left plain(Matrix m) { return {m.data, m.stride, 1}; }
inline Left transposed(Matrix m) { return {m.data, 1, m.stride}; }

// The right side is read vector by vector, so its `across` leads to the next vector.
struct Right {
    float* data;
    long rows, down, across;

    Right() = default;
    Right(float* data, long rows, long down, long across)
        : data(data), rows(rows), down(down), across(across) {}
    Right(Matrix m) : Right(m.data, m.rows, m.stride, LANES) {}

    // The column of vectors that starts at `column`.
    Matrix strip(long column) const { return {data + column / LANES * across, rows, LANES, down}; }
    Right from_column(long column) const { return {strip(column).data, rows, down, across}; }
};

// What a product is added to: nothing, one row for all (a bias), or a whole matrix.
struct Start {
    const float* data = nullptr;
    long stride = 0;
};

// Memory that is needed next. The products fetch it bit by bit, while they have no use for the bus.
struct Upcoming {
    const float *next, *end;
    long pace = 16;  // floats for each step of a product in bf16, at most 32

    void fetch(long lines) {
        for (; lines > 0 && next < end; lines--, next += 16) __builtin_prefetch(next, 0, 2);
    }
};

inline thread_local Upcoming upcoming;

// The sums of one tile fill most of the registers.
constexpr int TILE_ROWS = 6, TILE_VECTORS = LANES == 16 ? 4 : 2;

template <int Rows, int Vectors>
[[gnu::always_inline]] inline void multiply_tile(
    Matrix out, Left left, Right right, Start start, long row, long column, Upcoming& ahead
) {
    Vec sums[Rows][Vectors];
#pragma GCC unroll 8
    for (int r = 0; r < Rows; r++)
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; v++)
            sums[r][v] =
                start.data ? at(start.data + (row + r) * start.stride + column + v * LANES) : Vec{};
    const float *numbers = left.data + row * left.down, *vectors = right.strip(column).data;
    // Products in bf16 are so short that they must fetch at every step.
    long step = PAIR > 1 && ahead.next < ahead.end ? ahead.pace : 0;
    const float* fetched = step ? ahead.next : numbers;
    ahead.next += step * right.rows;
#pragma GCC unroll 2
    for (long k = 0; k < right.rows; k++, numbers += left.across, vectors += right.down) {
        if (PAIR > 1) {
            __builtin_prefetch(fetched + k * step, 0, 2);
            __builtin_prefetch(fetched + k * step + step / 2, 0, 2);
        }
#pragma GCC unroll 8
        for (int r = 0; r < Rows; r++)
#pragma GCC unroll 4
            for (int v = 0; v < Vectors; v++)
                sums[r][v] = plus_products(
                    sums[r][v], numbers[r * left.down], at(vectors + v * right.across)
                );
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; r++)
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; v++) at(out[row + r] + column + v * LANES) = sums[r][v];
}

template <int Vectors>
void multiply_columns(Matrix out, Left left, Right right, Start start, long column) {
    Upcoming ahead = upcoming;
    for (; column + Vectors * LANES <= out.columns; column += Vectors * LANES) {
        // A last tile of one vector is slow, so the tile before it leaves it company.
        if (Vectors > 2 && column + (Vectors + 1) * LANES == out.columns) break;
        long row = 0;
        // Low tiles are slow, so 8 rows go as 4 and 4, and 5 as one.
        for (; out.rows - row >= TILE_ROWS && out.rows - row != 8; row += TILE_ROWS) {
            if (PAIR == 1) ahead.fetch(right.rows * Vectors / 16);
            multiply_tile<TILE_ROWS, Vectors>(out, left, right, start, row, column, ahead);
        }
        for (; out.rows - row == 5; row += 5)
            multiply_tile<5, Vectors>(out, left, right, start, row, column, ahead);
        for (; out.rows - row >= 4; row += 4)
            multiply_tile<4, Vectors>(out, left, right, start, row, column, ahead);
        for (; row < out.rows; row++)
            multiply_tile<1, Vectors>(out, left, right, start, row, column, ahead);
    }
    upcoming = ahead;
    if constexpr (Vectors > 1) multiply_columns<Vectors - 1>(out, left, right, start, column);
}

// out = start + left × right. The columns are whole vectors.
inline void multiply(Matrix out, Left left, Right right, Start start = {}) {
    multiply_columns<TILE_VECTORS>(out, left, right, start, 0);
}

inline void add_product(Matrix out, Left left, Matrix right) {
    multiply(out, left, right, {out.data, out.stride});
}

template <typename Visit>
inline void each_vector(Matrix m, Visit visit) {
    for (long row = 0; row < m.rows; row++)
        for (long column = 0; column < m.columns; column += LANES) visit(row, column);
}

inline void copy(Matrix out, Matrix m) {
    each_vector(m, [=](long row, long column) { at(out[row] + column) = at(m[row] + column); });
}

inline void add(Matrix sums, Matrix m) {
    each_vector(m, [=](long row, long column) { at(sums[row] + column) += at(m[row] + column); });
}

inline void add_rows(float* sums, Matrix m) {
    each_vector(m, [=](long row, long column) { at(sums + column) += at(m[row] + column); });
}

// out = factor × mᵀ, with zeros in any columns to spare. The columns of `m` are whole vectors.
inline void transpose(Matrix out, Matrix m, float factor) {
    long in_fours = m.rows / 4 * 4;
    for (long column = 0; column < in_fours; column += 4)
        for (long row = 0; row < out.rows; row += 4) {
            __m128 square[4];
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) square[i] = factor * _mm_loadu_ps(m[column + i] + row);
            _MM_TRANSPOSE4_PS(square[0], square[1], square[2], square[3]);
#pragma GCC unroll 4
            for (int i = 0; i < 4; i++) _mm_storeu_ps(out[row + i] + column, square[i]);
        }
    for (long row = 0; row < out.rows; row++) {
        for (long column = in_fours; column < m.rows; column++)
            out[row][column] = factor * m[column][row];
        for (long column = m.rows; column < out.columns; column++) out[row][column] = 0;
    }
}

using Memory = std::unique_ptr<float, decltype(&std::free)>;

// It starts a cache line, and is null if there is not enough.
inline Memory allocate(long floats) {
    return {static_cast<float*>(std::aligned_alloc(64, 4 * floats)), std::free};
}

// Hands out matrices from one allocation. With no memory, it only measures.
struct Arena {
    float* memory;
    long used = 0;

    Matrix take(long rows, long columns) {
        // Rows an odd number of cache lines apart do not compete for the same sets of the cache.
        long stride = (round_up(columns, 16) / 16 | 1) * 16;
        return take(rows, columns, stride);
    }

    Matrix take(long rows, long columns, long stride) {
        Matrix m = {memory ? memory + used : nullptr, rows, columns, stride};
        used += round_up(rows * stride, 16);
        return m;
    }

    // Each strip is one run of memory.
    Right take_strips(long rows, long columns) {
        Matrix strips = take(columns / LANES, rows * LANES);
        return {strips.data, rows, LANES, strips.stride};
    }
};
