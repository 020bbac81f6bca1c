// The kernels that read quantised weights, and the one that prepares torch's FP8 product.

INLINE int bands_of(const Product &p) { return (p.outputs + BAND - 1) / BAND; }

// Where one split's sum for a token and an output is.
INLINE Index partial_index(const Product &p, int split, int token, int output) {
    return (Index(split) * p.tokens + token) * bands_of(p) * BAND + output;
}

// Writes a token's outputs of one quad, from its whole sums.
INLINE void finish(const Product &p, int token, int output, Quad<float> sums, Quad<float> scales) {
    Quad<Half> halves;
#pragma unroll
    for (int row = 0; row < QUAD; row++) {
        const bool biased = p.bias.given() && output + row < p.outputs;
        const float bias = biased ? widen(p.bias.load(output + row)) : 0;
        halves[row] = pack(fmaf(sums[row], scales[row], bias), 0);
    }
    const Index index = Index(token) * p.out_stride + p.first_column + output;
    if (index % QUAD == 0 && output + QUAD <= p.outputs) return p.out.store(index, halves);
#pragma unroll
    for (int row = 0; row < QUAD; row++)
        if (output + row < p.outputs) p.out.store(index + row, halves[row]);
}

// out = x times the weights, plus the bias. With several splits, `sum_splits` must follow.
// Grid: (runs of bands, runs of tokens), splits of the inputs.
template <int TOKENS, int STAGES, int SHARED> INLINE void multiply(const Product &p) {
    using Own = BandProduct<TOKENS>;
    // Blocks that read the same weights are neighbours, and so find them in the cache.
    const int token_runs = (p.tokens + TOKENS - 1) / TOKENS;
    const int first_token = blockIdx.x % token_runs * TOKENS;
    const int warp = warp_id(), band = blockIdx.x / token_runs * BLOCK_BANDS + warp;
    // A spare warp must still copy activations, so it goes along on the last band.
    Own own = {warp, min(band, bands_of(p) - 1)};
    const int first = blockIdx.y * p.tiles / p.splits;
    const int count = (blockIdx.y + 1) * p.tiles / p.splits - first;
    const auto row_of = [&](int turn) {
        const int token = first_token + Own::copied_token(turn);
        return Row{token, token < p.tokens};
    };
    const auto row_scales = own.template add_tiles<STAGES, SHARED>(p, row_of, first, count);
    if (band != own.band) return;
    const int output = band * BAND + own.quad * QUAD;
    own.each_token([&](int in_run, Quad<float> sums) {
        const int token = first_token + in_run;
        if (token >= p.tokens) return;
        if (p.splits == 1) finish(p, token, output, sums, row_scales);
        else p.partials.store(partial_index(p, blockIdx.y, token, output), sums);
    });
}

KERNEL(THREADS, BLOCKS_16) multiply_16(const Product p) {
    multiply<16, STAGES_16, SHARED_16>(p);
}

KERNEL(THREADS, BLOCKS_32) multiply_32(const Product p) {
    multiply<32, STAGES_32, SHARED_32>(p);
}

KERNEL(THREADS, BLOCKS_64) multiply_64(const Product p) {
    multiply<64, STAGES_64, SHARED_64>(p);
}

// In a fixed order, so a product always gives the same bits. Grid: tokens, runs of outputs.
KERNEL(ROW_THREADS, 1) sum_splits(const Product p) {
    const int output = (blockIdx.y * blockDim.x + threadIdx.x) * QUAD;
    if (output >= p.outputs) return;
    const auto row_scales = p.row_scales.load<Quad<float>>(output);
    Quad<float> sums = {};
#pragma unroll 4
    for (int split = 0; split < p.splits; split++) {
        const auto part = p.partials.load<Quad<float>>(partial_index(p, split, blockIdx.x, output));
#pragma unroll
        for (int row = 0; row < QUAD; row++) sums[row] += part[row];
    }
    finish(p, blockIdx.x, output, sums, row_scales);
}

// out = the weights from `first_band` on, in 16 bits. Grid: quads, runs of columns.
KERNEL(ROW_THREADS, 1) dequantise(const Dequantising p) {
    const int column = own_column(), skipped = p.first_band * BAND;
    if (column >= p.inputs) return;
    visit_quad(p, skipped + blockIdx.x * QUAD, column, [&](int row, Floats weights) {
        p.out.store(Index(row - skipped) * p.inputs + column, narrowed(weights));
    });
}

// Grid: tokens, runs of columns.
KERNEL(ROW_THREADS, 1) embed_quantised(const QuantisedEmbedding p) {
    const int column = own_column();
    if (column >= p.width) return;
    const int id = p.token_ids.load(blockIdx.x);
    const int wanted = (id < 0 ? p.drawn.load(-1 - id) : id) - p.first_id;
    Floats x = {};
    if (0 <= wanted && wanted < p.rows)
        visit_quad(p, wanted / QUAD * QUAD, column, [&](int row, Floats weights) {
            if (row == wanted) x = weights;
        });
#pragma unroll
    for (int i = 0; i < VECTOR; i++) x[i] *= p.scale;
    p.out.store(Index(blockIdx.x) * p.width + column, x);
}

#if WHOLE_ROWS
// out = x divided by a scale for each row, which takes its largest number to FP8's largest. Zeros
// fill the row up to the weights' padded length. Grid: rows.
KERNEL(ROW_THREADS, 1) round_to_fp8(const Rounding p) {
    constexpr float LARGEST_FP8 = 448, LEAST_SCALE = 1e-30f;  // or a row of zeros would give NaN
    const Global<Half> x = p.x + Index(blockIdx.x) * p.width;
    float largest = 0;
#pragma unroll 4
    for (int column = own_column(); column < p.width; column += ROW_THREADS * VECTOR) {
        Floats own = widened(x.load<Halves>(column));
#pragma unroll
        for (int i = 0; i < VECTOR; i++) largest = fmaxf(largest, fabsf(own[i]));
    }
    largest = largest_in_warp(largest);
    float(&by_warp)[WARP] = shared<float[WARP]>(shared_start());
    if (lane_id() == 0) by_warp[threadIdx.x / WARP] = largest;
    __syncthreads();  // every warp's largest is in
    largest = largest_in_warp(by_warp[lane_id() % (ROW_THREADS / WARP)]);
    const float scale = fmaxf(largest / LARGEST_FP8, LEAST_SCALE), inverse = 1 / scale;
    if (threadIdx.x == 0) p.scales.store(blockIdx.x, scale);
#pragma unroll 4
    for (int column = own_column(); column < p.out_stride; column += ROW_THREADS * VECTOR) {
        Floats own = {};
        if (column < p.width) own = widened(x.load<Halves>(column));
#pragma unroll
        for (int i = 0; i < VECTOR; i++) own[i] *= inverse;
        p.out.store(Index(blockIdx.x) * p.out_stride + column, narrowed_to_fp8(own));
    }
}
#endif
