// The pipeline that multiplies by tiles of weights, for one matrix and for experts alike.

constexpr int THREADS = BLOCK_BANDS * WARP;

struct InShared {
    unsigned start;
    template <class T> INLINE T load(int offset) const { return shared<T>(start + offset); }
};

struct alignas(RUN_BYTES) Run {
    Codes vectors[RUN_VECTORS];
};

struct Row {
    int index;
    bool exists;
};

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

    // Threads copy a tile's activations for so many tokens at once.
    static constexpr int VECTORS = TILE_INPUTS / VECTOR, AT_ONCE = THREADS / VECTORS;
    static constexpr int TURNS = (TOKENS + AT_ONCE - 1) / AT_ONCE;

    static INLINE int copied_token(int turn) { return turn * AT_ONCE + threadIdx.x / VECTORS; }

    const int warp, band;
    const int lane = lane_id(), quad = lane / RUNS, run = lane % RUNS;
    float sums[TOKENS / 8][QUAD / 2][4] = {};

    template <class Parameters>
    INLINE void copy_weights(const Parameters &p, int tile, unsigned stage) const {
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
    template <class Parameters, class RowOf>
    INLINE void copy_activations(const Parameters &p, RowOf row_of, int tile,
                                 unsigned stage) const {
        const int vector = threadIdx.x % VECTORS, token = copied_token(0);
        if (AT_ONCE > TOKENS && token >= TOKENS) return;
        const int column = tile * TILE_INPUTS + vector * VECTOR;
        const unsigned own = stage + ACTIVATIONS + token / 8 * EIGHT_TOKENS +
                             vector % RUN_VECTORS * VECTOR_STRIDE +
                             (token % 8 * RUNS + vector / RUN_VECTORS) * sizeof(Halves);
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++) {
            const unsigned target = own + turn * AT_ONCE / 8 * EIGHT_TOKENS;
            const Row row = row_of(turn);
            const Global<Half> source = p.x + Index(row.index) * p.inputs + column;
            if (column >= p.inputs) shared<Halves>(target) = {};
            else if (row.exists) start_copy(target, source.start);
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

    // Adds `count` tiles from the `first` on, and returns the row scales, which the sums lack.
    // `row_of(turn)` is the row of p.x that holds `copied_token(turn)`.
    template <int STAGES, int SHARED, class Parameters, class RowOf>
    INLINE Quad<float> add_tiles(const Parameters &p, RowOf row_of, int first, int count) {
        static_assert(STAGES >= 2 && STAGES * STAGE_BYTES == SHARED);
        const auto stage_of = [](unsigned i) { return shared_start() + i % STAGES * STAGE_BYTES; };
        const auto copy = [&](int i) {
            if (i < count) {
                copy_weights(p, first + i, stage_of(i));
                copy_activations(p, row_of, first + i, stage_of(i));
            }
            close_copy_group();
        };

#pragma unroll 1
        for (int i = 0; i < STAGES - 1; i++) copy(i);
        const auto row_scales = p.row_scales.template load<Quad<float>>(band * BAND + quad * QUAD);
        Dequantiser dequantiser(row_scales);
#pragma unroll 1
        for (int i = 0; i < count; i++) {
            await_copies<STAGES - 2>();
            __syncthreads();  // stage i is whole, and nobody still reads the one before
            copy(i + STAGES - 1);
            add_tile(dequantiser, stage_of(i));
        }
        return row_scales;
    }

    // Calls `visit(token, sums)` with the lane's sums for the rows of its quad.
    template <class Visit> INLINE void each_token(Visit visit) const {
#pragma unroll
        for (int i = 0; i < TOKENS / 4; i++) {
            const int n = i / 2, odd = i % 2;
            const auto &[upper, lower] = sums[n];
            const Quad<float> own = {{upper[odd], upper[2 + odd], lower[odd], lower[2 + odd]}};
            visit(n * 8 + run * 2 + odd, own);
        }
    }
};
