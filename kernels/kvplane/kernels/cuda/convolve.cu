// All of a recurrent layer that tokens can do side by side: the convolution, the scaling of queries
// and keys, and each head's decay and strength.
//
// A thread takes four channels of up to CONVOLVE_TOKENS tokens. Only a row's first run of tokens
// reaches back into the state, so its threads also write the state, and no other block can race
// with them.

struct ConvolveWork {
    RowWork row;
    int first, end;  // tokens
};

constexpr int RECENT = TAPS - 1;  // tokens whose channels are in the state
static_assert(RECENT <= CONVOLVE_TOKENS);
static_assert(CONVOLVE_SPAN <= WARP * QUAD);

INLINE float sigmoid(float x) { return __fdividef(1, 1 + power_of_two(-LOG2_E * x)); }

// Of x, whose rows may have any width and so are not aligned.
INLINE float input(const Recurring &p, int token, int column) {
    return widen(p.x.load(Index(token) * p.x_stride + column));
}

INLINE Quad inputs(const Recurring &p, int token, int channel) {
    Quad x;
#pragma unroll
    for (int i = 0; i < QUAD; i++) x[i] = input(p, token, channel + i);
    return x;
}

INLINE Global<float> recent_in(const Recurring &p, int table, int index, int channel) {
    const unsigned item = index * channels(p) + channel;
    const int line = p.value_heads * KEY_SIZE + item / VALUE_SIZE;
    return p.pool + line_start(p, table, line) + item % VALUE_SIZE;
}

// The token may be one of the RECENT before the row's first.
INLINE Quad channels_of(const Recurring &p, const RowWork &row, int token, int channel) {
    if (token >= row.first) return inputs(p, token, channel);
    if (row.source < 0) return {};
    return recent_in(p, row.source, RECENT + token - row.first, channel).load<Quad>(0);
}

// The row's own table comes last, since the other stops may still read it.
INLINE void save_recent(const Recurring &p, const RowWork &row, int channel) {
    for (int at = row.first_stop; at < row.end_stop; at += STOP_WORDS) {
        const Stop stop = p.tables.load<Stop>(at);
        Quad recent[RECENT];
#pragma unroll
        for (int i = 0; i < RECENT; i++)
            recent[i] = channels_of(p, row, stop.end - RECENT + i, channel);
#pragma unroll
        for (int i = 0; i < RECENT; i++) recent_in(p, stop.table, i, channel).store(0, recent[i]);
    }
}

// For the delta rule, where a warp has a whole query or key.
INLINE Quad at_unit_length(Quad x, bool is_query) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < QUAD; i++) squares += x[i] * x[i];
    squares = sum_over<WARP>(squares) + UNIT_EPSILON;
    const float factor = rsqrtf(is_query ? squares * KEY_SIZE : squares);
#pragma unroll
    for (int i = 0; i < QUAD; i++) x[i] *= factor;
    return x;
}

INLINE void prepare_head(const Recurring &p, const ConvolveWork &work, int head) {
    const float rate = p.rate.load(head), step_bias = p.step_bias.load(head);
    for (int token = work.first; token < work.end; token++) {
        const float x = input(p, token, channels(p) + head) + step_bias;
        const float step = fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
        Quad own = {};
        own[DECAY] = expf(rate * step);
        own[STRENGTH] = DELTA ? sigmoid(input(p, token, channels(p) + p.value_heads + head)) : step;
        prepared(p, token).store(channels(p) + head * QUAD, own);
    }
}

// Grid: spans of channels, of which a warp takes one; runs of tokens.
KERNEL(CONVOLVE_THREADS, 1) convolve(const Recurring p) {
    const ConvolveWork work = p.work.own<ConvolveWork>();
    if (work.end == 0) return;  // padding
    const int thread = blockIdx.x * CONVOLVE_THREADS + threadIdx.x;
    const int span = (blockIdx.x * CONVOLVE_THREADS / WARP + warp_id()) * CONVOLVE_SPAN;
    const int channel = span + lane_id() * QUAD;
    // Spare lanes must take part in the shuffles, so they go along on zeros.
    const bool spare = lane_id() * QUAD >= CONVOLVE_SPAN || channel >= channels(p);

    Quad filters[TAPS] = {}, bias = {}, seen[RECENT + CONVOLVE_TOKENS] = {};
    if (!spare) {
#pragma unroll
        for (int i = 0; i < RECENT + CONVOLVE_TOKENS; i++) {
            const int token = work.first - RECENT + i;
            if (i < RECENT) seen[i] = channels_of(p, work.row, token, channel);
            else if (token < work.end) seen[i] = inputs(p, token, channel);
        }
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++)
            filters[tap] = p.filters.load<Quad>(tap * channels(p) + channel);
        bias = p.filter_bias.load<Quad>(channel);
    }
#pragma unroll
    for (int index = 0; index < CONVOLVE_TOKENS; index++) {
        if (work.first + index >= work.end) break;
        Quad y = bias;
#pragma unroll
        for (int i = 0; i < QUAD; i++) {
#pragma unroll
            for (int tap = 0; tap < TAPS; tap++) y[i] += filters[tap][i] * seen[index + tap][i];
            y[i] *= sigmoid(y[i]);
        }
        if (DELTA && span < 2 * key_channels(p)) y = at_unit_length(y, span < key_channels(p));
        if (!spare) prepared(p, work.first + index).store(channel, y);
    }
    if (!spare && work.first == work.row.first) save_recent(p, work.row, channel);
    if (thread < p.value_heads) prepare_head(p, work, thread);
}
