// The kernels that read quantised weights, and the one that prepares torch's FP8 product.

constexpr int THREADS = BLOCK_BANDS * WARP;

struct InShared {
    unsigned start;
    template <class T> INLINE T load(int offset) const { return shared<T>(start + offset); }
};

struct alignas(RUN_BYTES) Run {
    Codes vectors[RUN_VECTORS];
};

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

// One warp's product of a band and TOKENS tokens. The weights are the fragments' rows and the
// tokens their columns, so a token that the step lacks spoils only sums that nobody reads.
//
// A stage holds a tile for each warp, and then the activations of the tiles' inputs. Those of each
// 8 tokens are [vector of a run, token, run], so that a warp reads one vector for each lane in a
// piece. Padding between the vectors keeps the copies out of each other's banks.
template <int TOKENS> struct BandProduct {
    static constexpr int TILE_BYTES = CODE_BYTES + DETAIL_BYTES;
    static constexpr int VECTOR_STRIDE = WARP * sizeof(Halves) + 128 / RUN_VECTORS;
    static constexpr int EIGHT_TOKENS = RUN_VECTORS * VECTOR_STRIDE;
    static constexpr int ACTIVATIONS = BLOCK_BANDS * TILE_BYTES;  // where they start
    static constexpr int STAGE_BYTES = ACTIVATIONS + TOKENS / 8 * EIGHT_TOKENS;

    const int warp, band, first_token;
    const int lane = lane_id(), quad = lane / RUNS, run = lane % RUNS;
    float sums[TOKENS / 8][QUAD / 2][4] = {};

    INLINE void copy_weights(const Product &p, int tile, unsigned stage) const {
        const unsigned target = stage + warp * TILE_BYTES + lane * RUN_BYTES;
        const Global<Byte> codes = p.codes + Index(band) * p.tiles * CODE_BYTES;
#pragma unroll
        for (int row = 0; row < QUAD; row++)
            start_copy(target + row * WARP * RUN_BYTES,
                       (codes + run_offset(p.tiles, tile, quad, row, run)).start);
        const Global<Byte> details = p.details + (Index(band) * p.tiles + tile) * DETAIL_BYTES;
#pragma unroll
        for (int first = 0; first < DETAIL_BYTES; first += WARP * 16)
            if (first + lane * 16 < DETAIL_BYTES)
                start_copy(target + CODE_BYTES + first, (details + first + lane * 16).start);
    }

    // Past a row's end they are zeros, since the weights that pad a tile are not.
    INLINE void copy_activations(const Product &p, int tile, unsigned stage) const {
        constexpr int VECTORS = TILE_INPUTS / VECTOR, AT_ONCE = THREADS / VECTORS;
        const int vector = threadIdx.x % VECTORS, token = threadIdx.x / VECTORS;
        const int column = tile * TILE_INPUTS + vector * VECTOR;
        const unsigned own = stage + ACTIVATIONS + token / 8 * EIGHT_TOKENS +
                             vector % RUN_VECTORS * VECTOR_STRIDE +
                             (token % 8 * RUNS + vector / RUN_VECTORS) * sizeof(Halves);
#pragma unroll
        for (int first = 0; first < TOKENS; first += AT_ONCE) {
            const unsigned target = own + first / 8 * EIGHT_TOKENS;
            const int row = first_token + first + token;
            const Global<Half> source = p.x + Index(row) * p.inputs + column;
            if (column >= p.inputs) shared<Halves>(target) = {};
            else if (row < p.tokens) start_copy(target, source.start);
        }
    }

    INLINE void add_tile(Dequantiser &dequantiser, unsigned stage) {
        const unsigned tile = stage + warp * TILE_BYTES;
        const InShared details = {tile + CODE_BYTES};
        const unsigned activations = stage + ACTIVATIONS + lane * sizeof(Halves);
        Run runs[QUAD];
#pragma unroll
        for (int row = 0; row < QUAD; row++)
            runs[row] = shared<Run>(tile + (row * WARP + lane) * RUN_BYTES);
#pragma unroll
        for (int vector = 0; vector < RUN_VECTORS; vector++) {
            const int input = run * RUN + vector * VECTOR;
            if (vector == 0 || vector * VECTOR == SCALING_SPAN)
                dequantiser.read_scales(details, quad, input);
            dequantiser.read_high_bits(details, quad, input);
            Halves w[QUAD];
#pragma unroll
            for (int row = 0; row < QUAD; row++)
                w[row] = dequantiser.weights(row, runs[row].vectors[vector]);
#pragma unroll
            for (int n = 0; n < TOKENS / 8; n++) {
                const Halves x =
                    shared<Halves>(activations + n * EIGHT_TOKENS + vector * VECTOR_STRIDE);
#pragma unroll
                for (int i = 0; i < QUAD; i++) {
                    // Fragment m has two rows of each quad, and a product takes two pairs.
                    const int m = i % 2, pair = i / 2 * 2;
                    const unsigned *upper = w[2 * m].words + pair;
                    const unsigned *lower = w[2 * m + 1].words + pair;
                    const unsigned a[4] = {upper[0], lower[0], upper[1], lower[1]};
                    multiply_add(sums[n][m], a, x.words[pair], x.words[pair + 1]);
                }
            }
        }
    }

    INLINE void write(const Product &p, Quad<float> row_scales) const {
        const int output = band * BAND + quad * QUAD;
#pragma unroll
        for (int i = 0; i < TOKENS / 4; i++) {
            const int n = i / 2, odd = i % 2, token = first_token + n * 8 + run * 2 + odd;
            const auto &[upper, lower] = sums[n];
            const Quad<float> own = {{upper[odd], upper[2 + odd], lower[odd], lower[2 + odd]}};
            if (token >= p.tokens) continue;
            if (p.splits == 1) finish(p, token, output, own, row_scales);
            else p.partials.store(partial_index(p, blockIdx.y, token, output), own);
        }
    }
};

// out = x times the weights, plus the bias. With several splits, `sum_splits` must follow.
// Grid: (runs of bands, runs of tokens), splits of the inputs.
template <int TOKENS, int STAGES, int SHARED> INLINE void multiply(const Product &p) {
    using Own = BandProduct<TOKENS>;
    static_assert(STAGES >= 2 && STAGES * Own::STAGE_BYTES == SHARED);
    // Blocks that read the same weights are neighbours, and so find them in the cache.
    const int token_runs = (p.tokens + TOKENS - 1) / TOKENS;
    const int warp = warp_id(), band = blockIdx.x / token_runs * BLOCK_BANDS + warp;
    // A spare warp must still copy activations, so it goes along on the last band.
    Own own = {warp, min(band, bands_of(p) - 1), int(blockIdx.x % token_runs * TOKENS)};
    const int first = blockIdx.y * p.tiles / p.splits;
    const int count = (blockIdx.y + 1) * p.tiles / p.splits - first;
    const auto stage_of = [](unsigned i) { return shared_start() + i % STAGES * Own::STAGE_BYTES; };
    const auto copy = [&](int i) {
        if (i < count) {
            own.copy_weights(p, first + i, stage_of(i));
            own.copy_activations(p, first + i, stage_of(i));
        }
        close_copy_group();
    };

#pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++) copy(i);
    const auto row_scales = p.row_scales.load<Quad<float>>(own.band * BAND + own.quad * QUAD);
    Dequantiser dequantiser(row_scales);
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        await_copies<STAGES - 2>();
        __syncthreads();  // stage i is whole, and nobody still reads the one before
        copy(i + STAGES - 1);
        own.add_tile(dequantiser, stage_of(i));
    }
    if (band == own.band) own.write(p, row_scales);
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
INLINE float largest_in_warp(float value) {
#pragma unroll
    for (int mask = 1; mask < WARP; mask *= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, mask));
    return value;
}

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
