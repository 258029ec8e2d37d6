// The patch embedding, in inference. embedding.py packs the same structure.

#include <cstring>

#include "layers.h"

struct Embedding {
    long images, channels, rows, columns, patch, width, threads;  // rows and columns of patches
    Affine proj;
    float *pixels, *output;
};

namespace {

// A row of `out` for each patch, in the order of `patchify`.
void cut_patches(Matrix out, const float* pixels, const Embedding& e) {
    for (long channel = 0; channel < e.channels; channel++)
        for (long y = 0; y < e.rows * e.patch; y++) {
            long first = y / e.patch * e.columns,
                 place = (channel * e.patch + y % e.patch) * e.patch;
            for (long column = 0; column < e.columns; column++, pixels += e.patch)
                std::memcpy(out[first + column] + place, pixels, 4 * e.patch);
        }
}

}  // namespace

// The result is false if there is not enough memory.
extern "C" int embed(const Embedding* given) {
    const Embedding& e = *given;
    long count = e.rows * e.columns, length = e.channels * e.patch * e.patch;
    auto take = [=](Arena& arena) {
        return std::pair{arena.take(count, length), arena.take_strips(length / PAIR, e.width)};
    };
    Arena each{nullptr};
    take(each);
    Memory memory = allocate(e.threads * each.used);
    if (!memory) return false;
#pragma omp parallel for num_threads(e.threads) schedule(static, 1)
    for (long thread = 0; thread < e.threads; thread++) {
        Arena arena{memory.get() + thread * each.used};
        auto [patches, weight] = take(arena);
        long start = e.images * thread / e.threads, stop = e.images * (thread + 1) / e.threads;
        for (long image = start; image < stop; image++) {
            cut_patches(patches, e.pixels + image * count * length, e);
            Matrix out = dense(e.output + image * count * e.width, count, e.width);
            linear(out, patches, weight, e.proj, {image == start, stop > start + 1, true});
        }
    }
    return true;
}
