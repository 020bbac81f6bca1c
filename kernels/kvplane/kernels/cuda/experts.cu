// The products of all experts in use, in one launch. stacks.py says how their weights lie.

INLINE float gated(float gate, float up, int activation) {
    if (activation != CLAMPED) return silu_or_gelu(gate, activation == GELU) * up;
    gate = fminf(gate, CLAMPED_LIMIT);
    up = fmaxf(-CLAMPED_LIMIT, fminf(up, CLAMPED_LIMIT));
    return times_sigmoid(gate, CLAMPED_SLOPE * gate) * (up + 1);
}

// out[pair] = x[pair / pairs_per_row] times the weights of the pair's expert, plus its bias.
// Grid: (batches, runs of bands). So a batch's blocks are neighbours, and find its activations in
// the cache, and the expert's next batch finds the weights there.
template <int TOKENS, int STAGES, int SHARED> INLINE void multiply(const ExpertProduct &p) {
    using Own = BandProduct<TOKENS>;
    const int bands = (p.rows + BAND - 1) / BAND;
    const int band_runs = (bands + BLOCK_BANDS - 1) / BLOCK_BANDS;
    const int index = blockIdx.x / band_runs;
    const Batch batch = p.batches.load<Batch>(2 * index);
    if (!batch.pairs) return;
    const Global<int> pairs = p.sorted + index * TOKENS;
    int rows[Own::TURNS];
#pragma unroll
    for (int turn = 0; turn < Own::TURNS; turn++) {
        const int token = Own::copied_token(turn);
        rows[turn] = token < batch.pairs ? pairs.load(token) / p.pairs_per_row : -1;
    }
    const int warp = warp_id(), band = blockIdx.x % band_runs * BLOCK_BANDS + warp;
    // A spare warp must still copy activations, so it goes along on the last band.
    Own own = {warp, batch.expert * bands + min(band, bands - 1)};
    const auto row_of = [&](int turn) { return Row{rows[turn], rows[turn] >= 0}; };
    const auto row_scales = own.template add_tiles<STAGES, SHARED>(p, row_of, 0, p.tiles);

    const int output = band * BAND + own.quad * QUAD;
    if (output >= p.rows) return;
    Quad<Half> bias = {};
    if (p.bias.given()) bias = p.bias.load<Quad<Half>>(batch.expert * p.rows + output);
    own.each_token([&](int token, Quad<float> y) {
        if (token >= batch.pairs) return;
#pragma unroll
        for (int row = 0; row < QUAD; row++)
            y[row] = fmaf(y[row], row_scales[row], widen(bias[row]));
        const Index place = Index(pairs.load(token)) * p.rows + output;
        if (!p.gated) return p.out.store(place, Wide(pack(y[2], y[3])) << 32 | pack(y[0], y[1]));
        const float even = gated(y[0], y[1], p.activation), odd = gated(y[2], y[3], p.activation);
        p.out.store(place / 2, pack(even, odd));
    });
}

KERNEL(THREADS, BLOCKS_16) multiply_experts_16(const ExpertProduct p) {
    multiply<16, STAGES_16, SHARED_16>(p);
}

KERNEL(THREADS, BLOCKS_32) multiply_experts_32(const ExpertProduct p) {
    multiply<32, STAGES_32, SHARED_32>(p);
}

KERNEL(THREADS, BLOCKS_64) multiply_experts_64(const ExpertProduct p) {
    multiply<64, STAGES_64, SHARED_64>(p);
}
