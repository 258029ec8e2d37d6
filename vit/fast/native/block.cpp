// An encoder block or one half of it, a few images at a time, so that what one layer writes is
// still in the cache for the next. block.py packs the same structures.

#include <sys/mman.h>

#include <algorithm>

#include "layers.h"

struct Parameters {
    Affine norm1, qkv, proj, norm2, fc1, fc2;
};

// What attention takes and gives besides the tokens, or the gradients of that. Any may be null.
struct Extras {
    float* mass;        // (images, tokens); the gradient, of its logarithm, is added to
    float* keys;        // (images, tokens, width), in the type of the products
    float* importance;  // (images, tokens)
};

struct Problem {
    long images, tokens, width, heads, hidden, threads;
    long attends, feeds;  // which halves to run
    long queries;         // importance is the mean attention from so many, the first
    long outputs;  // in a whole block's inference, only so many tokens, the first, need go on
    float eps1, eps2;
    Parameters parameters;
    float* input;
    float* factors;  // (2, images): stochastic depth's factor on each branch; null for none
    float* saved;    // saved_floats of them, from forward to backward; null in inference
    float* output;   // or its gradient
    Extras extras;
};

namespace {

constexpr long TILE_TOKENS = 72;

long tile_images(const Problem& p) { return std::max(1L, TILE_TOKENS / p.tokens); }
long count_tiles(const Problem& p) { return round_up(p.images, tile_images(p)) / tile_images(p); }

// What the backward pass needs of one tile.
struct Saved {
    Moments *moments1, *moments2;
    Matrix qkv, weights, mixed, middle, hidden;

    Saved(const Problem& p, Arena& arena, long images) {
        long rows = images * p.tokens, queries = round_up(p.tokens, LANES);
        moments1 = reinterpret_cast<Moments*>(arena.take(1, 2 * rows).data);
        moments2 = reinterpret_cast<Moments*>(arena.take(1, 2 * rows).data);
        qkv = arena.take(p.attends * rows, 3 * p.width);
        weights = arena.take(p.attends * rows * p.heads, queries, queries);
        mixed = arena.take(p.attends * rows, p.width, p.width);
        middle = arena.take(p.attends * p.feeds * rows, p.width, p.width);
        hidden = arena.take(p.feeds * rows, p.hidden);
    }
};

long tile_floats(const Problem& p) {
    Arena arena{nullptr};
    Saved(p, arena, tile_images(p));
    return arena.used;
}

// The four weight matrices, for the right side of a product.
struct Weights {
    Right qkv, proj, fc1, fc2;

    // For the forward pass this only finds the memory, which the first tile's products fill.
    Weights(const Problem& p, Arena& arena, bool forward) {
        auto laid_out = [&](float* data, long outputs, long inputs) {
            Matrix from = dense(data, outputs, inputs);
            long rows = forward ? inputs / PAIR : outputs, columns = forward ? outputs : inputs;
            Right to = arena.take_strips(rows, columns);
            for (long i = 0; !forward && to.data && i < columns; i += LANES)
                copy(to.strip(i), from.some_columns(i, LANES));
            return to;
        };
        if (p.attends) {
            qkv = laid_out(p.parameters.qkv.weight, 3 * p.width, p.width);
            proj = laid_out(p.parameters.proj.weight, p.width, p.width);
        }
        if (p.feeds) {
            fc1 = laid_out(p.parameters.fc1.weight, p.hidden, p.width);
            fc2 = laid_out(p.parameters.fc2.weight, p.width, p.hidden);
        }
    }
};

// The images `first` to `first + images`, with their working memory.
struct Tile {
    const Problem& p;
    long first, images, rows;
    bool lays_out_weights = false;
    Matrix normed, update, grad_narrow, grad_middle, grad_qkv, active, grad_wide, logits, turned;
    Saved saved;

    Tile(const Problem& p, long index, Arena& scratch, Arena& kept)
        : p(p),
          first(index * tile_images(p)),
          images(std::min(tile_images(p), p.images - first)),
          rows(images * p.tokens),
          saved(p, kept, images) {
        for (Matrix* m : {&normed, &update, &grad_narrow, &grad_middle})
            *m = scratch.take(rows, p.width);
        for (Matrix* m : {&active, &grad_wide}) *m = scratch.take(rows, p.hidden);
        grad_qkv = scratch.take(rows, 3 * p.width);
        logits = scratch.take(p.tokens, saved.weights.columns);
        turned = scratch.take(p.width / p.heads, saved.weights.columns);
    }

    Matrix of_batch(float* data, long tokens, long width) const {
        return dense(data + first * tokens * width, images * tokens, width);
    }
    Matrix of_batch(float* data) const { return of_batch(data, p.tokens, p.width); }

    // From attention's output on, each image has `outputs` rows.
    Matrix going_on(Matrix m) const { return m.some_rows(0, images * p.outputs); }

    // The part of q, k or v, or of attention's output, that belongs to one head of one image.
    Matrix of_head(Matrix m, long index, long part = 0) const {
        long size = p.width / p.heads, tokens = m.rows / images;
        Matrix image = m.some_rows(index / p.heads * tokens, tokens);
        return image.some_columns(part * p.width + index % p.heads * size, size);
    }

    Head head(Matrix m, long index) const {
        return {of_head(m, index, 0), of_head(m, index, 1), of_head(m, index, 2)};
    }
    Matrix attention(long index) const {
        return saved.weights.some_rows(index * p.tokens, p.tokens);
    }

    // out = base + the branch's factor × m, where `base` may be missing.
    void scale_branch(int branch, Matrix out, Matrix m, Matrix base = {}) const {
        for (long image = 0, row = 0; image < images; image++) {
            float factor = p.factors ? p.factors[branch * p.images + first + image] : 1;
            for (long end = row + p.outputs, from = image * base.rows / images; row < end;
                 row++, from++)
                for (long i = 0; i < p.width; i += LANES)
                    at(out[row] + i) =
                        factor * at(m[row] + i) + (base.data ? at(base[from] + i) : Vec{});
        }
    }

    ByKey by_key(long head) const {
        auto of_image = [&](float* data) {
            return data ? data + (first + head / p.heads) * p.tokens : nullptr;
        };
        float share = 1.f / (p.heads * p.queries);
        return {of_image(p.extras.mass), of_image(p.extras.importance), p.queries, share};
    }

    Matrix keys(Matrix qkv) const { return qkv.some_columns(p.width, p.width); }

    void linear(Matrix out, Matrix x, Right weight, Affine layer) const {
        ::linear(out, x, weight, layer, {lays_out_weights, images < p.images, !p.saved});
    }

    void forward(const Weights& weights) const {
        Matrix input = of_batch(p.input), out = of_batch(p.output, p.outputs, p.width);
        Matrix middle = going_on(saved.middle);
        if (p.attends) attention_half(p.feeds ? middle : out, input, weights);
        if (p.feeds) mlp_half(out, p.attends ? middle : input, weights);
    }

    void attention_half(Matrix out, Matrix input, const Weights& weights) const {
        const Parameters& own = p.parameters;
        find_moments(saved.moments1, input, p.eps1);
        layer_norm(normed, input, saved.moments1, own.norm1);
        linear(saved.qkv, normed, weights.qkv, own.qkv);
        if (p.extras.importance) std::fill_n(p.extras.importance + first * p.tokens, rows, 0.f);
        if (p.extras.keys)
            copy_as_operand(of_batch(p.extras.keys, p.tokens, p.width / PAIR), keys(saved.qkv));
        Matrix mixed = going_on(saved.mixed);
        for (long h = 0; h < images * p.heads; h++)
            attend(of_head(mixed, h), attention(h), head(saved.qkv, h), by_key(h), logits, turned);
        linear(going_on(update), mixed, weights.proj, own.proj);
        scale_branch(0, out, update, input);
    }

    void mlp_half(Matrix out, Matrix input, const Weights& weights) const {
        const Parameters& own = p.parameters;
        find_moments(saved.moments2, input, p.eps2);
        layer_norm(normed, input, saved.moments2, own.norm2);
        linear(going_on(saved.hidden), going_on(normed), weights.fc1, own.fc1);
        gelu(active, going_on(saved.hidden));
        linear(going_on(update), going_on(active), weights.fc2, own.fc2);
        scale_branch(1, out, update, input);
    }

    void backward(const Weights& weights, float* grad_input, const Parameters& grads) const {
        Matrix input = of_batch(p.input), grad = of_batch(p.output), out = of_batch(grad_input);
        if (p.feeds && p.attends) mlp_backward(grad_middle, grad, saved.middle, weights, grads);
        if (p.feeds && !p.attends) mlp_backward(out, grad, input, weights, grads);
        if (p.attends) attention_backward(out, p.feeds ? grad_middle : grad, input, weights, grads);
    }

    void mlp_backward(
        Matrix out, Matrix grad, Matrix input, const Weights& weights, const Parameters& grads
    ) const {
        const Parameters& own = p.parameters;
        scale_branch(1, update, grad);
        multiply(grad_wide, plain(update), weights.fc2);
        gelu_backward(grad_wide, active, saved.hidden);
        add_linear_grads(grads.fc2, update, active);
        layer_norm(normed, input, saved.moments2, own.norm2);
        linear_backward(grad_narrow, grad_wide, normed, weights.fc1, grads.fc1);
        layer_norm_backward(out, grad, grad_narrow, input, saved.moments2, own.norm2, grads.norm2);
    }

    void attention_backward(
        Matrix out, Matrix grad, Matrix input, const Weights& weights, const Parameters& grads
    ) const {
        const Parameters& own = p.parameters;
        scale_branch(0, update, grad);
        linear_backward(grad_narrow, update, saved.mixed, weights.proj, grads.proj);
        for (long h = 0; h < images * p.heads; h++)
            attend_backward(
                head(grad_qkv, h), by_key(h), of_head(grad_narrow, h), attention(h),
                head(saved.qkv, h), logits, turned
            );
        if (p.extras.keys) add(keys(grad_qkv), of_batch(p.extras.keys));
        layer_norm(normed, input, saved.moments1, own.norm1);
        linear_backward(grad_narrow, grad_qkv, normed, weights.qkv, grads.qkv);
        layer_norm_backward(out, grad, grad_narrow, input, saved.moments1, own.norm1, grads.norm1);
    }
};

long thread_floats(const Problem& p) {
    Arena forward{nullptr}, backward{nullptr}, tile{nullptr};
    Weights(p, forward, true), Weights(p, backward, false), Tile(p, 0, tile, tile);
    return std::max(forward.used, backward.used) + tile.used;
}

// Each thread has a fixed run of tiles, so its sums do not depend on timing. The result is false
// if there is not enough memory.
template <typename Work>
bool each_tile(const Problem& p, bool forward, Work work) {
    long tiles = count_tiles(p), saved_each = tile_floats(p), scratch_each = thread_floats(p);
    Memory memory = allocate(p.threads * scratch_each);
    if (!memory) return false;
#pragma omp parallel for num_threads(p.threads) schedule(static, 1)
    for (long thread = 0; thread < p.threads; thread++) {
        Arena arena{memory.get() + thread * scratch_each};
        Weights weights(p, arena, forward);
        long start = tiles * thread / p.threads, stop = tiles * (thread + 1) / p.threads;
        for (long index = start; index < stop; index++) {
            Arena scratch = arena, kept{p.saved ? p.saved + index * saved_each : nullptr};
            upcoming = p.saved && index + 1 < tiles
                           ? Upcoming{kept.memory + saved_each, kept.memory + 2 * saved_each}
                           : Upcoming{};
            Tile tile(p, index, scratch, p.saved ? kept : scratch);
            tile.lays_out_weights = index == start;
            work(tile, weights, thread);
        }
    }
    return true;
}

// Each small page would cost a walk of the page table, which is slow on a virtual machine.
void prefer_huge_pages([[maybe_unused]] float* memory, [[maybe_unused]] long floats) {
#ifdef MADV_HUGEPAGE
    constexpr long HUGE_PAGE = 2 << 20;
    long start = reinterpret_cast<long>(memory), page = start / HUGE_PAGE * HUGE_PAGE;
    if (4 * floats >= HUGE_PAGE)
        madvise(
            reinterpret_cast<void*>(page), round_up(start + 4 * floats, HUGE_PAGE) - page,
            MADV_HUGEPAGE
        );
#endif
}

}  // namespace

extern "C" {

long saved_floats(const Problem* p) { return count_tiles(*p) * tile_floats(*p); }

int forward(const Problem* p) {
    if (p->saved) prefer_huge_pages(p->saved, saved_floats(p));
    return each_tile(*p, true, [](const Tile& tile, const Weights& weights, long) {
        tile.forward(weights);
    });
}

#if !BF16
// `grads` has an entry for each thread.
int backward(const Problem* p, float* grad_input, const Parameters* grads) {
    return each_tile(*p, false, [=](const Tile& tile, const Weights& weights, long thread) {
        tile.backward(weights, grad_input, grads[thread]);
    });
}
#endif
}
