// What comes before attention: the norms of the heads, RoPE, and the write to the cache.

// Queries stay where they are, and keys and values go into the cache. A thread has two vectors of a
// head: partners in the rotation, or two that no rotation reaches.
// Grid: tokens, runs of heads.
KERNEL(ROW_THREADS, 1) rotate_and_cache(const Rotating p) {
    constexpr int HALF = HEAD_SIZE / 2, THREADS_PER_HEAD = HALF / VECTOR;
    const int token = blockIdx.x, entry = p.entries.load(token);
    const int heads = p.query_heads + 2 * p.kv_heads, pair = own_column() % HALF;
    const int frequencies = EXTRAS ? p.frequencies : HALF;
    const bool turns = pair < frequencies;
    const int low_column = turns ? pair : pair + frequencies;
    const int high_column = pair + (turns ? frequencies : HALF);
    // Spare threads must take part in the shuffles, so they go along on zeros.
    const int head = own_column() / HALF;
    const bool is_query = head < p.query_heads, is_value = head >= p.query_heads + p.kv_heads;
    Global<Half> own = p.qkv + (Index(token) * heads + head) * HEAD_SIZE;
    Floats low = {}, high = {}, cos = {}, sin = {};
    if (head < heads) {
        low = widened(own.load<Halves>(low_column));
        high = widened(own.load<Halves>(high_column));
    }
    if (turns) {
        const Global<float> rotations = p.rotations + Index(token) * 2 * frequencies;
        cos = rotations.load<Floats>(low_column);
        sin = rotations.load<Floats>(high_column);
    }

    const Global<float> value_weight = EXTRAS ? p.value_weight : Global<float>{};
    if (p.query_weight.given() || value_weight.given()) {
        const float own_squares = sum_of_squares(low) + sum_of_squares(high);
        const float squares = sum_over<THREADS_PER_HEAD>(own_squares);
        const auto of_own_kind = [&](auto query, auto key, auto value) {
            return is_query ? query : is_value ? value : key;
        };
        const float epsilon = of_own_kind(p.query_epsilon, p.key_epsilon, p.value_epsilon);
        const float factor = rsqrtf(squares / HEAD_SIZE + epsilon);
        const Global<float> weight = of_own_kind(p.query_weight, p.key_weight, value_weight);
        if (weight.given()) {
            low = scaled(low, factor, weight.load<Floats>(low_column));
            high = scaled(high, factor, weight.load<Floats>(high_column));
        }
    }
    if (head >= heads || entry < 0) return;  // a padding token has no entry
    if (turns && !is_value) {
#pragma unroll
        for (int i = 0; i < VECTOR; i++) {
            const float turned = low[i] * cos[i] - high[i] * sin[i];
            high[i] = high[i] * cos[i] + low[i] * sin[i];
            low[i] = turned;
        }
    }
    if (!is_query) {
        const int kv_head = head - p.query_heads - (is_value ? p.kv_heads : 0);
        const unsigned position = p.positions.load(token);
        const Place place = {unsigned(p.tables.load(entry)), position % p.block_size};
        const Index cell = cell_of(place, p.page_cells, kv_head, p.block_size);
        const Global<Byte> row = (is_value ? p.values : p.keys) + cell * CELL * CACHED_BYTES;
        if (FP8_KV) {
            const float factor = is_value ? p.value_factor : p.key_factor;
#pragma unroll
            for (int i = 0; i < VECTOR; i++) low[i] *= factor, high[i] *= factor;
            row.store(low_column, narrowed_to_fp8(low));
            row.store(high_column, narrowed_to_fp8(high));
            return;
        }
        own = {reinterpret_cast<Half *>(row.start)};
    }
    own.store(low_column, narrowed(low));
    own.store(high_column, narrowed(high));
}
