// The layers of a block, forward and backward. Gradients of parameters are added to what is there.
#pragma once

#include <algorithm>
#include <cmath>

#include "operands.h"

struct Affine {
    float *weight, *bias;
};

struct Moments {
    float mean, inverse_std;
};

inline Moments moments(const float* x, long count, float eps) {
    Vec sums = {}, squares = {};
    for (long i = 0; i < count; i += LANES) sums += at(x + i);
    float mean = total(sums) / count;
    for (long i = 0; i < count; i += LANES) squares += (at(x + i) - mean) * (at(x + i) - mean);
    return {mean, 1 / std::sqrt(total(squares) / count + eps)};
}

// The rows' moments are found in a pass of their own, in which they do not wait for each other.
inline void find_moments(Moments* out, Matrix x, float eps) {
    for (long row = 0; row < x.rows; row++) out[row] = moments(x[row], x.columns, eps);
}

inline void layer_norm(Matrix out, Matrix x, const Moments* rows, Affine norm) {
    each_vector(x, [=](long row, long i) {
        Vec standard = (at(x[row] + i) - rows[row].mean) * rows[row].inverse_std;
        at(out[row] + i) = standard * at(norm.weight + i) + at(norm.bias + i);
    });
}

// The gradient of the residual stream: `bypass`, and what comes through the norm.
inline void layer_norm_backward(
    Matrix out, Matrix bypass, Matrix grad, Matrix x, const Moments* rows, Affine norm, Affine grads
) {
    for (long row = 0; row < x.rows; row++) {
        auto [mean, inverse_std] = rows[row];
        Vec sums = {}, products = {};
        for (long i = 0; i < x.columns; i += LANES) {
            Vec standard = (at(x[row] + i) - mean) * inverse_std, g = at(grad[row] + i);
            at(grads.weight + i) += g * standard;
            at(grads.bias + i) += g;
            sums += g * at(norm.weight + i);
            products += g * at(norm.weight + i) * standard;
        }
        float shift = total(sums) / x.columns, slope = total(products) * inverse_std / x.columns;
        for (long i = 0; i < x.columns; i += LANES) {
            Vec g =
                at(grad[row] + i) * at(norm.weight + i) - shift - (at(x[row] + i) - mean) * slope;
            at(out[row] + i) = at(bypass[row] + i) + g * inverse_std;
        }
    }
}

// The weights are laid out for the products by the first images that pass through a layer.
struct Passage {
    bool is_first, has_followers;
    bool prefetches;  // In training, the products fetch the saved activations instead.
};

// It lays the weights out a panel at a time, so that they are in the cache for their product.
inline void linear(Matrix out, Matrix x, Right weight, Affine layer, Passage passage) {
    Left left = plain(paired_columns(x));
    constexpr long PANEL = TILE_VECTORS * LANES;
    Matrix from = dense(layer.weight, out.columns, x.columns);
    for (long column = 0, next; column < out.columns; column = next) {
        next = std::min(column + PANEL, out.columns);
        long end = std::min(next + PANEL, out.columns);
        // If no images follow, every panel can take the place of the first.
        Right panel = weight.from_column(passage.has_followers ? column : 0);
        for (long i = column; passage.is_first && i < next; i += LANES)
            transpose_as_operand(panel.strip(i - column), from.some_rows(i, LANES), 1);
        if (passage.prefetches) {
            upcoming = passage.is_first ? Upcoming{from[next], from[end]}
                                        : Upcoming{weight.strip(next).data, weight.strip(end).data};
            long steps = round_up(x.rows, TILE_ROWS) / TILE_ROWS * panel.rows;
            upcoming.pace = std::min((upcoming.end - upcoming.next) / std::max(1L, steps) + 1, 32L);
        }
        multiply(out.some_columns(column, next - column), left, panel, {layer.bias + column});
    }
}

inline void add_linear_grads(Affine grads, Matrix grad, Matrix x) {
    add_product(dense(grads.weight, grad.columns, x.columns), transposed(grad), x);
    add_rows(grads.bias, grad);
}

inline void linear_backward(Matrix grad_x, Matrix grad, Matrix x, Right weight, Affine grads) {
    add_linear_grads(grads, grad, x);
    multiply(grad_x, plain(grad), weight);
}

inline void gelu(Matrix out, Matrix x) {
    each_vector(x, [=](long row, long i) {
        Vec value = at(x[row] + i);
        at(out[row] + i) = value * standard_normal(value).cdf;
    });
}

// In place on `grad`. It also gives `out` again, which the forward pass did not keep.
inline void gelu_backward(Matrix grad, Matrix out, Matrix x) {
    each_vector(x, [=](long row, long i) {
        Vec value = at(x[row] + i);
        auto [cdf, pdf] = standard_normal(value);
        at(out[row] + i) = value * cdf;
        at(grad[row] + i) *= cdf + value * pdf;
    });
}

// One head of one image. Its weights have a row for each key and a column for each query, so the
// softmax runs down the columns, for a vector of queries at once.
struct Head {
    Matrix q, k, v;

    float scale() const { return 1 / std::sqrt(float(q.columns)); }
};

// A number for each key of one image, or its gradient. Either pointer may be null.
struct ByKey {
    float* mass;        // Its logarithm is added to every logit of the key, and gets the gradient.
    float* importance;  // gains `share` of the weight that each of the first `queries` gives it
    long queries;
    float share;
};

// The first queries attend, as many as `out` has rows.
inline void attend(
    Matrix out, Matrix weights, Head head, ByKey by_key, Matrix logits, Matrix turned
) {
    turned.rows /= PAIR;
    turned.columns = logits.columns = weights.columns = round_up(out.rows, LANES);
    transpose_as_operand(turned, head.q.some_rows(0, out.rows), head.scale() * LOG2_E);
    multiply(logits, plain(paired_columns(head.k)), turned);
    for (long key = 0; by_key.mass && key < logits.rows; key++) {
        float bias = std::log2(by_key.mass[key]);
        for (long i = 0; i < logits.columns; i += LANES) at(logits[key] + i) += bias;
    }
    for (long i = 0; i < logits.columns; i += LANES) {
        Vec most = at(logits[0] + i), sum = {};
        for (long key = 1; key < logits.rows; key++) most = at_least(at(logits[key] + i), most);
        for (long key = 0; key < logits.rows; key++)
            sum += at(logits[key] + i) = power_of_two(at(logits[key] + i) - most);
        at(turned[0] + i) = 1 / sum;
    }
    each_vector(logits, [=](long key, long i) {
        at(weights[key] + i) = at(logits[key] + i) * at(turned[0] + i);
    });
    // Padding gets no weight at all, which `power_of_two` stops short of.
    for (long key = 0; by_key.mass && key < weights.rows; key++)
        if (by_key.mass[key] == 0) std::fill_n(weights[key], weights.columns, 0.f);
    for (long key = 0; by_key.importance && key < weights.rows; key++)
        by_key.importance[key] += by_key.share * total(weights[key], by_key.queries);
    multiply(out, transposed(paired_rows(weights)), paired_rows(head.v));
}

inline void attend_backward(
    Head grads, ByKey by_key, Matrix grad, Matrix weights, Head head, Matrix logits, Matrix turned
) {
    transpose(turned, grad, head.scale());
    multiply(logits, plain(head.v), turned);
    for (long key = 0; by_key.importance && key < logits.rows; key++)
        for (long query = 0; query < by_key.queries; query++)
            logits[key][query] += head.scale() * by_key.share * by_key.importance[key];
    float* means = turned[0];
    for (long i = 0; i < logits.columns; i += LANES) at(means + i) = Vec{};
    each_vector(logits, [=](long key, long i) {
        at(means + i) += at(weights[key] + i) * at(logits[key] + i);
    });
    each_vector(logits, [=](long key, long i) {
        at(logits[key] + i) = at(weights[key] + i) * (at(logits[key] + i) - at(means + i));
    });
    for (long key = 0; by_key.mass && key < logits.rows; key++)
        by_key.mass[key] += total(logits[key], logits.rows) / head.scale();
    multiply(grads.v, plain(weights), grad);
    multiply(grads.k, plain(logits), head.q);
    multiply(grads.q, transposed(logits), head.k);
}
